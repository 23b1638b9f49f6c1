"""The macOS backend. Its profile and command line are tested; it has not yet run on a Mac."""

import os
import zlib

from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.supervisor.messages import LaunchSpec

PROGRAM = "/usr/bin/sandbox-exec"

# Apple's mktemp and xcrun ignore $TMPDIR. This variable gives them a subfolder of each of the user's own folders, so
# that a job can't change xcrun's cache of programs for the user. The numbers are confstr's names for those folders.
_SUFFIX, _USERS_TMP, _USERS_CACHE = "DIRHELPER_USER_DIR_SUFFIX", 65537, 65538

# The keychain's services are left out on purpose. `deny default` covers neither other processes' details nor the two
# fcntl commands, which change a file through a descriptor that is open for reading.
_BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork)
(allow signal (target same-sandbox))
(deny process-info*)
(allow process-info* (target self) (target same-sandbox))
(deny system-fcntl (fcntl-command 80 110))
(deny mach-lookup (xpc-service-name-prefix ""))
(allow sysctl-read)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow sysctl-write (sysctl-name "kern.grade_cputype"))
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
(allow file-read* file-read-data file-write* file-ioctl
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
  (global-name "com.apple.TrustEvaluationAgent")
  (global-name "com.apple.networkd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.SystemConfiguration.configd"))
"""


class Seatbelt(Backend):
    name, platform = "seatbelt", "darwin"
    filters_hosts = locks_protected_files = True

    def gaps(self) -> list[str]:
        return [
            "A job can't run a loopback server or write to /tmp ($TMPDIR works), and its Unix sockets "
            "must be in $TMPDIR.",
            "A process that starts its own session, clears $TMPDIR and outlives its parent is confined, but not ended.",
            "The names in a hidden folder of the workspace can be listed.",
        ]

    def render(self, plan: Plan, invocation: Invocation) -> LaunchSpec:
        suffix = f"ctxbox-{zlib.crc32(repr(plan.writable).encode()):08x}"
        own = [
            f"{os.path.realpath(os.confstr(name) or '/var/empty')}/{suffix}"
            for name in (_USERS_TMP, _USERS_CACHE)
        ]
        profile, parameters = build_profile(plan, invocation, own)
        definitions = [f"-D{name}={path}" for path, name in parameters.items()]
        argv = [PROGRAM, "-p", profile, *definitions, "--", *invocation.argv]
        return invocation.as_spec()._replace(argv=argv, env=invocation.env | {_SUFFIX: suffix})


def build_profile(plan: Plan, invocation: Invocation, temporary: list[str]) -> tuple[str, dict[str, str]]:
    """The profile, and the parameter name of each path. No path is ever part of the profile's text."""
    parameters: dict[str, str] = {}

    def filters(paths: list[str], match: str = "subpath") -> str:
        names = [parameters.setdefault(path, f"P{len(parameters)}") for path in paths]
        # `literal` beside `subpath` also covers a path that doesn't exist yet.
        kinds = dict.fromkeys(("literal", match))
        return " ".join(f'({kind} (param "{name}"))' for name in names for kind in kinds)

    def rule(action: str, paths: list[str], match: str = "subpath") -> str:
        return f"({action} {filters(paths, match)})\n" if paths else ""

    scratch = invocation.scratch
    own = [path for path in plan.writable if any(path.startswith(f"{top}/") for top in plan.private)]
    frozen = list(dict.fromkeys([*plan.protected, *(path for path, _ in plan.read_only)]))
    reachable = (invocation.proxy_port, *plan.local_ports) if invocation.proxy_port else ()
    hidden = [item.path for item in plan.hidden]
    listable = [item.path for item in plan.hidden if item.is_dir and item.inode]
    # The last rule that matches decides, but one that spells out the operation comes before any with a `*`.
    profile = [
        _BASE,
        rule("allow file-write*", [*plan.writable, *temporary]),
        rule("deny file-read-data file-write*", list(plan.private)),
        rule("allow file-read-data", [scratch.inputs]),
        rule("allow file-read-data file-write*", [*own, scratch.tmp]),
        rule("allow network-bind network-inbound network-outbound", [scratch.tmp]),
        rule("deny file-write*", [path for path in frozen if not path.endswith("/.git")]),
        rule("deny file-write*", [path for path, _ in plan.read_only if path.endswith("/.git")]),
        # Tools that walk the project, such as pytest, give up at what they can't look at or list.
        rule("deny file-read-data file-read-xattr file-write* file-link file-clone", hidden),
        f"(allow file-read-data (require-all (vnode-type DIRECTORY) (require-any {filters(listable)})))\n"
        if listable
        else "",
        rule("deny file-write-unlink", sorted({*plan.pinned(), *plan.writable}), "literal"),
        _OPEN_NETWORK if plan.network == "allow" else "",
        _TLS_AND_DNS if plan.network != "deny" else "",
        *(f'(allow network-outbound (remote ip "localhost:{port:d}"))\n' for port in reachable),
    ]
    return "".join(profile), parameters
