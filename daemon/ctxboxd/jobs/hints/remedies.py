"""Words a block together with the one command that lifts it."""

from contextlib import suppress

from ctxboxd.grants.allowance import Allowance, command_line
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.policy.outside import NotPlain, PlainLine, plain_line, unlisted_commands
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.backends.landlock import OR_OPEN_THE_NETWORK

_MAX_SUGGESTED_CHARS = 300
# Listing one of these would let any of the project's code out.
_RUNS_PROJECT_CODE = ("python", "node", "sh", "bash", "zsh", "ruby", "perl", "php", "make", "npm", "npx", "env")


def blocked(cause: str, remedy: Allowance | tuple[str, ...], warning: str = "") -> Note:
    """`remedy` may be the arguments of another command than `allow`, such as ("grant", "pip")."""
    arguments = remedy.arguments if isinstance(remedy, Allowance) else remedy
    command = command_line(arguments)
    # A script may have chosen the name, and what the user pastes must be what they read.
    if not command.isprintable() or "`" in command or len(command) > _MAX_SUGGESTED_CHARS:
        return Note("sandbox", f"{cause}; its name is too odd to suggest a command, so see `ctxbox allow --help`")
    text = f"{cause}; the user can run `{command}`"
    return Note("sandbox", f"{text}. {warning}" if warning else text, remedy=arguments)


def with_what_must_come_first(run: EndedRun, note: Note) -> Note:
    """Adds a warning if the note names a grant that has hosts, for which this backend would refuse every run."""
    backend = run.setup.backend
    if note.remedy[:1] != ("grant",) or backend.filters_hosts or run.setup.plan.network == "allow":
        return note
    grant = run.scope.settings.known_grants[note.remedy[1]]
    if grant.is_relayed or grant.failed_download or not (grant.hosts or grant.discover_hosts):
        return note
    text = f"{note.text}, but that would stop every run for now, as {backend.no_host_filter}"
    return note._replace(text=f"{text}. {OR_OPEN_THE_NETWORK}")


def pattern_to_suggest(line: PlainLine) -> str:
    """Returns the entry of `sandbox.outside` that lets just this line out, or "" if none is safe and would match."""
    if len(line.commands) != 1:
        return ""
    program, pattern = line.commands[0][0], " ".join(line.commands[0])
    if "*" in pattern or "/" in program or program.rstrip("0123456789.") in _RUNS_PROJECT_CODE:
        return ""
    # No pattern spells an argument that has two spaces in a row, for example.
    return "" if list(unlisted_commands(line, [pattern])) else pattern


def blocked_with_way_outside(run: EndedRun, cause: str) -> Note:
    """Words a block that this sandbox can't lift. The next best is to run just that command outside."""
    with suppress(NotPlain):
        if run.setup.request.language.syntax is None and (pattern := pattern_to_suggest(plain_line(run.code))):
            return blocked(cause, Allowance("command", pattern), "It then runs unconfined.")
    return Note("sandbox", f"{cause}; the user can let one command run unconfined, with `ctxbox allow command PATTERN`")
