"""Does the reply to a wide search show the places that an agent opened next?

python -m bench.wide_searches DATA

DATA holds searches.jsonl.xz. Each line has a `task`, a `command`, its `output`, and the places that were `opened`,
each with its `file`'s name and the `lines` of the hits in it. No recorded command is run.
"""

import json
import lzma
import re
import statistics
import sys
from pathlib import Path

from bench.common import print_table
from ctxboxd.digest.reply import RunReport, compose_reply
from ctxboxd.digest.stream import stream_of

BUDGET = 8192


def shown_hits(text):
    """Yields the file's name and the line number of each hit, whether it follows its path or stands under it."""
    path = ""
    for line in text.split("\n"):
        if heading := re.fullmatch(r"(\S+) \([\d,]+\)", line):
            path = heading[1]
        elif hit := re.match(r"(?:  |([^\s:]+):)(\d+):", line):
            yield (hit[1] or path).rpartition("/")[2], int(hit[2])


def places_in(text, opened):
    shown = set(shown_hits(text))
    return sum(any((place["file"], line) in shown for line in place["lines"]) for place in opened)


def measure(search):
    """Returns the number of opened places, how many are in the reply and in the output's ends, and the reply's size."""
    output, opened = search["output"], search["opened"]
    streams = stream_of("stdout", output.encode()), stream_of("stderr", b"")
    report = RunReport("run:1", "exit 0 · 0.1 s", True, *streams, [], script=search["command"])
    reply = compose_reply(report, "", BUDGET, lambda: False)
    ends = f"{output[: BUDGET // 2]}\n{output[-BUDGET // 2 :]}"
    return len(opened), places_in(reply, opened), places_in(ends, opened), len(reply.encode())


def main():
    with lzma.open(Path(sys.argv[1], "searches.jsonl.xz"), "rt", encoding="utf-8") as file:
        searches = [json.loads(line) for line in file]
    tasks = sorted({search["task"] for search in searches})
    rows = []
    for half, name in enumerate(("every other task", "the other tasks")):
        own = [search for search in searches if search["task"] in tasks[half::2]]
        opened, in_reply, in_ends, sizes = zip(*map(measure, own), strict=True)
        shares = [100 * sum(counts) / sum(opened) for counts in (in_reply, in_ends)]
        rows.append([name, len(own), sum(opened), *shares, int(statistics.median(sizes))])
    print_table(["", "searches", "places", "in the reply, %", "in first and last 4 KiB, %", "median bytes"], rows)


if __name__ == "__main__":
    main()
