"""Says when the sandbox is the likely cause of a failure, and names the one setting that would permit it."""

import os
import re
from collections.abc import Iterator

from ctxboxd.grants.table import PRESETS
from ctxboxd.jobs.prepare import Setup
from ctxboxd.sandbox.backends.rights import NO_OWN_SOCKETS
from ctxboxd.support.files import expand_home, is_within, within_any
from ctxboxd.support.text import clean, printable
from ctxboxd.support.variables import locate

_FILE_TROUBLE = re.compile(
    r"(?i)read-only file system|permission denied|not permitted|EROFS|EACCES|resource busy"
)
_NETWORK_TROUBLE = re.compile(
    r"(?i)could ?n[o']t (?:resolve|connect)|failed to connect|name resolution|name or service not known|ENOTFOUND"
    r"|EAI_AGAIN|network is unreachable|ENETUNREACH|connection refused|ECONNREFUSED|fetch failed|dial (?:tcp|udp)"
    r"|ENOTCACHED|GOPROXY=off|offline mode|--offline|getaddrinfo|error connecting|unable to connect|urlopen error"
)
_MISSING_IN_TMP = re.compile(r"""(?im)^(?=.*(?:no such file|ENOENT)).*[ '"]/tmp/[^/\s]+['":]""")
_AUTHORITIES = re.compile(r"(?i)/(ca-?certs?|ca-?bundle|ca-certificates|cert|roots|ca)\.(pem|crt)$")
_SOCKET_CALL = re.compile(r"(?i)\b(?:socket|connect|listen|bind)\b")
_LOGIN_TROUBLE = re.compile(r"(?i)credential|auth|log ?in|token|permission denied")
_PATH = re.compile(r"""['"‘`]([^'"’`\n]+)['"’`]|((?:[~.]?/|\.?\w)[^\s:'",()]*)(?=: )|(?<= )(/[^\s:'",()]+)""")
_HOST = re.compile(
    r"(?:https?://(?:[^/@\s]*@)?|resolve host:? |ENOTFOUND |EAI_AGAIN |lookup )([\w-]+(?:\.[\w-]+)+(?::\d+)?)"
)
_LOCAL_PORT = re.compile(r"""(?<![\w.])(?:localhost|127\.0\.0\.1|\[::1\])(?::| port |['"], *)(\d{2,5})\b""")


def _listening_ports() -> set[int]:
    """Read from the kernel's table, so that nothing is connected to."""
    ports = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        if os.path.exists(table):
            with open(table) as rows:
                listening = (row[1] for row in map(str.split, rows) if row[3] == "0A")
                ports |= {int(address.rpartition(":")[2], 16) for address in listening}
    return ports


def _closed_local_port(setup: Setup, text: str) -> str | None:
    if setup.plan.network == "allow" or not (named := set(map(int, _LOCAL_PORT.findall(text)))):
        return None
    for port in sorted(named & _listening_ports()):
        if port not in setup.plan.local_ports and not any(
            entry.covers("localhost", port) for entry in setup.hosts
        ):
            remedy = _allow_host(setup, f"localhost:{port}")
            return f"this machine's port {port} is closed to scripts; {remedy}"
    return None


def _allow_host(setup: Setup, host: str | None) -> str:
    if host and setup.backend.filters_hosts:
        return f'the user can add "{host}" to sandbox.allowHosts'
    return 'the user can set sandbox.network = "allow"'


def _about_path(setup: Setup, path: str) -> str | None:
    plan, scope = setup.plan, setup.request.scope
    if hidden := next((item.path for item in plan.hidden if is_within(path, item.path)), None):
        if rule := scope.config.policy.on_path("Read", path).rule:
            return f"{path} is hidden by {rule}"
        env, home = scope.caller.env, scope.caller.home
        opening = (name for name, grant in PRESETS.items() if hidden in locate(grant.files, env, home))
        name = next(opening, None)
        if hidden not in scope.credential_paths() and scope.settings.sandbox.hide_home:
            return f"{path} is hidden by sandbox.hideHome; the user can define a grant for it"
        remedy = f"run `ctxbox grant {name}`" if name else "define a grant for it"
        return f"{hidden} is a credential; the user can {remedy}"
    if within_any(path, [locked for locked, _ in plan.read_only]) or path in plan.pinned():
        rule = scope.config.policy.on_path("Edit", path).rule
        why = f"under {rule}" if rule else "because programs outside the sandbox obey it"
        return f"{path} is read-only {why}"
    if within_any(path, [*plan.writable, *plan.private]) or not os.access(_nearest(path), os.W_OK):
        return None
    if is_within(path, scope.workspace.root) and not scope.workspace.writable:
        return "the workspace is your home folder, which is read-only; start in a project folder"
    if os.path.dirname(path) == "/tmp":
        return f"{path} can't be written; use $TMPDIR"
    return f'{path} is outside the workspace; the user can add "{_nearest(os.path.dirname(path))}" to sandbox.write'


def _nearest(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _blocked_path(setup: Setup, output: str) -> str | None:
    scope = setup.request.scope
    base = setup.cwd if setup.cwd.startswith("/") else scope.tool_cache
    for line in _denials(output):
        for named in filter(None, (text for groups in _PATH.findall(line[:500]) for text in groups)):
            path = os.path.realpath(os.path.join(base, expand_home(named, scope.caller.home)))
            if cause := _about_path(setup, path):
                return cause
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


def _causes(setup: Setup, code: str, output: str) -> Iterator[str | None]:
    yield _blocked_path(setup, output)
    yield _hidden_certificates(setup, output)
    if setup.backend.has_namespaces and _MISSING_IN_TMP.search(output):
        yield "each run has its own /tmp; keep files in the project to use them in a later run"
    yield _closed_local_port(setup, code + output)
    for name, grant in PRESETS.items():
        is_missed = grant.is_required and name not in setup.request.scope.config.grants
        if is_missed and re.search(rf"\b{name} [\w-]", code) and _LOGIN_TROUBLE.search(output):
            yield f"{name} has no credentials here; the user can run `ctxbox grant {name}`"
    socket_denied = bool(_denials(output) and _SOCKET_CALL.search(output))
    if socket_denied and re.search(r"AF_UNIX|\.sock|\.pipe|forkserver|unix:", code + output):
        own = "" if setup.backend.own_sockets else f" {NO_OWN_SOCKETS}"
        yield f"this machine's Unix sockets are closed to scripts.{own}"
    if setup.plan.network == "deny" and (socket_denied or _NETWORK_TROUBLE.search(output)):
        host = _HOST.search(output) or _HOST.search(code)
        # On a loopback of its own, a refused connection means that the job's own server isn't up.
        is_local = not host or _LOCAL_PORT.search(host[0])
        if not (setup.backend.has_namespaces and is_local and "refused" in output.lower()):
            yield f"the network is off; {_allow_host(setup, host[1] if host else None)}"


def hints(setup: Setup, succeeded: bool, stdout_end: bytes, stderr_end: bytes) -> list[str]:
    """The notes for a run's reply. This looks at the disk, so call it from a thread."""
    code, config = setup.request.code, setup.request.scope.config
    if succeeded:
        # A user who filters by host expects to hear of a closed port even when the script shrugs it off.
        cause = (setup.hosts and _closed_local_port(setup, code)) or _blocked_path(setup, clean(stderr_end))
    else:
        cause = next(filter(None, _causes(setup, code, clean(stdout_end + b"\n" + stderr_end))), None)
    trust_notes = (f"note: {note}" for note in config.trust_notes)
    return [f"sandbox: {printable(cause)}", *trust_notes] if cause else []
