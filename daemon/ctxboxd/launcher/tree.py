"""What a supervisor does with the processes of its job, short of ending them."""

import os
import signal

from ctxboxd.launcher import processes


class JobTree:
    """Everything below the supervisor. `helpers` counts the sandbox's own processes, which come first."""

    def __init__(self, helpers: int) -> None:
        self._helpers = helpers
        self._frozen: set[int] = set()

    def scripts(self) -> list[int]:
        """The live processes that are the script's, not the sandbox's."""
        return [*filter(processes.is_alive, processes.descendants(os.getpid())[self._helpers :])]

    def innermost_helper(self) -> int | None:
        """It is in the sandbox's namespaces, and no script can move it to others. None until it has started."""
        found = processes.descendants(os.getpid())
        return found[self._helpers - 1] if 0 < self._helpers <= len(found) else None

    def freeze(self) -> None:
        while running := set(processes.descendants(os.getpid())) - self._frozen:
            processes.kill_all(running, signal.SIGSTOP)
            self._frozen |= running

    def thaw(self) -> set[int]:
        """Gives the processes that were frozen."""
        thawed, self._frozen = self._frozen, set()
        processes.kill_all(thawed, signal.SIGCONT)
        return thawed

    def interrupt(self) -> None:
        processes.kill_all(self.scripts(), signal.SIGINT)
