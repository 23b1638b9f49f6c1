"""check: what the rules would decide."""

from typing import Annotated

from msgspec import Meta

from ctxboxd.languages.all_languages import SHELL, language_named
from ctxboxd.runs.record import Note
from ctxboxd.support.text import printable
from ctxboxd.tools.operation import Call, Params, Reply, operation


class CheckParams(Params, kw_only=True):
    command: Annotated[str, Meta(max_length=1 << 20)]
    language: str = SHELL.name


class CheckReply(Reply, kw_only=True):
    decision: str
    rule: str | None
    file: str | None


@operation("check", "Decide on a command without running it.")
async def check(call: Call, params: CheckParams) -> Reply:
    scope = await call.scope()
    language = language_named(params.language).name
    policy, code = scope.config.policy, params.command
    decision = await call.services.jobs.checker.run(code, policy.decide_script, language, code, scope.workspace.root)
    problems = [*policy.warnings, *(rule.message for rule in policy.skipped), *scope.config.trust_notes]
    notes = [Note("note", text) for text in problems]
    if decision.effect == "allow":
        notes.append(
            Note("note", "this judges only the rules; the sandbox may still block a write, a host or a socket")
        )
    return CheckReply(
        text=printable("\n".join([f"{decision.effect}: {decision.explanation}", *map(str, notes)])),
        failed=decision.effect != "allow",
        decision=decision.effect,
        rule=decision.rule.text if decision.rule else None,
        file=decision.rule.file if decision.rule else None,
    )
