"""Indexing beside context-mode, search as the store grows, and how soon an edit is found.

python -m bench.search_speed
The text is Python's manual (Debian's python3-doc), cut into sections and shuffled to make more.
"""

import glob
import random
import re
import time
from pathlib import Path

from bench import peers
from bench.common import median_and_p95, print_table, throwaway_box, timed
from bench.search_manual import QUESTIONS

SHORT = ["asyncio timeout", "os.path.join", "namedtup", "dictionery", "function", "the value of the object"]


def paragraphs():
    files = sorted(glob.glob("/usr/share/doc/python3*/html/_sources/**/*.txt", recursive=True))
    texts = (re.sub(r"(?m)^[=\-~^*#]{3,}$", "", Path(file).read_text()) for file in files)
    return [part.strip() for text in texts for part in text.split("\n\n") if 40 < len(part) < 600]


def sections(source, count, seed):
    chance = random.Random(seed)
    for _ in range(count):
        start = chance.randrange(len(source) - 4)
        yield (f"## {' '.join(source[start].split()[:4])}\n\n" + "\n\n".join(source[start : start + 4]) + "\n\n")


def write_corpus(box, source, first, last):
    """A hundred chunks a file."""
    for number in range(first // 100, last // 100):
        box.write(f"docs/{number}.md", "".join(sections(source, 100, number)))


def query_times(wire, queries):
    return median_and_p95([timed(wire.tool, "ctx_search", queries=query)[0] for query in queries * 3])


def indexing(source):
    with throwaway_box() as box:
        wires = {"ctxbox": box.bridge(), "context-mode": peers.context_mode(box, peers.install(box))}
        rows = []
        for count, repeats in ((30, 15), (5000, 3)):
            times = {name: [] for name in wires}
            for repeat in range(repeats + 1):
                path = box.write(f"{count}-{repeat}.md", "".join(sections(source, count, repeat)))
                for name, wire in wires.items():
                    times[name].append(timed(wire.tool, "ctx_index", path=str(path), source=path.name)[0])
            ours, theirs = (median_and_p95(values[1:])[0] for values in times.values())
            rows.append([f"{path.stat().st_size / 1000:,.0f} KB", ours, theirs, f"{theirs / ours:.2f}"])
    print_table(["Markdown file", "ctxbox ms", "context-mode ms", "times faster"], rows)


def searching(source):
    questions = [question for question, _, _ in QUESTIONS]
    with throwaway_box() as box:
        wire, beside, rows = box.bridge(), box.bridge(), []
        for first, last in ((0, 10_000), (10_000, 100_000)):
            write_corpus(box, source, first, last)
            wire.ask("tools/call", {"name": "ctx_index", "arguments": {"path": "docs"}})
            if first:
                time.sleep(2)
                run = median_and_p95(
                    [timed(beside.tool, "ctx_execute", language="sh", code="echo")[0] for _ in range(20)]
                )
                rows += [
                    ["a run during indexing", *run],
                    ["short queries during indexing", *query_times(beside, SHORT[:3])],
                ]
            print(wire.receive()["result"]["content"][0]["text"])
            time.sleep(3)
            rows.append([f"short queries, {last:,} chunks", *query_times(wire, SHORT)])
            rows.append([f"questions, {last:,} chunks", *query_times(wire, questions)])

        def edit(word):
            box.write("docs/edited.md", word)
            while "edited.md" not in wire.tool("ctx_search", queries=word):
                time.sleep(0.02)

        rows.append(
            ["an edit, until found", *median_and_p95([timed(edit, f"zq{n}x{n * 7919}")[0] for n in range(1, 6)])]
        )
    print_table(["", "median ms", "p95 ms"], rows)


if __name__ == "__main__":
    text = paragraphs()
    indexing(text)
    searching(text)
