"""doctor: tries each part for real, and names the fix for each problem."""

import os
import time
from collections.abc import Iterator
from itertools import product

import trio
from msgspec.structs import replace

from ctxbox import __version__
from ctxbox.system import SIMULATED
from ctxboxd.cli.service import service_files
from ctxboxd.config.preapproved import standing_approvals
from ctxboxd.config.scope import Scope
from ctxboxd.editors import installer
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.last_hook_run import last_hook_run
from ctxboxd.jobs.prepare import Request
from ctxboxd.jobs.tool_state import overlay_objection
from ctxboxd.languages.all_languages import LANGUAGES, SHELL
from ctxboxd.project.caller import Caller
from ctxboxd.sandbox.backends.all_backends import NATIVE
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.support.checks import Check, as_text
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import is_within, read_text_or_empty
from ctxboxd.support.installation import PACKAGE_PARENT, was_upgraded
from ctxboxd.support.text import printable
from ctxboxd.tools.housekeeping import disk_check
from ctxboxd.tools.operation import Call, Index, Params, Reply, Services, operation


class DoctorParams(Params, kw_only=True):
    runtimes: bool = True


class DoctorReply(Reply, kw_only=True):
    checks: list[Check]
    backend: str | None


def _scope(call: Call) -> tuple[Scope, Check]:
    services = call.services
    scope = services.scopes.resolve_despite_problems(call.caller)
    if (config := scope.config).problems:
        # The other checks prepare jobs, which a grant that isn't defined would stop.
        usable = replace(scope, config=replace(config, grants=()))
        return usable, Check("config", "fail", "\n".join(config.problems))
    problems = [*config.policy.warnings, *config.policy.skipped, *config.trust_notes]
    files = ", ".join(dict.fromkeys(rule.file for rule in config.policy.rules))
    rules = f"rules: {len(config.policy.rules)}, from {files or 'nowhere'}"
    summary = f"{services.scopes.paths.config_file}\n{rules}\ngrants: {', '.join(config.grants) or 'none'}"
    return scope, Check("config", "warn" if problems else "ok", "\n".join([summary, *problems]))


def _daemon(services: Services) -> Iterator[Check]:
    yield Check("daemon", "ok", f"ctxbox {__version__}, pid {os.getpid()}, {services.scopes.paths.socket}")
    if was_upgraded():
        yield Check("upgrade", "warn", "ctxbox was upgraded; the new daemon starts when the running jobs end")
    if SIMULATED:
        yield Check(
            "simulation", "warn", f"CTXBOX_SIMULATE makes it act as with {', '.join(SIMULATED)}; unset that"
        )
    if doubt := services.runs.clock.doubt():
        yield Check("clock", "warn", doubt)
    means = "a cgroup" if services.jobs.launcher.cgroups else "a watchdog"
    yield Check("limits", "ok", f"each job's memory and processes are limited by {means}")


def _workspace(scope: Scope) -> Check:
    if scope.workspace.writable and is_within(PACKAGE_PARENT, scope.workspace.root):
        advice = "so a script run here could change ctxbox itself; for daily use, install it elsewhere"
        return Check("workspace", "warn", f"{scope.workspace.root} holds this installation, {advice}")
    if scope.workspace.writable:
        return Check("workspace", "ok", scope.workspace.root)
    return Check("workspace", "warn", f"{scope.workspace.root} holds your home folder, so it is read-only")


def _sandboxes(services: Services, scope: Scope) -> tuple[list[Check], str | None]:
    preparer, checks = services.jobs.preparer, []
    where = scope.caller.search_path, scope.workspace.writable_folders
    for name in NATIVE:
        outcome = preparer.backends.trial(name, *where, afresh=True)
        problem = outcome if isinstance(outcome, str) else ""
        checks.append(Check(name, "warn" if problem else "ok", problem or "trial run passed"))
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
    checks.append(_changes(backend, scope.settings.sandbox.changes))
    if backend.confines:
        checks.append(_tool_state(overlay_objection(preparer.overlays, scope, backend)))
    return checks, backend.name


def _tool_state(objection: str) -> Check:
    if not objection:
        return Check(
            "tools", "ok", "jobs write hidden folders in HOME through an overlay that is the project's own"
        )
    gap = "Known tools use the project's cache, and others can't write their folders in HOME."
    return Check("tools", "warn", f"HOME has no overlay, as {objection}\n{gap}")


def _changes(backend: Backend, wanted: str) -> Check:
    if wanted == "record" and backend.can_intercept:
        return Check("changes", "ok", "each job's writes are recorded, and can be undone")
    if wanted == "off":
        return Check("changes", "warn", 'not reported, and can\'t be undone (sandbox.changes = "off")')
    why = 'sandbox.changes = "compare"' if wanted == "compare" else "writes can't be recorded here"
    gaps = "That can't tell a job's writes from yours, and leaves out ignored files and .git."
    return Check("changes", "warn", f"files are compared before and after each job, as {why}\n{gaps}")


def _runtimes(services: Services, scope: Scope) -> Iterator[Check]:
    for language in LANGUAGES:
        try:
            runtime = services.jobs.preparer.prepare(Request(scope, language, "")).runtime
            detail = f"{runtime.program} with {runtime.kind}" if runtime.loader else runtime.program
            yield Check(language.name, "ok", detail)
        except Refusal as refusal:
            yield Check(language.name, "warn", str(refusal))


def _installation(services: Services, scope: Scope, editor: str, project: str | None) -> Check | None:
    paths, name = services.scopes.paths, f"{editor} --project" if project else editor
    planned = installer.planned(editor, project, scope.caller.env, scope.caller.home)
    if (state := installer.state(planned, paths.data)) == "absent":
        return None
    fired = last_hook_run(paths.data, editor)
    when = f"last fired {time.strftime('%Y-%m-%d %H:%M', time.localtime(fired))}" if fired else "never fired"
    is_approved = name in standing_approvals(paths.config_dir, scope.workspace, scope.caller).values()
    detail = f"{name}: hook {when}{', runs are approved' if is_approved else ''}"
    if state == "outdated":
        fix = f"its settings are not those that this ctxbox writes; run `ctxbox install {name}`"
        return Check("editors", "warn", f"{detail}\n{fix}")
    written = max(os.path.getmtime(item.file) for item in planned if item.hooks or item.script)
    is_proven = fired and fired > written
    return Check(
        "editors", "ok", detail if is_proven else f"{detail}\nIf it isn't firing: {EDITORS[editor].next_step}"
    )


def _editors(services: Services, scope: Scope) -> list[Check]:
    checks = []
    for editor, project in product(EDITORS, (None, scope.workspace.root)):
        try:
            checks.append(_installation(services, scope, editor, project))
        except (Refusal, OSError) as error:
            checks.append(Check("editors", "warn", str(error)))
    return list(filter(None, checks)) or [
        Check("editors", "ok", "none; to add one, run `ctxbox install EDITOR`")
    ]


def _service(services: Services, caller: Caller) -> Check:
    units = service_files(services.scopes.paths, caller.env, caller.home)
    present = {path: read_text_or_empty(path) for path in units}
    if not any(present.values()):
        return Check("service", "ok", "started on demand; `ctxbox service install` is optional")
    if present != units:
        return Check("service", "warn", "the units are not this installation's; run `ctxbox service install`")
    return Check("service", "ok", ", ".join(units))


def _examine(call: Call, params: DoctorParams) -> tuple[Scope, list[Check], str | None]:
    services = call.services
    scope, config = _scope(call)
    try:
        sandboxes, backend = _sandboxes(services, scope)
        runtimes = list(_runtimes(services, scope)) if backend and params.runtimes else []
    except OSError as error:
        problem = f"{error}. Free some space, make it writable, or set CTXBOX_HOME."
        sandboxes, backend, runtimes = [Check("data", "fail", problem)], None, []
    checks = [*_daemon(services), config, _workspace(scope), *sandboxes, *runtimes]
    return (
        scope,
        [
            *checks,
            *_editors(services, scope),
            _service(services, call.caller),
            disk_check(services, scope.data),
        ],
        backend,
    )


async def _store(call: Call, scope: Scope) -> list[Check]:
    async def work(index: Index) -> Reply:
        text = await trio.to_thread.run_sync(index.base.reader.health)
        with trio.move_on_after(3 if index.base.semantic.model else 0):
            await index.base.semantic.done.wait()
        index.base.notes.pop((unwatched := index.base.follower(index.allowed).watch_warning) or "", None)
        lines = [text, unwatched, await trio.to_thread.run_sync(index.base.semantic.status)]
        return Reply(text="\n".join(filter(None, lines)))

    try:
        text = (await call.with_index(scope, work)).text
    except (Refusal, OSError) as error:
        return [Check("store", "fail", str(error))]
    return [Check("store", "warn" if "warning" in text else "ok", text)]


@operation("doctor", "Check the installation.")
async def doctor(call: Call, params: DoctorParams) -> Reply:
    scope, checks, backend = await trio.to_thread.run_sync(_examine, call, params)
    checks += await _store(call, scope)
    for check in checks:
        check.detail = printable(check.detail)
    failed = any(check.status == "fail" for check in checks)
    return DoctorReply(text=as_text(checks), failed=failed, checks=checks, backend=backend)
