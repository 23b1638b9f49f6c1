"""Kills the daemon at random moments during runs, indexing and fetches, and checks what is left.

python -m bench.crashes [KILLS]
"""

import os
import random
import re
import signal
import sqlite3
import sys
import time

from bench.common import throwaway_box
from harness import http_server, processes_with, unique_seconds, wait_until


def one_round(box, wire, number, url, marker, chance):
    """The calls that were acknowledged, by kind, with their replies."""
    for note in range(30):
        box.write(f"docs/{note}.md", f"# Note {note}\n" + f"round{number}x filler text\n" * 300)
    calls = {
        "run": ("ctx_execute", {"language": "sh", "code": f"seq 20000; echo FATAL run{number}x"}),
        "long": (
            "ctx_execute",
            {"language": "python", "code": f"import os; os.system('setsid sleep {marker}')"},
        ),
        "text": ("ctx_index", {"content": f"text{number}x", "source": f"text{number}"}),
        "folder": ("ctx_index", {"path": "docs"}),
        "page": ("ctx_fetch_and_index", {"url": f"{url}/page{number}x"}),
    }
    wire.request("ping")
    pid = int((box.data / "daemon.lock").read_text())
    for kind, (name, arguments) in calls.items():
        wire.ask("tools/call", {"name": name, "arguments": arguments}, kind)
    # Once the ping is answered, all of them are with the daemon. Every fifth round also waits for a result.
    wire.ask("ping", {}, "sent")
    responses = [wire.receive()]
    while "sent" not in (response["id"] for response in responses) or len(responses) <= (number % 5 == 4):
        responses.append(wire.receive())
    time.sleep(chance.uniform(0, 0.9))
    os.kill(pid, signal.SIGKILL)
    responses = [response for response in responses if response["id"] != "sent"]
    responses += [wire.receive() for _ in range(len(calls) - len(responses))]
    assert all("Interrupted" in response["error"]["message"] for response in responses if "error" in response)
    results = {response["id"]: response["result"] for response in responses if "result" in response}
    assert not any(result["isError"] for result in results.values()), results
    wait_until(lambda: not processes_with(f"sleep {marker}"))
    return {kind: result["content"][0]["text"] for kind, result in results.items()}


def survive(box, kills):
    """How many acknowledged calls were checked."""
    wire, marker, chance = box.bridge(), unique_seconds(), random.Random(1)
    with http_server(lambda request: request.path) as server:
        rounds = [one_round(box, wire, number, server.url, marker, chance) for number in range(kills)]
    for number, acknowledged in enumerate(rounds):
        if reply := acknowledged.get("run"):
            assert f"FATAL run{number}x" in wire.tool(
                "ctx_read", id=re.search(r"run:\d+", reply)[0], lines="20001"
            )
        for kind in acknowledged.keys() & {"text", "page"}:
            assert (
                f"{kind}{number}x" in wire.tool("ctx_search", queries=f"{kind}{number}x").partition("\n")[2]
            )
    assert {job["state"] for job in box.call("jobs", {"all": True})["jobs"]} <= {"exited", "interrupted"}
    box.cli("daemon", "stop")
    wait_until(lambda: not list((box.data / "tmp").glob("*")))
    for path in box.data.glob("projects/*/knowledge.db"):
        db = sqlite3.connect(path)
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)] and not list(
            path.parent.glob("*damaged*")
        )
        db.close()
    return sum(map(len, rounds))


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    with throwaway_box() as victim:
        print(f"{count} kills; all {survive(victim, count)} acknowledged calls survived")
