"""Decides whether a job may make one change to a protected file. Call this from a thread."""

import os
import re
import stat

from ctxboxd.config.store import PROJECT_FILE
from ctxboxd.editors.claude_code import PROJECT_SETTINGS
from ctxboxd.protected.contents import commands_in, restrictions_in
from ctxboxd.protected.path_rules import Watch, Zones
from ctxboxd.protected.protected_writes import Version
from ctxboxd.support.files import read_text_or_empty, within_any

DROPS_A_RULE = "it drops a deny"


class ProtectedFiles:
    """The protected files of one workspace."""

    def __init__(self, watch: Watch) -> None:
        self.zones, self._root = Zones(watch), watch.roots[0]

    def objection(self, path: str, original: Version, present: Version, wanted: Version) -> str:
        """Gives the reason to hold the change back, or "". A job may always return to the `original`."""
        try:
            return self._objection(path, original, present, wanted)
        except RecursionError:
            return "it nests too deeply to check"

    def _objection(self, path: str, original: Version, present: Version, wanted: Version) -> str:
        named = self._usual_name(path)
        # A rule that this job added, or that the user has taken out since, needn't stay.
        lasting = self._restrictions(named, original) & self._restrictions(named, present)
        if lasting - self._restrictions(named, wanted):
            return DROPS_A_RULE
        if wanted is None or wanted == original:
            return ""
        if not stat.S_ISREG(wanted[0]):
            return "it is not a regular file"
        if named.endswith(".git"):
            is_harmless = not named.endswith("/.git") or self._is_safe_pointer(path, wanted[1])
            return "" if is_harmless else "it would point git to settings that aren't protected"
        known: set[str] = set()
        for version in (original, present):
            # A hook that git passed over because it wasn't executable is as good as new.
            if version and (named.endswith("/config") or not wanted[0] & ~version[0] & stat.S_IXUSR):
                known |= commands_in(named, version[1], self._root)
        if not (added := commands_in(named, wanted[1], self._root) - known):
            return ""
        setting = re.match(r"[\w.$\[\]-]{1,60}(?==)", min(added))
        return f"{setting[0] if setting else 'it'} could run a command or allow more"

    def _usual_name(self, path: str) -> str:
        """Where the settings are a link, their content is judged under the name by which the editor reads it."""
        for name in (PROJECT_FILE, *PROJECT_SETTINGS):
            if os.path.realpath(f"{self._root}/{name}") == path:
                return f"{self._root}/{name}"
        return path

    @staticmethod
    def _restrictions(path: str, version: Version) -> set[str]:
        is_readable = version and stat.S_ISREG(version[0]) and version[0] & stat.S_IRUSR
        return restrictions_in(path, version[1]) if version and is_readable else set()

    def _is_safe_pointer(self, path: str, content: bytes) -> bool:
        """A worktree or a submodule has such a file, which names its repository's folder."""
        if not (named := re.fullmatch(r"gitdir: ([^\0\r\n]+)\n?", os.fsdecode(content))):
            return not content
        target = os.path.join(os.path.dirname(path), named[1])
        if (real := os.path.realpath(target)) != os.path.normpath(target) or re.search(
            r"[^./][^/]*/\.\.", named[1]
        ):
            return False
        if self.zones.is_recorded(real):
            return bool(re.search(r"/(modules|worktrees)/", real)) and self.zones.is_protected(
                f"{real}/config"
            )
        # No job can have made a repository out there that points back.
        return read_text_or_empty(f"{real}/gitdir").strip() == path and not within_any(
            real, self.zones.watch.writable
        )
