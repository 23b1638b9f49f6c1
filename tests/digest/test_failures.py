"""Failures by cause, and reruns. The first tests run real tools through the real daemon."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.digest.request import EarlierRun
from ctxboxd.digest.stream import stream_of
from digest.outputs import assert_quotes_are_true, lines, reply


def counted_failures(text):
    """Returns the number of failures that the reply's sections add up to."""
    counts = re.findall(r"(?m)^--- (?:[\d,]+ more causes?, of )?([\d,]+) (?:failure|finding|warning)", text)
    return sum(int(count.replace(",", "")) for count in counts)


def run(box, command):
    return box.run("shell", command).stdout


@pytest.mark.slow
def test_hundreds_of_errors_of_one_cause_give_one_traceback(box):
    fixture = "import pytest\n@pytest.fixture\ndef db():\n    return {}['DATABASE_URL']\n"
    box.write("test_a.py", fixture + lines("def test_row_{n}(db): pass", 120) + "def test_odd(): assert 6 * 7 == 41\n")
    text = run(box, "pytest -p no:cacheprovider")
    assert "121 failures: 2 causes" in text and "--- 120 failures\n" in text and counted_failures(text) == 121
    assert text.count("KeyError: 'DATABASE_URL'") == 1 and "test_a.py:4: KeyError" in text
    assert "assert (6 * 7) == 41" in text and "test_row_1," in text and "1 failed, 120 errors" in text


@pytest.mark.slow
def test_a_differing_value_makes_its_own_group_and_a_rerun_is_compared(box):
    box.which("vitest")

    def run_with(failing):
        tests = (f"test('price {n}', () => expect({failing.get(n, 10)}).toBe(10))\n" for n in range(60))
        box.write("a.test.js", "".join(tests))
        return run(box, "vitest run --globals --no-cache")

    text = run_with({n: 11 if n < 19 else n for n in range(21)})
    assert "21 failures: 3 causes" in text and "--- 19 failures" in text and "since run" not in text
    assert all(f"expected {value} to be 10" in text for value in (11, 19, 20))
    assert "a.test.js:21" in text and "price 18" in text and not re.search(r"(?m)^\d+ +(✓|⎯+\[)", text)
    assert "since run:1: 4 gone, 0 new; gone: " in run_with(dict.fromkeys(range(17), 11))
    text = run_with(dict.fromkeys(range(17), 11) | {50: 77})
    assert "since run:2: 0 gone, 1 new; new: a.test.js > price 50" in text
    assert text.index("--- 1 failure, new") < text.index("expected 77") < text.index("expected 11")


@pytest.mark.slow
def test_a_linter_s_findings_are_counted_by_rule(box):
    box.which("ruff")
    for n in range(60):
        box.write(
            f"m{n}.py", "import os\nimport sys\n" + lines("def f{n}():\n    unused = 1", 8) + "totl\n" * (n == 41)
        )
    text = run(box, "ruff check --no-cache --isolated --select F")
    assert "601 findings: 4 causes" in text and counted_failures(text) == 601
    assert all(part in text for part in ("`os` imported", "`sys` imported", "`unused`", "`totl`", "m41.py:19"))


@pytest.mark.slow
def test_only_the_same_script_in_the_same_place_is_compared(box):
    script, failures = (
        "cat $(git rev-parse --show-toplevel)/out; exit 1",
        "--- FAIL: Test{n} (0.00s)\n    a_test.go:1: bad",
    )
    box.git_repository()
    box.write("sub/a")
    box.write("out", lines(failures + " " + "x" * 300, 600))
    run(box, script)
    box.cli("daemon", "stop")
    box.write("out", lines(failures, 2))
    assert "since" not in run(box, script + " ") + box.run("shell", script, "--cwd", "sub").stdout
    assert "since run:1: 598 gone, 0 new, 2 with another message" in run(box, script)
    assert "scriptKey" not in box.call("jobs", {"all": True})["jobs"][0]


# Each format with NAME, VALUE and LINE to fill in.
FORMATS = {
    "rules": "____ NAME ____\n\n    def test():\n>       assert f() == 1\nE       assert VALUE == 1\n\na.py:LINE: AssertionError",
    "stdout": "---- NAME stdout ----\nprinted LINE\n\nthread 'NAME' (LINE) panicked at a.rs:LINE:5:\nassertion failed\n  left: VALUE\n right: 1\n",
    "dashes": "--- FAIL: NAME (0.0LINEs)\n    a_test.go:LINE: got VALUE, want 1",
    "announced": "=== RUN   NAME\n    a_test.go:LINE: got VALUE, want 1\n--- FAIL: NAME (0.00s)",
    "brackets": "[ RUN      ] NAME\na.cc:LINE: Failure\nExpected: 1\n  Actual: VALUE\n[  FAILED  ] NAME (0 ms)",
    "traceback": f'{"=" * 70}\nFAIL: NAME (a.T)\n{"-" * 70}\nTraceback (most recent call last):\n  File "a.py", line LINE, in NAME\n    check(LINE)\nAssertionError: VALUE != 1\n',
    "suite": " FAIL  a.test.ts > NAME\nAssertionError: expected VALUE to be 1\n ❯ a.test.ts:LINE:3\n    LINE| expect(LINE)\n\n⎯⎯⎯[LINE/9]⎯\n",
    "bullet": "  ● NAME\n\n    Expected: 1\n    Received: VALUE\n\n    > LINE | expect(LINE)\n\n      at Object.<anonymous> (a.test.js:LINE:3)\n",
    "tap": "not ok LINE - NAME\n  ---\n  duration_ms: 0.LINE\n  location: 'a.js:LINE:1'\n  error: 'VALUE !== 1'\n  ...",
    "elapsed": "[ERROR] NAME -- Time elapsed: 0.LINE s <<< FAILURE!\nAssertionFailedError: expected: <1> but was: <VALUE>\n\tat T.NAME(T.java:LINE)\n",
    "numbered": "  LINE) NAME\n     AssertionError: expected VALUE to equal 1\n      at Context.<anonymous> (a.js:LINE:3)\n",
    "nested": "  LINE) cart\n       NAME:\n\n      AssertionError: not equal:\n\nVALUE !== 1\n\n      at f (a.js:LINE:3)\n",
    "symbol": "src/NAME.java:LINE: error: cannot find symbol\nint a = vVALUE;\n        ^\n  symbol:   variable VALUE\n  location: class NAME",
    "label": "error[E0308]: mismatched types\n --> src/NAME.rs:LINE:5\n  |\nLINE | f(a)\n  |   ^ expected `u8`, found `VALUE`\n",
    "host": "--- FAIL: NAME (0.00s)\n    a_test.go:LINE: cannot reach db.example.com:VALUE",
    "flush": "LINE) NAME\nFailed asserting that VALUE is 1.\n\n/src/T.php:LINE\n",
    "finding": "src/NAME.py:LINE:1: error: expected 1 argument, not VALUE  [call-arg]",
    "arrow": "error[E0308]: expected 1, found VALUE\n --> src/NAME.rs:LINE:5\n  |\nLINE | f(LINE)\n",
    "by file": "/src/NAME.js\n  LINE:1  error  Expected 1 space, found VALUE  indent\n",
}


def failures(fmt, values):
    filled = (
        FORMATS[fmt].replace("NAME", f"check_{n}_z").replace("VALUE", str(value)).replace("LINE", str(n + 1))
        for n, value in values.items()
    )
    return "".join(f"{text}\n" for text in filled)


@pytest.mark.parametrize("fmt", FORMATS)
def test_each_format_is_grouped_by_its_values(fmt):
    printed = failures(fmt, {n: 4242 if n == 150 else 777 for n in range(200)})
    text = reply(printed)
    assert ": 2 causes" in text and "--- 199 f" in text and counted_failures(text) == 200
    assert "777" in text and "4242" in text and "check_150_z" in text and re.search(r"(:|line | )151\b", text)
    assert_quotes_are_true(text, printed)


@pytest.mark.slow
@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from([2, 9, 40, 400]),
    st.sampled_from([1, 3, 1000]),
    st.sampled_from([256, 1000, 3000, 8192]),
)
def test_every_failure_is_counted_and_stands_under_its_own_name(fmt, count, values, budget):
    printed = failures(fmt, {n: 7000 + n % values for n in range(count)})
    text = reply(printed, budget=budget)
    assert_quotes_are_true(text, printed)
    if " causes\n" in text and budget >= 1000:
        assert counted_failures(text) == count
        for section in re.split(r"(?m)^--- (?=\d+ f)", text.partition("--- other")[0])[1:]:
            name, value = re.search(r"check_(\d+)_z", section), re.search(r"\b7\d{3}\b", section)
            assert not value or int(value[0]) == 7000 + int(name[1]) % values


def test_findings_that_only_moved_are_not_new():
    before = lines("a.py:{n}0:1: E501 line too long {n}", 300)
    after = lines("a.py:{n}5:1: E501 line too long {n}", 299) + "b.py:1:1: F821 undefined name `x`\n"
    earlier = EarlierRun("run:7", [stream_of("stdout", before.encode())])
    text = reply(after, find_earlier=lambda: earlier)
    assert "since run:7: 1 gone, 1 new; new: b.py:1; gone: a.py:2990" in text


def test_a_run_that_ends_early_is_not_said_to_have_mended_the_rest():
    earlier = EarlierRun("run:7", [stream_of("stdout", failures("rules", dict.fromkeys(range(30), 5)).encode())])
    broken = "____ ERROR collecting a.py ____\nE   SyntaxError: invalid syntax\na.py:1: SyntaxError\n"
    assert "30 gone, 1 new (the run may have stopped" in reply(broken, find_earlier=lambda: earlier)
    assert "since" not in reply("bash: pytest: command not found\n", find_earlier=lambda: earlier)
    passing = lines("check_{n} PASSED", 900) + "900 passed\n"
    assert "since run:7: 30 gone, 0 new; " in reply(passing, succeeded=True, find_earlier=lambda: earlier)


@pytest.mark.parametrize("flags", ["-q", "-rA", "--tb=line", "--tb=short", "--tb=no"])
@pytest.mark.slow
def test_the_count_is_the_runner_s_own_in_each_of_its_styles(box, flags):
    tests = [
        "import pytest\ndef test_passes(): print('ERROR: expected retry at client.py:12')",
        "def test_bare(): pytest.fail('quota mismatch', pytrace=False)",
        "@pytest.mark.xfail(strict=True)\ndef test_unexpected(): pass",
        "def test_unset(no_such_fixture): pass\n",
    ]
    box.write("test_a.py", "\n".join(tests) + lines("def test_number_{n}(): assert {n} % 2 == 7", 150))
    assert re.search(r"(?m)^153 failures\b", run(box, f"pytest -p no:cacheprovider {flags}"))


def test_a_rerun_tells_files_apart_and_doubts_what_was_not_reached():
    def since(before, after):
        earlier = EarlierRun("run:7", [stream_of("stdout", before.encode())])
        return reply(after, find_earlier=lambda: earlier).split("\n")[1]

    kept, moved = failures("rules", {1: 5}), failures("rules", {2: 5})
    assert "1 gone, 1 new; " in since(
        kept + moved.replace("a.py", "test_a.py"), kept + moved.replace("a.py", "test_b.py")
    )
    both, one = failures("dashes", {1: 5, 2: 5}), failures("dashes", {1: 5})
    assert "may have stopped" in since(both, one + "FAIL\tb [build failed]\n") and "may" not in since(both, one)


def test_the_runner_s_own_crash_is_shown_beside_hundreds_of_failures():
    crash = (
        "TypeError: the worker is gone\n" + lines("    at step{n} (node_modules/runner.js:{n}:1)", 15) + "Node.js v20\n"
    )
    text = reply(failures("bullet", dict.fromkeys(range(300), 5)) + crash)
    assert "300 failures: 1 cause" in text and "TypeError: the worker is gone" in text


def test_tests_of_one_name_count_twice_and_a_second_listing_does_not():
    printed = failures("bullet", dict.fromkeys(range(80), 5))
    assert "\n160 failures" in reply(printed * 2)
    assert "\n80 failures" in reply(f"{printed}Summary of all failing tests\n{printed}")
