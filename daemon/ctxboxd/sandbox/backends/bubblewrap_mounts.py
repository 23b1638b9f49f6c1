"""Turns a plan into bubblewrap's mounts. Call these from a thread."""

import errno
import os
from contextlib import suppress

from ctxboxd.sandbox.backends.landlock_rules import entries_of
from ctxboxd.sandbox.lasting_tmp import clear_mount_points
from ctxboxd.sandbox.plan import Plan, PrivateHome, Scratch
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import parents, real_path, stamp, within_any, write_atomically
from ctxboxd.support.safe_path import UNREACHABLE

# bubblewrap takes 9,000 arguments, and slows down with the square of the number of mounts.
_MAX_MOUNTS = 2000
# An empty folder, which is made read-only once all that goes below it is in place.
_EMPTY = ["--tmpfs"]
# The words that come before each destination. A later entry replaces an earlier one, so the strictest come last.
Mounts = dict[str, list[str]]


def mount_arguments(plan: Plan, scratch: Scratch, masks: str, has_landlock: bool) -> list[str]:
    """`masks` is the folder for the empty file and folders that are mounted over hidden paths."""
    _make_masks(masks)
    mounts: Mounts = {"/tmp": ["--bind", plan.tmp or scratch.own_tmp]}
    if plan.tmp:
        # Another job could turn any folder on the way to a mount into a link, unless that is a mount too.
        clear_mount_points(plan)
        mounts |= dict.fromkeys(plan.tmp_holders, _EMPTY)
    mounts |= {path: ["--ro-bind-try", path] for path in plan.shared_tmp}
    mounts |= {path: ["--dev-bind-try", path] for path in plan.devices}
    for path in (path for path in plan.home.closed if _is_mounted(plan, path)):
        mounts[path] = _EMPTY if os.path.isdir(path) else ["--ro-bind", f"{masks}/file"]
    mounts |= {path: ["--dir"] for path in plan.home.shared}
    mounts |= {path: ["--ro-bind-try", path] for path in plan.home.shown}
    mounts |= {path: ["--symlink", target] for path, target in plan.home.links}
    mounts |= _private_home(plan.private_home) if plan.private_home else {}
    mounts |= {path: ["--bind", path] for path in (*plan.writable, *plan.pinned(), scratch.tmp)}
    mounts |= {path: ["--bind", own] for path, own in plan.swapped}
    rebuilt = rebuilt_folders(plan, has_landlock)
    for path, _ in (entry for folder in rebuilt for entry in entries_of(folder, stamp(folder))):
        with logging_failure("reading a symlink for the sandbox", errnos=(*UNREACHABLE, errno.EINVAL)):
            mounts.setdefault(path, _copy_of(path))
    mounts |= dict.fromkeys([*rebuilt, *(path for path in plan.private if _is_in_view(plan, path))], _EMPTY)
    mounts |= {path: ["--ro-bind", path] for path in (*dict(plan.read_only), *scratch.readable)}
    stand_ins = stand_in_files(plan, scratch)
    for item in plan.hidden:
        mask = f"{masks}/{'empty' if item.looks_empty else 'folder' if item.is_dir else 'file'}"
        if item.stand_in is not None:
            write_atomically(mask := stand_ins[item.path], os.fsencode(item.stand_in))
        if _is_in_view(plan, item.path):
            mounts[item.path] = ["--ro-bind", mask]
    for point in plan.private_home.points if plan.private_home else ():
        if point.kind == "link":
            mounts.pop(point.path, None)  # The private folder has it already.
        else:
            mounts.setdefault(point.path, _EMPTY)
    if len(mounts) > _MAX_MOUNTS:
        raise Refusal(
            f"The rules protect {len(mounts):,} separate paths, and bubblewrap can take {_MAX_MOUNTS:,}. "
            "Deny their folder instead, as in Read(./scans/**)."
        )
    # A mount covers what was below it, so parents go first.
    arguments = [word for path in sorted(mounts) for word in (*mounts[path], path)]
    return arguments + [word for path in mounts if mounts[path] == _EMPTY for word in ("--remount-ro", path)]


def _copy_of(path: str) -> list[str]:
    return ["--symlink", os.readlink(path)] if os.path.islink(path) else ["--ro-bind-try", path]


def _private_home(private: PrivateHome) -> Mounts:
    mounts = {path: ["--ro-bind-try", path] for path in private.users if real_path(path) == path}
    mounts |= {path: ["--bind", private.stored_at(path)] for path in private.own}
    return mounts | {path: _copy_of(private.saved_in + path) for path in private.saved}


def stand_in_files(plan: Plan, scratch: Scratch) -> dict[str, str]:
    """Maps each hidden file that has a stand-in to the file that is mounted in its place."""
    paths = (item.path for item in plan.hidden if item.stand_in is not None)
    return {path: f"{scratch.root}/stand-in-{number}" for number, path in enumerate(paths)}


def _hidden_outside(plan: Plan) -> set[str]:
    return {item.path for item in plan.hidden if not item.inode and _is_in_view(plan, item.path)}


def hidden_by_rule(plan: Plan) -> set[str]:
    """Returns the hidden paths that Landlock can close too.

    The mount that masks a file comes off when the file is replaced, as a refreshed login is, so it isn't enough.
    Landlock can't help below /tmp or a private HOME, because all that is there inherits the job's rights to those.
    """
    covered = ["/tmp", "/dev", *plan.home.closed, *([plan.private_home.home] if plan.private_home else [])]
    return {path for path in _hidden_outside(plan) if not within_any(path, covered)}


def rebuilt_folders(plan: Plan, has_landlock: bool) -> list[str]:
    """Returns the user's folders that are made anew on a tmpfs, from a mount for each entry.

    That keeps a mask on where Landlock doesn't, and makes room for a mount at a path that the user lacks.
    """
    private = plan.private_home
    masked = _hidden_outside(plan) - (hidden_by_rule(plan) if has_landlock else set())
    absent = (path for path in (*dict(plan.swapped), *(private.saved if private else ())) if not os.path.lexists(path))
    folders = {*map(os.path.dirname, masked), *(next(filter(os.path.isdir, parents(path))) for path in absent)}
    folders -= {"/tmp", *(private.own if private else ())}
    return sorted(folder for folder in folders if not plan.home.closes(folder))


def _is_mounted(plan: Plan, path: str) -> bool:
    """Whether the path lies outside the job's own /tmp and /dev, or in a part of the host's that is mounted there."""
    return not within_any(path, ["/tmp", "/dev"]) or within_any(path, [*plan.shared_tmp, *plan.writable])


def _is_in_view(plan: Plan, path: str) -> bool:
    return _is_mounted(plan, path) and not plan.home.closes(path)


def _make_masks(folder: str) -> None:
    """Makes what is mounted over hidden paths. Opening them must fail: an empty file would pass for the real one."""
    os.makedirs(f"{folder}/folder", mode=0, exist_ok=True)
    os.makedirs(f"{folder}/empty", mode=0o555, exist_ok=True)
    with suppress(FileExistsError):
        os.close(os.open(f"{folder}/file", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0))
