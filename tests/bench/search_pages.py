"""Given a question to a large HTML manual, is a page that answers it among the five default hits, and is it the first?

python -m bench.search_pages [FOLDER] [--model NAME]

FOLDER is the `/usr/share/doc` of Debian 12's postgresql-doc-15, python-django-doc, cmake-doc, sqlite3-doc,
python3.11-doc and git-doc. The questions and their pages are model-labelled. Git's were not used in tuning.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from bench.common import print_table
from bench.search_code import COLUMNS, measure

# The pages' sources and the manuals' own indexes.
LEFT_OUT = shutil.ignore_patterns(
    "_sources", "*.txt", "genindex*", "bookindex.html", "keyword_index.html", "*crossref*"
)


def rows(folder, model):
    manuals = json.loads(Path(__file__).with_name("manual_questions.json").read_text())["manuals"]
    for manual, answers in manuals.items():
        questions = [
            {"query": query, "files": [f"{page}.html" for page in pages.split()]} for query, pages in answers.items()
        ]
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, manual.partition("/")[0])
            shutil.copytree(folder / manual, copy, symlinks=True, ignore=LEFT_OUT)
            yield measure(questions, copy, model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("/usr/share/doc"))
    parser.add_argument("--model")
    options = parser.parse_args()
    print_table(COLUMNS, rows(options.folder, options.model))
