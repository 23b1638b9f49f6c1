"""What holds for any reply, and how lines are rated."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.digest.batch import BatchResult, compose_batch
from ctxboxd.digest.reading import ReadRequest, read_streams
from ctxboxd.digest.reply import compose_reply
from ctxboxd.digest.severity import ERROR, FATAL, severity_of
from ctxboxd.digest.stream import stream_of
from digest.outputs import assert_quotes_are_true, lines, never, reply, report

fragments = st.sampled_from(
    [b"\n", b"\r", b"\x1b[31m", b"FATAL x\n", b"  at f (a.js:1)\n", "🦉語".encode(), b"[", b"7  a\n"]
)
outputs = st.lists(st.tuples(fragments | st.binary(max_size=20), st.sampled_from([1, 1, 3, 400])), max_size=20).map(
    lambda runs: b"".join(piece * times for piece, times in runs)
)
budgets = st.sampled_from([256, 300, 1000, 8192])


@given(outputs, outputs, st.text(max_size=12), budgets, st.booleans())
def test_any_output_gives_a_true_reply_within_budget(stdout, stderr, intent, budget, succeeded):
    text = reply(stdout, intent, budget, stderr=stderr, succeeded=succeeded)
    assert len(text.encode()) <= budget and "\x1b" not in text and "\r" not in text
    assert succeeded or text.startswith("exit 1")
    if "more: ctx_read(" in text:
        assert_quotes_are_true(text, stdout, stderr)


@given(outputs, outputs, st.sampled_from([None, "2-900", "-3"]), st.sampled_from([None, "x|a", "("]), budgets)
def test_any_read_is_true_and_within_budget(stdout, stderr, span, grep, budget):
    streams = [stream_of("stdout", stdout), stream_of("stderr", stderr)]
    text = read_streams("run:1", "exit 1", streams, ReadRequest(span, grep), budget).text
    assert len(text.encode()) <= budget
    assert_quotes_are_true(text, stdout, stderr)


@given(st.lists(outputs, min_size=1, max_size=4), st.lists(st.text(max_size=8), max_size=3), budgets)
def test_any_batch_is_within_budget(printed, queries, budget):
    items = [BatchResult("语" * 50, report(output)) for output in printed] + [BatchResult("", "refused")]
    assert len(compose_batch(items, queries, budget, never).encode()) <= budget


def test_a_short_success_is_stdout_alone():
    assert reply("a\n\x1b[1mb\x1b[0m\n10%\r100%\n", succeeded=True) == "a\nb\n100%\n"
    assert reply("a\n", stderr=b"careful\n", succeeded=True) == "a\nstderr: careful"


def test_a_success_shows_a_short_stderr_whole_and_the_point_of_a_long_one():
    result = "\n----\nRan 0 tests in 0.000s\n\nOK\n"
    assert reply("", stderr=result, succeeded=True) == f"stderr:\n{result}"
    assert reply("> test\n", stderr=result, succeeded=True) == f"> test\nstderr:\n{result}"
    long = lines("PASS ./part{n}.test.js", 900) + "Tests: 41 skipped, 900 passed\nRan all test suites.\n"
    assert 'such as "Tests: 41 skipped, 900 passed"' in reply("> test\n", stderr=long, succeeded=True)
    assert "41 skipped" in reply("", stderr=long, succeeded=True)


@pytest.mark.parametrize("count", [1000, 60_000])
def test_one_fatal_line_outranks_routine_errors(count):
    noise = lines("ERROR request {n} failed: upstream said no", count)
    text = reply(noise + "FATAL index is corrupt\n" + noise, budget=400)
    assert f"{count + 1}  FATAL index is corrupt" in text


@pytest.mark.parametrize("count", [1000, 60_000])
def test_a_calm_rare_line_and_an_intent_are_found(count):
    noise = lines("order {n} shipped", count)
    text = reply(noise + "switched to the standby database\n" + noise, intent="what happened to order 777?")
    assert "switched to the standby database" in text and "778  order 777 shipped" in text
    assert 'like "order # shipped"' in text


def test_every_omission_is_counted():
    text = reply(lines("test_{n} PASSED", 700) + "test_x FAILED\n" + lines("test_{n} PASSED", 700))
    omitted = sum(int(count.replace(",", "")) for count in re.findall(r"… ([\d,]+) lines?", text))
    assert omitted + len(re.findall(r"^\d+  ", text, re.MULTILINE)) == 1401


@pytest.mark.parametrize(
    "line",
    [
        "tests/test_error.py::test_fatal_error PASSED",
        "  ✓ throws an error when the disk fails",
        "ok 7 - error case",
        "test fail::error ... ok",
        "Compiling src/error.rs -Werror",
        "added error-ex@1.3",
        "0 errors, 0 failed",
        '{"level":"info","error":null}',
    ],
)
def test_mentions_are_no_errors(line):
    assert severity_of(line) == 0


def test_labels_outrank_mentions():
    assert severity_of("FATAL: disk") > FATAL > severity_of("error: x")
    assert severity_of("error: x") > ERROR > severity_of("INFO retry after error")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_huge_json_value_gives_its_shape_and_standouts(indent):
    rows = [{"id": 10**20 + n, "name": f"item-{n}", "state": "stuck" if n == 2500 else "done"} for n in range(5000)]
    text = reply(json.dumps({"rows": rows}, indent=indent), intent="item-77 price", succeeded=True)
    assert "JSON: 5,000 records" in text and "state: done ×4,999, stuck ×1" in text
    assert f'$.rows[2500] = {{"id":{10**20 + 2500}' in text and '"item-77"' in text


def test_a_huge_line_gives_its_ends_and_matches():
    text = reply("start " + "word " * 600_000 + "marmalade jar " + "word " * 600_000 + "finish", intent="marmalade")
    assert "marmalade jar" in text and "start" in text and "finish" in text


def test_a_bug_in_the_digest_still_gives_the_status_and_the_way_to_the_output(monkeypatch):
    monkeypatch.setattr("ctxboxd.digest.reply.digest", lambda *_: 1 / 0)
    text = compose_reply(report(lines("line {n}", 5000)), "", 8192, never)
    assert text.startswith("exit 1") and "ZeroDivisionError" in text and 'ctx_read(id="run:1")' in text
