"""The sandbox as data."""

import os
from typing import Literal

from msgspec import Struct

from ctxboxd.launcher.spec import Spec
from ctxboxd.support.files import parents, within_any

# One message carries their listeners, two for each.
MOST_LOCAL_PORTS = 100


class Hidden(Struct, frozen=True, order=True):
    path: str
    is_dir: bool
    # A file in a writable folder slips out from under its mask when it is replaced by rename, and the new
    # inode gives that away. Elsewhere a path stays hidden whatever takes its name, and this is 0.
    inode: int = 0


class Plan(Struct, frozen=True, kw_only=True):
    """What a job may do. All paths are real and absolute. What no field names is readable and not writable."""

    writable: tuple[str, ...] = ()
    # Inside `writable`, but obeyed by programs outside the sandbox. Some of them don't exist.
    protected: tuple[str, ...] = ()
    # Inside `writable` and present, with their inodes: the protected paths and what rules add.
    read_only: tuple[tuple[str, int], ...] = ()
    hidden: tuple[Hidden, ...] = ()
    # ctxbox's own folders: hidden, but for the writable folders and the scratch inside them.
    private: tuple[str, ...] = ()
    # The entries of the host's /tmp that stay in view where the job gets its own /tmp.
    shared_tmp: tuple[str, ...] = ()
    network: Literal["deny", "allow", "proxy"] = "deny"
    # With a proxy: the ports of this machine's loopback that the job reaches directly.
    local_ports: tuple[int, ...] = ()
    # Whether an Edit rule added to `read_only`. Comparing such a path after the run is not enough.
    denies_edits: bool = False
    # What Edit rules cover inside `writable`, present or not.
    uneditable: tuple[str, ...] = ()

    def closed(self) -> set[str]:
        return {*(item.path for item in self.hidden), *self.private}

    def pinned(self) -> list[str]:
        """Folders whose renaming would carry a protected or hidden path out of its rule."""
        guarded = [*(path for path, _ in self.read_only), *self.closed()]
        above = {folder for path in guarded for folder in parents(path)}
        return sorted(folder for folder in above if within_any(folder, self.writable))


class Scratch(Struct, frozen=True):
    """One run's folder. It is removed when the run ends."""

    root: str

    @property
    def inputs(self) -> str:
        """The script and its input file. The job can only read here, so the daemon may write here safely."""
        return f"{self.root}/in"

    @property
    def tmp(self) -> str:
        return f"{self.root}/tmp"

    @property
    def own_tmp(self) -> str:
        """What the job sees as /tmp, where the backend can arrange that."""
        return f"{self.root}/slash-tmp"


class Invocation(Struct, frozen=True):
    """The program to start inside a sandbox."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    scratch: Scratch
    stdin: str = os.devnull
    proxy_port: int | None = None

    def as_spec(self) -> Spec:
        """Starts it just as it is. A backend adds its confinement to this."""
        return Spec(self.argv, self.env, self.cwd, self.stdin, self.scratch.root)
