"""Fits the trees that rank a log's lines, and writes them as digest/log/weights.json.

    pip install ".[fit]"
    python scripts/fit_ranker.py DATA daemon/ctxboxd/digest/log/weights.json

DATA is a folder with `logs.jsonl.xz`, one failed build a line: `project`, `log`, `reason` (the text of the
log that says why it failed) and `one_command` (the failed command's own output, or null).
With `--folds N`, the output is a folder. It gets N sets of weights, each fitted without the projects it names.
"""

import argparse
import json
import lzma
import random
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from feature_fingerprint import fingerprint
from numpy.typing import NDArray

from ctxboxd.digest.log.features import features_of
from ctxboxd.digest.log.sampling import read_log
from ctxboxd.digest.stream import stream_of
from ctxboxd.support.text import clean

Floats = NDArray[np.float64]

CREDIT = "Fitted to LogChunks (Brandt, Panichella, Zaidman and Beller, 2020), whose authors labelled the reasons."
# A few dozen projects are easy to learn by heart. Random thresholds and few features a tree prevent that.
TREES = 300
SETTINGS = {
    "max_depth": 7,
    "num_leaves": 32,
    "learning_rate": 0.08,
    "extra_trees": True,
    "feature_fraction": 0.1,
    "min_data_in_leaf": 50,
    "lambda_l2": 10,
    "max_delta_step": 2,
    "max_bin": 63,
    "seed": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
# A longer reason wouldn't fit in a reply.
MAX_REASON_BYTES = 2048
# The model adds up a line's leaves in 16 bits.
MAX_SUM = 65_535


class Build(NamedTuple):
    """One failed build, with the text that says why it failed."""

    project: str
    log: list[str]
    reason: str
    one_command: list[str] | None


class Example(NamedTuple):
    """A sample of one log's lines."""

    project: str
    names: list[str]
    features: NDArray[np.uint8]
    is_reason: NDArray[np.bool_]
    # How many of the log's lines each sampled line stands for, and how much the whole log counts.
    sample_weights: Floats
    importance: float


def read_builds(folder: Path) -> list[Build]:
    def lines(text: str) -> list[str]:
        return clean(text.encode()).split("\n")

    with lzma.open(folder / "logs.jsonl.xz", "rt", encoding="utf-8") as file:
        return [
            Build(row["project"], lines(row["log"]), row["reason"], row["one_command"] and lines(row["one_command"]))
            for row in map(json.loads, file)
        ]


def squeezed(text: str) -> str:
    """Returns the text without white space and colours."""
    return re.sub(r"\s+|\x1b?\[[0-9;]*[mK]", "", text)


@cache
def keys_of(reason: str) -> list[str]:
    """Returns the starts of the reason's distinct lines, by which they are found in a log."""
    keys = [key[:60] for key in map(squeezed, reason.splitlines()) if len(re.findall(r"\w", key)) >= 4]
    return list(dict.fromkeys(keys))[:400]


@lru_cache(maxsize=100_000)
def keys_in(line: str, reason: str) -> set[str]:
    text = squeezed(line)
    return {key for key in keys_of(reason) if key in text}


def reason_indexes(lines: list[str], reason: str) -> set[int]:
    """Returns the indexes of the ranges that hold most of the reason. A label gives text, not line numbers."""
    held = [keys_in(line, reason) for line in lines]
    length = reason.count("\n") + 4
    if length > 150:
        counts = Counter(key for found in held for key in found)
        return {i for i, found in enumerate(held) if any(counts[key] < 3 for key in found)}
    coverage = {i: len(set().union(*held[i : i + length])) for i, found in enumerate(held) if found}
    best = max(coverage.values(), default=0)
    indexes = set[int]()
    for start in (i for i in coverage if coverage[i] == best):
        indexes.update(range(start, max(i for i in range(start, start + length) if i in coverage) + 1))
    return indexes


class Boilerplate:
    """The lines that the CI service itself prints, known by their being in most projects' logs."""

    def __init__(self, builds: list[Build]) -> None:
        seen = {(key, build.project) for build in builds for line in build.log for key in self._keys(line)}
        projects = len({build.project for build in builds})
        counts = Counter(key for key, _ in seen)
        self._common = {key for key, count in counts.items() if count > projects * key[0]}

    @staticmethod
    def _keys(line: str) -> list[tuple[float, str]]:
        """Returns the line without numbers and its first words, each with the share of projects it needs."""
        return [(0.5, re.sub(r"[0-9a-f]{6,}|\d+", "#", line.strip())), (0.85, " ".join(line.split()[:2]))]

    def __contains__(self, line: str) -> bool:
        return bool(line.strip()) and not self._common.isdisjoint(self._keys(line))


def variants(build: Build, other: Build, boilerplate: Boilerplate, rng: random.Random) -> Iterator[list[str]]:
    """Yields the same failure as other services and a shell would show it, so that no boilerplate is learnt."""
    bare = [line for line in build.log if line not in boilerplate]
    yield build.log
    yield bare
    if build.one_command:
        yield build.one_command
    elif reason := reason_indexes(build.log, build.reason):
        end = next((i for i in range(max(reason), len(build.log)) if build.log[i] in boilerplate), None)
        yield [line for line in build.log[:end] if line not in boilerplate]
    # Clean-up steps go on printing after a failure. Another build's lines from before it failed stand in.
    harmless = other.log[: max(1, min(reason_indexes(other.log, other.reason), default=0) - 30)]
    length = rng.choice([10, 20, 40, 100, 300])
    start = rng.randrange(max(1, len(harmless) - length))
    yield rng.choice([bare, build.log]) + harmless[start : start + length]


def example_of(build: Build, lines: list[str], rng: random.Random) -> Example | None:
    """Samples a log's lines for training, or returns None if the reason isn't among them."""
    log = read_log(stream_of("stdout", "\n".join(lines).encode()), [], lambda: False)
    reason = reason_indexes(lines, build.reason)
    is_reason = np.array([line.number - 1 in reason for line in log.lines], bool)
    if not is_reason.any():
        return None
    columns = features_of(log)
    features = np.frombuffer(b"".join(columns.values()), np.uint8).reshape(len(columns), -1).T
    # The lines that are hard to judge are all kept, and of the others a few.
    is_near = np.convolve(is_reason, np.ones(11))[5:-5] > 0
    is_near[-25:] = True
    is_severe = np.frombuffer(columns["severe"], np.uint8) > 0
    odds = np.maximum(is_near, np.maximum(70 / len(is_near), is_severe * 30 / max(is_severe.sum(), 1)))
    odds = np.minimum(np.where(is_reason, 30 / is_reason.sum(), odds), 1)
    kept = np.random.default_rng(rng.getrandbits(32)).random(len(odds)) < odds
    kept[is_reason.argmax()] = True
    # A long reason is harder to show whole, but one too long for any reply says little about what to show.
    fits = len(build.reason.encode()) <= MAX_REASON_BYTES
    importance = (1 if fits else 0.4) * (is_reason.sum() / 6) ** 0.4
    return Example(build.project, list(columns), features[kept], is_reason[kept], 1 / odds[kept], importance)


def examples_of(boilerplate: Boilerplate, seed: int, build: Build, other: Build) -> list[Example]:
    rng = random.Random(seed)
    made = (example_of(build, lines, rng) for lines in variants(build, other, boilerplate, rng))
    return [example for example in made if example]


def all_examples(builds: list[Build]) -> list[Example]:
    rng = random.Random(1)
    others = [rng.choice([other for other in builds if other.project != build.project]) for build in builds]
    with ProcessPoolExecutor() as pool:
        make = partial(examples_of, Boilerplate(builds))
        return [each for made in pool.map(make, range(len(builds)), builds, others, chunksize=10) for each in made]


def fit(examples: list[Example]) -> dict[str, Any]:
    """The lines of one log compete: the trees learn each line's share of that log's reason."""
    log_of = np.repeat(np.arange(len(examples)), [len(example.is_reason) for example in examples])
    sample_weights = np.concatenate([example.sample_weights for example in examples])
    importance = np.array([example.importance for example in examples])[log_of]

    def shares(amounts: Floats) -> Floats:
        weighed = amounts * sample_weights
        return np.asarray(weighed / np.bincount(log_of, weighed)[log_of])

    is_reason = np.concatenate([example.is_reason for example in examples]).astype(np.float64)
    target = shares(is_reason)

    def gradient_and_hessian(scores: Floats, _: object) -> tuple[Floats, Floats]:
        predicted = shares(np.exp(scores))
        return importance * (predicted - target), importance * np.maximum(predicted * (1 - predicted), 1e-6)

    data = lightgbm.Dataset(np.concatenate([example.features for example in examples]), is_reason)
    booster = lightgbm.train(SETTINGS | {"objective": gradient_and_hessian}, data, TREES)
    return as_weights([tree["tree_structure"] for tree in booster.dump_model()["tree_info"]], examples[0].names)


def leaves_of(node: dict[str, Any]) -> list[float]:
    return (
        [node["leaf_value"]] if "leaf_value" in node else leaves_of(node["left_child"]) + leaves_of(node["right_child"])
    )


def as_weights(trees: list[dict[str, Any]], names: list[str]) -> dict[str, Any]:
    """Converts the trees for digest/log/scoring.py: leaves are integers from 0 up, and no sum passes MAX_SUM."""
    spread = sum(max(leaves) - min(leaves) for leaves in map(leaves_of, trees))
    unit = int((MAX_SUM - len(trees)) / spread)

    def plain(node: dict[str, Any], lowest: float) -> Any:
        if "leaf_value" in node:
            return round((node["leaf_value"] - lowest) * unit)
        branches = (plain(node[side], lowest) for side in ("left_child", "right_child"))
        return [node["split_feature"], int(node["threshold"]), *branches]

    return {
        "credit": CREDIT,
        "features": names,
        "fingerprint": fingerprint(),
        "unit": unit,
        "trees": [plain(tree, min(leaves_of(tree))) for tree in trees],
    }


def write(path: Path, weights: dict[str, Any]) -> None:
    path.write_text(json.dumps(weights, separators=(",", ":")) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--folds", type=int)
    options = parser.parse_args()
    if not (options.data / "logs.jsonl.xz").is_file():
        parser.error(f"{options.data} has no logs.jsonl.xz")
    examples = all_examples(read_builds(options.data))
    if not options.folds:
        write(options.output, fit(examples))
        return
    projects = sorted({example.project for example in examples})
    options.output.mkdir(parents=True, exist_ok=True)
    for fold in range(options.folds):
        unseen = projects[fold :: options.folds]
        weights = fit([example for example in examples if example.project not in unseen])
        write(options.output / f"{fold}.json", weights | {"unseen": unseen})


if __name__ == "__main__":
    main()
