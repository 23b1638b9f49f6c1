"""The sandbox as data: what a job may do, and what it runs. A backend turns this into a launch."""

import os
from typing import Literal

from msgspec import Struct

from ctxboxd.sandbox.denied_writes import StateZones
from ctxboxd.supervisor.handler import Interception
from ctxboxd.supervisor.messages import LaunchSpec
from ctxboxd.support.files import parents, within_any


class Hidden(Struct, frozen=True, order=True):
    path: str
    is_dir: bool
    # A mount that hides a file in a writable folder comes off when the file is replaced by rename. A new inode shows
    # that this has happened. Elsewhere a path stays hidden whatever takes its name, and this is 0.
    inode: int = 0
    # The text that a job reads instead, where a mount can arrange that. With None, opening the file fails.
    stand_in: str | None = None
    # Whether a mount shows a folder as empty. One that can't be listed stops every tool that walks the project.
    looks_empty: bool = False


class Overlay(Struct, frozen=True):
    path: str
    # What shows through at the path. A later folder covers an earlier one.
    sources: tuple[str, ...]


class PrivateState(Struct, frozen=True):
    """The overlays through which a job writes tools' folders."""

    zones: StateZones
    overlays: tuple[Overlay, ...]
    # Holds a folder for each sandbox's writes, on the same file system as what is kept.
    pending: str
    # What stays read-only below the overlays.
    read_only: tuple[str, ...] = ()
    # It changes with what earlier jobs have kept.
    version: int = 0

    def folder_for(self, scratch: "Scratch") -> str:
        return f"{self.pending}/{os.path.basename(scratch.root)}"

    def folders_for(self, scratch: "Scratch") -> list[tuple[Overlay, str, str]]:
        """Returns each overlay, with its upper folder and the kernel's work folder."""
        folder = self.folder_for(scratch)
        return [(each, f"{folder}/{at}", f"{folder}/{at}-work") for at, each in enumerate(self.overlays)]

    def made_at(self, scratch: "Scratch") -> int:
        return os.stat(self.folder_for(scratch)).st_mtime_ns


class Plan(Struct, frozen=True, kw_only=True):
    """What a job may do. All paths are real and absolute. What no field names is readable and not writable."""

    writable: tuple[str, ...] = ()
    # The paths inside `writable` that programs outside the sandbox obey. Some of them don't exist.
    protected: tuple[str, ...] = ()
    # The protected and uneditable paths that exist, each with its inode.
    read_only: tuple[tuple[str, int], ...] = ()
    hidden: tuple[Hidden, ...] = ()
    # ctxbox's own folders. They are hidden, except for the writable folders and the scratch folder inside them.
    private: tuple[str, ...] = ()
    # The entries of the host's /tmp that stay in view where the job gets its own /tmp.
    shared_tmp: tuple[str, ...] = ()
    network: Literal["deny", "allow", "proxy"] = "deny"
    # The ports of this machine's loopback that a job with a proxy reaches directly.
    local_ports: tuple[int, ...] = ()
    # Whether an Edit rule added to `read_only`. Comparing such a path after the run is not enough.
    denies_edits: bool = False
    # What Edit rules cover inside `writable`, present or not.
    uneditable: tuple[str, ...] = ()
    state: PrivateState | None = None
    # Pairs of a user's folder and the folder in the project's cache that the job sees there instead.
    swapped: tuple[tuple[str, str], ...] = ()

    @property
    def overlays(self) -> tuple[Overlay, ...]:
        return self.state.overlays if self.state else ()

    def is_overlaid(self, path: str) -> bool:
        """Whether the job sees the path through an overlay, and not through a mount that lies on one."""
        if self.state is None or within_any(path, (*self.writable, *self.state.read_only)):
            return False
        return within_any(path, (overlay.path for overlay in self.state.overlays))

    def closed(self) -> set[str]:
        """Returns all that the job may not read."""
        return {*(item.path for item in self.hidden), *self.private}

    def pinned(self) -> list[str]:
        """Returns the folders that may not be renamed, as that would carry a path out of its rule."""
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
    # Whether the script must wait until HOLD_FD closes. Only a backend with namespaces is asked for this.
    is_held: bool = False
    interception: Interception = Interception()

    def as_spec(self) -> LaunchSpec:
        """Returns the launch with no confinement. A backend adds its own to this."""
        return LaunchSpec(self.argv, self.env, self.cwd, self.stdin, self.scratch.root, self.interception)
