"""The program of a worker process. It calls the functions that the daemon sends, one at a time."""

import fcntl
import gc
import os
import pickle
import signal
import sys
import traceback

from ctxboxd.support.errors import Refusal
from ctxboxd.support.kernel import yield_when_memory_is_short


def _die_with_daemon(lifeline: int) -> None:
    """Makes the closing of the daemon's pipe raise SIGIO, which ends this process even in a regular expression."""
    if sys.platform == "darwin":  # There it is ignored by default.
        signal.signal(signal.SIGIO, lambda *_: os._exit(0))
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    lifeline, niceness = map(int, sys.argv[1:])
    _die_with_daemon(lifeline)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The daemon finishes its calls first, then ends us.
    os.nice(niceness)
    gc.set_threshold(50_000)  # The work makes many objects and few cycles.
    yield_when_memory_is_short()
    answers = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # A library that prints must not corrupt the answers.
    while size := int.from_bytes(sys.stdin.buffer.read(8), "big"):
        try:
            function, arguments = pickle.loads(sys.stdin.buffer.read(size))
            answer = pickle.dumps((function(*arguments), None))
        except (Refusal, OSError) as error:
            answer = pickle.dumps((None, error))
        except Exception as error:
            traceback.print_exc()
            answer = pickle.dumps((None, RuntimeError(repr(error))))
        answers.write(len(answer).to_bytes(8, "big") + answer)
        answers.flush()


if __name__ == "__main__":
    main()
