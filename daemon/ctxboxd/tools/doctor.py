"""doctor: tries each part for real, and names the fix for each problem."""

import os
import time
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from ctxbox import __version__
from ctxbox.system import SIMULATED
from ctxboxd.cli.service import service_files
from ctxboxd.config.approvals import active_preapprovals
from ctxboxd.config.scope import Scope
from ctxboxd.editors import installer
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.events import EditorInstance
from ctxboxd.editors.shell_call import is_stand_in, shell_behind
from ctxboxd.history.report import NO_COPY_REASONS, hidden_by, names_of
from ctxboxd.history.steps import Change
from ctxboxd.jobs.file_plan import objection_to_private_home
from ctxboxd.jobs.prepare import Preparer, Request
from ctxboxd.languages.all_languages import LANGUAGES, SHELL
from ctxboxd.languages.language import Language
from ctxboxd.project import Caller
from ctxboxd.sandbox.backends.all_backends import NATIVE
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.support.checks import Check, format_checks
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within, read_text_or_empty, real_path
from ctxboxd.support.installation import PACKAGE_PARENT, was_upgraded
from ctxboxd.support.text import printable
from ctxboxd.tools.operation import Call, Params, Reply, Services, operation

if TYPE_CHECKING:
    from ctxboxd.index.knowledge_base import KnowledgeBase
    from ctxboxd.index.sources import Permission


class DoctorParams(Params, kw_only=True):
    runtimes: bool = True


class DoctorReply(Reply, kw_only=True):
    checks: list[Check]
    backend: str | None
    # Why single hosts can't be opened here, if a sandbox is used and they can't.
    no_host_filter: str


def _job_checks(preparer: Preparer, scope: Scope, with_runtimes: bool) -> tuple[list[Check], Backend | None]:
    """Returns the checks of all that a job needs, and the backend that it would get, or None if it is refused."""
    checks = []
    preparer.forget()
    for name in NATIVE:
        trial = preparer.backends.trial(name, scope.caller.search_path, scope.workspace.writable_folders, afresh=True)
        checks.append(Check(name, "warn", trial) if isinstance(trial, str) else Check(name, "ok", "trial run passed"))
    try:
        backend = preparer.backend_for(scope)
        preparer.check_unprompted(scope, backend)
        if scope.settings.language(SHELL.name).enabled:
            setup = preparer.prepare(Request(scope, SHELL, ""))
            backend.check(setup.plan, setup.interception)
    except Refusal as refusal:
        return [*checks, Check("sandbox", "fail", str(refusal))], None
    gaps = backend.gaps()
    checks.append(Check("sandbox", "warn" if gaps else "ok", "\n".join([f"using {backend.name}", *gaps])))
    checks.append(_changes_check(backend, scope.settings.sandbox.changes))
    if backend.confines:
        checks.append(_home_check(scope, backend))
    if with_runtimes:
        checks += (_runtime_check(preparer, scope, language) for language in LANGUAGES)
    return checks, backend


def _changes_check(backend: Backend, wanted: str) -> Check:
    if wanted == "record" and backend.can_intercept:
        return Check("changes", "ok", "each job's writes are recorded, and can be undone")
    if wanted == "off":
        return Check("changes", "warn", 'not reported, and can\'t be undone (sandbox.changes = "off")')
    why = (
        'sandbox.changes = "compare"' if wanted == "compare" else backend.interception_obstacle or "no sandbox is used"
    )
    gaps = "A job can be undone, but checkpoints can't tell its writes from yours."
    return Check("changes", "ok", f"files are compared at checkpoints around each job, as {why}\n{gaps}")


def _history_check(services: Services, scope: Scope) -> Check:
    """Says whether the editors' own steps can be undone here, and names what the checkpoint leaves out."""
    if not scope.workspace.writable:
        return Check("history", "warn", "none is kept for your home folder, so nothing can be undone; open a project")
    if not scope.settings.hooks.history:
        return Check("history", "warn", "what an editor's own tools change can't be undone (hooks.history = false)")
    lines = ["what an editor's own tools change can be undone"]
    scope = services.scopes.of_whole_checkout(scope)
    if (checkout := services.history.watched(scope)) is None:
        return Check("history", "ok", lines[0])
    if checkout.problem:
        return Check("history", "warn", f"the last checkpoint failed: {checkout.problem}")
    if (coverage := checkout.coverage()) is None:
        return Check("history", "ok", f"{lines[0]}\nthe first checkpoint is still being made")
    if not coverage.has_events:
        lines.append("this disk reports no changes, so each checkpoint lists every file")
    is_hidden = hidden_by(scope.config.policy)
    by_reason: dict[str, list[Change]] = {}
    for path, no_copy in coverage.left_out:
        by_reason.setdefault(NO_COPY_REASONS[no_copy], []).append(Change(path, None, None, is_hidden=is_hidden(path)))
    for reason, files in by_reason.items():
        lines.append(f"but not {len(files):,} ({names_of(files, scope.workspace.root)}): {reason}")
    return Check("history", "warn" if by_reason else "ok", "\n".join(lines))


def _home_check(scope: Scope, backend: Backend) -> Check:
    is_closed = scope.settings.sandbox.hide_home
    lines = ["closed, apart from the project, toolchains and what you allow"]
    if not is_closed:
        lines = ["jobs can read all of it but the logins that ctxbox knows of (sandbox.hideHome = false)"]
    if objection := objection_to_private_home(scope, backend):
        lines.append(f"A tool that ctxbox doesn't know can't keep its state there, as {objection}.")
    return Check("home", "ok" if is_closed and not objection else "warn", "\n".join(lines))


def _runtime_check(preparer: Preparer, scope: Scope, language: Language) -> Check:
    try:
        runtime = preparer.prepare(Request(scope, language, "")).runtime
    except Refusal as refusal:
        return Check(language.name, "warn", str(refusal))
    return Check(language.name, "ok", f"{runtime.program} with {runtime.kind}" if runtime.loader else runtime.program)


def _config_check(call: Call) -> tuple[Scope, Check]:
    """Returns a scope for the other checks, even if the settings have errors, and the check of the settings."""
    services = call.services
    scope = services.scopes.resolve_despite_problems(call.caller)
    if (config := scope.config).problems:
        # The other checks prepare jobs, which a grant that isn't defined would stop.
        usable = replace(scope, config=replace(config, grants=()))
        return usable, Check("config", "fail", "\n".join(config.problems))
    problems = [*config.policy.warnings, *(rule.message for rule in config.policy.skipped), *config.trust_notes]
    files = ", ".join(dict.fromkeys(rule.file for rule in config.policy.rules))
    rules = f"rules: {len(config.policy.rules)}, from {files or 'nowhere'}"
    summary = f"{services.scopes.paths.config_file}\n{rules}\ngrants: {', '.join(config.grants) or 'none'}"
    return scope, Check("config", "warn" if problems else "ok", "\n".join([summary, *problems]))


def _daemon_checks(services: Services) -> Iterator[Check]:
    yield Check("daemon", "ok", f"ctxbox {__version__}, pid {os.getpid()}, {services.scopes.paths.socket}")
    if was_upgraded():
        yield Check("upgrade", "warn", "ctxbox was upgraded; the new daemon starts when the running jobs end")
    if SIMULATED:
        yield Check("simulation", "warn", f"CTXBOX_SIMULATE makes it act as with {', '.join(SIMULATED)}; unset that")
    if doubt := services.runs.clock.doubt():
        yield Check("clock", "warn", doubt)
    means = "a cgroup" if services.jobs.launcher.cgroups else "a watchdog"
    yield Check("limits", "ok", f"each job's memory and processes are limited by {means}")


def _workspace_check(scope: Scope) -> Check:
    if scope.workspace.writable and is_within(PACKAGE_PARENT, scope.workspace.root):
        advice = "which scripts therefore can't write; for daily use, install it elsewhere"
        return Check("workspace", "warn", f"{scope.workspace.root} holds this installation, {advice}")
    if scope.workspace.writable:
        return Check("workspace", "ok", scope.workspace.root)
    return Check("workspace", "warn", f"{scope.workspace.root} holds your home folder, so it is read-only")


def _editor_check(services: Services, scope: Scope, editor: str, project: str | None) -> Check | None:
    """Returns None if ctxbox isn't installed in the editor, for that project or for the user."""
    paths = services.scopes.paths
    name = f"{editor} --project" if project else editor
    planned = installer.registrations_for(editor, project, scope.caller.env, scope.caller.home)
    if (state := installer.installation_state(planned, paths.data)) == "absent":
        return None
    fired = installer.last_hook_run(paths.data, editor)
    when = f"last fired {time.strftime('%Y-%m-%d %H:%M', time.localtime(fired))}" if fired else "never fired"
    detail = f"{name}: hook {when}"
    if name in active_preapprovals(paths.config_dir, scope.workspace, scope.caller).values():
        detail += ", runs are approved"
    for_shell = installer.shell_registrations_for(editor, project, scope.caller.env, scope.caller.home)
    if for_shell and not is_stand_in(installer.configured_shell(for_shell)):
        detail += f"\nIts own shell is not confined; for that, run `ctxbox install {name} --shell`"
    if state == "outdated":
        fix = f"its settings are not those that this ctxbox writes, and may lack an event; run `ctxbox install {name}`"
        return Check("editors", "warn", f"{detail}\n{fix}")
    written = max(os.path.getmtime(item.file) for item in planned if item.hooks or item.script)
    if not fired or fired <= written:
        detail += f"\nIf it isn't firing: {EDITORS[editor].next_step}"
    return Check("editors", "ok", detail)


def _shell_check(services: Services, scope: Scope, name: str, project: str | None) -> Check | None:
    """Says whether the editor's own shell is confined. Returns None if `--shell` isn't installed."""
    editor, caller, data = EDITORS[name], scope.caller, services.scopes.paths.data
    planned = installer.shell_registrations_for(name, project, caller.env, caller.home)
    if not is_stand_in(stand_in := installer.configured_shell(planned)):
        return None
    installation = f"{name} --project" if project else name
    instance = EditorInstance(caller.env, caller.home, scope.workspace.root, data)
    named = {file: editor.shell_named_in(content) for file, content in editor.settings_files(instance).items()}
    strongest = next(filter(named.get, reversed(named)), "")
    if not os.access(stand_in, os.X_OK) or installer.installation_state(planned, data) != "installed":
        problem = f"{stand_in} is missing or outdated; run `ctxbox install {installation} --shell`"
    elif strongest and not is_stand_in(named[strongest]):
        problem = f"{strongest} names another shell, so in this project the editor's own is not confined"
    elif not (problem := editor.shell_conflict(instance)):
        return Check("shell", "ok", f"{installation}: its own shell ({shell_behind(stand_in)}) runs in the sandbox")
    return Check("shell", "warn", f"{installation}: {problem}")


def _editor_checks(services: Services, scope: Scope) -> list[Check]:
    checks: list[Check] = []
    # In HOME, a project's settings are the very files of the user's.
    projects = [] if scope.workspace.root == real_path(scope.caller.home) else [scope.workspace.root]
    for editor, project in product(EDITORS, (None, *projects)):
        try:
            if check := _editor_check(services, scope, editor, project):
                checks += filter(None, [check, _shell_check(services, scope, editor, project)])
        except (Refusal, OSError) as error:
            checks.append(Check("editors", "warn", str(error)))
    return checks or [Check("editors", "ok", "none; to add one, run `ctxbox install EDITOR`")]


def _service_check(services: Services, caller: Caller) -> Check:
    units = service_files(services.scopes.paths, caller.env, caller.home)
    present = {path: read_text_or_empty(path) for path in units}
    if not any(present.values()):
        return Check("service", "ok", "started on demand; `ctxbox service install` is optional")
    if present != units:
        return Check("service", "warn", "the units are not this installation's; run `ctxbox service install`")
    return Check("service", "ok", ", ".join(units))


def _blocking_checks(call: Call, params: DoctorParams) -> tuple[Scope, list[Check], Backend | None]:
    services = call.services
    scope, config = _config_check(call)
    try:
        job_checks, backend = _job_checks(services.jobs.preparer, scope, params.runtimes)
    except OSError as error:
        problem = f"{error}. Free some space, make it writable, or set CTXBOX_HOME."
        job_checks, backend = [Check("data", "fail", problem)], None
    checks = [
        *_daemon_checks(services),
        config,
        _workspace_check(scope),
        *job_checks,
        _history_check(services, scope),
        *_editor_checks(services, scope),
        _service_check(services, call.caller),
        services.housekeeper.disk_check(scope.data),
    ]
    return scope, checks, backend


async def _index_check(call: Call, scope: Scope) -> Check:
    async def examine(base: "KnowledgeBase", allowed: "Permission") -> Check:
        health = await trio.to_thread.run_sync(base.reader.health)
        with trio.move_on_after(3 if base.semantic.model else 0):
            await base.semantic.done.wait()
        # The index gives this warning only once, but the check must always show it, and not twice.
        if watch_warning := base.syncer(allowed).watch_warning:
            base.notes.pop(watch_warning, None)
        embedding = await trio.to_thread.run_sync(base.semantic.status)
        detail = "\n".join(filter(None, (health, watch_warning, embedding)))
        return Check("store", "warn" if watch_warning or base.semantic.problem else "ok", detail)

    try:
        check, warnings = await call.services.library.use(scope, examine)
    except (Refusal, OSError) as error:
        return Check("store", "fail", str(error))
    return Check("store", "warn", "\n".join([*warnings, check.detail])) if warnings else check


@operation("doctor", "Check the installation.")
async def doctor(call: Call, params: DoctorParams) -> Reply:
    scope, checks, backend = await trio.to_thread.run_sync(_blocking_checks, call, params)
    checks.append(await _index_check(call, scope))
    for check in checks:
        check.detail = printable(check.detail)
    failed = any(check.status == "fail" for check in checks)
    name = backend.name if backend else None
    lack = backend.no_host_filter if backend and backend.confines and not backend.filters_hosts else ""
    return DoctorReply(text=format_checks(checks), failed=failed, checks=checks, backend=name, no_host_filter=lack)
