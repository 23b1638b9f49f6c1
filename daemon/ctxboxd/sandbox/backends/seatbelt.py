"""The macOS backend, which turns a plan into a Seatbelt profile for `sandbox-exec`.

Its profile and command line are tested, but it has not yet run on a Mac.
"""

import os
import zlib
from collections.abc import Sequence

from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.home.view import CS_DARWIN_USER_CACHE_DIR, CS_DARWIN_USER_TEMP_DIR
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.supervisor.messages import LaunchSpec
from ctxboxd.supervisor.sandbox_marker import marker_of
from ctxboxd.support.files import parents
from ctxboxd.support.job_code import JOB_CODE

PROGRAM = "/usr/bin/sandbox-exec"

# Apple's mktemp and xcrun ignore $TMPDIR, and use the user's temporary and cache folders. This variable moves them to
# a subfolder of each, so that a job can't change the cache of programs that xcrun uses outside the sandbox.
_SUFFIX_VARIABLE = "DIRHELPER_USER_DIR_SUFFIX"

# The keychain's services are left out on purpose. Two things are denied by name because `deny default` doesn't cover
# them: other processes' details, and fcntl commands 80 and 110, which change a file through a read-only descriptor.
#
# Node's watchers need FSEvents, and uv panics without configd, even offline. Chromium's processes find each other
# under a name with their pid. That of the user's own Chrome is not among those.
#
# macOS gives the `pty` extension for a terminal to the sandbox that made it. A job starts with no controlling
# terminal, so /dev/tty can only be one of its own too.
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
  (global-name "com.apple.FSEvents")
  (global-name "com.apple.fonts")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.PowerManagement.control"))
(allow mach-register mach-lookup
  (global-name-prefix "org.chromium.Chromium.MachPortRendezvousServer.")
  (global-name-prefix "com.google.chrome.for.testing.MachPortRendezvousServer."))
(allow file-read*)
(deny file-read-data (regex #"^/dev/ttys[0-9]+"))
(allow file-write-data file-ioctl
  (literal "/dev/null") (literal "/dev/zero") (literal "/dev/dtracehelper") (literal "/dev/ptmx")
  (literal "/dev/tty") (literal "/dev/stdout") (literal "/dev/stderr") (subpath "/dev/fd"))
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
  (global-name "com.apple.SystemConfiguration.DNSConfiguration"))
"""
# A profile can name no other address than these two. An outbound rule with `local ip` would open every host.
_LOOPBACK = """\
(allow network-bind (local ip "*:*"))
(allow network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
"""
_GPU = """\
(allow iokit-open
  (iokit-user-client-class "AGXDeviceUserClient" "AGXSharedUserClient" "IOSurfaceRootUserClient")
  (iokit-connection "IOAccelerator"))
(allow iokit-get-properties)
(allow mach-lookup (xpc-service-name "com.apple.MTLCompilerService"))
"""


class Seatbelt(Backend):
    name, platform = "seatbelt", "darwin"
    filters_hosts = locks_protected_files = has_gpu_without_devices = True

    def gaps(self) -> list[str]:
        return [
            "A job can run a server only after `ctxbox allow loopback`, which opens this machine's services too.",
            "A job can't write to /tmp ($TMPDIR and mktemp work), and its Unix sockets must be in $TMPDIR.",
            "A job can't run ps, top, pgrep or pkill.",
            "The names in a hidden folder of the workspace can be listed.",
        ]

    def variables(self, plan: Plan) -> dict[str, str]:
        # A conversation's own temporary folder is left out, or each would leave new folders in macOS's.
        writable = tuple(path for path in plan.writable if path != plan.tmp)
        return {_SUFFIX_VARIABLE: f"ctxbox-{zlib.crc32(repr(writable).encode()):08x}"}

    def render(self, plan: Plan, invocation: Invocation) -> LaunchSpec:
        variables = self.variables(plan)
        temporary = [
            f"{os.path.realpath(os.confstr(name) or '/var/empty')}/{variables[_SUFFIX_VARIABLE]}"
            for name in (CS_DARWIN_USER_TEMP_DIR, CS_DARWIN_USER_CACHE_DIR)
        ]
        profile, parameters = build_profile(plan, invocation, temporary)
        definitions = [f"-D{name}={path}" for path, name in parameters.items()]
        argv = [PROGRAM, "-p", profile, *definitions, "--", *invocation.argv]
        return invocation.as_spec()._replace(argv=argv, env=invocation.env | variables)


def build_profile(plan: Plan, invocation: Invocation, temporary: list[str]) -> tuple[str, dict[str, str]]:
    """Returns the profile, and the name of the parameter that stands for each path in it.

    `temporary` are more folders that the job may write. No path is ever part of the profile's text, so a file's
    name can't add a rule.

    Seatbelt obeys the last rule that matches, but a rule that names the operation in full beats any rule that
    covers it with a `*`. So only `allow file-read-data`, not `allow file-read*`, can undo `deny file-read-data`.
    """
    parameters: dict[str, str] = {}
    rules = [_BASE, f'(allow mach-lookup (global-name "{marker_of(invocation.scratch.root)}"))\n']

    def filters(paths: Sequence[str], match: str = "subpath") -> str:
        names = [parameters.setdefault(path, f"P{len(parameters)}") for path in paths]
        # `literal` beside `subpath` also covers a path that doesn't exist yet.
        kinds = dict.fromkeys(("literal", match))
        return " ".join(f'({kind} (param "{name}"))' for name in names for kind in kinds)

    def add_rule(action: str, paths: Sequence[str], match: str = "subpath") -> None:
        if paths:  # A rule without a filter would apply to every path.
            rules.append(f"({action} {filters(paths, match)})\n")

    add_rule("allow file-write*", [*plan.writable, *temporary])

    # People's own folders are closed. Some tools list each folder above the project, and give up if they can't.
    if plan.home.closed:
        shown = [*plan.home.shown, *plan.writable, *temporary, invocation.scratch.root, *JOB_CODE.copies]
        outside = (
            f"(require-all (require-any {filters(plan.home.closed)}) (require-not (require-any {filters(shown)})))"
        )
        rules.append(f"(deny file-read-data file-read-xattr file-link file-clone {outside})\n")
        above = (invocation.cwd, *parents(invocation.cwd))
        add_rule("allow file-read-data", [path for path in above if plan.home.closes(path)], "literal")

    # ctxbox's own folders are closed, except for the parts that belong to this job.
    scratch = invocation.scratch
    reopened = [path for path in plan.writable if any(path.startswith(f"{top}/") for top in plan.private)]
    add_rule("deny file-read-data file-write*", plan.private)
    add_rule("allow file-read-data", scratch.readable)
    add_rule("allow file-read-data file-write*", [*reopened, scratch.tmp])
    for_sockets = [*filter(None, (scratch.tmp, plan.tmp)), *temporary]
    add_rule("allow network-bind network-inbound network-outbound", for_sockets)

    # A protected `.git` is locked only if the plan also makes it read-only.
    read_only = [path for path, _ in plan.read_only]
    locked = dict.fromkeys([*plan.protected, *read_only])
    add_rule("deny file-write*", [path for path in locked if not path.endswith("/.git")])
    add_rule("deny file-write*", [path for path in read_only if path.endswith("/.git")])

    # Tools that walk the project, such as pytest, give up at a path that they can't stat or list. So metadata
    # stays readable, and so do the names in a hidden folder of the workspace.
    hidden = [item.path for item in plan.hidden]
    add_rule("deny file-read-data file-read-xattr file-write* file-link file-clone", hidden)
    if listable := [item.path for item in plan.hidden if item.is_dir and item.inode]:
        folders = f"(require-all (vnode-type DIRECTORY) (require-any {filters(listable)}))"
        rules.append(f"(allow file-read-data {folders})\n")

    # Renaming a folder would carry the paths below it out of their rules.
    add_rule("deny file-write-unlink", sorted({*plan.pinned(), *plan.writable}), "literal")

    add_rule("allow network-outbound", plan.sockets, "literal")
    if plan.has_gpu:
        rules.append(_GPU)
    if plan.network == "allow":
        rules.append(_OPEN_NETWORK)
    elif plan.opens_loopback:
        rules.append(_LOOPBACK)
    if plan.network != "deny":
        rules.append(_TLS_AND_DNS)
    if invocation.proxy_port:
        for port in (invocation.proxy_port, *plan.local_ports):
            rules.append(f'(allow network-outbound (remote ip "localhost:{port:d}"))\n')
    return "".join(rules), parameters
