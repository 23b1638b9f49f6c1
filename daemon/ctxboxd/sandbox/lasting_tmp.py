"""A /tmp that outlasts one sandbox: a checkout's, for its runs, or a conversation's. Call these from a thread.

Other jobs may be writing such a folder, so it is reached only through SafePath. For the same reason, a file of the
host's /tmp that a script names is copied in. To mount it, bubblewrap would create a file wherever a planted link leads.
"""

import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.sandbox.plan import Plan, entries_of_tmp
from ctxboxd.support import disk, survey
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import within_any
from ctxboxd.support.safe_path import NOT_THERE, UNREACHABLE, FileState, SafePath, state_of, tree_of

MAX_COPIED_BYTES, MAX_COPIED_FILES = 64 << 20, 2000
_MAX_NAMED, _MAX_REMEMBERED = 200, 20_000
_NAME = r"""[^/\s"'`;:,|&<>()\\\0*?$]{1,255}"""
_TMP_PATH = re.compile(rf"(?<![\w.])/tmp(?:/{_NAME})+")
_TMP_ITSELF = re.compile(r"(?<![\w.])/tmp/?(?![\w./-])")
# The version of the host's file that each copy was made from, so that a copy which a script removes stays removed.
_copied: dict[str, FileState] = {}


def wants_files(script: str) -> bool:
    """Whether a script names /tmp itself, or anything in it but the host's folders, such as a project there."""
    if "/tmp" not in script:
        return False
    entries = entries_of_tmp(_TMP_PATH.findall(script)[:_MAX_NAMED])
    return not all(map(os.path.isdir, entries)) or bool(_TMP_ITSELF.search(script))


def paths_named_in(script: str, cwd: str) -> list[str]:
    """Returns the paths below /tmp that a script seems to use."""
    paths = _TMP_PATH.findall(script) if "/tmp/" in script else []
    if cwd == "/tmp" or _TMP_ITSELF.search(script):
        paths += (f"/tmp/{word}" for word in re.findall(rf"(?<!\S)(?:\./)?({_NAME})", script))
    if cwd.startswith("/tmp/"):
        paths.append(cwd)
    named = (os.path.normpath(path) for path in islice(dict.fromkeys(paths), _MAX_NAMED))
    return [path for path in named if path.startswith("/tmp/")]


def make_usable(folder: str) -> None:
    """Makes the folder if it is missing, and undoes a script's `chmod`, which would hold for all later ones."""
    survey.note_status(folder)
    disk.make_folders(os.path.dirname(folder))
    with SafePath(folder) as entry, suppress(FileExistsError):
        if (state := entry.state()) is None:
            forget_copies(folder)
            os.mkdir(entry.name, 0o700, dir_fd=entry.folder)
        elif stat.S_ISDIR(state.mode) and state.mode & 0o700 != 0o700:
            entry.chmod(0o700)


def forget_copies(removed: str) -> None:
    """Has the host's files copied anew at and below a path that wasn't removed by a script."""
    for stored in list(_copied):
        if within_any(stored, [removed]):
            _copied.pop(stored, None)


def remove_hidden_copies(plan: Plan, folder: str) -> None:
    """Removes what was copied from the host's /tmp before a rule came to hide it."""
    hidden = (item.path for item in plan.hidden if item.path.startswith("/tmp/"))
    for top in (path for path in hidden if not within_any(path, plan.writable)):
        files = [top + suffix for suffix, state in tree_of(_stored_at(top, folder)) if stat.S_ISREG(state.mode)]
        for path in files:
            # A file that the host never had is a job's own.
            if _copied.pop(stored := _stored_at(path, folder), None) or os.path.lexists(path):
                with logging_failure("removing a copy of a hidden file", errnos=UNREACHABLE), SafePath(stored) as copy:
                    copy.remove()


def for_run(plan: Plan, folder: str, named: Iterable[str], gate: Callable[[], ReadGate]) -> Plan:
    """Returns the plan with `folder` as its /tmp, and with the `named` entries of the host's in view.

    If one of them could be mounted only at a risk, the run gets a new, empty /tmp instead.
    """
    make_usable(folder)
    mounted, is_safe = [], True
    for entry in (entry for entry in named if entry not in plan.shared_tmp):
        survey.expire_at(0)
        if (theirs := state_of(entry)) is None:
            continue
        if stat.S_ISREG(theirs.mode) and theirs.size <= MAX_COPIED_BYTES:
            _copy_if_newer(entry, theirs, folder, gate)
        elif not _is_in_use(_stored_at(entry, folder)):
            mounted.append(entry)
            is_safe &= stat.S_ISDIR(theirs.mode) and not any(within_any(path, [entry]) for path in plan.closed())
    plan = replace(plan, shared_tmp=tuple(sorted({*plan.shared_tmp, *mounted})))
    return replace(plan, tmp=folder) if is_safe else plan


def copy_in(paths: Iterable[str], plan: Plan, gate: Callable[[], ReadGate]) -> dict[str, bool]:
    """Brings a running sandbox's /tmp up to date with these paths of the host's.

    Returns True for each folder that is a copy from now on, and False for each path that is too large.
    """
    notable: dict[str, bool] = {}
    for path in (path for path in paths if not within_any(path, [*plan.shared_tmp, *plan.closed()])):
        with logging_failure("copying a file of /tmp", errnos=UNREACHABLE):
            if os.path.isdir(os.path.dirname(path)):
                with SafePath(_stored_at(path, plan.tmp), create_folders=True):
                    pass
            tree = dict(islice(tree_of(path), MAX_COPIED_FILES + 1))
            if len(tree) > MAX_COPIED_FILES or sum(state.size for state in tree.values()) > MAX_COPIED_BYTES:
                notable |= {} if _is_in_use(_stored_at(path, plan.tmp)) else {path: False}
                continue
            is_new = state_of(_stored_at(path, plan.tmp)) is None
            copies = [_copy_if_newer(path + suffix, state, plan.tmp, gate) for suffix, state in tree.items()]
            if is_new and any(copies[1:]):
                notable[path] = True
    return notable


def copy_files_in(paths: Iterable[str], plan: Plan, gate: Callable[[], ReadGate]) -> None:
    """Like `copy_in`, for a sandbox that can have only files of its own in /tmp, and sees the host's other entries."""
    files = (path for path in paths if os.path.dirname(path) == "/tmp" and os.path.isfile(path))
    copy_in((path for path in files if not within_any(path, plan.writable)), plan, gate)


def clear_mount_points(plan: Plan) -> None:
    """Renames whatever a script has left where a mount of another kind must go."""
    for entry in {*plan.shared_tmp, *plan.tmp_holders}:
        with logging_failure("clearing a mount point", errnos=NOT_THERE), SafePath(_stored_at(entry, plan.tmp)) as ours:
            if not (state := ours.state()):
                continue
            is_folder = stat.S_ISDIR(state.mode)
            if is_folder != os.path.isdir(entry) or not (is_folder or stat.S_ISREG(state.mode)):
                aside = f"{ours.name}.{os.urandom(2).hex()}"
                os.rename(ours.name, aside, src_dir_fd=ours.folder, dst_dir_fd=ours.folder)


def _stored_at(path: str, folder: str) -> str:
    return folder + path.removeprefix("/tmp")


def _is_in_use(stored: str) -> bool:
    """Whether a script has put something there. An empty folder may be only an earlier mount point."""
    with logging_failure("looking into a lasting /tmp", errnos=UNREACHABLE), SafePath(stored) as ours:
        state = ours.state()
        return state is not None and (not stat.S_ISDIR(state.mode) or bool(ours.names()))
    return False


def _copy_if_newer(path: str, theirs: FileState, folder: str, gate: Callable[[], ReadGate]) -> bool:
    """Copies one file, or makes one folder. What the rules hide is left out."""
    if _copied.get(stored := _stored_at(path, folder)) == theirs:
        return False
    with logging_failure("copying a file of /tmp", (Refusal,), UNREACHABLE), SafePath(stored, True) as ours:
        present = ours.state()
        if stat.S_ISDIR(theirs.mode) and not present:
            os.mkdir(ours.name, dir_fd=ours.folder)
        elif not stat.S_ISREG(theirs.mode) or (present and not _is_older_file(present, theirs)):
            return False
        else:
            # A new file takes the name, since the old one may be a hard link.
            if present:
                ours.remove()
            with (
                gate().open(path) as source,
                ours.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, theirs.mode & 0o777) as copy,
            ):
                shutil.copyfileobj(source, copy)
                copy.flush()
                os.utime(copy.fileno(), ns=(theirs.modified, theirs.modified))
        if len(_copied) > _MAX_REMEMBERED:
            _copied.clear()
        _copied[stored] = theirs
        return True
    return False


def _is_older_file(ours: FileState, theirs: FileState) -> bool:
    return stat.S_ISREG(ours.mode) and ours.modified < theirs.modified
