"""Which paths git ignores, read from its files. Call these from a thread."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import takewhile

from pathspec import GitIgnoreSpec

from ctxboxd.git import index_file
from ctxboxd.git.layout import GitLayout, config_entries, find_checkout
from ctxboxd.support.files import Stamp, expand_home, parents, read_small, read_text_or_empty, stamp

# Each set of patterns comes with the folder that it starts from. The outermost is first.
Ignores = tuple[tuple[str, GitIgnoreSpec], ...]
# Outside a repository, nothing says that these are rebuildable.
_USUAL = "node_modules/ __pycache__/ .venv/ .*_cache/ .tox/ .DS_Store".split()
# No path is this long, and a pattern's cost grows with the square of its length.
_LONGEST_PATTERN = 8192


@lru_cache(256)
def ignore_spec(lines: tuple[str, ...]) -> GitIgnoreSpec:
    usable = []
    for line in (line for line in lines if len(line) <= _LONGEST_PATTERN):
        with suppress(ValueError, re.error):  # git, too, passes over a pattern that it can't read.
            GitIgnoreSpec.from_lines([line])
            usable.append(line)
    return GitIgnoreSpec.from_lines(usable)


def with_ignore_file(ignores: Ignores, folder: str, file: str = ".gitignore") -> Ignores:
    text = read_text_or_empty(os.path.join(folder, file)).removeprefix("\ufeff")
    return (*ignores, (folder, ignore_spec(tuple(re.split("\r?\n", text))))) if text else ignores


def is_ignored(ignores: Ignores, path: str, is_folder: bool) -> bool:
    path += "/" if is_folder else ""
    for base, spec in reversed(ignores):
        if (verdict := spec.check_file(path[len(base) + 1 :]).include) is not None:
            return verdict
    return False


class IgnoredPaths:
    """Answers for any path in a workspace. It reads each ignore file once."""

    def __init__(
        self,
        root: str,
        git: GitLayout | None,
        home: str,
        env: Mapping[str, str],
        removed: dict[str, str] | None = None,
    ) -> None:
        """`home` and `env` are the caller's. `removed` gives a copy of each deleted .gitignore, by its path."""
        self._git, self._removed = git, removed or {}
        self._top = (find_checkout(root) if git else None) or root
        outer: Ignores = ((self._top, ignore_spec(tuple(_USUAL))),)
        if git:
            outer = with_ignore_file((), self._top, _users_file(git, home, env))
            outer = with_ignore_file(outer, self._top, f"{git.common_dir}/info/exclude")
        # For each folder, its patterns, or else the ignored folder that it is in.
        self._folders: dict[str, Ignores | str] = {self._top: self._entering(outer, self._top)}
        if isinstance(self._state_of(root), str):
            # The user works in a folder that git ignores, so the patterns above it don't count.
            self._top, self._git = root, None
            self._folders = {self._top: self._entering((), self._top)}

    def ignored_part(self, path: str, is_folder: bool = False) -> str | None:
        """The outermost ignored folder above the path, or else the path itself if it is ignored."""
        if not path.startswith(f"{self._top}/"):
            return None
        state = self._state_of(path.rpartition("/")[0])
        return state if isinstance(state, str) else path if is_ignored(state, path, is_folder) else None

    @cached_property
    def tracked(self) -> frozenset[str]:
        """git doesn't ignore a file that it tracks, whatever the patterns say."""
        index = f"{self._git.git_dir}/index" if self._git else ""
        return _tracked(self._top, index, stamp(index))

    def _entering(self, ignores: Ignores, folder: str) -> Ignores:
        return with_ignore_file(ignores, folder, self._removed.get(f"{folder}/.gitignore", ".gitignore"))

    def _state_of(self, folder: str) -> Ignores | str:
        unknown = list(takewhile(lambda path: path not in self._folders, (folder, *parents(folder))))
        for path in reversed(unknown):
            if isinstance(above := self._folders[os.path.dirname(path)], str):
                self._folders[path] = above
            else:
                self._folders[path] = path if is_ignored(above, path, True) else self._entering(above, path)
        return self._folders[folder]


@lru_cache(4)
def _tracked(top: str, index: str, _version: Stamp) -> frozenset[str]:
    with suppress(OSError):
        names = (entry.path for entry in index_file.entries(read_small(index, 1 << 28) or b""))
        return frozenset(f"{top}/{os.fsdecode(name)}" for name in names)
    return frozenset()


def _users_file(git: GitLayout, home: str, env: Mapping[str, str]) -> str:
    folder = f"{env.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git"
    configs = (f"{folder}/config", f"{home}/.gitconfig", f"{git.common_dir}/config")
    settings = dict(entry for config in configs for entry in config_entries(read_text_or_empty(config)))
    return expand_home(settings.get("core.excludesfile", f"{folder}/ignore").replace("\0", ""), home)
