"""Has a job's supervisor make its connections, where the kernel can't tell its Unix sockets from the host's."""

from ctxboxd.protected.path_rules import Watch
from ctxboxd.sandbox.backends.seccomp import stopping_at
from ctxboxd.sandbox.plan import Invocation, Plan

NO_OWN_SOCKETS = (
    "A job can't make Unix sockets of its own (socketpair works). That needs Linux 5.14 with unix_diag, and a "
    "supervisor that may look into its job."
)


def connecting_watch(plan: Plan, invocation: Invocation, machine: str, has_namespaces: bool) -> Watch:
    """A job whose writes aren't recorded gets a watch for this alone."""
    watch = invocation.watch or Watch(
        b"", (invocation.scratch.root,), plan.writable, has_builder=has_namespaces
    )
    stopping = stopping_at(("connect", "socketpair"), machine, watch.filter)
    return watch._replace(filter=stopping, makes_connections=True)
