"""The macOS backend. Its profile and command line are tested; it has not yet run on a Mac."""

from ctxboxd.launcher.spec import Spec
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Invocation, Plan

PROGRAM = "/usr/bin/sandbox-exec"

# The keychain's services are left out on purpose.
_BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork)
(allow signal (target same-sandbox))
(allow process-info* (target same-sandbox))
(allow sysctl-read)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow ipc-posix-sem ipc-posix-shm)
(allow user-preference-read)
(allow pseudo-tty)
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.opendirectoryd.membership")
  (global-name "com.apple.system.notification_center")
  (global-name "com.apple.system.logger")
  (global-name "com.apple.logd")
  (global-name "com.apple.bsd.dirhelper")
  (global-name "com.apple.PowerManagement.control"))
(allow file-read*)
(deny file-read-data (regex #"^/dev/ttys[0-9]+"))
(allow file-write-data file-ioctl
  (literal "/dev/null") (literal "/dev/zero") (literal "/dev/dtracehelper") (literal "/dev/ptmx")
  (literal "/dev/stdout") (literal "/dev/stderr") (subpath "/dev/fd"))
(allow file-read* file-write* file-ioctl
  (require-all (regex #"^/dev/ttys[0-9]+") (extension "com.apple.sandbox.pty")))
(allow system-socket (socket-domain AF_UNIX))
"""

_OPEN_NETWORK = """\
(allow network-outbound (remote ip "*:*"))
(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (literal "/private/var/run/mDNSResponder"))
(allow system-socket (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))
"""
_TLS_AND_DNS = """\
(allow mach-lookup
  (global-name "com.apple.trustd.agent")
  (global-name "com.apple.networkd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.SystemConfiguration.configd"))
"""


class Seatbelt(Backend):
    name, platform = "seatbelt", "darwin"
    filters_hosts = guards_workspace = True

    def gaps(self) -> list[str]:
        return [
            "A job can't run a loopback server or write to /tmp ($TMPDIR works), and its Unix sockets "
            "must be in $TMPDIR.",
            "A process that starts its own session and outlives its parent stays confined, but is not ended.",
        ]

    def render(self, plan: Plan, invocation: Invocation) -> Spec:
        profile, parameters = build_profile(plan, invocation)
        definitions = [f"-D{name}={path}" for path, name in parameters.items()]
        argv = [PROGRAM, "-p", profile, *definitions, "--", *invocation.argv]
        return invocation.as_spec()._replace(argv=argv)


def build_profile(plan: Plan, invocation: Invocation) -> tuple[str, dict[str, str]]:
    """The profile, and the parameter name of each path. No path is ever part of the profile's text."""
    parameters: dict[str, str] = {}

    def rule(action: str, paths: list[str], match: str = "subpath") -> str:
        names = [parameters.setdefault(path, f"P{len(parameters)}") for path in paths]
        # `literal` beside `subpath` also covers a path that doesn't exist yet.
        kinds = dict.fromkeys(("literal", match))
        filters = " ".join(f'({kind} (param "{name}"))' for name in names for kind in kinds)
        return f"({action} {filters})\n" if paths else ""

    scratch = invocation.scratch
    own = [path for path in plan.writable if any(path.startswith(f"{top}/") for top in plan.private)]
    frozen = list(dict.fromkeys([*plan.protected, *(path for path, _ in plan.read_only)]))
    reachable = (invocation.proxy_port, *plan.local_ports) if invocation.proxy_port else ()
    # The last rule that matches decides.
    profile = [
        _BASE,
        rule("allow file-write*", list(plan.writable)),
        rule("deny file-read-data file-write*", list(plan.private)),
        rule("allow file-read-data", [scratch.inputs]),
        rule("allow file-read-data file-write*", [*own, scratch.tmp]),
        rule("allow network-bind network-inbound network-outbound", [scratch.tmp]),
        rule("deny file-write*", [path for path in frozen if not path.endswith("/.git")]),
        rule("deny file-write*", [path for path, _ in plan.read_only if path.endswith("/.git")]),
        rule("deny file-read* file-write*", [item.path for item in plan.hidden]),
        rule("deny file-write-unlink", sorted({*plan.pinned(), *plan.writable}), "literal"),
        _OPEN_NETWORK if plan.network == "allow" else "",
        _TLS_AND_DNS if plan.network != "deny" else "",
        *(f'(allow network-outbound (remote ip "localhost:{port:d}"))\n' for port in reachable),
    ]
    return "".join(profile), parameters
