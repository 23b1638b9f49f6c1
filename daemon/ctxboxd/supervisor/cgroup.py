"""Limits that the kernel enforces, where a cgroup (version 2) has been delegated to the daemon."""

import os

from ctxboxd.supervisor.messages import MEMORY, PROCESSES

_MOUNT = "/sys/fs/cgroup"
_CONTROLLERS = {"memory", "pids"}
_DAEMON, _JOB = "daemon", "job-"
_MOST_TASKS = 1 << 22


def _read(folder: str, name: str) -> list[str]:
    with open(f"{folder}/{name}") as file:
        return file.read().split()


def _write(folder: str, name: str, value: int | str) -> None:
    with open(f"{folder}/{name}", "wb", buffering=0) as file:
        file.write(str(value).encode())


def is_delegated(folder: str) -> bool:
    """A terminal's or an editor's cgroup may be writable too, but is not ours to rearrange."""
    try:
        is_alone = _read(folder, "cgroup.procs") == [str(os.getpid())]
        has_controllers = _CONTROLLERS.issubset(_read(folder, "cgroup.controllers"))
    except OSError:
        return False
    return is_alone and has_controllers and os.access(f"{folder}/cgroup.subtree_control", os.W_OK)


def claim() -> str:
    """Called before the daemon has children. The folder in which jobs get their cgroups, or "" for none."""
    try:
        with open("/proc/self/cgroup") as memberships:
            own = [_MOUNT + line[3:].rstrip("\n") for line in memberships if line.startswith("0::")]
        if not own or not is_delegated(own[0]):
            return ""
        # A cgroup that hands out controllers may hold no process itself.
        os.makedirs(f"{own[0]}/{_DAEMON}", exist_ok=True)
        _write(f"{own[0]}/{_DAEMON}", "cgroup.procs", os.getpid())
        _write(own[0], "cgroup.subtree_control", " ".join(f"+{name}" for name in _CONTROLLERS))
        return own[0]
    except OSError:
        return ""


class JobCgroup:
    """The cgroup that holds one job to its limits."""

    def __init__(self, parent: str, memory: int, tasks: int) -> None:
        self._folder = f"{parent}/{_JOB}{os.urandom(4).hex()}"
        os.mkdir(self._folder)
        try:
            _write(self._folder, "memory.max", memory)
            _write(self._folder, "memory.oom.group", 1)
            _write(self._folder, "pids.max", min(tasks, _MOST_TASKS))
            # Else a job past its limit would go on in swap.
            if os.path.exists(f"{self._folder}/memory.swap.max"):
                _write(self._folder, "memory.swap.max", 0)
        except OSError:
            self.remove()
            raise

    def join(self) -> None:
        _write(self._folder, "cgroup.procs", 0)

    def exceeded(self) -> str:
        if self._count("memory.events", "oom") and self._count("memory.events", "oom_kill"):
            return MEMORY
        return PROCESSES if self._count("pids.events", "max") else ""

    def _count(self, file: str, event: str) -> int:
        words = _read(self._folder, file)
        return int(words[words.index(event) + 1])

    def remove(self) -> None:
        os.rmdir(self._folder)
