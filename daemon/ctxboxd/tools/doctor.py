"""doctor: tries each part for real, and names the fix for each problem."""

import os
from collections.abc import Iterator
from typing import Literal

import trio
from msgspec import Struct

from ctxbox import __version__
from ctxboxd.config.schema import Settings
from ctxboxd.config.store import Config
from ctxboxd.digest.text import printable
from ctxboxd.errors import Refusal
from ctxboxd.jobs.backends import PREFERENCE
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Request
from ctxboxd.policy.decide import Policy
from ctxboxd.project.workspace import find_workspace
from ctxboxd.runtimes.languages import LANGUAGES
from ctxboxd.tools.base import Call, Operation, Params, Reply, Services


class Check(Struct):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str


class DoctorReply(Reply, kw_only=True):
    checks: list[Check]
    backend: str | None


def _scope(call: Call) -> tuple[Scope, Check]:
    services = call.services
    try:
        scope = services.scopes.resolve(call.caller)
    except Refusal as refusal:
        workspace = find_workspace(call.caller)
        data = f"{services.scopes.projects_dir}/{workspace.key}"
        defaults = Config(Settings(), Policy((), (workspace.root,), call.caller.home))
        return Scope(call.caller, workspace, defaults, data), Check("config", "fail", str(refusal))
    config = scope.config
    problems = [*config.policy.warnings, *([config.ignored_note] if config.ignored else [])]
    files = ", ".join(dict.fromkeys(rule.file for rule in config.policy.rules))
    summary = f"{services.config.user_file}\nrules: {len(config.policy.rules)}, from {files or 'nowhere'}"
    summary += f"\ngrants: {', '.join(config.grants) or 'none'}"
    return scope, Check("config", "warn" if problems else "ok", "\n".join([summary, *problems]))


def _workspace(scope: Scope) -> Check:
    if scope.workspace.writable:
        return Check("workspace", "ok", scope.workspace.root)
    return Check("workspace", "warn", f"{scope.workspace.root} holds your home folder, so it is read-only")


def _sandboxes(services: Services, scope: Scope) -> tuple[list[Check], str | None]:
    where = scope.caller.search_path, [scope.workspace.root] if scope.workspace.writable else []
    trials = [services.backends.trial(name, *where, afresh=True) for name in PREFERENCE]
    checks = [
        Check(trial.name, "ok" if trial.backend else "warn", trial.problem or "trial run passed")
        for trial in trials
    ]
    try:
        backend = services.backends.choose(scope.settings.sandbox, *where)
    except Refusal as refusal:
        return [*checks, Check("sandbox", "fail", str(refusal))], None
    gaps = backend.gaps()
    if backend.name == "landlock":
        gaps.append("bubblewrap closes these gaps; install it with your package manager.")
    return [
        *checks,
        Check("sandbox", "warn" if gaps else "ok", "\n".join([f"using {backend.name}", *gaps])),
    ], backend.name


def _runtimes(services: Services, scope: Scope) -> Iterator[Check]:
    for language in LANGUAGES:
        try:
            runtime = services.setups.prepare(scope, Request(language=language, code="")).runtime
            yield Check(
                language.name, "ok", runtime.program + (f" with {runtime.kind}" if runtime.loader else "")
            )
        except Refusal as refusal:
            yield Check(language.name, "warn", str(refusal))


def _examine(call: Call) -> DoctorReply:
    services = call.services
    scope, config = _scope(call)
    sandboxes, backend = _sandboxes(services, scope)
    daemon = Check("daemon", "ok", f"ctxbox {__version__}, pid {os.getpid()}, {services.paths.socket}")
    checks = [daemon, config, _workspace(scope), *sandboxes, *(_runtimes(services, scope) if backend else ())]
    for check in checks:
        check.detail = printable(check.detail)
    lines = (
        f"{check.status:<5}{check.name:<12}{check.detail}".replace("\n", "\n" + " " * 17) for check in checks
    )
    failed = any(check.status == "fail" for check in checks)
    return DoctorReply(text="\n".join(lines), failed=failed, checks=checks, backend=backend)


async def doctor(call: Call, _params: Params) -> Reply:
    return await trio.to_thread.run_sync(_examine, call)


DOCTOR = Operation("doctor", "Check the installation.", Params, doctor)
