"""Tries each default limit just under and just over, while a monitor caps memory and time.

python -m bench.limits [KEY...]
"""

import gzip
import json
import os
import sys
import time

from bench.common import capped, print_table, throwaway_box
from ctxboxd.config.schema import Limits, Settings
from harness import http_server, wait_until

DEFAULTS = Limits()
LINE = "a line of ordinary words in a file\n"


def filler(size):
    return (LINE * (size // len(LINE) + 1))[:size]


def answer(response):
    return response["error"]["message"] if "error" in response else response["result"]["text"]


def call(box, method, **params):
    with box.wire() as wire:
        wire.peer.settimeout(None)
        return answer(wire.request(method, {"caller": box.caller, **params}))


def shell(box, code, **params):
    return call(box, "ctx_execute", language="sh", code=code, **params)


def request_bytes(box, size):
    message = {"jsonrpc": "2.0", "id": 1, "method": "ctx_index", "params": {"caller": box.caller, "content": ""}}
    message["params"]["content"] = filler(size - len(json.dumps(message))).replace("\n", " ")
    with box.wire() as wire:
        wire.send(message)
        return answer(wire.receive())


def json_depth(box, depth):
    # The request, its params and _meta are three levels.
    return call(box, "jobs", _meta={"a": json.loads("[" * (depth - 3) + "]" * (depth - 3))})


def script_bytes(box, size):
    return shell(box, ("true some ordinary words\n" * size)[: size - 30].rpartition("\n")[0].ljust(size, "\n"))


def batch_commands(box, count):
    return call(box, "ctx_batch_execute", commands=["true"] * count)


def queued_jobs(box, count):
    jobs = DEFAULTS.running_jobs + count
    with box.wire() as wire:
        for number in range(jobs):
            wire.ask(
                "ctx_execute",
                {"caller": box.caller, "language": "sh", "code": "until [ -e go ]; do sleep 1; done"},
                number,
            )
        wait_until(lambda: box.call("daemon.status")["queued"] == min(count, DEFAULTS.queued_jobs), 60)
        assert box.call("daemon.status")["jobs"] == DEFAULTS.running_jobs
        time.sleep(1)
        box.write("go")
        return "".join(answer(wire.receive()) for _ in range(jobs))


def job_memory_bytes(box, size):
    # The interpreter itself needs a little, so this limit is tried 2% to either side.
    held = int(size * (1.02 if size > DEFAULTS.job_memory_bytes else 0.98))
    return call(box, "ctx_execute", language="python", code=f"import time; held = b'x' * {held}; time.sleep(2)")


def job_processes(box, count):
    return shell(box, f"for ((n = 1; n < {count}; n++)); do sleep 10 & done; wait")


def output_bytes(box, size):
    return shell(box, f"yes {LINE.strip()} | head -c {size}")


def indexed_file_bytes(box, size):
    box.write("large.txt", filler(size))
    return call(box, "ctx_index", path="large.txt")


def fetched_body_bytes(box, size):
    body = gzip.compress(filler(size).encode())
    with http_server(lambda _: (200, {"Content-Encoding": "gzip"}, body)) as server:
        return call(box, "ctx_fetch_and_index", url=server.url)


def redirects(box, count):
    def hop(request):
        left = int(request.path[1:])
        return (302, {"Location": f"/{left - 1}"}, "") if left else "arrived"

    with http_server(hop) as server:
        return call(box, "ctx_fetch_and_index", url=f"{server.url}/{count}")


def sessions(box, count):
    for number in range(count):
        shell(box, "kept=1", session=f"s{number}")
    return shell(box, "echo $kept", session="s0")


def image_bytes(box, size):
    header = b"GIF89a\1\0\1\0"
    box.write("a.gif", header.ljust(size, b"\0"))
    return call(box, "ctx_read", id="a.gif")


def aged_run(box, change):
    """What is said of the first of two runs, after `change` to its folder and a restart."""
    shell(box, "echo first")
    shell(box, "echo second")
    box.cli("daemon", "stop")
    change(next(box.data.glob("projects/*/runs/1")))
    box.cli("daemon", "start")
    time.sleep(3)
    return call(box, "ctx_read", id="run:1")


def run_days(box, days):
    age = (DEFAULTS.run_days + (0.01 if days > DEFAULTS.run_days else -0.01)) * 86400
    return aged_run(box, lambda folder: os.utime(folder, (time.time() - age,) * 2))


def run_bytes(box, size):
    def fill(folder):
        with open(folder / "ballast", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, size + (0 if size > DEFAULTS.run_bytes else -100_000))

    return aged_run(box, fill)


def max_timeout(box, milliseconds):
    return shell(box, "true", timeout=milliseconds)


def background_lifetime(box, milliseconds):
    return shell(box, "true", timeout=milliseconds, background=True)


TRIALS = [
    *(request_bytes, json_depth, script_bytes, batch_commands, queued_jobs, job_memory_bytes, job_processes),
    *(output_bytes, indexed_file_bytes, fetched_body_bytes, redirects, run_days, run_bytes, background_lifetime),
    *(max_timeout, sessions, image_bytes),
]


def key_of(trial):
    first, *rest = trial.__name__.split("_")
    return first + "".join(map(str.title, rest))


def attempt(trial, excess):
    """Seconds, and the peak of the daemon and its helpers in MB. Fails unless just the excess names the limit."""
    limit = getattr(DEFAULTS, trial.__name__, None) or getattr(Settings(), trial.__name__)
    with throwaway_box() as box:
        with capped(box, megabytes=6000 if trial is job_memory_bytes else 2000, seconds=120) as used:
            reply = trial(box, limit + excess)
        assert (key_of(trial) in reply) == bool(excess), reply[:500]
        assert excess or not any(word in reply for word in ("limits.", "failed unexpectedly", "Refused")), reply[:500]
        assert shell(box, "echo ok") == "ok\n"
    return used.seconds, round(used.peak)


if __name__ == "__main__":
    chosen = [trial for trial in TRIALS if key_of(trial) in sys.argv or not sys.argv[1:]]
    rows = ([key_of(trial), *attempt(trial, 0), *attempt(trial, 1)] for trial in chosen)
    print_table(["Limit", "At it, s", "MB", "Just over, s", "MB"], rows)
