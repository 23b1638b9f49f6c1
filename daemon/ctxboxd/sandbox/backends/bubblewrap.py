"""The bubblewrap backend: namespaces and mounts, with seccomp and Landlock inside them."""

import os
import socket
from collections.abc import Iterable

from ctxboxd.sandbox.backends import landlock_rules
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.backends.bubblewrap_entry import DEFERRED_PREFIX
from ctxboxd.sandbox.backends.bubblewrap_mounts import hidden_by_rule, mount_arguments, rebuilt_folders, stand_in_files
from ctxboxd.sandbox.backends.landlock_rules import READ_FILE, RESOLVE_UNIX, WRITE, entries_of, siblings_of
from ctxboxd.sandbox.plan import Invocation, Plan
from ctxboxd.supervisor.messages import ARGUMENTS_FD, HOLD_FD, PROXY_FD, RULESET_FD, SECCOMP_FD, STATUS_FD, LaunchSpec
from ctxboxd.supervisor.seccomp import deny_filter
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import inode_of, stamp, trusted_program
from ctxboxd.support.job_code import JOB_CODE
from ctxboxd.support.kernel import NUMBERS, Ruleset

_SYSTEM_PERL = "/usr/bin/perl"
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc"),
    *("--cap-drop", "ALL", "--new-session", "--die-with-parent"),
)

# This does what bubblewrap_entry.py does, for at most one port. Perl starts in a sixth of Python's time.
_PERL_ENTRY = f"""
($port, $rights) = splice @ARGV, 0, 2;
if ($port) {{
    socket($proxy, {socket.AF_INET:d}, {socket.SOCK_STREAM:d}, 0) and
        bind($proxy, pack("S n C4 x8", {socket.AF_INET:d}, $port, 127, 0, 0, 1)) and listen($proxy, 128)
        or die "ctxbox: the proxy's port: $!\\n";
    $byte = ".";
    $iovec = pack("P Q", $byte, 1);
    $cmsg = pack("Q i i i x4", 20, {socket.SOL_SOCKET:d}, {socket.SCM_RIGHTS:d}, fileno $proxy);
    $msghdr = pack("x16 P Q P Q x8", $iovec, 1, $cmsg, 24);
    syscall({NUMBERS["sendmsg"]}, {PROXY_FD}, $msghdr, 0) == 1 or die "ctxbox: the proxy's port: $!\\n";
    open($daemon, "<&={PROXY_FD}") and close $daemon or die "ctxbox: $!\\n";
}}
if ($rights) {{
    for ("/dev", "/proc") {{
        sysopen($mount, $_, 0) or die "ctxbox: $_: $!\\n";
        $rule = pack("Ql", $rights, fileno $mount);
        syscall({NUMBERS["landlock_add_rule"]}, {RULESET_FD}, 1, $rule, 0) == 0 or die "ctxbox: Landlock: $!\\n";
    }}
    syscall({NUMBERS["landlock_restrict_self"]}, {RULESET_FD}, 0) == 0 or die "ctxbox: Landlock: $!\\n";
    open($ruleset, "<&={RULESET_FD}") and close $ruleset or die "ctxbox: $!\\n";
}}
for (grep /^{DEFERRED_PREFIX}/, keys %ENV) {{ $ENV{{substr $_, {len(DEFERRED_PREFIX)}}} = delete $ENV{{$_}} }}
exec {{$ARGV[0]}} @ARGV;
print STDERR "ctxbox: could not start $ARGV[0]: $!\\n";
exit 127;
"""


_FOR_A_CONTAINER = (
    "start the container with --security-opt seccomp=unconfined, apparmor=unconfined and systempaths=unconfined, "
    "each as an option of its own. That loosens the container itself"
)


def _is_in_container() -> bool:
    """Docker and Podman each leave a file that says so."""
    return os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")


class Bubblewrap(Backend):
    name, platform, helpers = "bubblewrap", "linux", 2
    has_namespaces = filters_hosts = locks_protected_files = True

    def __init__(self, program: str, abi: int, machine: str, masks: str, perl: str | None) -> None:
        """`masks` is the folder for the empty file and folder that are mounted over hidden paths."""
        self._program, self._machine, self._masks, self._perl = program, machine, masks, perl
        self._abi = abi if abi >= landlock_rules.OLDEST_USABLE else 0
        self.tells_sockets_apart = abi >= landlock_rules.HAS_SOCKET_PATHS

    @classmethod
    def find_program(cls, search_path: str, writable: Iterable[str]) -> str | None:
        return trusted_program(search_path, "bwrap", writable)

    @classmethod
    def for_this_machine(cls, program: str | None, data: str) -> Backend:
        if program is None:
            advice = (
                f". If this container refuses user namespaces, also {_FOR_A_CONTAINER}" if _is_in_container() else ""
            )
            raise Refusal(f"bwrap is not on PATH (outside the workspace); install the bubblewrap package{advice}")
        perl = _SYSTEM_PERL if os.access(_SYSTEM_PERL, os.X_OK) else None
        return cls(program, landlock_rules.usable_abi(), os.uname().machine, f"{data}/masks", perl)

    def diagnose(self, complaint: str) -> str:
        if "proc" in complaint and "mount" in complaint:
            return (
                "a fresh /proc can't be mounted, as is usual inside a container. Start the container with "
                "--security-opt systempaths=unconfined. ctxbox won't run bubblewrap without it, because the "
                "host's /proc would show jobs your other processes"
            )
        if any(sign in complaint for sign in ("RTM_NEW", "loopback", "uid map", "uid_map")):
            return (
                "AppArmor is probably restricting user namespaces, as on Ubuntu 24.04. Allow them for this one "
                "program: as an administrator, write `abi <abi/4.0>, profile bwrap "
                f"{os.path.realpath(self._program)} flags=(unconfined) {{ userns, }}` to /etc/apparmor.d/bwrap, "
                "and run `sudo apparmor_parser -r /etc/apparmor.d/bwrap`"
            )
        if "namespace" in complaint:
            if _is_in_container():
                return (
                    f"this container's default profile refuses user namespaces. To use bubblewrap, {_FOR_A_CONTAINER}"
                )
            return "user namespaces are off or filtered; check `sysctl user.max_user_namespaces`"
        return "reinstall or update bubblewrap"

    def gaps(self) -> list[str]:
        return [] if self.allows_unix_sockets else [self.no_own_sockets]

    def render(self, plan: Plan, invocation: Invocation) -> LaunchSpec:
        scratch = invocation.scratch
        ruleset, own_mount_rights = None, 0
        if self._abi:
            # Landlock is a second fence. It tells host sockets from the job's own, closes FIFOs, which a
            # read-only mount leaves open, and holds if a folder is swapped while being mounted.
            writable = [*plan.writable, *dict(plan.swapped).values(), scratch.tmp, plan.tmp or scratch.own_tmp]
            writable += [plan.private_home.stored_at(plan.private_home.home)] if plan.private_home else []
            restricted = landlock_rules.restricted_writes(self._abi)
            rules = [(path, WRITE | READ_FILE) for path in writable]
            rules += [(path, RESOLVE_UNIX) for path in plan.sockets]
            if by_rule := hidden_by_rule(plan):
                restricted |= READ_FILE
                readable = [
                    *scratch.readable,
                    *siblings_of(by_rule),
                    *plan.home.shown,
                    *stand_in_files(plan, scratch).values(),
                ]
                rules += [(path, READ_FILE) for path in readable]
            ruleset = Ruleset(restricted, landlock_rules.scopes(self._abi), rules)
            own_mount_rights = (WRITE | READ_FILE) & restricted
        ports = (invocation.proxy_port, *plan.local_ports) if invocation.proxy_port else ()
        entry, env = self._entry(invocation.env, ports, own_mount_rights)

        # These arguments come from a file, so that `ps` doesn't show the job's variables.
        file_arguments = [
            *mount_arguments(plan, scratch, self._masks, bool(self._abi)),
            "--chdir",
            invocation.cwd,
            "--unsetenv",
            "PATH",
        ]
        for name, value in env.items():
            file_arguments += ["--setenv", name, value]
        unix_sockets = self.unix_socket_kinds(invocation.interception)
        memory_files = {
            ARGUMENTS_FD: b"".join(os.fsencode(argument) + b"\0" for argument in file_arguments),
            SECCOMP_FD: deny_filter(self._machine, ip_sockets="all", unix_sockets=unix_sockets, ipc=True),
        }
        argv = [self._program, *_ISOLATION, *([] if plan.network == "allow" else ["--unshare-net"])]
        argv += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
        argv += ["--as-pid-1"] if invocation.is_init else []
        argv += ["--block-fd", str(HOLD_FD)] if invocation.is_held else []
        if invocation.interception.covers_writes:
            argv += ["--json-status-fd", str(STATUS_FD)]
            memory_files[STATUS_FD] = b""
        argv += ["--args", str(ARGUMENTS_FD), "--seccomp", str(SECCOMP_FD), "--", *entry, *invocation.argv]
        # bubblewrap itself is unconfined, so the job's variables (LD_PRELOAD, say) must not reach it.
        spec = invocation.as_spec()._replace(argv=argv, memory_files=memory_files, ruleset=ruleset)
        return spec._replace(env={"PATH": os.defpath}, cwd="/")

    def listed_entries(self, plan: Plan) -> list[object]:
        listings = (entries_of(folder, stamp(folder)) for folder in rebuilt_folders(plan, bool(self._abi)))
        by_rule = hidden_by_rule(plan) if self._abi else set()
        private = plan.private_home
        # A mount comes off when the entry that it lies on is removed.
        points = [stamp(private.stored_entry(point.path)) for point in private.points] if private else []
        return [*siblings_of(by_rule).items(), *listings, *points, *map(inode_of, private.users if private else ())]

    def held_by_inode(self, plan: Plan) -> list[str]:
        folders = rebuilt_folders(plan, bool(self._abi))
        listed = [path for folder in folders for path, _ in entries_of(folder, stamp(folder))]
        # Programs rewrite their dotfiles all the time, and a session mustn't end for each.
        users = (path for path in (plan.private_home.users if plan.private_home else ()) if "/." not in path)
        return [*plan.home.shown, *listed, *users]

    def _entry(
        self, env: dict[str, str], ports: tuple[int, ...], own_mount_rights: int
    ) -> tuple[list[str], dict[str, str]]:
        """Returns the command that runs inside the sandbox before the job's, if one is needed, and its environment."""
        if not ports and not own_mount_rights:
            return [], env
        # Nothing that a script could have written may load before Landlock applies.
        obeyed = ("PERL", "LD_", "LC_", "LANG", "GCONV_PATH", "LOCPATH", DEFERRED_PREFIX)
        deferred = {DEFERRED_PREFIX + name if name.startswith(obeyed) else name: env[name] for name in env}
        if self._perl and len(ports) <= 1:
            return [self._perl, "-e", _PERL_ENTRY, str(sum(ports)), str(own_mount_rights)], deferred
        # A link on the way to the interpreter could lie in a folder that earlier jobs have written.
        python, *boot = JOB_CODE.python("ctxboxd.sandbox.backends.bubblewrap_entry")
        arguments = [str(PROXY_FD), str(RULESET_FD), ",".join(map(str, ports)), str(own_mount_rights)]
        return [os.path.realpath(python), *boot, *arguments], deferred
