"""Twenty questions to Python's manual (Debian's python3-doc). They and their answers are model-labelled.

python -m bench.search_manual [FOLDER]
"""

import glob
import sys

from bench.common import print_table, throwaway_box

# A hit counts if its page is one of these, and its chunk holds the answer's text.
QUESTIONS = [
    ("how do I create a temporary directory that is cleaned up automatically", "tempfile", "TemporaryDirectory"),
    ("parse a date string with a format", "datetime time", "strptime"),
    ("run a subprocess and capture its output", "subprocess", "capture_output"),
    ("cache the results of a function call", "functools programming", "cache"),
    ("count how many times each element occurs", "collections", "Counter"),
    ("make a dataclass immutable", "dataclasses", "frozen"),
    ("recursively delete a directory tree", "shutil", "rmtree"),
    ("wait for a coroutine with a timeout", "asyncio-task", "timeout"),
    ("pretty print JSON with indentation", "json", "indent"),
    ("rotate log files when they reach a certain size", "logging.handlers logging-cookbook", "maxBytes"),
    ("non-greedy regular expression quantifier", "re regex", "*?"),
    ("generate a secure random token for a password reset URL", "secrets", "token_urlsafe"),
    ("mutually exclusive command line arguments", "argparse", "mutually_exclusive"),
    ("why are default argument values shared between calls", "programming controlflow compound_stmts", "mutable"),
    ("sqlite placeholders to avoid SQL injection", "sqlite3", "injection"),
    ("read a TOML file", "tomllib", "load"),
    ("what is the global interpreter lock", "glossary init library threading", "lock"),
    ("find the n largest items of a list", "heapq", "nlargest"),
    ("patch an environment variable in a test", "unittest.mock unittest.mock-examples", "os.environ"),
    ("floating point 0.1 representation error", "floatingpoint", "0.1"),
]


def main():
    folder = sys.argv[1] if sys.argv[1:] else glob.glob("/usr/share/doc/python3*/html")[0]
    rows = []
    with throwaway_box() as box:
        print(box.cli("index", folder, "--source", "python", "--include", "*.html", "--exclude", "genindex*").stdout)
        for question, pages, answer in QUESTIONS:
            hits = box.call("ctx_search", {"queries": question, "limit": 3})["results"][0]["hits"]

            def answers(hit, pages=pages, answer=answer):
                text = box.call("ctx_read", {"id": hit["source"], "lines": f"{hit['firstLine']}-{hit['lastLine']}"})[
                    "text"
                ]
                return hit["source"].rpartition("/")[2].removesuffix(".html") in pages.split() and answer in text

            rows.append([question, next((rank for rank, hit in enumerate(hits, 1) if answers(hit)), "-")])
    print_table(["question", "rank"], rows)
    print(f"{sum(rank != '-' for _, rank in rows)} of {len(rows)} in the top three")


if __name__ == "__main__":
    main()
