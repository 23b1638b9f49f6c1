"""Limits that the kernel enforces, where a cgroup (version 2) has been delegated to the daemon."""

import os

from ctxboxd.supervisor.messages import MEMORY_LIMIT, PROCESS_LIMIT, LaunchSpec
from ctxboxd.support.errors import UNREADABLE, logging_failure

_MOUNT = "/sys/fs/cgroup"
_CONTROLLERS = {"memory", "pids"}
_DAEMON, _JOB = "daemon", "job-"
PID_MAX_LIMIT = 1 << 22


def _read(folder: str, name: str) -> list[str]:
    with open(f"{folder}/{name}") as file:
        return file.read().split()


def _write(folder: str, name: str, value: int | str) -> None:
    with open(f"{folder}/{name}", "wb", buffering=0) as file:
        file.write(str(value).encode())


def is_delegated(folder: str) -> bool:
    """Whether the cgroup is the daemon's alone. A terminal's may be writable too, but is not ours to rearrange."""
    with logging_failure("reading the daemon's cgroup", UNREADABLE):
        is_alone = _read(folder, "cgroup.procs") == [str(os.getpid())]
        has_controllers = _CONTROLLERS.issubset(_read(folder, "cgroup.controllers"))
        return is_alone and has_controllers and os.access(f"{folder}/cgroup.subtree_control", os.W_OK)
    return False


def claim() -> str:
    """Returns the folder in which jobs get their cgroups, or "". Call it before the daemon has children."""
    with logging_failure("setting up cgroups", expected=(FileNotFoundError,)):
        with open("/proc/self/cgroup") as memberships:
            own = [_MOUNT + line[3:].rstrip("\n") for line in memberships if line.startswith("0::")]
        if not own or not is_delegated(own[0]):
            return ""
        # A cgroup that hands out controllers may hold no process itself.
        os.makedirs(f"{own[0]}/{_DAEMON}", exist_ok=True)
        _write(f"{own[0]}/{_DAEMON}", "cgroup.procs", os.getpid())
        _write(own[0], "cgroup.subtree_control", " ".join(f"+{name}" for name in _CONTROLLERS))
        return own[0]
    return ""


def cgroup_of(spec: LaunchSpec) -> str:
    """Returns the folder of a job's cgroup, or "" if it gets none."""
    return f"{spec.cgroups}/{_JOB}{os.path.basename(spec.scratch)}" if spec.cgroups and spec.max_memory else ""


class JobCgroup:
    """The cgroup that holds one job to its limits."""

    def __init__(self, folder: str, memory: int, tasks: int) -> None:
        self._folder = folder
        os.mkdir(self._folder)
        try:
            _write(self._folder, "memory.max", memory)
            _write(self._folder, "memory.oom.group", 1)
            _write(self._folder, "pids.max", min(tasks, PID_MAX_LIMIT))
            # Otherwise a job past its limit would go on in swap.
            if os.path.exists(f"{self._folder}/memory.swap.max"):
                _write(self._folder, "memory.swap.max", 0)
        except OSError:
            self.remove()
            raise

    def join(self) -> None:
        _write(self._folder, "cgroup.procs", 0)

    def exceeded(self) -> str:
        if self._count("memory.events", "oom") and self._count("memory.events", "oom_kill"):
            return MEMORY_LIMIT
        return PROCESS_LIMIT if self._count("pids.events", "max") else ""

    def _count(self, file: str, event: str) -> int:
        words = _read(self._folder, file)
        return int(words[words.index(event) + 1])

    def remove(self) -> None:
        os.rmdir(self._folder)
