"""Decides whether a job may make one change to a protected file. Call this from a thread."""

import os
import re
import stat
from typing import NamedTuple

from ctxboxd.config.store import PROJECT_FILE
from ctxboxd.editors.claude_code import PROJECT_SETTINGS
from ctxboxd.protected.checked_changes import Version
from ctxboxd.protected.contents import commands_in, restrictions_in
from ctxboxd.protected.path_rules import PathRules, WorkspacePaths
from ctxboxd.support.files import read_text_or_empty, within_any


class Objection(NamedTuple):
    """Why a change is held back."""

    # A clause for the reply, such as "it is not a regular file".
    reason: str
    # Such a change is refused even where it only brings back an earlier version, by a checkout or an undo.
    drops_a_deny: bool = False


class Judge:
    """Judges changes to the protected files of one workspace."""

    def __init__(self, paths: WorkspacePaths) -> None:
        self.rules, self._root = PathRules(paths), paths.roots[0]

    def objection(
        self, path: str, original: Version | None, present: Version | None, wanted: Version | None
    ) -> Objection | None:
        """Returns None for a harmless change. `original` is the version from before the job, which it may return to."""
        try:
            return self._objection(path, original, present, wanted)
        except RecursionError:
            return Objection("it nests too deeply to check")

    def _objection(
        self, path: str, original: Version | None, present: Version | None, wanted: Version | None
    ) -> Objection | None:
        name = self._name_read_by_editor(path)
        # A rule that this job added, or that the user has taken out since, needn't stay.
        must_stay = _restrictions(name, original) & _restrictions(name, present)
        if must_stay - _restrictions(name, wanted):
            return Objection("it drops a deny", drops_a_deny=True)
        if wanted is None or wanted == original:
            return None
        if not stat.S_ISREG(wanted.mode):
            return Objection("it is not a regular file")
        if name.endswith(".git"):
            is_harmless = not name.endswith("/.git") or self._is_safe_git_file(path, wanted.content)
            return None if is_harmless else Objection("it would point git to settings that aren't protected")
        known: set[str] = set()
        for version in filter(None, (original, present)):
            # git runs only executable hooks, so one that becomes executable counts as newly added.
            becomes_executable = wanted.mode & ~version.mode & stat.S_IXUSR
            if name.endswith("/config") or not becomes_executable:
                known |= commands_in(name, version.content, self._root)
        if not (added := commands_in(name, wanted.content, self._root) - known):
            return None
        setting = re.match(r"[\w.$\[\]-]{1,60}(?==)", min(added))
        return Objection(f"{setting[0] if setting else 'it'} could run a command or allow more")

    def _name_read_by_editor(self, path: str) -> str:
        """Where a settings file is a symlink, its target is judged as what the editor takes it for."""
        for name in (PROJECT_FILE, *PROJECT_SETTINGS):
            if os.path.realpath(f"{self._root}/{name}") == path:
                return f"{self._root}/{name}"
        return path

    def _is_safe_git_file(self, path: str, content: bytes) -> bool:
        """Whether the `.git` file of a worktree or a submodule names a git folder that is itself protected."""
        if not (named := re.fullmatch(r"gitdir: ([^\0\r\n]+)\n?", os.fsdecode(content))):
            return not content
        target = os.path.join(os.path.dirname(path), named[1])
        real = os.path.realpath(target)
        # A symlink could be repointed later, and so could a name that a `..` follows.
        if real != os.path.normpath(target) or re.search(r"[^./][^/]*/\.\.", named[1]):
            return False
        if self.rules.is_in_workspace(real):
            return bool(re.search(r"/(modules|worktrees)/", real)) and self.rules.is_protected(f"{real}/config")
        # No job can have made a repository outside the writable folders that points back here.
        points_back = read_text_or_empty(f"{real}/gitdir").strip() == path
        return points_back and not within_any(real, self.rules.paths.writable)


def _restrictions(path: str, version: Version | None) -> set[str]:
    if version and stat.S_ISREG(version.mode) and version.mode & stat.S_IRUSR:
        return restrictions_in(path, version.content)
    return set()
