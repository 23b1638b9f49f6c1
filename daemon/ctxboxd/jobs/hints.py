"""Says when the sandbox is the likely cause of a failure, and names the one setting that would permit it."""

import os
import re
from collections.abc import Iterator

from ctxboxd.grants.presets import PRESETS
from ctxboxd.jobs.network_hints import closed_local_port, network_is_off, package_grant
from ctxboxd.jobs.prepare import Setup
from ctxboxd.jobs.write_hints import is_tool_state, refused_last, refused_write, unwritable
from ctxboxd.network.network_access import Traffic
from ctxboxd.network.unix_sockets import NO_OWN_SOCKETS
from ctxboxd.supervisor.messages import ExitReport
from ctxboxd.support.files import expand_home, is_within, within_any
from ctxboxd.support.real_paths import real_path
from ctxboxd.support.text import clean, printable
from ctxboxd.support.variables import locate

_FILE_TROUBLE = re.compile(
    r"(?i)read-only file system|permission denied|not permitted|EROFS|EACCES|resource busy"
)
_MISSING_IN_TMP = re.compile(r"""(?im)^(?=.*(?:no such file|ENOENT)).*[ '"]/tmp/[^/\s]+['":]""")
_AUTHORITIES = re.compile(r"(?i)/(ca-?certs?|ca-?bundle|ca-certificates|cert|roots|ca)\.(pem|crt)$")
_SOCKET_CALL = re.compile(r"(?i)\b(?:socket|connect|listen|bind)\b")
_LOGIN_TROUBLE = re.compile(r"(?i)credential|auth|log ?in|token|permission denied")
_PATH = re.compile(r"""['"‘`]([^'"’`\n]+)['"’`]|((?:[~.]?/|\.?\w)[^\s:'",()]*)(?=: )|(?<= )(/[^\s:'",()]+)""")
_ERROR = re.compile(r"(?i)error|fatal|fail|can(?:no|')t|could ?n[o']t|unable|no such file|not found")
_UNSIGNED = re.compile(r"gpg failed to sign|failed to write commit object|unable to sign the tag")


def _about_path(setup: Setup, path: str, with_writes: bool = True) -> str | None:
    plan, scope = setup.plan, setup.request.scope
    if hidden := next((item.path for item in plan.hidden if is_within(path, item.path)), None):
        if rule := scope.config.policy.on_path("Read", path).rule:
            looks_empty = any(item.looks_empty for item in plan.hidden if item.path == hidden)
            return f"{path} is hidden by {rule}{' (a denied folder looks empty)' * looks_empty}"
        env, home = scope.caller.env, scope.caller.home
        opening = (
            name for name, grant in PRESETS.items() if within_any(hidden, locate(grant.files, env, home))
        )
        name = next(opening, None)
        if not within_any(hidden, scope.credential_paths()) and scope.settings.sandbox.hide_home:
            return f"{path} is hidden by sandbox.hideHome; the user can define a grant for it"
        remedy = f"run `ctxbox grant {name}`" if name else "define a grant for it"
        return f"{hidden} is a credential; the user can {remedy}"
    if within_any(path, [*dict(plan.read_only), *plan.uneditable]) or path in plan.pinned():
        rule = scope.config.policy.on_path("Edit", path).rule
        why = f"under {rule}" if rule else "because programs outside the sandbox obey it"
        return f"{path} is read-only {why}"
    # Where there is a record, it says which writes were refused.
    return unwritable(setup, path) if with_writes and not setup.interception.covers_writes else None


def _paths_in(setup: Setup, lines: list[str]) -> Iterator[str]:
    scope = setup.request.scope
    base = setup.cwd if setup.cwd.startswith("/") else scope.tool_cache
    for line in lines:
        for named in filter(
            None, (text for groups in _PATH.findall(re.sub(r"line \d+: ", "", line[:500])) for text in groups)
        ):
            yield real_path(os.path.join(base, expand_home(named, scope.caller.home)))


def _is_hidden(setup: Setup, path: str) -> bool:
    return any(is_within(path, item.path) for item in setup.plan.hidden)


def _blocked_path(setup: Setup, output: str, succeeded: bool = False, with_writes: bool = True) -> str | None:
    """A tool that succeeds without its own cache or settings folder has lost nothing."""
    home = real_path(setup.request.scope.caller.home)
    for path in _paths_in(setup, _denials(output)):
        is_harmless = succeeded and is_tool_state(path, home) and not _is_hidden(setup, path)
        if not is_harmless and (cause := _about_path(setup, path, with_writes)):
            return cause
    return None


def _hidden_by_another_name(setup: Setup, output: str) -> str | None:
    """Some tools call a file that they may not read missing, or damaged."""
    errors = [line for line in output.split("\n") if _ERROR.search(line)][-5:]
    return next(
        (_about_path(setup, path) for path in _paths_in(setup, errors) if _is_hidden(setup, path)), None
    )


def folders_that_look_empty(setup: Setup, code: str) -> list[str]:
    """A script that names one gets no error, and could take it for really empty."""

    def is_named(path: str) -> bool:
        name = re.escape(os.path.basename(path))
        return bool(re.search(rf"(?<![\w-])(?<!import )(?<!from ){name}(?![\w.-])", code))

    named = [item.path for item in setup.plan.hidden if item.looks_empty and is_named(item.path)]
    return [f"note: {printable(cause)}" for path in named[:1] if (cause := _about_path(setup, path))]


def _hidden_signing_key(setup: Setup, output: str) -> str | None:
    folders = (real_path(f"{setup.request.scope.caller.home}/{name}") for name in (".ssh", ".gnupg"))
    is_about_key = re.search(r"(?i)gpg|\bkey\b|ssh|agent", output)
    if _UNSIGNED.search(output) and is_about_key and any(_is_hidden(setup, folder) for folder in folders):
        return (
            "signing keys and their agents are closed to scripts; "
            "commit outside ctxbox, or with --no-gpg-sign if the user agrees"
        )
    return None


def _hidden_certificates(setup: Setup, output: str) -> str | None:
    """A client that can't read its list of authorities seldom says which file that is."""
    if not re.search(r"(?i)ssl|tls|certif|load_verify|\bca\b", output):
        return None
    bundles = (item.path for item in setup.plan.hidden if _AUTHORITIES.search(item.path))
    return next(
        (f"{cause}, and HTTPS clients need it" for path in bundles if (cause := _about_path(setup, path))),
        None,
    )


def _denials(output: str) -> list[str]:
    return [line for line in output.split("\n") if _FILE_TROUBLE.search(line)][-5:]


def _causes(
    setup: Setup, code: str, output: str, ending: ExitReport, traffic: Traffic
) -> Iterator[str | None]:
    downloader = package_grant(setup, output, traffic)
    yield _hidden_signing_key(setup, output)
    yield _blocked_path(setup, output, with_writes=False)
    # Until it may download, a package manager has only the user's folder, and fails to write there as well.
    if downloader and downloader not in setup.registries:
        yield closed_local_port(setup, code, output, ending, downloader)
        yield network_is_off(setup, code, output, ending, downloader, was_socket_denied=False)
    yield _blocked_path(setup, output)
    yield refused_write(setup, ending, output, _denials(output))
    yield _hidden_certificates(setup, output)
    if setup.backend.has_namespaces and _MISSING_IN_TMP.search(output):
        yield "each run has its own /tmp; keep files in the project to use them in a later run"
    yield closed_local_port(setup, code, output, ending, downloader)
    for name, grant in PRESETS.items():
        is_missed = grant.is_required and name not in setup.request.scope.config.grants
        if is_missed and re.search(rf"\b{name} [\w-]", code) and _LOGIN_TROUBLE.search(output):
            yield f"{name} has no credentials here; the user can run `ctxbox grant {name}`"
        if grant.failed_read and re.search(grant.failed_read, output):
            files = locate(grant.files, setup.request.scope.caller.env, setup.request.scope.caller.home)
            yield from (_about_path(setup, path) for path in map(real_path, files) if _is_hidden(setup, path))
    socket_denied = bool(_denials(output) and _SOCKET_CALL.search(output))
    if socket_denied and re.search(r"AF_UNIX|\.sock|\.pipe|forkserver|unix:", code + output):
        own = f" {NO_OWN_SOCKETS}" if not setup.backend.allows_unix_sockets else ""
        yield f"this machine's Unix sockets are closed to scripts.{own}"
    yield network_is_off(setup, code, output, ending, downloader, socket_denied)
    yield _hidden_by_another_name(setup, output)
    yield refused_last(setup, ending)
    yield setup.backend.explain(_denials(output), setup.plan)


def hints(
    setup: Setup,
    succeeded: bool,
    stdout_end: bytes,
    stderr_end: bytes,
    ending: ExitReport | None,
    traffic: Traffic,
) -> list[str]:
    """The notes for a run's reply. This looks at the disk, so call it from a thread."""
    code, config, ending = setup.request.code, setup.request.scope.config, ending or ExitReport(0)
    if succeeded:
        # A user who filters by host expects to hear of a closed port even when the script shrugs it off.
        complaints = re.sub(r"(?im)^\W*(?:npm )?warn.*", "", clean(stderr_end))
        cause = (
            (setup.hosts and closed_local_port(setup, code, "", ending))
            or _blocked_path(setup, complaints, succeeded=True)
            or refused_write(setup, ending, "\n".join(_denials(complaints)), _denials(complaints))
        )
    else:
        cause = next(
            filter(None, _causes(setup, code, clean(stdout_end + b"\n" + stderr_end), ending, traffic)), None
        )
    trust_notes = (f"note: {note}" for note in config.trust_notes)
    return [f"sandbox: {printable(cause)}", *trust_notes] if cause else []
