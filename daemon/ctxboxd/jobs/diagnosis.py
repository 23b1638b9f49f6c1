"""`doctor`'s checks of all that a job needs. Each tries its part for real. Call these from a thread."""

from typing import NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.jobs.prepare import Preparer, Request
from ctxboxd.jobs.tool_state import overlay_objection
from ctxboxd.languages.all_languages import LANGUAGES, SHELL
from ctxboxd.languages.language import Language
from ctxboxd.sandbox.backends.all_backends import NATIVE
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.support.checks import Check
from ctxboxd.support.errors import Refusal


class Diagnosis(NamedTuple):
    checks: list[Check]
    # The backend that a job would get, or None if it would be refused.
    backend: str | None


def diagnose_jobs(preparer: Preparer, scope: Scope, with_runtimes: bool) -> Diagnosis:
    """Tries each sandbox backend, and prepares a job in each language if asked to."""
    checks = [_trial_check(preparer, scope, name) for name in NATIVE]
    try:
        backend = preparer.backend_for(scope)
        preparer.check_unprompted(scope, backend)
        if scope.settings.language(SHELL.name).enabled:
            setup = preparer.prepare(Request(scope, SHELL, ""))
            backend.check(setup.plan, setup.interception)
    except Refusal as refusal:
        return Diagnosis([*checks, Check("sandbox", "fail", str(refusal))], None)
    gaps = backend.gaps()
    checks.append(Check("sandbox", "warn" if gaps else "ok", "\n".join([f"using {backend.name}", *gaps])))
    checks.append(_changes_check(backend, scope.settings.sandbox.changes))
    if backend.confines:
        checks.append(_tool_state_check(overlay_objection(preparer.overlays, scope, backend)))
    if with_runtimes:
        checks += (_runtime_check(preparer, scope, language) for language in LANGUAGES)
    return Diagnosis(checks, backend.name)


def _trial_check(preparer: Preparer, scope: Scope, name: str) -> Check:
    trial = preparer.backends.trial(name, scope.caller.search_path, scope.workspace.writable_folders, afresh=True)
    return Check(name, "warn", trial) if isinstance(trial, str) else Check(name, "ok", "trial run passed")


def _changes_check(backend: Backend, wanted: str) -> Check:
    if wanted == "record" and backend.can_intercept:
        return Check("changes", "ok", "each job's writes are recorded, and can be undone")
    if wanted == "off":
        return Check("changes", "warn", 'not reported, and can\'t be undone (sandbox.changes = "off")')
    why = 'sandbox.changes = "compare"' if wanted == "compare" else "writes can't be recorded here"
    gaps = "That can't tell a job's writes from yours, and leaves out ignored files and .git."
    return Check("changes", "warn", f"files are compared before and after each job, as {why}\n{gaps}")


def _tool_state_check(objection: str) -> Check:
    if not objection:
        return Check("tools", "ok", "jobs write hidden folders in HOME through an overlay that is the project's own")
    gap = "Known tools use the project's cache, and others can't write their folders in HOME."
    return Check("tools", "warn", f"HOME has no overlay, as {objection}\n{gap}")


def _runtime_check(preparer: Preparer, scope: Scope, language: Language) -> Check:
    try:
        runtime = preparer.prepare(Request(scope, language, "")).runtime
    except Refusal as refusal:
        return Check(language.name, "warn", str(refusal))
    return Check(language.name, "ok", f"{runtime.program} with {runtime.kind}" if runtime.loader else runtime.program)
