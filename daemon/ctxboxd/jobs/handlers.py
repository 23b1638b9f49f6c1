"""Chooses which syscall handlers are on for a job. Call this from a thread."""

from ctxboxd.config.schema import SandboxSettings
from ctxboxd.git.hidden_files import HiddenFilesSettings
from ctxboxd.git.repository import find_checkout
from ctxboxd.history.recorder import RecorderSettings
from ctxboxd.network.connect_log import ConnectLogSettings
from ctxboxd.network.job_sockets import JobSocketsSettings
from ctxboxd.network.namespace import OpenSockets
from ctxboxd.project import Workspace
from ctxboxd.protected.path_rules import WorkspacePaths
from ctxboxd.protected.protected_writes import ProtectedWritesSettings
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.backends.landlock_emulation import LandlockEmulationSettings
from ctxboxd.sandbox.backends.landlock_metadata import LandlockMetadataSettings
from ctxboxd.sandbox.backends.landlock_terminals import LandlockTerminalsSettings
from ctxboxd.sandbox.backends.landlock_tmp import LandlockTmpSettings
from ctxboxd.sandbox.denied_writes import DeniedWritesSettings
from ctxboxd.sandbox.plan import Plan
from ctxboxd.supervisor.handler import HandlerSettings, Interception
from ctxboxd.support.files import within_any

# The launcher imports these modules. A supervisor understands only messages whose types it has loaded.
SUPERVISOR_MODULES = [
    kind.__module__
    for kind in (
        ConnectLogSettings,
        DeniedWritesSettings,
        HiddenFilesSettings,
        ProtectedWritesSettings,
        RecorderSettings,
        JobSocketsSettings,
        LandlockEmulationSettings,
        LandlockMetadataSettings,
        LandlockTerminalsSettings,
        LandlockTmpSettings,
        OpenSockets,
    )
]


def may_intercept_writes(settings: SandboxSettings, backend: Backend) -> bool:
    return backend.can_intercept and settings.changes != "compare"


def choose_handlers(
    settings: SandboxSettings, backend: Backend, plan: Plan, workspace: Workspace, paths: WorkspacePaths | None
) -> Interception:
    """Returns the job's handlers, in the order in which they are asked. `paths` is None for a read-only workspace."""
    handlers: list[HandlerSettings] = []
    intercepts_writes = paths is not None and may_intercept_writes(settings, backend)
    if backend.makes_connections or backend.supervises_tcp or intercepts_writes:
        handlers.append(ConnectLogSettings())
    if paths is None or not intercepts_writes:
        return backend.interception(plan, handlers)

    handlers.append(
        DeniedWritesSettings(
            writable=(*paths.writable, *dict(plan.swapped)),
            hidden=paths.hidden,
            uneditable=paths.uneditable,
            read_only_tmp=plan.shared_tmp if backend.has_namespaces else ("/tmp",),
            has_files_in_tmp=plan.has_files_in_tmp,
            closed=plan.home.closed,
            private_home=plan.private_home.home if plan.private_home else "",
            not_private=plan.private_home.not_private if plan.private_home else (),
        )
    )
    if paths.hidden and (git := workspace.git) and (top := find_checkout(workspace.root)):
        index, exclude = f"{git.git_dir}/index", f"{git.common_dir}/info/exclude"
        handlers.append(HiddenFilesSettings(top, index, exclude, paths.hidden))
    handlers.append(ProtectedWritesSettings(paths))
    # A protected file can be a symlink to one outside the workspace.
    written = (*paths.roots, *(path for path in paths.protected if not within_any(path, paths.roots)))
    if settings.changes != "off":
        handlers.append(RecorderSettings(written, paths.hidden))
    return backend.interception(plan, handlers, written)
