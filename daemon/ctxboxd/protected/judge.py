"""Decides whether a job may make one change to a protected file. Call this from a thread."""

import os
import re
import stat
from collections.abc import Iterable
from typing import NamedTuple

from ctxboxd.config.store import PROJECT_FILE
from ctxboxd.editors.claude_code import PROJECT_SETTINGS
from ctxboxd.git.config import settings_in
from ctxboxd.git.named_paths import local_remotes
from ctxboxd.protected.checked_changes import Version
from ctxboxd.protected.contents import commands_in, git_commands, restrictions_in
from ctxboxd.protected.path_rules import PathRules, WorkspacePaths
from ctxboxd.support.files import is_within, read_text_or_empty, real_path, within_any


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
        paths = self.rules.paths
        if name.endswith(".git") and path not in (*paths.git_configs, *paths.programs):
            is_harmless = not name.endswith("/.git") or self._is_safe_git_file(path, wanted.content)
            return None if is_harmless else Objection("it would point git to settings that aren't protected")
        known: set[str] = set()
        for version in filter(None, (original, present)):
            # git runs only executable hooks, so one that becomes executable counts as newly added.
            becomes_executable = wanted.mode & ~version.mode & stat.S_IXUSR
            if name.endswith("/config") or not becomes_executable:
                known |= self._commands(name, version.content)
        if not (added := self._commands(name, wanted.content) - known):
            return self._objection_to_remotes(path, (original, present), wanted) if path in paths.git_configs else None
        setting = re.match(r"[\w.$\[\]-]{1,60}(?==)", min(added))
        return Objection(f"{setting[0] if setting else 'it'} could run a command or allow more")

    def _commands(self, path: str, content: bytes) -> set[str]:
        if path in self.rules.paths.programs:
            return {content.decode(errors="backslashreplace")} if content else set()
        if path in self.rules.paths.git_configs and not path.endswith(("/config", "/config.worktree")):
            return set(git_commands(content, "/", self._root))
        commands = commands_in(path, content, self._root)
        if path.endswith(("/config", "/config.worktree")):
            for name, value in settings_in(os.fsdecode(content)):
                if name == "core.worktree" and not self._may_check_out_in(os.path.join(os.path.dirname(path), value)):
                    commands.add(f"{name}={value}")
        return commands

    def _may_check_out_in(self, folder: str) -> bool:
        """The user's next checkout would write a submodule's files there, so nothing there may be protected."""
        real = real_path(folder).lower()
        protected = (path.lower() for path in self.rules.paths.protected if not path.endswith("/.git"))
        overlaps = any(is_within(real, path) or is_within(path, real) for path in protected)
        return not overlaps and "/.git/" not in f"{real}/" and is_within(real, self._root.lower())

    def _objection_to_remotes(self, path: str, earlier: Iterable[Version | None], wanted: Version) -> Objection | None:
        """A push to a folder runs that repository's hooks, so a job may not name one in which it could plant some."""
        known = {entry for version in filter(None, earlier) for entry in settings_in(os.fsdecode(version.content))}
        checkout = path.rpartition("/.git/")[0] or self._root
        for entry, address in local_remotes([*settings_in(os.fsdecode(wanted.content))]):
            folder = real_path(os.path.join(checkout, address))
            is_writable = self.rules.is_in_workspace(folder) or within_any(folder, self.rules.paths.writable)
            is_guarded = self.rules.is_protected(f"{folder}/config") or os.path.lexists(f"{folder}/.git")
            if entry not in known and (address.startswith("~") or is_writable) and not is_guarded:
                return Objection(f"{entry[0][:60]} names a folder whose hooks aren't protected, unlike ./NAME.git")
        return None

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
        # While git moves a submodule upwards, its file leads to a missing git folder above the workspace.
        above, is_module, _ = real.partition("/.git/modules/")
        is_moving = bool(is_module) and is_within(self._root, above or "/") and not os.path.lexists(real)
        return (points_back or is_moving) and not within_any(real, self.rules.paths.writable)


def _restrictions(path: str, version: Version | None) -> set[str]:
    if version and stat.S_ISREG(version.mode) and version.mode & stat.S_IRUSR:
        return restrictions_in(path, version.content)
    return set()
