"""Does the reply hold the reason for a real failed build? Cross-validated by project, through the command.

python -m bench.failed_builds DATA

DATA is the folder that scripts/fit_ranker.py takes. Each build is answered by a throwaway installation whose
weights were fitted without that build's project.
"""

import json
import lzma
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from bench.common import print_table, throwaway_box
from ctxboxd.support.text import clean
from harness import REPOSITORY

FOLDS = 5
MAX_REASON_BYTES = 2048
TIMESTAMPED = "whole log, with a job and a time before each line"


def squeezed(text):
    return re.sub(r"\s+|\x1b?\[[0-9;]*[mK]", "", text)


def keys_of(reason):
    """Returns the reason's distinct lines that have four word characters, each by its first 60 characters."""
    return {key[:60] for key in map(squeezed, reason.splitlines()) if len(re.findall(r"\w", key)) >= 4}


def verdict(keys, text):
    """Whether all of the reason is there, and whether none of it is."""
    text = squeezed(text)
    held = [key in text for key in keys]
    return all(held), not any(held)


def outputs_of(build):
    yield "whole log", build["log"]
    if build["one_command"]:
        yield "one command's output", build["one_command"]
    lines = enumerate(clean(build["log"].encode()).split("\n"))
    yield (
        TIMESTAMPED,
        "\n".join(f"build\tRun tests\t2026-01-01T10:00:{n % 60:02}.{n:07}Z {line}" for n, line in lines),
    )


def install(folder):
    """Installs a new copy of ctxbox, and returns its command and its weights file."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", REPOSITORY], check=True)
    return folder / "bin/ctxbox", next(folder.glob("lib/*/site-packages/ctxboxd/digest/log/weights.json"))


def answers(command, builds):
    """Yields each output's kind, with the reply's size and the verdicts on the reply, a tail and all of it."""
    with throwaway_box() as box:
        for build in builds:
            keys = keys_of(build["reason"])
            for kind, output in outputs_of(build):
                box.write("log", output)
                reply = box.command(command, "run", "shell", "cat log; exit 1").stdout
                assert reply.startswith("exit 1") and "failed to digest" not in reply, reply
                size = len(reply.encode())
                whole = clean(output.encode())
                tail = whole.encode()[-size:].decode(errors="ignore")
                yield kind, (size, *verdict(keys, reply), *verdict(keys, tail), *verdict(keys, whole))


def main():
    data = Path(sys.argv[1])
    with lzma.open(data / "logs.jsonl.xz", "rt", encoding="utf-8") as file:
        builds = [json.loads(line) for line in file]
    builds = [
        build for build in builds if len(build["reason"].encode()) <= MAX_REASON_BYTES and keys_of(build["reason"])
    ]
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folds = Path(name, "folds")
        fit = [sys.executable, REPOSITORY / "scripts/fit_ranker.py", data, folds, "--folds", str(FOLDS)]
        subprocess.run(fit, check=True)
        command, weights = install(Path(name, "venv"))
        for fold in sorted(folds.iterdir()):
            shutil.copyfile(fold, weights)
            unseen = json.loads(fold.read_text())["unseen"]
            for kind, result in answers(command, [build for build in builds if build["project"] in unseen]):
                results[kind].append(result)
    rows = []
    for kind, found in results.items():
        sizes, *verdicts = zip(*found, strict=True)
        percentages = [100 * statistics.mean(each) for each in verdicts]
        rows.append([kind, len(found), int(statistics.median(sizes)), *percentages])
    shares = [f"{what}: {how}, %" for what in ("reply", "tail", "all of it") for how in ("whole", "absent")]
    print_table(["output", "builds", "median bytes", *shares], rows)


if __name__ == "__main__":
    main()
