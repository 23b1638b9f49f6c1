"""Looks for input whose cost grows faster than its size: each piece, and random runs of pieces, many times over.

python -m fuzz.growth [SECONDS_EACH [TARGET...]]
"""

import random
import signal
import sys
import time
import traceback

from fuzz.targets import TARGETS

SMALL, LARGE = 4000, 40_000
# Ten times the input may take this many times as long, unless it is quick anyway.
MOST_RATIO, QUICK_SECONDS = 30, 0.3
PATIENCE_SECONDS = 5


class TooSlow(BaseException):
    pass


def give_up(*_):
    raise TooSlow


def cost(target, shape, size):
    start, first, middle, second = shape
    times = size // len(first + second)
    started = time.process_time()
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE_SECONDS)
    try:
        target.check(start + first * times + middle + second * times)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return time.process_time() - started


def shapes(target, chance):
    """(start, a repeated part, middle, a second repeated part)"""
    for piece in target.pieces:
        yield b"", piece, target.made_up(chance, 3), b""
    while True:
        first = chance.choice(target.pieces) + target.made_up(chance, 2)
        second = target.made_up(chance, 2) if chance.random() < 0.3 else b""
        yield target.made_up(chance, 3), first, target.made_up(chance, 3), second


def problem_with(target, shape):
    try:
        for _ in range(2):  # Once may be noise.
            small, large = cost(target, shape, SMALL), cost(target, shape, LARGE)
            if large < QUICK_SECONDS or large < MOST_RATIO * small:
                return None
    except (TooSlow, Exception) as error:
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "ctxboxd" in frame.filename]
        return (
            f"{error!r:.100} at {ours[-1].filename.rpartition('/')[2]}:{ours[-1].lineno}"
            if ours
            else repr(error)
        )
    return f"{small:.2f} s, then {large:.2f} s"


def main(seconds="60", *names):
    signal.signal(signal.SIGVTALRM, give_up)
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
