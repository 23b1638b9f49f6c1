"""What a supervisor must record and protect, from a workspace and its plan. Call these from a thread."""

import os

from ctxboxd.git.layout import find_checkout
from ctxboxd.project.workspace import Workspace
from ctxboxd.protected.locations import protected_in
from ctxboxd.protected.path_rules import Watch
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.backends.seccomp import build_write_filter
from ctxboxd.sandbox.plan import Plan
from ctxboxd.support.files import outermost, within_any


def workspace_watch(workspace: Workspace, home: str, protected: tuple[str, ...] | None = None) -> Watch:
    """The part that holds for anything that writes the workspace, a job or an undo."""
    git, root = workspace.git, workspace.root
    roots = outermost([root, git.common_dir]) if git else (root,)
    essential = [f"{root}/.git"]
    if git:
        essential += [f"{git.common_dir}/config", f"{git.common_dir}/hooks"]
        essential += [f"{git.git_dir}/commondir", f"{git.git_dir}/gitdir"]
    return Watch(
        filter=b"",
        roots=(root, *(other for other in roots if other != root)),
        protected=protected_in(workspace, roots, home) if protected is None else protected,
        git_dirs=(git.common_dir,) if git else (),
        essential=tuple(filter(os.path.lexists, essential)) if git else (),
    )


def job_watch(
    workspace: Workspace, home: str, plan: Plan, backend: Backend, may_record: bool
) -> Watch | None:
    """Gives None for a workspace that jobs can't write."""
    if not within_any(workspace.root, plan.writable):
        return None
    watch = workspace_watch(workspace, home, plan.protected)
    hidden = tuple(item.path for item in plan.hidden if within_any(item.path, plan.writable))
    checkout, git = None, workspace.git
    if git and hidden and (top := find_checkout(workspace.root)):
        checkout = top, f"{git.git_dir}/index", f"{git.common_dir}/info/exclude"
    is_recorded = may_record and backend.records_writes
    return watch._replace(
        filter=build_write_filter(
            os.uname().machine,
            with_plain_reads=bool(checkout),
            with_times=bool(plan.state),
            with_connects=backend.has_namespaces and plan.network != "allow",
        )
        if is_recorded
        else b"",
        writable=(*plan.writable, *dict(plan.swapped)),
        hidden=hidden,
        uneditable=plan.uneditable,
        mounted=(*dict(plan.read_only), *plan.pinned()) if backend.has_namespaces else (),
        locked=tuple(dict(plan.read_only)) if backend.guards_workspace else (),
        checkout=checkout,
        has_builder=backend.has_namespaces,
        shared_tmp=plan.shared_tmp if backend.has_namespaces else ("/tmp",),
        state=tuple(plan.state.zones) if plan.state else (),
        overlays=tuple(each.path for each in plan.state.overlays) if plan.state else (),
    )
