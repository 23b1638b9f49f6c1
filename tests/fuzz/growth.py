"""Looks for input whose cost grows faster than its size: each piece, and random runs of pieces, many times over.

python -m fuzz.growth [SECONDS_EACH [TARGET...]]
"""

import gc
import random
import signal
import sys
import time
import traceback
from itertools import pairwise

from fuzz.targets import TARGETS

# A shape is reported only if its cost outgrows its size at both steps. The shell's parser does so at the
# first, until its time allowance, which is linear, cuts it short.
SIZES = (4000, 40_000, 200_000)
# The cost may grow this many times faster than the size, and any cost under QUICK_SECONDS passes.
MAX_EXCESS = 3
QUICK_SECONDS = 0.3
TIMEOUT_SECONDS = 30


class TooSlow(BaseException):
    pass


def give_up(*_):
    raise TooSlow


def cost(target, shape, size):
    """Returns the processor time that the target takes on this shape, at about `size` bytes."""
    start, first, middle, second = shape
    times = size // len(first + second)
    started = time.process_time()
    signal.setitimer(signal.ITIMER_VIRTUAL, TIMEOUT_SECONDS)
    gc.disable()  # One full collection in a large test process takes longer than most checks.
    try:
        target.check(start + first * times + middle + second * times)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        gc.enable()
    return time.process_time() - started


def shapes(target, chance):
    """Yields shapes of input without end: a start, a repeated part, a middle and a second repeated part."""
    for piece in target.pieces:
        yield b"", piece, target.made_up(chance, 3), b""
    while True:
        first = chance.choice(target.pieces) + target.made_up(chance, 2)
        second = target.made_up(chance, 2) if chance.random() < 0.3 else b""
        yield target.made_up(chance, 3), first, target.made_up(chance, 3), second


def problem_with(target, shape, sizes=SIZES):
    """Describes a crash or a cost that outgrows the size, or returns None.

    It compares processor time within this process, so a slow or busy machine changes nothing.
    """
    signal.signal(signal.SIGVTALRM, give_up)
    try:
        costs = [cost(target, shape, sizes[0])]
        for smaller, size in pairwise(sizes):
            costs.append(cost(target, shape, size))
            if costs[-1] < max(QUICK_SECONDS, costs[-2] * MAX_EXCESS * size / smaller):
                return None
    except (TooSlow, Exception) as error:
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "ctxboxd" in frame.filename]
        if not ours:
            return repr(error)
        return f"{error!r:.100} at {ours[-1].filename.rpartition('/')[2]}:{ours[-1].lineno}"
    return ", then ".join(f"{seconds:.2f} s" for seconds in costs)


def main(seconds="60", *names):
    problems = 0
    for name in names or TARGETS:
        deadline = time.monotonic() + float(seconds)
        for tried, shape in enumerate(shapes(TARGETS[name], random.Random()), 1):
            if problem := problem_with(TARGETS[name], shape):
                problems += 1
                print(f"  {name} {shape}: {problem}", flush=True)
            if time.monotonic() > deadline:
                print(f"{name}: {tried:,} shapes", flush=True)
                break
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
