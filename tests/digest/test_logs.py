"""Ranking a log's lines, and what the exit status changes."""

import json
import random
import re
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.digest.budget import Packer, ScoredLine, best_ranges, size_of_ranges
from ctxboxd.digest.log import features, scoring
from ctxboxd.digest.log.features import features_of
from ctxboxd.digest.log.sampling import read_log
from ctxboxd.digest.stream import stream_of
from digest.outputs import assert_quotes_are_true, lines, never, quotes, reply
from harness import REPOSITORY

REASON = [
    "/usr/bin/ld: ledger.o: in function `settle':",
    "ledger.c:(.text+0x1d): undefined reference to `round_half_even'",
    "collect2: error: ld returned 1 exit status",
]


def varied(count, seed):
    """Lines that are all different and all harmless, as a job's set-up prints."""
    chance, words = (random.Random(seed), "sudo plugin mode cache policy socket helper locale queue shell".split())
    return "".join(f"{' '.join(chance.sample(words, 4))}: {chance.getrandbits(30):o}\n" for _ in range(count))


BUILD = varied(300, 1) + lines("cc -O2 -c part{n}.c", 200) + "\n".join(REASON) + "\n" + varied(150, 2)


def columns_of(text):
    return features_of(read_log(stream_of("stdout", text.encode()), [], never))


FINGERPRINT = runpy.run_path(str(REPOSITORY / "scripts/feature_fingerprint.py"))


def changed_since_fitting():
    fitted = json.loads(Path(scoring.__file__).with_name("weights.json").read_text())["fingerprint"]
    return sorted({name for name, _ in fitted.items() ^ FINGERPRINT["fingerprint"]().items()})


def test_the_weights_were_fitted_to_these_features():
    advice = "The features have changed. Fit the weights again with scripts/fit_ranker.py."
    assert scoring.shipped_weights().features == list(columns_of(BUILD)), advice
    assert changed_since_fitting() == [], advice


def test_the_fingerprint_exercises_every_feature():
    assert [name for name, column in FINGERPRINT["sample_features"]().items() if len(set(column)) < 2] == []


@pytest.mark.parametrize(
    ("constant", "value", "noticed_in"),
    [
        ("RARE", 5, "rare_severe"),
        ("_MAX_URGENT", 3, "urgent"),
        ("_BY_WORD", features._BY_WORD | {"advice": "kindly"}, "constants"),
    ],
)
def test_a_feature_that_changes_its_meaning_makes_the_weights_stale(monkeypatch, constant, value, noticed_in):
    monkeypatch.setattr(features, constant, value)
    assert noticed_in in changed_since_fitting()


def test_scoring_all_lines_at_once_equals_walking_each_tree():
    columns, weights = columns_of(BUILD), scoring.shipped_weights()

    def walk(node, line):
        while not isinstance(node, int):
            is_below = columns[weights.features[node.feature]][line] <= node.at_most
            node = node.then if is_below else node.otherwise
        return node

    def highest(node):
        return node if isinstance(node, int) else max(highest(node.then), highest(node.otherwise))

    scores = scoring.logits_of(columns, weights)
    for line in range(0, len(scores), 25):
        assert scores[line] == sum(walk(tree, line) for tree in weights.trees) / weights.unit
    assert sum(map(highest, weights.trees)) < 1 << 16


@given(
    st.lists(st.builds(ScoredLine, st.floats(0, 1), st.integers(1, 300), st.booleans()), max_size=60),
    st.integers(0, 2000),
)
def test_the_best_ranges_fit_their_budget(candidates, max_bytes):
    chosen = best_ranges(candidates, max_bytes, 1e-6)
    assert chosen == sorted(set(chosen)) and size_of_ranges(candidates, chosen) <= max_bytes


def test_what_a_small_block_leaves_is_shared_among_the_rest_by_weight():
    packer, shares = Packer(100), []
    for (need, _), share in packer.shares([(4, 1), (500, 1), (500, 2)], weight=lambda block: block[1]):
        shares.append(share)
        assert packer.take(min(need, share))
    assert shares == [25, 32, 64] and not packer.take(1)


def test_the_reason_comes_whole_from_far_above_the_end():
    text = reply(BUILD)
    assert "\n".join(f"{501 + at}  {line}" for at, line in enumerate(REASON)) in text


@pytest.mark.parametrize(
    "prefix",
    [
        "2026-03-01T10:{m:02}:{s:02}.{n:07}Z ",
        "test (3.12)\tRun the tests\t2026-03-01T10:{m:02}:{s:02}.{n:07}Z ",
        "[10:{m:02}:{s:02}] ",
        "builder-1  | ",
        "#14 {n}.25 ",
        "web:build: ",
        "Mar  1 10:{m:02}:{s:02} [worker-2] ",
    ],
)
def test_a_prefix_on_every_line_changes_nothing(prefix):
    prefixed = "".join(
        prefix.format(n=n, m=n // 60, s=n % 60) + line for n, line in enumerate(BUILD.splitlines(keepends=True))
    )
    assert columns_of(prefixed) == columns_of(BUILD)
    text = reply(prefixed)
    assert all(line in text for line in REASON)
    assert_quotes_are_true(text, prefixed)


def test_a_line_keeps_its_job_s_name_where_another_job_s_lines_begin():
    noise = lines("db-1   | checkpoint {n} written", 400)
    errors = "".join(
        f"{job}-1   | ERROR cannot open {'x' * 90}{n}\n" for n in range(40) for job in ("api", "api", "web")
    )
    printed, job = (noise + errors).split("\n"), None
    for _, number, text in quotes(reply(noise + errors)):
        job = job if text.startswith("…") else text.split()[0]
        assert printed[number - 1].startswith(job)


def test_a_success_is_its_summary_and_its_rare_warning():
    passing = lines("tests/test_errors.py::test_fails_{n} PASSED", 400)
    text = reply(f"{passing}warning: the cache is nearly full\n{passing}\n800 passed in 3.1s\n", succeeded=True)
    assert "800 passed in 3.1s" in text and "the cache is nearly full" in text and len(text) < 600
    text = reply(
        lines("Collecting package-{n}\n  Downloading package-{n}.whl (1{n} kB)", 300) + "Done.\n", succeeded=True
    )
    assert "Done." in text and len(text) < 600


def test_exit_0_hides_no_failure():
    text = reply(BUILD + "Finished with 1 error\n", succeeded=True)
    assert all(line in text for line in REASON)


def test_a_line_is_never_shown_under_another_section_s_title():
    sections = {
        name: f"===== {name} =====\n" + lines("step {n} done", 150) + f"error: {name} is out of date\n"
        for name in ("billing", "catalog", "payroll")
    }
    title, errors = None, 0
    for _, _, text in quotes(
        reply(
            "===== start =====\nerror: start is out of date\n"
            + "".join(sections.values())
            + "===== end =====\n"
            + varied(200, 3)
        )
    ):
        title = match[1] if (match := re.match(r"===== (\w+)", text)) else title
        assert not text.startswith("error") or text == f"error: {title} is out of date"
        errors += text.startswith("error")
    assert errors == 4


def test_a_failure_is_not_padded_with_the_log_s_routine():
    routine = lines("step {n} done", 4000)
    text = reply(f"{routine}FATAL ledger is off\n{routine}")
    assert "FATAL ledger is off" in text and len(text) < 1000
