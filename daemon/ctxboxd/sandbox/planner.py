"""Turns a workspace and what the user allows into a plan, looking at the disk as it is now."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from ctxboxd.errors import Refusal
from ctxboxd.files import all_but, expand_home, is_within, outermost, within_any
from ctxboxd.project.workspace import Workspace
from ctxboxd.sandbox.plan import Hidden, Plan
from ctxboxd.sandbox.protected import protected_paths

_TMP_ENTRY = re.compile(r"""(?<![\w.])/tmp/[^/\s"'`;:,|&<>()\\\0]{1,255}""")


class Access(Struct, frozen=True, kw_only=True):
    """What the settings allow a job."""

    # From `writable_roots`.
    roots: tuple[str, ...] = ()
    network: Literal["deny", "allow", "proxy"] = "deny"
    local_ports: tuple[int, ...] = ()
    # Real paths, as they exist now.
    hidden: tuple[str, ...] = ()
    uneditable: tuple[str, ...] = ()
    # Named by an Edit rule, but not there: their appearance can only be reported.
    absent_uneditable: tuple[str, ...] = ()


def writable_roots(workspace: Workspace, write: Iterable[str], home: str) -> list[str]:
    roots = [workspace.root] if workspace.writable else []
    if workspace.writable and workspace.git and not is_within(workspace.git.common_dir, workspace.root):
        roots.append(workspace.git.common_dir)
    named = [os.path.normpath(os.path.join(workspace.root, expand_home(path, home))) for path in write]
    for path in named:
        real = os.path.realpath(path)
        holders = [root for root in (*roots, *named) if root != path and is_within(path, root)]
        if holders and not within_any(real, map(os.path.realpath, holders)):
            raise Refusal(
                f"sandbox.write names {path}, which is a link to {real} that a script could repoint. "
                "List the real path instead."
            )
        if os.path.exists(real):
            roots.append(real)
    return roots


def tmp_entries(paths: Iterable[str], texts: Iterable[str] = ()) -> tuple[str, ...]:
    """The entries of /tmp that hold one of `paths`, or that one of `texts` names."""
    entries = {"/".join(path.split("/")[:3]) for path in paths if path.startswith("/tmp/")}
    entries.update(entry for text in texts if "/tmp/" in text for entry in _TMP_ENTRY.findall(text)[:200])
    present = {entry for entry in entries if os.path.exists(entry) and os.path.basename(entry).strip(".")}
    # Mounting a link would show its target under a name that no mask covers.
    return tuple(sorted(entry for entry in present if not os.path.islink(entry)))


def protected_in(workspace: Workspace, writable: Iterable[str], home: str) -> tuple[str, ...]:
    paths = protected_paths(workspace.root, workspace.git, home) if workspace.writable else []
    paths += [os.path.realpath(path) for path in paths if os.path.lexists(path)]
    writable = tuple(writable)
    return outermost(path for path in paths if within_any(path, writable) and path not in writable)


def make_plan(
    workspace: Workspace,
    access: Access,
    home: str,
    *,
    private: tuple[str, ...],
    own_writable: list[str],
    shared_tmp: tuple[str, ...],
) -> Plan:
    """`private` is ctxbox's own folders, and `own_writable` this project's share of them."""
    for root in (workspace.root, *access.roots):
        if within_any(root, private):
            raise Refusal(
                f"{root} is inside ctxbox's own data, which scripts may not touch. Use another folder."
            )
    for path in access.hidden:
        if is_within(workspace.root, path):
            raise Refusal(
                f"A Read rule or sandbox.hide covers {path}, and no script can run without it. Narrow it."
            )
    hidden = all_but(outermost(access.hidden), private)
    roots = [root for root in access.roots if not within_any(root, (*hidden, *access.uneditable))]
    uneditable = [path for path in access.uneditable if within_any(path, roots)]
    protected = protected_in(workspace, roots, home)
    present = [path for path in protected if os.path.exists(path) and os.path.realpath(path) == path]
    locked = [path for path in outermost([*present, *uneditable]) if not within_any(path, hidden)]
    return Plan(
        writable=(*outermost(roots), *own_writable),
        protected=(*protected, *(path for path in access.absent_uneditable if within_any(path, roots))),
        read_only=tuple((path, status.st_ino) for path, status in _statuses(locked)),
        hidden=tuple(
            Hidden(path, stat.S_ISDIR(status.st_mode), status.st_ino) for path, status in _statuses(hidden)
        ),
        private=private,
        shared_tmp=shared_tmp,
        network=access.network,
        local_ports=access.local_ports,
        denies_edits=bool(uneditable),
    )


def _statuses(paths: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    for path in paths:
        with suppress(FileNotFoundError):
            yield path, os.stat(path)
