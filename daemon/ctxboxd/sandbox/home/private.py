"""Keeps the folders that bubblewrap mounts at HOME, where any tool can write its state. Call these from a thread.

What jobs may read of the real HOME is mounted on top. Each folder that holds both that and a job's own entries, such as
HOME or ~/.cache, is stored by itself. So no job can replace one, and the daemon follows no entry inside them.
"""

import errno
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from ctxboxd.policy.home_view import SHARED_FOLDERS
from ctxboxd.sandbox.home.old_overlay import take_over
from ctxboxd.sandbox.plan import MountPoint, Plan, PrivateHome
from ctxboxd.support import disk, survey
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import is_within, parents, read_small, real_path, within_any, write_atomically
from ctxboxd.support.safe_path import UNREACHABLE

# What a job had at a path gets this ending for as long as something of the user's is mounted there.
COVERED = ".covered"
# With an open HOME each of its entries is a mount, and bubblewrap slows down with the square of their number.
_MAX_USERS_ENTRIES = 500
_lock = threading.Lock()
# A sandbox loses a mount whose folder is removed, so those that this daemon has made stay until it stops.
_planned: set[str] = set()


class _Notes(msgspec.Struct):
    """The entries that ctxbox made to mount on, and those that a reply has pointed out, by their paths below HOME."""

    points: set[bytes] = set()
    reported: set[bytes] = set()


@contextmanager
def _notes_of(private: PrivateHome) -> Iterator[_Notes]:
    with _lock:
        notes, path = _Notes(), f"{private.folder}/notes.json"
        with logging_failure(f"reading {path}", (msgspec.DecodeError,)):
            notes = msgspec.json.decode(read_small(path) or b"", type=_Notes)
        before = _Notes({*notes.points}, {*notes.reported})
        yield notes
        if notes != before:
            with logging_failure(f"writing {path}"):
                write_atomically(path, msgspec.json.encode(notes))


def _names_in(folder: str) -> list[str]:
    with logging_failure(f"listing {folder}", errnos=UNREACHABLE):
        return disk.names_in(folder)
    return []


def stored_home(home: str, folder: str) -> PrivateHome:
    """Returns the private HOME as earlier jobs have left it in `folder`, without what a plan mounts on it."""
    stored = (unquote(name, errors="surrogateescape") for name in _names_in(folder) if name.startswith("home%"))
    return PrivateHome(home, folder, tuple(sorted({home, *(home + name.removeprefix("home") for name in stored)})))


def plan_private_home(
    plan: Plan, private: PrivateHome, shared: Iterable[str], read_only: list[str], refused: list[str], old_overlay: str
) -> PrivateHome | None:
    """Adds to the result of `stored_home` what the plan needs. Returns None if HOME is open and too large for that.

    `shared` are the folders that the XDG variables name. A tool's folder that holds one of `read_only` gets no entries
    of the job's. `refused` is as for `PrivateHome.not_private`.
    """
    home = private.home
    own = {home, *(f"{home}/{name}" for name in SHARED_FOLDERS)}
    own |= {step for path in shared for step in (path, *parents(path)) if step.startswith(f"{home}/.")}
    listed = () if plan.home.closes(home) else sorted(own)
    users = [path for folder in listed for name in _names_in(folder) if (path := f"{folder}/{name}") not in own]
    if len(users) > _MAX_USERS_ENTRIES:
        return None
    links = dict(plan.home.links) | {path: real for path in users if (real := real_path(path)) != path}
    opened = [path for path in (*users, *plan.home.shown, *plan.writable, *links) if not is_within(home, path)]
    mounted = [*opened, *plan.private, *dict(plan.swapped)]

    # A tool's programs are shown in ~/.tool/bin, say, and it keeps its state beside them.
    kept_whole = [*plan.writable, *plan.private, *read_only]
    for top in {_top_entry(path, own) for path in plan.home.shown}:
        is_tools = top.startswith(f"{home}/.") and not f"{top}/".startswith(tuple(refused))
        if is_tools and not any(is_within(path, top) for path in kept_whole):
            own.add(top)
    own = {path for path in (*own, *private.own) if not within_any(path, opened) and path not in links} | {home}
    private = replace(private, own=tuple(sorted(own)), saved_in=old_overlay)
    tops = {_top_entry(path, own) for path in mounted} - {""}
    saved: tuple[str, ...] = ()
    with _lock:
        _make_own_folders(private)
    if disk.is_dir(old_overlay):
        survey.expire_at(0)
        with _notes_of(private) as notes:
            before = _entries(private)
            saved = take_over(private, plan, tops)
            # Earlier jobs wrote what has been moved, so it is no news in this one's reply.
            notes.reported |= _entries(private) - before
    tops |= {_top_entry(path, own) for path in saved} - {""}

    def point(path: str) -> MountPoint:
        if path in links:
            return MountPoint(path, "link", links[path])
        real = old_overlay + path if path in saved else path
        return MountPoint(path, "folder" if path in own or disk.is_dir(real) or not disk.lexists(real) else "file")

    points = tuple(map(point, sorted({*tops, *own} - {home})))
    not_private = tuple(sorted((*refused, *(f"{path}/" for path in tops))))
    return replace(private, points=points, not_private=not_private, users=tuple(users), saved=saved)


def _top_entry(path: str, own: set[str]) -> str:
    """Returns the entry of one of the job's own folders that is or holds the path, or "" if there is none."""
    return next((step for step in (path, *parents(path)) if step not in own and os.path.dirname(step) in own), "")


def _make_own_folders(private: PrivateHome) -> None:
    disk.make_folders(private.folder)
    for path in private.own:
        if _mode(stored := private.stored_at(path)) is None and path != private.home:
            # Jobs may have had all of this folder until now. What is moved is checked once they can't swap it.
            with logging_failure(f"moving the private {path}", errnos=UNREACHABLE):
                os.rename(private.stored_entry(path), stored)
        if (mode := _mode(stored)) is not None and not stat.S_ISDIR(mode):
            os.rename(stored, private.stored_entry(path) + COVERED)
        disk.make_folders(stored)
        if disk.status(stored).st_mode & 0o700 != 0o700:
            os.chmod(stored, 0o700)


def _mode(path: str) -> int | None:
    survey.note_path(path)
    try:
        return os.lstat(path).st_mode
    except FileNotFoundError:
        return None


def _below_home(private: PrivateHome, paths: Iterable[str]) -> set[bytes]:
    return {os.fsencode(path.removeprefix(private.home)) for path in paths}


def _entries(private: PrivateHome) -> set[bytes]:
    paths = (f"{folder}/{name}" for folder in private.own for name in _names_in(private.stored_at(folder)))
    return _below_home(private, paths)


def make_mount_points(private: PrivateHome) -> None:
    """Makes what the plan mounts on, and removes what only earlier plans did."""
    with _notes_of(private) as notes:
        wanted = _below_home(private, (point.path for point in private.points))
        for name in notes.points - wanted:
            if os.path.dirname(path := private.home + os.fsdecode(name)) not in private.own:
                continue
            stored = private.stored_entry(path)
            is_mountable = stat.S_ISDIR(_mode(stored) or 0) and not _names_in(stored)
            # An empty file would pass for the user's own, so it never stays.
            if stored not in _planned or not is_mountable or disk.lexists(stored + COVERED):
                _remove_if_empty(stored)
                notes.points.remove(name)
                if disk.lexists(stored + COVERED) and _mode(stored) is None:
                    os.rename(stored + COVERED, stored)
        for point in private.points:
            _planned.add(stored := private.stored_entry(point.path))
            _make(stored, point, is_new=os.fsencode(point.path.removeprefix(private.home)) not in notes.points)
        notes.points |= wanted


def _remove_if_empty(path: str) -> None:
    with logging_failure("removing a mount point", errnos=(*UNREACHABLE, errno.ENOTEMPTY)):
        if stat.S_ISDIR((status := os.lstat(path)).st_mode):
            os.rmdir(path)
        elif stat.S_ISLNK(status.st_mode) or not status.st_size:
            os.unlink(path)


def _make(path: str, point: MountPoint, is_new: bool) -> None:
    """What a job has left in the way is set aside. bubblewrap would follow a link, and mount somewhere else."""
    if (mode := _mode(path)) is not None:
        kind = {stat.S_IFDIR: "folder", stat.S_IFREG: "file", stat.S_IFLNK: "link"}.get(stat.S_IFMT(mode))
        if not is_new and kind == point.kind and (kind != "link" or disk.read_link(path) == point.target):
            return
        _remove_if_empty(path)
        if _mode(path) is not None:
            is_taken = disk.lexists(path + COVERED)
            os.rename(path, f"{path}.{os.urandom(2).hex()}{COVERED}" if is_taken else path + COVERED)
    if point.kind == "link":
        os.symlink(point.target, path)
    elif point.kind == "folder":
        os.mkdir(path, 0o700)
    else:
        os.mknod(path, 0o400)


def newly_private(private: PrivateHome) -> list[str]:
    """Returns the entries that jobs have made since the last call, by the paths at which they see them."""
    with _notes_of(private) as notes:
        names = _entries(private) - notes.points
        new, notes.reported = names - notes.reported, names
    return sorted(private.home + os.fsdecode(name) for name in new)
