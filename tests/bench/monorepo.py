"""A run and a search in a large project with four denies, against an empty one; and what a busy log costs.

python -m bench.monorepo
"""

import json
import os
import time

from bench.common import cpu_seconds, print_table, throwaway_box, timed
from bench.speed import script, take_turns
from ctxboxd.supervisor.process_tree import LISTING

DENIES = ["Read(.env)", "Read(.env.*)", "Read(secrets/**)", "Read(*.pem)"]
SIZES = {"empty": (0, 0), "large": (22_000, 150_000), "ten times the folders": (220_000, 150_000)}


def fill(top, folders, files):
    paths = [f"{top}/packages/p{n // 2000}/m{n // 40 % 50}/d{n % 40}" for n in range(folders)]
    for path in paths:
        os.makedirs(path)
    for n in range(files):
        os.mknod(f"{paths[n % folders]}/f{n}.ts")
    for path in paths[:: folders // 4] if folders else ():
        os.mknod(f"{path}/.env")


def opened(box, name, folders, files):
    (top := box.root / name.replace(" ", "-")).mkdir()
    fill(top, folders, files)
    box.write(top / "docs/a.md", "# Retries\n\nA failed call is tried again.\n")
    wire = box.bridge(cwd=top)
    first, _ = timed(script(wire, "shell"))
    wire.tool("ctx_index", path="docs")
    return wire, first


def search(wire):
    def call():
        assert "tried again" in wire.tool("ctx_search", queries="retries")

    return call


def busy_log(box):
    """The share of a core that the daemon and its helpers use, with 5,000 files indexed."""
    for n in range(5000):
        box.write(f"src/d{n // 10}/m{n}.py", f"def f{n}():\n    return {n}\n")
    log = box.write("app.log", "GET /orders 200 in 12 ms\n" * 20_000)
    box.call("ctx_index", {"path": "."})
    time.sleep(3)
    daemon = box.pid

    def used():
        return {pid: cpu_seconds(pid) for pid in (daemon, *LISTING.descendants(daemon))}

    before = used()
    for n in range(150):
        with log.open("a") as file:
            file.write(f"GET /orders/{n} 200 in 12 ms\n")
        time.sleep(0.2)
    share = sum(seconds - before.get(pid, 0) for pid, seconds in used().items()) / 30
    assert "orders/149" in box.cli("search", "orders 149").stdout
    return share


def main():
    with throwaway_box() as box:
        box.write(box.home / ".claude/settings.json", json.dumps({"permissions": {"deny": DENIES}}))
        rows, wires, firsts = [], {}, {}
        for name, size in SIZES.items():
            wires[name], firsts[name] = opened(box, name, *size)
            contenders = {each: wires[each] for each in ("empty", name)}
            runs = take_turns({each: script(wire, "shell") for each, wire in contenders.items()})
            searches = take_turns({each: search(wire) for each, wire in contenders.items()}, pause=0.1)
            figures = [(took[name][0], f"{took[name][0] / took['empty'][0]:.2f}") for took in (runs, searches)]
            rows.append([name, firsts[name], *figures[0], *figures[1]])
        print_table(["project", "first run, ms", "a run", "against empty", "a search", "against empty"], rows)
    with throwaway_box() as box:
        print(f"A log that is written five times a second: {busy_log(box):.1%} of a core")


if __name__ == "__main__":
    main()
