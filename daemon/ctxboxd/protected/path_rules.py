"""What the daemon tells a supervisor about the files to record and to protect."""

import re
from typing import Any, NamedTuple

_GIT_ENDINGS = (".git", "config", "config.worktree", "dir")


class Watch(NamedTuple):
    """All paths are real and absolute, and a folder stands for all that is in it."""

    # The seccomp filter that stops the job at its writes. It is empty where they aren't recorded.
    filter: bytes
    # The folders whose changes are recorded, the workspace first.
    roots: tuple[str, ...]
    writable: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()
    # The git directories that are known. Those that appear one level down are protected too.
    git_dirs: tuple[str, ...] = ()
    # Protected paths that may not be removed, because the workspace's repository needs them.
    essential: tuple[str, ...] = ()
    # What the job may not read, and what a rule says that it may not write.
    hidden: tuple[str, ...] = ()
    uneditable: tuple[str, ...] = ()
    # The protected paths that the backend locks, and all that is a mount inside the workspace.
    locked: tuple[str, ...] = ()
    mounted: tuple[str, ...] = ()
    # For hidden paths in a checkout: its top folder, its index and its info/exclude.
    checkout: tuple[str, str, str] | None = None
    # Whether the first program only builds the sandbox, so that its own calls needn't be looked at.
    has_builder: bool = False
    # What is read-only in /tmp, and the fields of a `StateZones` and the mounts if the job has overlays.
    shared_tmp: tuple[str, ...] = ()
    state: tuple[Any, ...] = ()
    overlays: tuple[str, ...] = ()
    # Whether the job may make Unix sockets only because the supervisor makes all its connections.
    makes_connections: bool = False
    # The folders in which only the supervisor can make changes, the inodes of their entries, and its spares' folder.
    stewarded: tuple[str, ...] = ()
    with_rules: tuple[int, ...] = ()
    spares: str = ""


class Zones:
    """Says what kind of path one is."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.mounted = set(watch.mounted)
        # A `.git` that is a file, or not there yet, is protected itself. As a folder, only parts of it are.
        pointers = [path for path in watch.protected if path.endswith("/.git")]
        self._roots, self._protected, self._hidden, self._uneditable = (
            tuple(f"{path}/" for path in paths)
            for paths in (watch.roots, set(watch.protected) - set(pointers), watch.hidden, watch.uneditable)
        )
        self._watched = self._roots + self._protected
        self._restricted = self._protected + self._hidden + self._uneditable
        # The workspace's own `.git`, that of a folder in it, or a bare repository such as `name.git`.
        one_level_down = rf"{re.escape(watch.roots[0])}/(?:[^/]+/|[^/]+)?\.git"
        self._git_dir = f"(?:{'|'.join([one_level_down, *map(re.escape, (*watch.git_dirs, *pointers))])})"

    def is_recorded(self, path: str) -> bool:
        return f"{path}/".startswith(self._roots)

    def is_watched(self, path: str) -> bool:
        return f"{path}/".startswith(self._watched)

    def note_move(self, old: str, new: str) -> None:
        """Mounts go along with a folder that is moved."""
        self.mounted |= {new + path[len(old) :] for path in self.mounted if f"{path}/".startswith(f"{old}/")}

    def mount_of(self, path: str) -> str:
        above = (mount for mount in self.mounted if path.startswith(f"{mount}/"))
        return max(above, key=len, default="")

    def is_hidden(self, path: str) -> bool:
        return f"{path}/".startswith(self._hidden)

    def is_uneditable(self, path: str) -> bool:
        return f"{path}/".startswith(self._uneditable)

    def is_plainly_ordinary(self, path: str) -> bool:
        """A quick test that most paths pass. One that does is neither protected, hidden nor uneditable."""
        return not (
            f"{path}/".startswith(self._restricted) or path.endswith(_GIT_ENDINGS) or "/hooks" in path
        )

    def is_protected(self, path: str) -> bool:
        if self.is_plainly_ordinary(path):
            return False
        if f"{path}/".startswith(self._protected):
            return True
        # A submodule's name can have slashes, but a branch called `config` is no setting.
        below = r"(?:/worktrees/[^/]+)?(?:/modules(?:/(?!refs/(?:heads|remotes|tags)/)[^/]+)*?)?"
        controls = r"/(?:hooks(?:/.*)?|config|config\.worktree|commondir|gitdir)"
        return bool(re.fullmatch(f"{self._git_dir}(?:{below}{controls})?", path, re.DOTALL))

    def may_be_link(self, path: str, target: str) -> bool:
        """A link on the way to a protected path would lead other programs to a folder that isn't protected."""
        if self.is_protected(path) or any(inner.startswith(f"{path}/") for inner in self.watch.protected):
            return False
        inside = ".git" in path and re.fullmatch(
            f"{self._git_dir}/(?:modules|worktrees)(/.*)?", path, re.DOTALL
        )
        # git makes a link to a name beside it, to learn whether links work.
        return not inside or bool(inside[1] and target.isalpha())

    def is_fixed(self, path: str) -> bool:
        """Whether the path is, or holds, something that a job may not remove or move."""
        fixed = (*self.watch.essential, *self.watch.hidden, *self.watch.uneditable, *self.watch.roots)
        return any(f"{inner}/".startswith(f"{path}/") for inner in fixed)
