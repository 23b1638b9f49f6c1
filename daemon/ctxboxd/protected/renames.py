"""A job's renames. One can move a whole tree, so each path in that is looked at."""

import errno
import stat
from itertools import islice

from ctxboxd.history.change_log import ChangeLog
from ctxboxd.protected.path_rules import Zones
from ctxboxd.protected.protected_writes import Gatekeeper
from ctxboxd.support.safe_path import BULK, FileState, state_of, tree_of

_NO_REPLACE, _EXCHANGE = 1, 2
LINK_OBJECTION = "a link there could lead to anything"
Tree = list[tuple[str, FileState]]


def rename(zones: Zones, ledger: ChangeLog, gate: Gatekeeper, old: str, new: str, flags: int) -> int | None:
    """Gives the call's result, or None to let the kernel make it."""
    if not flags and _is_plain(zones, old, new) and (file := state_of(old)) and stat.S_ISREG(file.mode):
        _note_leaving(zones, ledger, old, [("", file)])
        ledger.replacing(new, file)
        return None
    can_arrive = not flags or (flags == _NO_REPLACE and not state_of(new))
    if old != new and can_arrive and gate.rename_refused_draft(old, new):
        return 0
    return _rename_tree(zones, ledger, gate, old, new, flags)


def _is_plain(zones: Zones, old: str, new: str) -> bool:
    """Most renames are saves through a temporary file in the same folder."""
    is_in_place = old != new and old.rpartition("/")[0] == new.rpartition("/")[0]
    return is_in_place and zones.is_plainly_ordinary(old) and zones.is_plainly_ordinary(new)


def _rename_tree(
    zones: Zones, ledger: ChangeLog, gate: Gatekeeper, old: str, new: str, flags: int
) -> int | None:
    is_inside = zones.is_watched(old) and zones.is_watched(new)
    is_gated = zones.is_protected(old) or zones.is_protected(new) or old in zones.mounted
    if not (tree := list(tree_of(old))) or old == new or (flags & _NO_REPLACE and state_of(new)):
        return (-errno.ENOENT if not tree else 0 if old == new else -errno.EEXIST) if is_gated else None
    moves = [(old, new, tree), *([(new, old, list(tree_of(new)))] if flags & _EXCHANGE else [])]
    if not moves[-1][2]:
        return -errno.ENOENT
    for source, target, moved in moves:
        for ending, state in moved:
            if stat.S_ISLNK(state.mode) and not zones.may_be_link(target + ending, state.detail):
                raise gate.refuse(target + ending, LINK_OBJECTION)
            is_gated = is_gated or zones.is_protected(source + ending) or zones.is_protected(target + ending)
    if is_gated and (not is_inside or flags & ~_NO_REPLACE):
        return -errno.EINVAL if is_inside else -errno.EXDEV  # On this error, tools copy instead.
    if not flags & _EXCHANGE and len(tree) > 1 and next(islice(tree_of(new), 1, None), None):
        return -errno.ENOTEMPTY
    # In an exchange, each tree arrives where the other was, so both must be noted first.
    for source, _, moved in moves:
        _note_leaving(zones, ledger, source, moved)
    for _, target, moved in moves:
        if zones.is_watched(target):
            ledger.replacing(target, moved[0][1], is_going=not is_gated and not flags & _EXCHANGE)
            for ending, _ in moved[1:]:
                ledger.arriving(target + ending)
    # The kernel won't rename from one mount to another, and a folder that holds a locked file is a mount.
    is_across = is_inside and not flags & ~_NO_REPLACE and zones.mount_of(old) != zones.mount_of(new)
    if not is_gated and not is_across:
        return None
    gate.rename(old, new, tree)
    return 0


def _note_leaving(zones: Zones, ledger: ChangeLog, old: str, tree: Tree) -> None:
    for ending, _ in tree if zones.is_watched(old) else ():
        if not zones.is_hidden(old + ending):
            # A file that is only moved could be written later, so a hard link is not a safe copy of it.
            ledger.replacing(old + ending, None, is_going=bool(BULK.search(old + ending)))
