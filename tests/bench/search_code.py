"""Given an issue's title, is the file to fix among the five default hits, and is it the first?

python -m bench.search_code QUESTIONS PROJECT [--model NAME]

QUESTIONS is a file from `code_questions/`, which names the archive to unpack as PROJECT, or JSON lines with `query` and `file`.
"""

import argparse
import json
import shutil
from pathlib import Path

from bench.common import median_and_p95, print_table, throwaway_box, timed
from bench.search_quality import use_model

COLUMNS = ["project", "questions", "among five", "first", "indexing, ms", "a search, ms"]


def measure(questions, project, model):
    """Each question has a `query`, and the `files` of which any is a right answer."""
    with throwaway_box() as box:
        use_model(box, model)
        shutil.copytree(project, box.project, symlinks=True, dirs_exist_ok=True)
        with box.wire() as wire:
            wire.peer.settimeout(None)
            indexing, _ = timed(wire.request, "ctx_index", {"caller": box.caller, "path": "."})
            wire.request("sources.wait", {"caller": box.caller})
            times, among_five, first = [], 0, 0
            for each in questions:
                took, reply = timed(wire.request, "ctx_search", {"caller": box.caller, "queries": each["query"]})
                files = [hit["source"] for hit in reply["result"]["results"][0]["hits"]]
                among_five += any(file in each["files"] for file in files)
                first += any(file in each["files"] for file in files[:1])
                times.append(took)
    return [project.name, len(questions), among_five, first, indexing, median_and_p95(times)[0]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("project", type=Path)
    parser.add_argument("--model")
    options = parser.parse_args()
    text = options.questions.read_text()
    listed = (
        json.loads(text)["questions"] if options.questions.suffix == ".json" else map(json.loads, text.splitlines())
    )
    questions = [each | {"files": [each["file"]]} for each in listed if (options.project / each["file"]).exists()]
    print_table(COLUMNS, [measure(questions, options.project, options.model)])
