"""The bubblewrap backend: namespaces and mounts, with seccomp and Landlock inside them."""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress

from ctxboxd.network.unix_sockets import NO_OWN_SOCKETS
from ctxboxd.sandbox.backends import landlock_rules
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.backends.bubblewrap_entry import DEFERRED_PREFIX
from ctxboxd.sandbox.backends.landlock_rules import READ_FILE, WRITE, entries_of, siblings_of
from ctxboxd.sandbox.plan import Invocation, Plan, Scratch
from ctxboxd.supervisor.messages import ARGUMENTS_FD, HOLD_FD, PROXY_FD, RULESET_FD, SECCOMP_FD, STATUS_FD, LaunchSpec
from ctxboxd.supervisor.seccomp import deny_filter
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import inode_of, outermost, parents, stamp, trusted_program, within_any, write_atomically
from ctxboxd.support.installation import isolated_python
from ctxboxd.support.kernel import NUMBERS, Ruleset
from ctxboxd.support.safe_path import UNREACHABLE

# bubblewrap takes 9,000 arguments, and slows down with the square of the number of mounts.
_MAX_MOUNTS = 2000
_SYSTEM_PERL = "/usr/bin/perl"
_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc"),
    *("--cap-drop", "ALL", "--new-session", "--die-with-parent"),
)

# This is the Landlock half of bubblewrap_entry.py. Perl starts in a sixth of Python's time.
_PERL_ENTRY = f"""
($rights, $count) = splice @ARGV, 0, 2;
for (splice @ARGV, 0, $count) {{
    sysopen($mount, $_, 0) or die "ctxbox: $_: $!\\n";
    $rule = pack("Ql", $rights, fileno $mount);
    syscall({NUMBERS["landlock_add_rule"]}, {RULESET_FD}, 1, $rule, 0) == 0 or die "ctxbox: Landlock: $!\\n";
}}
syscall({NUMBERS["landlock_restrict_self"]}, {RULESET_FD}, 0) == 0 or die "ctxbox: Landlock: $!\\n";
open($ruleset, "<&={RULESET_FD}") and close $ruleset or die "ctxbox: $!\\n";
for (grep /^{DEFERRED_PREFIX}/, keys %ENV) {{ $ENV{{substr $_, {len(DEFERRED_PREFIX)}}} = delete $ENV{{$_}} }}
exec {{$ARGV[0]}} @ARGV;
print STDERR "ctxbox: could not start $ARGV[0]: $!\\n";
exit 127;
"""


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
            raise Refusal("bwrap is not on PATH (outside the workspace); install the bubblewrap package")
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
            return (
                "user namespaces are off or filtered. In a container, run with --security-opt "
                "seccomp=unconfined; elsewhere check `sysctl user.max_user_namespaces`"
            )
        return "reinstall or update bubblewrap"

    def gaps(self) -> list[str]:
        return [] if self.allows_unix_sockets else [NO_OWN_SOCKETS]

    def render(self, plan: Plan, invocation: Invocation) -> LaunchSpec:
        scratch = invocation.scratch
        ruleset, own_mount_rights = None, 0
        if self._abi:
            # Landlock is a second fence. It tells host sockets from the job's own, closes FIFOs, which a
            # read-only mount leaves open, and holds if a folder is swapped while being mounted.
            writable = [*plan.writable, *dict(plan.swapped).values(), scratch.tmp, scratch.own_tmp]
            restricted = landlock_rules.restricted_writes(self._abi)
            rules = [(path, WRITE | READ_FILE) for path in writable]
            if by_rule := self._hidden_outside(plan)[0]:
                restricted |= READ_FILE
                readable = [scratch.inputs, *siblings_of(by_rule), *_stand_ins(plan, scratch).values()]
                rules += [(path, READ_FILE) for path in readable]
            ruleset = Ruleset(restricted, landlock_rules.scopes(self._abi), rules)
            own_mount_rights = (WRITE | READ_FILE) & restricted
        ports = (invocation.proxy_port, *plan.local_ports) if invocation.proxy_port else ()
        # These exist only inside the sandbox, so their rules can't be added before.
        own_mounts = ["/dev", "/proc", *outermost(each.path for each in plan.overlays)]
        entry, env = self._entry(invocation.env, ports, own_mount_rights, own_mounts)

        # These arguments come from a file, so that `ps` doesn't show the job's variables.
        file_arguments = [*self._mounts(plan, scratch), "--chdir", invocation.cwd, "--unsetenv", "PATH"]
        for name, value in env.items():
            file_arguments += ["--setenv", name, value]
        unix_sockets = self.unix_socket_kinds(invocation.interception)
        memory_files = {
            ARGUMENTS_FD: b"".join(os.fsencode(argument) + b"\0" for argument in file_arguments),
            SECCOMP_FD: deny_filter(self._machine, ip_sockets=True, unix_sockets=unix_sockets, ipc=True),
        }
        argv = [self._program, *_ISOLATION, *([] if plan.network == "allow" else ["--unshare-net"])]
        argv += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
        argv += ["--block-fd", str(HOLD_FD)] if invocation.is_held else []
        if invocation.interception.covers_writes:
            argv += ["--json-status-fd", str(STATUS_FD)]
            memory_files[STATUS_FD] = b""
        argv += ["--args", str(ARGUMENTS_FD), "--seccomp", str(SECCOMP_FD), "--", *entry, *invocation.argv]
        # bubblewrap itself is unconfined, so the job's variables (LD_PRELOAD, say) must not reach it.
        spec = invocation.as_spec()._replace(argv=argv, memory_files=memory_files, ruleset=ruleset)
        return spec._replace(env={"PATH": os.defpath}, cwd="/")

    def listed_entries(self, plan: Plan) -> list[object]:
        by_rule, folders = self._hidden_outside(plan)
        folders += _parents_of_missing(plan)
        # An overlay goes on showing a folder that it has once looked up, even after the user replaces it.
        mounted = (*plan.closed(), *plan.writable, *(each.path for each in plan.overlays))
        passed = sorted({path for inner in mounted for path in (inner, *parents(inner))}) if plan.state else []
        listings = (entries_of(folder, stamp(folder)) for folder in folders)
        return [*siblings_of(by_rule).items(), *listings, *map(inode_of, filter(plan.is_overlaid, passed))]

    def _hidden_outside(self, plan: Plan) -> tuple[set[str], list[str]]:
        """Returns the hidden paths that Landlock closes too and, for the others, the folders to rebuild on a tmpfs.

        The mount that masks a file comes off when the file is replaced, as a refreshed login is, so it isn't enough.
        Landlock can't help below /tmp, because all that is there inherits the rights of the job's own /tmp.
        On an overlay, a mask holds by itself.
        """
        outside = {item.path for item in plan.hidden if not item.inode and _is_in_view(plan, item.path)}
        outside = {path for path in outside if not plan.is_overlaid(path)}
        by_rule = {path for path in outside if self._abi and not within_any(path, ["/tmp", "/dev"])}
        return by_rule, sorted(set(map(os.path.dirname, outside - by_rule)) - {"/tmp"})

    def _entry(
        self, env: dict[str, str], ports: tuple[int, ...], own_mount_rights: int, own_mounts: list[str]
    ) -> tuple[list[str], dict[str, str]]:
        """Returns the command that runs inside the sandbox before the job's, if one is needed, and its environment."""
        if not ports and not own_mount_rights:
            return [], env
        # Nothing that a script could have written may load before Landlock applies.
        obeyed = ("PERL", "LD_", "LC_", "LANG", "GCONV_PATH", "LOCPATH", DEFERRED_PREFIX)
        deferred = {DEFERRED_PREFIX + name if name.startswith(obeyed) else name: env[name] for name in env}
        arguments = [str(own_mount_rights), str(len(own_mounts)), *own_mounts]
        if self._perl and not ports:
            return [self._perl, "-e", _PERL_ENTRY, *arguments], deferred
        # A link on the way to the interpreter could lie in a folder that earlier jobs have written.
        python, *boot = isolated_python("ctxboxd.sandbox.backends.bubblewrap_entry")
        arguments = [str(PROXY_FD), str(RULESET_FD), ",".join(map(str, ports)), *arguments]
        return [os.path.realpath(python), *boot, *arguments], deferred

    def _mounts(self, plan: Plan, scratch: Scratch) -> list[str]:
        # These are keyed by destination. A later entry replaces an earlier one, so the strictest come last.
        mounts = {"/tmp": ["--bind", scratch.own_tmp]}
        mounts |= {path: ["--ro-bind-try", path] for path in plan.shared_tmp}
        mounts |= _overlay_mounts(plan, scratch)
        mounts |= {path: ["--bind", path] for path in (*plan.writable, *plan.pinned(), scratch.tmp)}
        mounts |= {path: ["--bind", own] for path, own in plan.swapped}
        rebuilt = sorted({*self._hidden_outside(plan)[1], *_parents_of_missing(plan)})
        for path, _ in (entry for folder in rebuilt for entry in entries_of(folder, stamp(folder))):
            with logging_failure("reading a symlink for the sandbox", errnos=(*UNREACHABLE, errno.EINVAL)):
                mounts.setdefault(
                    path, ["--symlink", os.readlink(path)] if os.path.islink(path) else ["--ro-bind-try", path]
                )
        emptied = [*rebuilt, *(path for path in plan.private if _is_in_view(plan, path))]
        mounts |= {path: ["--tmpfs"] for path in emptied}
        mounts |= {path: ["--ro-bind", path] for path in (*dict(plan.read_only), scratch.inputs)}
        if plan.hidden:
            _make_masks(self._masks)
        stand_ins = _stand_ins(plan, scratch)
        for item in plan.hidden:
            mask = f"{self._masks}/{'empty' if item.looks_empty else 'folder' if item.is_dir else 'file'}"
            if item.stand_in is not None:
                write_atomically(mask := stand_ins[item.path], os.fsencode(item.stand_in))
            if _is_in_view(plan, item.path):
                mounts[item.path] = ["--ro-bind", mask]
        if len(mounts) > _MAX_MOUNTS:
            raise Refusal(
                f"The rules protect {len(mounts):,} separate paths, and bubblewrap can take {_MAX_MOUNTS:,}. "
                "Deny their folder instead, as in Read(./scans/**)."
            )
        # A mount covers what was below it, so parents go first.
        arguments = [word for path in sorted(mounts) for word in (*mounts[path], path)]
        return arguments + [word for path in emptied for word in ("--remount-ro", path)]


def _overlay_mounts(plan: Plan, scratch: Scratch) -> dict[str, list[str]]:
    """Returns the arguments for the overlays, and makes their upper folders."""
    if plan.state is None:
        return {}
    mounts = {path: ["--ro-bind-try", path] for path in plan.state.read_only}
    for overlay, upper, work in plan.state.folders_for(scratch):
        for folder in (upper, work):
            os.makedirs(folder, mode=0o700)
        sources = (word for source in overlay.sources for word in ("--overlay-src", source))
        mounts[overlay.path] = [*sources, "--overlay", upper, work]
    return mounts


def _stand_ins(plan: Plan, scratch: Scratch) -> dict[str, str]:
    """Maps each hidden file that has a stand-in to the file that is mounted in its place."""
    paths = (item.path for item in plan.hidden if item.stand_in is not None)
    return {path: f"{scratch.root}/stand-in-{number}" for number, path in enumerate(paths)}


def _parents_of_missing(plan: Plan) -> list[str]:
    """Returns the folders to rebuild on a tmpfs, so that a swapped folder which the user lacks has a mount point."""
    absent = (path for path, _ in plan.swapped if not os.path.exists(path))
    return [next(filter(os.path.isdir, parents(path))) for path in absent]


def _is_in_view(plan: Plan, path: str) -> bool:
    return not within_any(path, ["/tmp", "/dev"]) or within_any(path, [*plan.shared_tmp, *plan.writable])


def _make_masks(folder: str) -> None:
    """Makes what is mounted over hidden paths. Opening them must fail: an empty file would pass for the real one."""
    os.makedirs(f"{folder}/folder", mode=0, exist_ok=True)
    os.makedirs(f"{folder}/empty", mode=0o555, exist_ok=True)
    with suppress(FileExistsError):
        os.close(os.open(f"{folder}/file", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0))
