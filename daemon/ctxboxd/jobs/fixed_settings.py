"""Tells whether a sandbox that outlasts its calls still fits the next one. Call this from a thread."""

from contextlib import AsyncExitStack

from msgspec.structs import replace

from ctxboxd.jobs.prepare import Setup
from ctxboxd.jobs.sandbox import hold_open
from ctxboxd.policy.home_view import HomeView
from ctxboxd.support.files import inode_of, stamp
from ctxboxd.support.text import printable


def _fixed_settings(setup: Setup) -> dict[str, object]:
    """Returns the settings that are fixed when a sandbox starts, keyed by the message to show if one changes."""
    plan, scope = setup.plan, setup.request.scope
    limits, rules, hosts = scope.settings.limits, scope.config.policy.deciding_rules, setup.hosts
    sandbox = replace(scope.settings.sandbox, publish_ports=())
    if setup.request.is_shell:
        # Each command is checked anew and gets its own variables, and the proxy can be given other hosts.
        rules, hosts = [rule for rule in rules if rule.tool in ("Read", "Edit")], ()
        sandbox = replace(sandbox, env=(), outside=(), allow_hosts=())
        plan = replace(plan, network="proxy") if setup.has_proxy else plan
    covered = plan.read_only, plan.hidden
    # The user installs tools, and each script names its own entries of /tmp. Neither is a protection.
    home = HomeView(plan.home.closed)
    plan = replace(plan, shared_tmp=(), tmp="", has_files_in_tmp=False)
    lasting = replace(plan, home=home, private_home=None, swapped=(), read_only=(), hidden=())
    return {
        "the rules changed": rules,
        "the grants changed": (scope.config.grants, hosts, setup.tokens.each, setup.relayed_git),
        "the sandbox's settings changed": (setup.backend.name, sandbox, limits.job_memory_bytes, limits.job_processes),
        "the sandbox's plan changed, as a protected or hidden file was added or replaced": covered,
        "the sandbox's plan changed": (lasting, [*map(inode_of, plan.writable)]),
        "a socket that it may reach was made anew": [*map(stamp, plan.sockets)],
    }


class FixedSettings:
    """What a sandbox was started with. Make this just before it starts."""

    def __init__(self, setup: Setup, clean_up: AsyncExitStack) -> None:
        # A locked file that is replaced must get a new inode number, or `change` wouldn't notice.
        hold_open([path for path, _ in setup.plan.read_only], clean_up)
        self._at_start = _fixed_settings(setup)
        self._inodes = {path: inode_of(path) for path in setup.backend.held_by_inode(setup.plan)}

    def change(self, setup: Setup) -> str:
        """Returns why a call with this setup can't run in that sandbox, or ""."""
        if stale := next((path for path, inode in self._inodes.items() if inode_of(path) != inode), None):
            return f"{printable(stale)} was replaced, and it couldn't have read the new one"
        now = _fixed_settings(setup)
        return next((change for change in now if now[change] != self._at_start[change]), "")
