"""Short questions: the headings of Python's and Django's FAQs, each with the text below it as its one answer.

python -m bench.search_faq FOLDER... [--model NAME]

Each FOLDER holds a FAQ in reStructuredText: python3-doc's `_sources/faq`, or `docs/faq` of Django's source.
"""

import argparse
import re
from pathlib import Path

from bench.common import print_table, throwaway_box
from bench.search_quality import index_project, ndcg, use_model


def questions_and_answers(folders):
    for path in sorted(path for folder in folders for path in folder.glob("*.txt")):
        parts = re.split(r"(?m)^(\S.*)\n[-=~']{4,}\n", path.read_text())
        yield from ((title, text) for title, text in zip(parts[1::2], parts[2::2], strict=True) if title.endswith("?"))


def measure(folders, model):
    pairs = [*questions_and_answers(folders)]
    with throwaway_box() as box:
        use_model(box, model)
        for number, (_, answer) in enumerate(pairs):
            box.write(f"{number}.md", answer)
        index_project(box, model)
        ranked = ([*dict.fromkeys(box.found(question, limit=20))] for question, _ in pairs)
        total = sum(ndcg(names, [f"{number}.md"]) for number, names in enumerate(ranked))
    return [len(pairs), f"{total / len(pairs):.3f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--model")
    options = parser.parse_args()
    print_table(["questions", "nDCG@10"], [measure(options.folders, options.model)])
