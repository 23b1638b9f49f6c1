"""One fatal line in the middle of a huge log, and twenty large jobs beside a small one."""

import random

from bench.common import median_and_p95, print_table, status_mb, throwaway_box, timed
from ctxboxd.supervisor.process_tree import LISTING

FATAL = "2026-01-05T10:11:12Z FATAL ledger write lost: shard 7 is read-only"


def write_log(path, megabytes, varied=False):
    chance = random.Random(1)

    def line():
        user = "".join(chance.choices("ghijklmnopqrstuvwxyz", k=9)) if varied else chance.randrange(10**6)
        level, what = chance.choice(
            [("INFO", "served"), ("INFO", "cached"), ("DEBUG", "queued"), ("ERROR", "retrying")]
        )
        return f"2026-01-05T10:{chance.randrange(60):02}:00Z {level} {what} user={user} id={chance.getrandbits(64):x}\n"

    ten_megabytes = "".join(line() for _ in range(170_000))[:10_000_000].rpartition("\n")[0] + "\n"
    with open(path, "w") as log:
        for index in range(megabytes // 10):
            log.write(ten_megabytes)
            if index == megabytes // 20:
                log.write(FATAL + "\n")


def huge_logs():
    rows = []
    for megabytes, varied in ((50, False), (50, True), (500, False)):
        with throwaway_box() as box:
            write_log(box.project / "app.log", megabytes, varied)
            wire = box.bridge()
            wire.tool("ctx_execute", language="shell", code="true")
            milliseconds, reply = timed(wire.tool, "ctx_execute", language="shell", code="cat app.log")
            worker = max(status_mb(pid, "VmHWM") for pid in LISTING.descendants(box.pid))
            name = f"{megabytes} MB, random words" if varied else f"{megabytes} MB"
            sizes = status_mb(box.pid, "VmHWM"), worker
            rows.append(
                [name, milliseconds / 1000, *sizes, len(reply.encode()), FATAL in reply, "wasn't kept" in reply]
            )
    print_table(["log", "s", "daemon peak MB", "worker peak MB", "reply", "fatal line", "says what wasn't kept"], rows)


def twenty_at_once():
    with throwaway_box() as box:
        write_log(box.project / "app.log", 10)
        large, small = box.bridge(), box.bridge()

        def small_calls():
            return median_and_p95([timed(small.tool, "ctx_execute", language="sh", code="echo")[0] for _ in range(30)])

        small_calls()
        alone = small_calls()
        for index in range(20):
            code = f"cat app.log; echo FATAL job {index} lost; cat app.log"
            large.ask("tools/call", {"name": "ctx_execute", "arguments": {"language": "sh", "code": code}}, index)
        beside = small_calls()
        replies = [large.receive() for _ in range(20)]
        own = sum(f"FATAL job {reply['id']} lost" in reply["result"]["content"][0]["text"] for reply in replies)
    print_table(["small call", "median ms", "p95 ms"], [["alone", *alone], ["beside twenty 20 MB jobs", *beside]])
    print(f"{own} of 20 replies had their own answer")


if __name__ == "__main__":
    huge_logs()
    twenty_at_once()
