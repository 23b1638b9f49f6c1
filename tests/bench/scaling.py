"""What each kind of call costs at a usual size and at ten times that.

python -m bench.scaling
"""

import random
import statistics

from bench.common import capped, print_table, throwaway_box, timed
from harness import http_server

WORDS = [f"{start}{end}" for start in "ab ce di fo gu ha je ki lo mu".split() * 3 for end in range(300)]


def prose(size):
    chance = random.Random(size)
    lines = (" ".join(chance.choices(WORDS, k=10)) for _ in range(size // 58))
    return "".join(f"{'# ' * (number % 20 == 0)}{line}\n" for number, line in enumerate(lines))


def shell(code):
    return "ctx_execute", {"language": "sh", "code": code}


# Each sets a box up for a size, and gives the call to time. `turn` keeps a repeat from finding its work done.
def shell_script(box, wire, size):
    return lambda turn: shell("true some ordinary words\n" * (size // 25))


def python_script(box, wire, size):
    return lambda turn: ("run_python", {"code": f"data = '{'ab' * (size // 2)}'"})


def output(box, wire, size):
    box.write("log", prose(size))
    return lambda turn: shell("cat log")


def batch(box, wire, size):
    return lambda turn: ("ctx_batch_execute", {"commands": ["echo a"] * size})


def rules(box, wire, size):
    box.configure(
        {"policy.deny": [f"{tool}(./name{number})" for number in range(size // 2) for tool in ("Bash", "Read")]}
    )
    return lambda turn: shell("true")


def project_files(box, wire, size):
    for number in range(size):
        box.write(f"src/{number // 10}/{number}.txt")
    return lambda turn: shell("true")


def kept_runs(box, wire, size):
    for _ in range(size // 100):
        wire.tool("ctx_batch_execute", commands=["true"] * 100, concurrency=4)
    return lambda turn: shell("true")


def indexed_file(box, wire, size):
    box.write("a.md", prose(size))
    return lambda turn: ("ctx_index", {"path": "a.md", "source": f"turn{turn}"})


def indexed_folder(box, wire, size):
    for number in range(size):
        box.write(f"docs/{number // 50}/{number}.md", prose(2000 + number % 100))
    return lambda turn: ("ctx_index", {"path": "docs", "source": f"turn{turn}"})


def searched_index(box, wire, size):
    box.write("a.md", prose(size))
    wire.tool("ctx_index", path="a.md")
    return lambda turn: ("ctx_search", {"queries": f"{WORDS[turn]} {WORDS[turn + 900]}"})


def read_source(box, wire, size):
    searched_index(box, wire, size)
    return lambda turn: ("ctx_read", {"id": "a.md", "lines": "100-120"})


def fetched_page(box, wire, size):
    page = "<html><body>" + "".join(f"<p>{line}</p>" for line in prose(size).splitlines())
    box.pages.append(page)
    return lambda turn: ("ctx_fetch_and_index", {"url": f"{box.url}/{turn}"})


CASES = [
    ("A shell script of 100 KB", shell_script, 100_000),
    ("A Python script of 100 KB", python_script, 100_000),
    ("5 MB of output", output, 5_000_000),
    ("A batch of 10", batch, 10),
    ("A run, with 200 rules", rules, 200),
    ("A run, in a project of 2,000 files", project_files, 2000),
    ("A run, with 200 kept", kept_runs, 200),
    ("Indexing a file of 2 MB", indexed_file, 2_000_000),
    ("Indexing 500 files", indexed_folder, 500),
    ("Fetching a page of 500 KB", fetched_page, 500_000),
    ("Searching 2 MB", searched_index, 2_000_000),
    ("Reading 20 lines of a 2 MB source", read_source, 2_000_000),
]


def cost(prepare, size):
    with throwaway_box() as box, http_server(lambda _: box.pages[-1]) as server:
        box.pages, box.url, wire = [], server.url, box.bridge()
        call_for, times = prepare(box, wire, size), []
        with capped(box, megabytes=2000, seconds=300) as used:
            for turn in range(6):
                name, arguments = call_for(turn)
                took, response = timed(wire.request, "tools/call", {"name": name, "arguments": arguments})
                assert not response["result"]["isError"], response
                times.append(took)
    return statistics.median(times[1:]), used.peak


def compare(title, prepare, size):
    (usual, usual_peak), (tenfold, tenfold_peak) = cost(prepare, size), cost(prepare, 10 * size)
    return [title, usual, tenfold, tenfold / usual, round(usual_peak), round(tenfold_peak)]


if __name__ == "__main__":
    print_table(
        ["Usual size", "ms", "At ten times, ms", "Ratio", "Peak MB", "At ten times"], (compare(*case) for case in CASES)
    )
