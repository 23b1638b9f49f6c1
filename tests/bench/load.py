"""32 clients in 8 projects make mixed calls. Every reply must be its own, and the daemon must stay flat.

python -m bench.load [CALLS]
"""

import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

from bench.common import print_table, status_mb, throwaway_box, timed

STAGES = 5


def work(wire, project, client, calls, stage):
    chance = random.Random(f"{client}-{stage}")
    for number in range(calls):
        token, kind = f"c{client}s{stage}n{number}x", chance.random()
        if kind < 0.1:
            assert (
                wire.tool("ctx_execute", language="sh", code=f"echo {token}; cat name")
                == f"{token}\n{project}"
            )
        elif kind < 0.13:
            reply = wire.tool("ctx_execute", language="sh", code=f"seq 3000; echo FATAL {token}; exit 1")
            assert token in wire.tool("ctx_read", id=re.search(r"run:\d+", reply)[0], lines="3001"), reply
        elif kind < 0.2:
            wire.tool("ctx_index", content=f"{token} note", source=f"client{client}")
            assert f"{token} note" in (reply := wire.tool("ctx_read", id=f"client{client}")), reply
        else:
            assert (reply := wire.tool("ctx_search", queries="project")).count(f"project {project}") == 1, (
                reply
            )


def main(calls):
    with throwaway_box() as box:
        clients = []
        for number in range(32):
            folder = box.write(box.root / f"p{number % 8}/name", f"p{number % 8}").parent
            clients.append((box.bridge(cwd=folder), folder.name, number))
            clients[-1][0].tool("ctx_index", content=f"project {folder.name}", source="about")
        pid, rows = box.pid, []
        for stage in range(STAGES):
            with ThreadPoolExecutor(len(clients)) as pool:
                share = calls // STAGES // len(clients)
                took, _ = timed(list, pool.map(lambda client, at=(share, stage): work(*client, *at), clients))
            counts = (len(os.listdir(f"/proc/{pid}/{name}")) for name in ("fd", "task"))
            wal = sum(path.stat().st_size for path in box.data.glob("projects/*/*-wal")) / 1e6
            rows.append(
                [(stage + 1) * share * len(clients), took / 1000, status_mb(pid, "VmRSS"), *counts, wal]
            )
        print_table(["calls", "s", "daemon MB", "descriptors", "threads", "WAL MB"], rows)
        print((box.data / "daemon.log").read_text())


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50_000)
