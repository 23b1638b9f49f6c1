"""Says whether a path is protected, including paths that don't exist yet. No I/O."""

import re
from typing import NamedTuple

from ctxboxd.support.files import as_prefixes

# A path that git obeys ends in one of these, or has "/hooks" in it.
_GIT_ENDINGS = (".git", "config", "config.worktree", "dir")
# This is the folder of a worktree or a submodule.
# A submodule's name can have slashes, but a branch called `config` is no setting.
_NESTED_GIT_DIR = r"(?:/worktrees/[^/]+)?(?:/modules(?:/(?!refs/(?:heads|remotes|tags)/)[^/]+)*?)?"
_GIT_CONTROL = r"/(?:hooks(?:/.*)?|config|config\.worktree|commondir|gitdir)"


class WorkspacePaths(NamedTuple):
    """The real paths that matter to a workspace's protection. A folder stands for all that is in it."""

    # The workspace and then, if it lies elsewhere, its repository's git folder.
    roots: tuple[str, ...]
    protected: tuple[str, ...]
    # The git folders that are known. Each `.git` that appears in the workspace is protected too.
    git_dirs: tuple[str, ...]
    # The protected paths that may not be removed, because the workspace's repository needs them.
    essential: tuple[str, ...]
    # The files that git reads as settings, and those that it runs, whatever their names are.
    git_configs: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    # The rest describe one job's sandbox.
    writable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    # What Edit rules cover.
    uneditable: tuple[str, ...] = ()
    # The paths that the backend makes read-only, and all that are mount points inside the writable folders.
    locked: tuple[str, ...] = ()
    mounted: tuple[str, ...] = ()


class PathRules:
    """Answers questions about any path, quickly enough to be asked at each write."""

    def __init__(self, paths: WorkspacePaths) -> None:
        self.paths = paths
        # A `.git` that is a file, or not there yet, is protected itself. As a folder, only parts of it are.
        git_files = [path for path in paths.protected if path.endswith("/.git")]
        self._protected = as_prefixes(set(paths.protected) - set(git_files))
        self._roots = as_prefixes(paths.roots)
        self._in_scope = self._roots + self._protected
        self._hidden, self._uneditable = as_prefixes(paths.hidden), as_prefixes(paths.uneditable)
        # This is a `.git` at any depth, or a bare repository such as `name.git` one level down.
        in_workspace = rf"{re.escape(paths.roots[0])}/(?:.+/|[^/]+)?\.git"
        self._git_dir = f"(?:{'|'.join([in_workspace, *map(re.escape, (*paths.git_dirs, *git_files))])})"

    def is_in_workspace(self, path: str) -> bool:
        return f"{path}/".startswith(self._roots)

    def is_in_scope(self, path: str) -> bool:
        """Whether the path is in the workspace, or is a protected file elsewhere that a link in it leads to."""
        return f"{path}/".startswith(self._in_scope)

    def is_hidden(self, path: str) -> bool:
        return f"{path}/".startswith(self._hidden)

    def is_uneditable(self, path: str) -> bool:
        return f"{path}/".startswith(self._uneditable)

    def is_protected(self, path: str) -> bool:
        if f"{path}/".startswith(self._protected):
            return True
        if not path.endswith(_GIT_ENDINGS) and "/hooks" not in path:
            return False
        return bool(re.fullmatch(f"{self._git_dir}(?:{_NESTED_GIT_DIR}{_GIT_CONTROL})?", path, re.DOTALL))

    def may_be_symlink(self, path: str, target: str) -> bool:
        """A symlink on the way to a protected path would lead other programs to a folder that isn't protected."""
        if self.is_protected(path) or any(inner.startswith(f"{path}/") for inner in self.paths.protected):
            return False
        nested = ".git" in path and re.fullmatch(f"{self._git_dir}/(?:modules|worktrees)(/.*)?", path, re.DOTALL)
        # git makes a symlink to a name beside it, to learn whether symlinks work.
        return not nested or bool(nested[1] and target.isalpha())

    def must_stay(self, path: str) -> bool:
        """Whether the path is, or holds, something that a job may not remove or move."""
        paths = self.paths
        fixed = (*paths.essential, *paths.hidden, *paths.uneditable, *paths.roots)
        return any(f"{inner}/".startswith(f"{path}/") for inner in fixed)
