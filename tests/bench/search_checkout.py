"""The first search in a new clone, and what a switch of branches costs against indexing just the files that it changes.

python -m bench.search_checkout REPOSITORY FROM TO NAME
FROM and TO are branches that are far apart. NAME is a function that FROM defines.
"""

import shlex
import sys
import time

from bench.common import cpu_seconds, median_and_p95, print_table, throwaway_box, timed
from ctxboxd.supervisor.process_tree import LISTING


def measured(box, action):
    """The seconds of the clock, and those of the processor in the daemon and its workers."""

    def used():
        return {pid: cpu_seconds(pid) for pid in (box.pid, *LISTING.descendants(box.pid))}

    before = used()
    took, _ = timed(action)
    return took / 1000, sum(seconds - before.get(pid, 0) for pid, seconds in used().items())


def until_indexed(wire, name):
    while "still being indexed" in wire.tool("ctx_search", queries=name):
        time.sleep(0.2)


def main(repository, start, end, name):
    repository, start, end = map(shlex.quote, (repository, start, end))
    rows = []
    with throwaway_box() as box:
        box.sh(f"git clone -q -b {start} {repository} .")
        took, done = timed(box.cli, "search", name)
        print(
            f"The first search, with the daemon's start: {took / 1000:.1f} s\n{done.stdout[:120]}…{done.stdout[-150:]}"
        )
    with throwaway_box() as box:
        box.sh(f"git clone -q -b {start} {repository} .")
        wire = box.bridge()
        wire.tool("ctx_index", content="This starts the daemon and a worker.")
        rows.append(["indexing all", *measured(box, lambda: wire.tool("ctx_index", path="."))])
        time.sleep(3)
        for query in (name, "self", "how is a request's body read"):
            times = [timed(wire.tool, "ctx_search", queries=query)[0] for _ in range(30)]
            print(f"{query}: median {median_and_p95(times)[0]:.1f} ms")
        box.sh("git switch -q -c near; git ls-files '*.py' | head -20 | xargs sed -i '$a # more'; git commit -qam near")
        rows.append(["a switch that changes 20 files", *measured(box, lambda: until_indexed(wire, name))])
        changed = box.sh(f"git diff --name-only --no-renames --diff-filter=d HEAD origin/{end}").splitlines()
        box.sh(f"git switch -q {end}")
        rows.append([f"a switch that changes {len(changed):,}", *measured(box, lambda: until_indexed(wire, name))])
        alone = box.root / "alone"
        box.write(box.root / "changed", "\n".join(path for path in changed if not path.startswith('"')))
        box.sh(f"mkdir {alone}; tar c -T ../changed | tar x -C {alone}")
        wire = box.bridge(cwd=alone)
        rows.append(["indexing those alone", *measured(box, lambda: wire.tool("ctx_index", path="."))])
    print_table(["", "seconds", "processor seconds"], [[what, *(f"{n:.2f}" for n in rest)] for what, *rest in rows])


if __name__ == "__main__":
    main(*sys.argv[1:])
