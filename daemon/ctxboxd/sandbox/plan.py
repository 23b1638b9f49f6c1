"""The sandbox as data: what a job may do, and what it runs. A backend turns this into a launch."""

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple
from urllib.parse import quote

from msgspec import Struct

from ctxboxd.policy.home_view import HomeView
from ctxboxd.supervisor.handler import Interception
from ctxboxd.supervisor.messages import LaunchSpec
from ctxboxd.support.files import parents, within_any
from ctxboxd.support.job_code import JOB_CODE


def entries_of_tmp(paths: Iterable[str]) -> set[str]:
    """Returns the entries directly in /tmp that are, or hold, one of the paths."""
    return {"/".join(path.split("/")[:3]) for path in paths if path.startswith("/tmp/")}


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


class Protected(NamedTuple):
    """The paths inside the writable folders that programs outside the sandbox obey. Some of them don't exist."""

    paths: tuple[str, ...]
    # The files, wherever they are, that git reads as settings, and those that it runs.
    git_configs: tuple[str, ...]
    programs: tuple[str, ...]


class MountPoint(Struct, frozen=True):
    path: str
    kind: Literal["folder", "file", "link"]
    # Where a link points.
    target: str = ""


class PrivateHome(Struct, frozen=True):
    """The project's own folders that a job sees at HOME, below all that it may read of the real one."""

    home: str
    # It holds a folder for each of `own`, which are HOME and the others in which the job can make entries.
    folder: str
    own: tuple[str, ...]
    # The entries of those on or below which something is mounted.
    points: tuple[MountPoint, ...] = ()
    # A write to a path that starts like one of these must fail, because it can't have been meant to stay private.
    not_private: tuple[str, ...] = ()
    # Where HOME is open, the user's entries in it and in its shared folders.
    users: tuple[str, ...] = ()
    # What jobs once saved among the user's files, and the folder in which each is kept at its absolute path.
    saved: tuple[str, ...] = ()
    saved_in: str = ""

    def stored_at(self, path: str) -> str:
        """Returns where the file that a job has at a path in HOME is kept."""
        own = next(step for step in (path, *parents(path)) if step in self.own)
        name = quote(os.fsencode(f"home{own.removeprefix(self.home)}"), safe="")
        return f"{self.folder}/{name}{path.removeprefix(own)}"

    def stored_entry(self, path: str) -> str:
        """The same, but for one of `own` it returns the mount point."""
        return f"{self.stored_at(os.path.dirname(path))}/{os.path.basename(path)}"


class Plan(Struct, frozen=True, kw_only=True):
    """What a job may do. All paths are real and absolute. What no field names is readable and not writable."""

    writable: tuple[str, ...] = ()
    # These three are as in `Protected`.
    protected: tuple[str, ...] = ()
    git_configs: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    # The protected and uneditable paths that exist, each with its inode.
    read_only: tuple[tuple[str, int], ...] = ()
    hidden: tuple[Hidden, ...] = ()
    # ctxbox's own folders. They are hidden, except for the writable folders and the scratch folder inside them.
    private: tuple[str, ...] = ()
    # The entries of the host's /tmp that stay in view where the job gets its own /tmp.
    shared_tmp: tuple[str, ...] = ()
    # The folder that the job has as /tmp, if that outlasts its sandbox.
    tmp: str = ""
    # Where no mount can make it /tmp: whether the files that the job makes directly in /tmp are kept there.
    has_files_in_tmp: bool = False
    # With "deny" a job may have a proxy too, which lists no host but learns which ones the job wanted.
    network: Literal["deny", "allow", "proxy"] = "deny"
    # The ports of this machine's loopback that a job with a proxy reaches directly.
    local_ports: tuple[int, ...] = ()
    # Whether the job may listen on this machine's loopback, and reach all of its ports.
    opens_loopback: bool = False
    # The Unix sockets of this machine that the job may connect to.
    sockets: tuple[str, ...] = ()
    has_gpu: bool = False
    # The GPU's files in /dev.
    devices: tuple[str, ...] = ()
    # Whether an Edit rule added to `read_only`. Comparing such a path after the run is not enough.
    denies_edits: bool = False
    # What Edit rules cover inside `writable`, present or not.
    uneditable: tuple[str, ...] = ()
    home: HomeView = HomeView()
    private_home: PrivateHome | None = None
    # Pairs of a user's folder and the folder in the project's cache that the job sees there instead.
    swapped: tuple[tuple[str, str], ...] = ()

    def closed(self) -> set[str]:
        """Returns all that the job may not read, apart from what `home` closes."""
        return {*(item.path for item in self.hidden), *self.private}

    @property
    def tmp_holders(self) -> set[str]:
        """The entries of /tmp that hold a mount and aren't one of the host's. ctxbox's own folders may be in one."""
        return entries_of_tmp((*self.private, *self.writable)).difference(self.shared_tmp, self.writable)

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
    def readable(self) -> tuple[str, ...]:
        """The folders among ctxbox's data that the job may read and not write."""
        return self.inputs, *JOB_CODE.copies

    @property
    def tmp(self) -> str:
        return f"{self.root}/tmp"

    @property
    def own_tmp(self) -> str:
        """What the job sees as /tmp, where the backend can arrange that, unless its plan names another folder."""
        return f"{self.root}/slash-tmp"


class Invocation(Struct, frozen=True):
    """The program to start inside a sandbox."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    scratch: Scratch
    stdin: str = os.devnull
    proxy_port: int | None = None
    # Whether the script must wait until HOLD_FD closes. Only a backend that confines loopback is asked for this.
    is_held: bool = False
    interception: Interception = Interception()
    # Whether the program collects orphans itself. With namespaces it is then process 1, which no script can kill.
    is_init: bool = False

    def as_spec(self) -> LaunchSpec:
        """Returns the launch with no confinement. A backend adds its own to this."""
        return LaunchSpec(self.argv, self.env, self.cwd, self.stdin, self.scratch.root, self.interception)
