"""How much longer work that writes many files takes in a recorded job than outside any sandbox.

python -m bench.record WHEELS [--rounds N] [--only files|git|pip] [--sandbox bubblewrap|landlock] [--root]

WHEELS is a folder from `pip download -d WHEELS django`. A job is timed from the request to the reply. Landlock is
limited to version 4, as on Ubuntu 24.04. Each round has new content, so the history's store never has it already.
Started by root, it works as `nobody` unless `--root` is given: root's tar also sets each file's owner and mode.
Don't give it a real-time priority: Linux then wakes a job and its supervisor on two CPUs, which is much slower.
"""

import argparse
import io
import os
import random
import shlex
import statistics
import subprocess
import sys
import tarfile
import time
from collections import defaultdict
from contextlib import ExitStack

from bench.common import print_table, timed
from harness import Box

FILES, FILES_PER_FOLDER, MEAN_BYTES = 3000, 20, 4000
SEPARATELY = {"`tar x`": "tar xf files.tar", "`cp -r`": "cp -r a b", "`rm -r`": "rm -r a b"}


class Place:
    """A project in which scripts run: in jobs of one backend or, without one, as plain processes."""

    def __init__(self, box, backend=None):
        self.box, self.times, self._wire, self._as_user = box, defaultdict(list), None, {}
        box.sh("git init -q .; git config gc.auto 0; printf '/.venv/\\n/files.tar\\n' >> .git/info/exclude")
        if backend:
            box.configure({"sandbox.backend": backend})
            if backend == "landlock":
                box.env["CTXBOX_SIMULATE"] = "landlock=4"
            self._wire = box.bridge()
            self._run("true")

    def measure(self, title, script):
        self._as_user = self.box.as_user()
        time.sleep(0.3)  # An agent's calls don't come back to back either.
        self.times[title].append(timed(self._run, script)[0])

    def _run(self, script):
        if self._wire:
            arguments = {"language": "shell", "code": f"set -e; {script}", "timeout": 300_000}
            reply = self._wire.request("tools/call", {"name": "ctx_execute", "arguments": arguments})
            assert not reply["result"]["isError"], reply
        else:
            subprocess.run(["bash", "-ec", script], check=True, **self._as_user)


def new_archive():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for number in range(FILES):
            content = random.randbytes(8 + int(random.expovariate(2 / MEAN_BYTES))).hex("\n", 30).encode()
            member = tarfile.TarInfo(f"a/src/part{number // FILES_PER_FOLDER}/file{number}.txt")
            member.size, member.mtime, member.uid, member.gid = len(content), 1_700_000_000, os.getuid(), os.getgid()
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def files(place, _wheels):
    place.box.write("files.tar", new_archive())
    for title, script in SEPARATELY.items():
        place.measure(title, script)
    place.times["The three together"].append(sum(place.times[title][-1] for title in SEPARATELY))
    place.measure("The three in one job", "; ".join(SEPARATELY.values()))


def git(place, _wheels):
    if not place.times["`git checkout`"]:
        for _ in range(2):
            place.box.write("files.tar", new_archive())
            place.box.sh("tar xmf files.tar; mkdir -p c; cp -r a/. c; rm -r a; git add c; git commit -qm files")
        place.box.sh("git branch other HEAD~; git checkout -q other")
    place.measure("`git checkout`", "git checkout -q -")


def pip(place, wheels):
    if not place.times["`pip install django`"]:
        place.box.sh(f"{shlex.quote(sys.executable)} -m venv .venv; cp -a .venv ../clean")
    place.box.sh("rm -r .venv; cp -a ../clean .venv")
    place.measure("`pip install django`", f".venv/bin/pip install -q --no-index -f {shlex.quote(wheels)} django")


def main():
    works = {work.__name__: work for work in (files, git, pip)}
    parser = argparse.ArgumentParser()
    parser.add_argument("wheels", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=works, action="append")
    parser.add_argument("--sandbox", choices=("bubblewrap", "landlock"), action="append")
    parser.add_argument("--root", action="store_true")
    options = parser.parse_args()
    backends = options.sandbox or ["bubblewrap", "landlock"]
    with ExitStack() as stack:
        places = []
        for backend in (None, *backends):
            stack.callback((box := Box(ordinary=not options.root)).close)
            places.append(Place(box, backend))
        for name in options.only or works:
            for turn in range(options.rounds):
                first = turn % len(places)
                for place in places[first:] + places[:first]:
                    works[name](place, options.wheels)
    (outside, *inside), rows = places, []
    for title, plain in outside.times.items():
        rows.append(row := [title, round(statistics.median(plain))])
        for place in inside:
            ratio = statistics.median(ours / theirs for ours, theirs in zip(place.times[title], plain, strict=True))
            row += [round(statistics.median(place.times[title])), f"{ratio:.2f}"]
    print_table(["Work", "Outside, ms", *(cell for each in backends for cell in (f"{each}, ms", "Ratio"))], rows)


if __name__ == "__main__":
    main()
