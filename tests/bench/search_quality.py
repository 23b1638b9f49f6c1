"""nDCG@10 on labelled collections. Each folder in DATA has docs.jsonl and queries.jsonl.

python -m bench.search_quality DATA [--split dev] [--model NAME]
"""

import argparse
import json
import math
import os
from pathlib import Path

from bench.common import print_table, throwaway_box


def ndcg(ranked, relevant):
    gained = sum(1 / math.log2(rank + 2) for rank, name in enumerate(ranked[:10]) if name in relevant)
    return gained / sum(1 / math.log2(rank + 2) for rank in range(min(10, len(relevant))))


def use_model(box, model):
    if model:
        box.env |= {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_"))}
        box.configure({"search.model": model})


def index_project(box, model):
    arguments = ["index", "."]
    if model:
        arguments.append("--wait")
    box.cli(*arguments).check_returncode()


def measure(folder, split, model):
    documents, queries = ([*map(json.loads, (folder / name).open())] for name in ("docs.jsonl", "queries.jsonl"))
    queries = [query for query in queries if query["split"] == split and query["relevant"]]
    with throwaway_box() as box:
        use_model(box, model)
        for document in documents:
            box.write(f"{document['id']}.md", f"# {document['title']}\n\n{document['text']}\n")
        index_project(box, model)
        total = 0
        with box.wire() as wire:
            for query in queries:
                params = {"caller": box.caller, "queries": [query["text"]], "limit": 20}
                hits = wire.request("ctx_search", params)["result"]["results"][0]["hits"]
                ranked = dict.fromkeys(hit["source"].removesuffix(".md") for hit in hits)
                total += ndcg(list(ranked), query["relevant"])
    return [folder.name, split, len(queries), f"{total / len(queries):.3f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--model")
    options = parser.parse_args()
    folders = sorted(path.parent for path in options.data.rglob("docs.jsonl"))
    print_table(
        ["collection", "split", "queries", "nDCG@10"], [measure(f, options.split, options.model) for f in folders]
    )
