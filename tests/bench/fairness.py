"""One project keeps hundreds of calls of one kind waiting. How long does the same kind take in another?

python -m bench.fairness
"""

import statistics
import threading
import time
from contextlib import contextmanager, suppress

from bench.common import print_table, throwaway_box, timed

TEXT = "".join(f"# Part {number}\nword{number % 97} retry policy and timeout\n" for number in range(2000))
SMALL_RUN = ("ctx_execute", {"language": "sh", "code": "echo ok"})
LARGE_RUN = ("ctx_execute", {"language": "sh", "code": "seq 500000"})
SEARCH = ("ctx_search", {"queries": "retry policy word7"})
# The busy project's call, and the quiet one's.
FLOODS = {
    "jobs that sleep for a minute": (("ctx_execute", {"language": "sh", "code": "sleep 60"}), SMALL_RUN),
    "short jobs": (SMALL_RUN, SMALL_RUN),
    "jobs with 3 MB of output": (LARGE_RUN, LARGE_RUN),
    "searches": (SEARCH, SEARCH),
    "indexing": (("ctx_index", {"content": TEXT}), ("ctx_index", {"content": "a note"})),
}
BACKLOG = 250


@contextmanager
def flooded(box, call):
    """Gives the list of how long each of the flood's answered calls took."""
    wire, waits = box.bridge(), []
    wire.tool("ctx_index", content=TEXT)

    def keep_up():
        with suppress(OSError, ValueError):
            while True:
                asked = float(wire.receive()["id"])
                waits.append((time.monotonic() - asked) * 1000)
                wire.ask_tool(*call, str(time.monotonic()))

    for _ in range(BACKLOG):
        wire.ask_tool(*call, str(time.monotonic()))
    (thread := threading.Thread(target=keep_up)).start()
    time.sleep(8)
    yield waits
    wire.peer.kill()
    thread.join()


def times(wire, call):
    return [timed(wire.tool, call[0], **call[1])[0] for _ in range(15)]


def compare(name, busy_call, quiet_call):
    with throwaway_box() as box:
        quiet = box.bridge(cwd=box.write(box.root / "quiet/a").parent)
        quiet.tool("ctx_index", content=TEXT)
        alone = times(quiet, quiet_call)
        with flooded(box, busy_call) as waits:
            beside = times(quiet, quiet_call)
            own = statistics.median(waits[-50:]) if waits else "none answered"
    return [name, statistics.median(alone), statistics.median(beside), max(beside), own]


if __name__ == "__main__":
    header = [f"{BACKLOG} waiting", "Another project alone, ms", "Beside them", "At worst", "The busy project's own"]
    print_table(header, (compare(name, *calls) for name, calls in FLOODS.items()))
