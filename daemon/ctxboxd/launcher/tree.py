"""What a supervisor does with the processes of its job, short of ending them."""

import signal

from ctxboxd.launcher import processes
from ctxboxd.launcher.processes import LISTING


class JobTree:
    """Everything below the supervisor. `helpers` counts the sandbox's own processes, which come first."""

    def __init__(self, helpers: int) -> None:
        self._helpers = helpers
        self._frozen: set[int] = set()
        # Of a session: the processes of its earlier calls, and those of a call that was interrupted.
        self._earlier: set[int] = set()
        self._interrupted: set[int] = set()

    def scripts(self) -> list[int]:
        """The live processes that are the script's, not the sandbox's."""
        return [*filter(LISTING.is_alive, LISTING.of_the_job()[self._helpers :])]

    def innermost_helper(self) -> int | None:
        """It is in the sandbox's namespaces, and no script can move it to others. None until it has started."""
        found = LISTING.of_the_job()
        return found[self._helpers - 1] if 0 < self._helpers <= len(found) else None

    def freeze(self) -> None:
        while running := set(LISTING.of_the_job()) - self._frozen:
            processes.kill_all(running, signal.SIGSTOP)
            self._frozen |= running

    def thaw(self) -> None:
        self._earlier, self._frozen = self._frozen, set()
        processes.kill_all(self._earlier, signal.SIGCONT)

    def started_in_call(self) -> set[int]:
        """The first of the script's processes is the interpreter."""
        return set(self.scripts()[1:]) - self._earlier

    def interrupt(self, with_copies: bool) -> None:
        """Earlier calls' helpers, such as a pool's workers, are part of the session's state and are spared."""
        alive, self._interrupted = self.scripts(), self.started_in_call()
        copies = (
            pid for pid in alive if with_copies and LISTING.command_of(pid) == LISTING.command_of(alive[0])
        )
        processes.kill_all({*alive[:1], *copies, *self._interrupted}, signal.SIGINT)

    def end_interrupted(self) -> None:
        """What an interrupted call has left would otherwise go on in the next. Freeze the tree first."""
        for pid in self._interrupted & self._frozen:
            processes.kill_all([pid, *LISTING.descendants(pid)])
        self._interrupted = set()
