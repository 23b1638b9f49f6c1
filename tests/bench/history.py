"""What checkpoints add to the two hooks of a step, beside a shadow git repository and beside `hooks.history = false`.

python -m bench.history SOURCE_FOLDER

SOURCE_FOLDER is a real project, such as sympy's source package. A made-up one of 150,000 files follows it.
"""

import itertools
import json
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

from bench.common import print_table, status_mb, throwaway_box, timed
from ctxboxd.editors.registration import QUICK_PROGRAM

ROUNDS = 60
_ids = itertools.count()


def made_up_project(top):
    for number in range(150_000):
        folder = top / f"p{number // 5000}/m{number // 200 % 25}/d{number // 10 % 20}"
        if number % 10 == 0:
            folder.mkdir(parents=True)
        (folder / f"f{number}.py").write_text(f"value_{number} = {number}\n" * 100)


def hook(box, top, name, **fields):
    event = json.dumps({"hook_event_name": name, "session_id": "s", "cwd": str(top), **fields}).encode()
    argv = [*QUICK_PROGRAM, "hook", "claude-code"]
    return timed(subprocess.run, argv, input=event, capture_output=True, cwd=top, env=box.env, check=True)[0]


def change(files):
    for file in files:
        with open(file, "a") as text:
            text.write(f"# {next(_ids)}\n")


def step(box, top, files):
    """Returns the milliseconds of both hooks, and of those and the wait until the step is stored."""
    call = {"tool_name": "Bash", "tool_input": {"command": "./change"}, "tool_use_id": f"call{next(_ids)}"}
    time.sleep(0.02)
    took = hook(box, top, "PreToolUse", **call)
    change(files)
    took += hook(box, top, "PostToolUse", **call, tool_response={"stdout": "", "stderr": ""})
    if len(files) == 1:
        return took
    # The hook steps aside after a second, and the next one waits for the rest.
    while (waited := hook(box, top, "PreToolUse", **call)) > 900:
        took += waited
    hook(box, top, "PostToolUse", **call, tool_response={"stdout": "", "stderr": ""})
    return took + waited


def shadow_snapshot(box, top):
    git = f"git --git-dir={box.root}/shadow --work-tree=."
    return timed(box.sh, f"{git} add -A; {git} write-tree", cwd=top)[0]


def is_whole(box):
    for file in box.data.glob("projects/*/history/checkpoints/*.db"):
        with closing(sqlite3.connect(file)) as db, suppress(sqlite3.OperationalError):
            return db.execute("SELECT count(*) > 0 AND total(no_copy = 'not yet') = 0 FROM files").fetchone() == (1,)
    return False


def megabytes(box, *paths):
    """Counts a hard-linked file only under the first path that has it."""
    return int(box.sh(f"du -sk {' '.join(map(str, paths))}").splitlines()[-1].split()[0]) / 1000


def measure(name, fill):
    with ExitStack() as stack:
        on, off = (stack.enter_context(throwaway_box()) for _ in range(2))
        off.configure({"hooks.history": False})
        fill(top := on.project)
        on.sh("git init -q .; git add -A; git -c gc.auto=0 commit -qm first; git gc -q")
        on.sh("git init -q --bare ../shadow; sync")
        files = [top / path for path in on.sh("git ls-files '*.py'").splitlines()]
        hook(off, top, "SessionStart")
        on.cli("doctor")
        memory = status_mb(pid := on.pid, "VmRSS")
        started = time.perf_counter()
        hook(on, top, "SessionStart")
        slowest = 0
        while not is_whole(on):
            slowest = max(slowest, hook(on, top, "PreToolUse", tool_name="Bash", tool_input={"command": "true"}))
            time.sleep((time.perf_counter() - started) / 20)
        first = [name, time.perf_counter() - started, slowest]
        [history] = on.data.glob("projects/*/history")
        first += [megabytes(on, top, history), status_mb(pid, "VmHWM") - memory]
        hook(on, top, "UserPromptSubmit"), hook(on, top, "UserPromptSubmit")
        first += [shadow_snapshot(on, top) / 1000, megabytes(on, on.root / "shadow")]
        os.sync()
        first.insert(5, status_mb(pid, "VmRSS") - memory)

        pairs = [(step(off, top, [file]), step(on, top, [file])) for file in files[:ROUNDS]]
        assert on.cli("log", "--limit", "1000").stdout.count("1 modified") >= ROUNDS
        shadow = []
        for file in files[:10]:
            change([file])
            shadow.append(shadow_snapshot(on, top))
        steps = [name, *map(statistics.median, zip(*pairs, strict=True))]
        steps += [statistics.median(with_it - without for without, with_it in pairs), statistics.median(shadow)]
        costs = [statistics.median(step(on, top, files[:count]) for _ in range(5)) for count in (10, 100, 1000)]
        return first, steps, [name, *costs, costs[1] / costs[0], costs[2] / costs[1]]


if __name__ == "__main__":
    real = measure(os.path.basename(sys.argv[1]), lambda top: shutil.copytree(sys.argv[1], top, dirs_exist_ok=True))
    first, steps, scaling = zip(real, measure("150,000 files", made_up_project), strict=True)
    print_table(["one file", "hooks without history, ms", "with", "added", "shadow git"], steps)
    header = ["first checkpoint", "s", "slowest hook meanwhile, ms", "disk, MB", "peak memory, MB", "lasting"]
    print_table([*header, "shadow git, s", "its disk, MB"], first)
    print_table(["changed files", "10, ms", "100", "1,000", "100 ÷ 10", "1,000 ÷ 100"], scaling)
