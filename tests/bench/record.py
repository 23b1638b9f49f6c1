"""What recording a job's writes costs, against the same sandbox with no syscall intercepted and no changes reported.

python -m bench.record SOURCE_FOLDER WHEELS

SOURCE_FOLDER is a project whose tests pytest can run. WHEELS is a folder from `pip download -d WHEELS django`.
"""

import shlex
import shutil
import statistics
import sys
import time
from contextlib import ExitStack

from bench.common import print_table, throwaway_box, timed


def compare(title, backend, script, rounds, source=None, between="true", settings=None):
    with ExitStack() as stack:
        wires, times = {}, {"off": [], "record": []}
        for mode in times:
            box = stack.enter_context(throwaway_box())
            box.configure({"sandbox.backend": backend, "sandbox.changes": mode, **(settings or {})})
            if mode == "off":
                box.env["CTXBOX_SIMULATE"] = "no-interception"
            if source:
                shutil.copytree(source, box.project, dirs_exist_ok=True, symlinks=True)
            box.sh("git init -q .; echo '/env/' >> .git/info/exclude")
            wires[mode] = box, box.bridge()
        for turn in range(rounds + 1):
            for mode in sorted(times, reverse=turn % 2):
                box, wire = wires[mode]
                box.sh(between)
                time.sleep(0.08)
                arguments = {"language": "shell", "code": script, "timeout": 300_000}
                took, reply = timed(wire.request, "tools/call", {"name": "ctx_execute", "arguments": arguments})
                assert not reply["result"]["isError"], reply
                times[mode].append(took)
    off, record = (figures[1:] for figures in times.values())
    ratio = statistics.median(with_it / without for without, with_it in zip(off, record, strict=True))
    more = statistics.median(with_it - without for without, with_it in zip(off, record, strict=True))
    return [title, backend, statistics.median(off), statistics.median(record), f"{more:.2f}", f"{ratio:.2f}"]


def rows(source, wheels):
    python = shlex.quote(sys.executable)
    install = f"env/bin/pip install -q --no-index --find-links {shlex.quote(wheels)} django"
    for backend in ("bubblewrap", "landlock"):
        yield compare("One line", backend, "echo hi", 100)
        yield compare("One line, no standby", backend, "echo hi", 100, settings={"limits.standbys": 0})
        yield compare("One line that writes a file", backend, "date +%N > a", 100)
        fresh = f"[ -d clean ] || {{ {python} -m venv env; cp -a env clean; }}; rm -rf env; cp -a clean env; sync"
        yield compare("pip install django", backend, install, 7, between=fresh)
        yield compare("A test suite", backend, f"PYTHONPATH=src {python} -m pytest -q; true", 7, source)


if __name__ == "__main__":
    print_table(["Script", "Backend", "Without, ms", "With, ms", "More, ms", "Ratio"], rows(*sys.argv[1:]))
