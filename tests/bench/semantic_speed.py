"""What search by meaning adds to a query at 100,000 chunks, and to a run made during embedding.

Embedding that many would take an hour, so after the first few the vectors are random. A query's time
doesn't depend on their values.
"""

import sqlite3
import time

import numpy as np

from bench.common import median_and_p95, print_table, throwaway_box, timed
from bench.search_manual import QUESTIONS
from bench.search_quality import use_model
from bench.search_speed import paragraphs, query_times, write_corpus


def fill_with_random_vectors(box):
    (vectors,) = box.data.glob("projects/*/vectors-*.db")
    with sqlite3.connect(vectors) as db:
        db.execute("ATTACH ? AS store", (str(vectors.with_name("knowledge.db")),))
        digests = [row[0] for row in db.execute("SELECT digest FROM chunks")]
        values = np.random.default_rng(1).normal(0, 384**-0.5, (len(digests), 384)).astype(np.float16)
        db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", zip(digests, map(bytes, values), strict=True))
    db.close()


def runs(wire):
    times = []
    for _ in range(25):
        time.sleep(0.2)
        times.append(timed(wire.tool, "ctx_execute", language="python", code="print(1)")[0])
    return median_and_p95(times)


def main():
    questions = [question for question, _, _ in QUESTIONS]
    with throwaway_box() as box:
        write_corpus(box, paragraphs(), 0, 100_000)
        box.cli("index", "docs").check_returncode()
        time.sleep(3)
        wire = box.bridge()
        rows = [["lexical query", *query_times(wire, questions)], ["run", *runs(wire)]]
        use_model(box, "Xenova/all-MiniLM-L6-v2")
        while "embedded" not in (status := box.call("sources")["embedding"]):
            assert "warning" not in status, status
            time.sleep(0.5)
        rows.append(["run during embedding", *runs(wire)])
        box.cli("daemon", "stop")
        fill_with_random_vectors(box)
        print(box.cli("index", "docs", "--wait").stdout)
        wire.tool("ctx_search", queries=questions[0])
        rows.append(["query with the model", *query_times(wire, questions)])
    print_table(["", "median ms", "p95 ms"], rows)


if __name__ == "__main__":
    main()
