"""Turns a workspace and what the user allows into a plan, looking at the disk as it is now."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ctxboxd.git.ignore import IgnoredPaths
from ctxboxd.git.repository import find_checkout
from ctxboxd.project import Caller, Workspace
from ctxboxd.sandbox.plan import Hidden, Plan, Protected, entries_of_tmp
from ctxboxd.support import disk
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import all_but, expand_home, is_within, link_chain, outermost, parents, real_path, within_any

_TMP_ENTRY = re.compile(r"""(?<![\w.])/tmp/[^/\s"'`;:,|&<>()\\\0]{1,255}""")


def absolute_paths(entries: Iterable[str], workspace: Workspace, home: str) -> list[str]:
    """Returns the entries of a setting such as sandbox.read as absolute paths. Links aren't resolved."""
    return [os.path.normpath(os.path.join(workspace.root, expand_home(entry, home))) for entry in entries]


def writable_roots(workspace: Workspace, named: list[str]) -> list[str]:
    """Returns the real folders that a job may write: the workspace, its git folder, and those `named` in settings."""
    roots = workspace.writable_folders
    if workspace.writable and workspace.git and not is_within(workspace.git.common_dir, workspace.root):
        roots.append(workspace.git.common_dir)
    for path in named:
        real = real_path(path)
        writable_parents = [root for root in (*roots, *named) if root != path and is_within(path, root)]
        if writable_parents and not within_any(real, map(real_path, writable_parents)):
            raise Refusal(
                f"sandbox.write names {path}, which is a link to {real} that a script could repoint. "
                "List the real path instead."
            )
        if disk.exists(real):
            roots.append(real)
    return roots


def real_paths_of(paths: Iterable[str], writable: Sequence[str], setting: str) -> list[str]:
    """Returns the real paths of those entries of a setting that exist. A script must not be able to redirect one."""
    found = []
    for path in filter(disk.exists, paths):
        steps = (step for link in link_chain(path) for step in (link, *parents(link)))
        links = filter(disk.is_link, steps)
        if link := next((link for link in links if within_any(real_path(os.path.dirname(link)), writable)), None):
            raise Refusal(
                f"{setting} names {path}, which leads through the link {link} that a script could have made. "
                "Remove the link, or take the entry back: see `ctxbox allow --list`."
            )
        found.append(real_path(path))
    return found


def gpu_devices() -> tuple[str, ...]:
    """Returns the files through which Linux offers a GPU for computing. Those that drive a screen are left out."""
    patterns = ("nvidia*", "dri/renderD*", "kfd", "dxg", "accel")
    return tuple(sorted(path for pattern in patterns for path in disk.glob(f"/dev/{pattern}")))


def tmp_entries(paths: Iterable[str], texts: Iterable[str] = ()) -> tuple[str, ...]:
    """Returns the entries of /tmp that hold one of `paths`, or that one of `texts` names."""
    entries = entries_of_tmp(paths)
    entries.update(entry for text in texts if "/tmp/" in text for entry in _TMP_ENTRY.findall(text)[:200])
    present = {entry for entry in entries if disk.exists(entry) and os.path.basename(entry).strip(".")}
    # Mounting a link would show its target under a name that isn't hidden.
    return tuple(sorted(entry for entry in present if not disk.is_link(entry)))


def showing(plan: Plan, paths: Iterable[str]) -> Plan:
    """Returns the plan with those entries of the host's /tmp in view that hold the paths."""
    return replace(plan, shared_tmp=tuple(sorted({*plan.shared_tmp, *tmp_entries(paths)})))


def make_plan(
    workspace: Workspace,
    find_protected: Callable[[list[str]], Protected],
    *,
    roots: list[str],
    hidden: list[str],
    stand_ins: dict[str, str],
    uneditable: list[str],
    absent_uneditable: list[str],
    private: tuple[str, ...],
    own_writable: list[str],
) -> Plan:
    """Returns a plan's rules for files. `roots` come from `writable_roots`, and the other paths are real.

    An Edit rule names `absent_uneditable`, but they aren't there, so no mount can lock them.
    `private` is ctxbox's own folders, and `own_writable` this project's share of them.
    """
    for root in (workspace.root, *roots):
        if within_any(root, private):
            raise Refusal(f"{root} is inside ctxbox's own data, which scripts may not touch. Use another folder.")
    for path in hidden:
        if is_within(workspace.root, path):
            raise Refusal(f"A Read rule or sandbox.hide covers {path}, and no script can run without it. Narrow it.")
    hidden = all_but(outermost(hidden), private)
    roots = [root for root in roots if not within_any(root, (*hidden, *uneditable))]
    uneditable = [path for path in uneditable if within_any(path, roots)]
    protected, git_configs, programs = find_protected(roots)
    absent = [path for path in absent_uneditable if within_any(path, roots)]
    present = [path for path in protected if disk.exists(path) and real_path(path) == path]
    locked = [path for path in outermost([*present, *uneditable]) if not within_any(path, hidden)]
    return Plan(
        writable=(*outermost(roots), *own_writable),
        protected=(*protected, *absent),
        git_configs=git_configs,
        programs=programs,
        read_only=tuple((path, inode) for path in locked if (inode := _inode_if_there(path)) is not None),
        hidden=tuple(
            Hidden(path, disk.is_dir(path), inode, stand_ins.get(path))
            for path in hidden
            if (inode := _inode_if_there(path, _can_be_uncovered(path, roots))) is not None
        ),
        private=private,
        denies_edits=bool(uneditable),
        uneditable=(*uneditable, *absent),
    )


def with_empty_folders(plan: Plan, workspace: Workspace, caller: Caller, intercepts_writes: bool) -> Plan:
    """Shows the workspace's hidden folders as empty, unless git would then take files in them for deleted.

    Where writes are intercepted, the workspace's own repository is shown an index that skips those files.
    """

    def may_look_empty(folder: str) -> bool:
        if (checkout := find_checkout(os.path.dirname(folder))) is None:
            return True
        if not workspace.git or checkout != find_checkout(workspace.root):
            return False
        if intercepts_writes:
            return True
        tracked = IgnoredPaths(workspace.root, workspace.git, caller.home, caller.env).tracked
        return not any(path.startswith(f"{folder}/") for path in tracked)

    hidden = (
        replace(item, looks_empty=may_look_empty(item.path))
        if item.is_dir and item.inode and is_within(item.path, workspace.root)
        else item
        for item in plan.hidden
    )
    return replace(plan, hidden=tuple(hidden))


def _can_be_uncovered(hidden: str, roots: list[str]) -> bool:
    """Whether only a mount on the path itself can hide it. Such a mount comes off if the file is replaced."""
    return within_any(hidden, roots) or os.path.dirname(hidden) == "/"


def _inode_if_there(path: str, is_needed: bool = True) -> int | None:
    """An inode that isn't needed is given as 0, so that a kept plan outlasts a login file that is often replaced."""
    if not is_needed and disk.exists(path):
        return 0
    # Any other error refuses the run, since what can't be looked at can't be hidden or locked.
    with suppress(FileNotFoundError):
        return disk.status(path).st_ino
    return None
