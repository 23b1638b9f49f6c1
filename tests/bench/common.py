import os
import signal
import statistics
import threading
import time
from contextlib import contextmanager
from itertools import chain
from types import SimpleNamespace

from ctxboxd.supervisor.process_tree import LISTING
from harness import Box


@contextmanager
def throwaway_box():
    box = Box()
    try:
        yield box
    finally:
        box.close()


@contextmanager
def capped(box, megabytes, seconds):
    """Measures the daemon and all below it, and kills it past either cap, which fails the call in flight."""
    used, done, lock = SimpleNamespace(peak=0, seconds=0), threading.Event(), box.data / "daemon.lock"
    box.cli("daemon", "start")
    started = time.monotonic()

    def watch():
        while not used.peak or not done.wait(0.1):
            pid = int(lock.read_text())
            used.peak = max(used.peak, sum(status_mb(process, "Pss") for process in (pid, *LISTING.descendants(pid))))
            if used.peak > megabytes or time.monotonic() - started > seconds:
                return os.kill(pid, signal.SIGKILL)

    (monitor := threading.Thread(target=watch)).start()
    try:
        yield used
    finally:
        used.seconds = time.monotonic() - started
        done.set()
        monitor.join()
        assert used.peak <= megabytes and used.seconds <= seconds, used


def timed(action, *arguments, **options):
    """(milliseconds, result)"""
    started = time.perf_counter()
    result = action(*arguments, **options)
    return (time.perf_counter() - started) * 1000, result


def median_and_p95(values):
    ordered = sorted(values)
    return statistics.median(ordered), ordered[min(len(ordered) - 1, int(len(ordered) * 0.95))]


def status_mb(pid, field):
    """A size from /proc, such as VmRSS, VmHWM or Pss."""
    try:
        with open(f"/proc/{pid}/{'smaps_rollup' if field == 'Pss' else 'status'}") as status:
            return next((int(line.split()[1]) / 1000 for line in status if line.startswith(f"{field}:")), 0)
    except OSError:
        return 0


def is_alive(pid):
    return status_mb(pid, "VmRSS") > 0


def cpu_seconds(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return sum(map(int, stat.read().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")
    except OSError:
        return 0


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(flush=True)
