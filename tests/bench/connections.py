"""What a TCP connection costs a job under Landlock, whose supervisor makes it, against bubblewrap and no sandbox.

python -m bench.connections
"""

import statistics
import sys
from contextlib import ExitStack

from bench.common import print_table, throwaway_box
from harness import http_server
from network.test_shared_loopback import UNDER_A_FILTER

# It prints the median microseconds of a bare connection to its own server, and of a request to the host's.
SCRIPT = """
import socket, statistics, time, urllib.request
def median(work, rounds):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
server = socket.create_server(("127.0.0.1", 0))
def connect():
    with socket.socket() as client:
        client.connect(server.getsockname())
        server.accept()[0].close()
print(median(connect, 1000), median(lambda: urllib.request.urlopen(URL).read(), 200))
"""
WAYS = ("none", "bubblewrap", "landlock", "landlock, without pidfd_getfd")


def rows():
    with ExitStack() as stack:
        server = stack.enter_context(http_server(lambda _: "hello"))
        boxes = {way: stack.enter_context(throwaway_box()) for way in WAYS}
        for way, box in boxes.items():
            box.configure({"sandbox.backend": way.split(",")[0], "sandbox.allowHosts": [f"localhost:{server.port}"]})
            box.env["CTXBOX_SIMULATE"] = "landlock=4"
            if "pidfd_getfd" in way:
                box.serve(sys.executable, "-c", UNDER_A_FILTER, "docker")
        figures = {way: [] for way in WAYS}
        for _ in range(7):
            for way, box in boxes.items():
                figures[way].append([*map(float, box.ok("python", f"URL = {server.url!r}\n{SCRIPT}").split()[:2])])
    return [
        [way, *(f"{statistics.median(each):.0f}" for each in zip(*found, strict=True))]
        for way, found in figures.items()
    ]


if __name__ == "__main__":
    print_table(["Backend", "Connection to its own server, µs", "Request to a listed port, µs"], rows())
