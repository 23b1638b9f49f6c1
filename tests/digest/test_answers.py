"""Output that is itself the answer, and output that several tasks or reports share."""

import json
import random
import re

import pytest

from digest.outputs import assert_quotes_are_true, lines, reply

WORDS = "cache retry handler value return should when the is not before after lock path call check config".split()


def ok(stdout, intent="", **options):
    text = reply(stdout, intent, succeeded=True, **options)
    assert_quotes_are_true(text, stdout)
    return text


def bodies(count):
    chance = random.Random(4)
    return [f"Point{n} is that {' '.join(chance.choices(WORDS, k=110))}." for n in range(count)]


COMMENTS = {
    "under titles": lambda n, body: f"bot [line {n}]:\n### Review\n\n{body}\n\nhttps://a.example/{'f0' * 400}\n\n---",
    "between rules": lambda n, body: f"author:\tuser{n}\nedited:\tfalse\n--\n{body}\n--",
    "one on a line": lambda n, body: f"2026-03-02T09:{n:02}:00Z user{n % 3}: {body}",
    "as records": lambda n, body: json.dumps(
        {"id": n, "user": {f"link{i}": f"https://a.example/{n}/{i}" for i in range(20)}, "body": body}
    ),
}


@pytest.mark.parametrize("form", COMMENTS)
def test_comments_fill_the_budget_and_each_is_begun(form):
    text = ok("".join(COMMENTS[form](n, body) + "\n" for n, body in enumerate(bodies(20))))
    assert len(text) > 7000 and all(body[:60] in text for body in bodies(20))


def test_dated_lines_that_all_differ_are_no_log():
    chance = random.Random(1)
    subjects = (" ".join(chance.sample(WORDS[:5] + WORDS[11:], 4)) for _ in range(400))
    assert len(ok("".join(f"2026-03-02 09:10:00 +0000 {subject}\n" for subject in subjects))) > 7000
    assert len(ok(lines("2026-03-02 09:10:00 +0000 served page{n}.html", 400))) < 1200


def test_commits_are_listed_and_their_messages_fill_the_rest():
    header = "commit {}\nAuthor: A <a@example.org>\n\n    Change {}\n\n    {}\n\n"
    text = ok("".join(header.format(f"{n:x}" * 40, n, body) for n, body in enumerate(bodies(16))))
    assert "Change 15" in text and bodies(16)[5] in text


def test_an_issue_that_quotes_a_failure_is_still_read_as_text():
    quoted = "```\n--- FAIL: TestCart (0.00s)\n    cart_test.go:3: got 11, want 10\n```\n"
    text = ok(f"# It fails\n\n{quoted}\n" + "\n\n".join(bodies(20)))
    assert "1  # It fails" in text and all(f"Point{n} is" in text for n in range(20))


def test_a_status_keeps_each_section_with_its_count_and_its_rare_lines():
    staged = lines("\tmodified:   src/components/widget_{n}.ts", 900).replace(
        "modified:   src/components/widget_700", "deleted:    old"
    )
    conflicts, untracked = lines("\tboth modified:   ledger{n}.ts", 12), lines("\tnotes_{n}.txt", 400)
    text = ok(f"Changes to be committed:\n{staged}\nUnmerged paths:\n{conflicts}\nUntracked files:\n{untracked}")
    assert all(f"ledger{n}.ts" in text for n in range(12)) and "deleted:    old.ts" in text
    assert "Untracked files:" in text and "this section has 900" in text and "this section has 400" in text
    short = ok(lines("M  src/components/widget_{n}.ts", 900) + "UU src/ledger.ts\n")
    assert "UU ×1: src/ledger.ts\nM ×900\n" in short


def test_a_plan_after_a_log_keeps_what_is_rare_and_its_total():
    update = '  # app.web{n} will be updated in-place\n  ~ resource "app" "web{n}" {{\n      ~ size = 1 -> 2\n    }}\n'
    destroy = (
        '  # db.main will be destroyed\n  - resource "db" "main" {\n      - engine = "postgres" -> null\n    }\n\n'
    )
    log = lines("Reading module.part_{n} (12 ms)", 900)
    text = ok(
        f"{log}\nActions:\n\n{lines(update, 200)}{destroy}{lines(update, 200)}Plan: 400 to change, 1 to destroy.\n"
    )
    assert all(part in text for part in ("db.main will be destroyed", '"postgres" -> null', "Plan: 400 to change"))
    assert text.count("Reading module") < 10


@pytest.mark.parametrize(
    "line", ["test_a.py::test_{n} PASSED [ 50%]", "gcc -O2 -c part{n}.c -o part{n}.o", "  inflating: lib/part{n}.py"]
)
def test_a_routine_log_shrinks_to_its_summary(line):
    assert len(ok(lines(line, 900) + "All done.\n")) < 1200


def tasks(prefix, failing):
    """Returns the lines of three test runs, one line from each in turn."""

    def run(task):
        for n in range(120):
            if n in failing.get(task, ()):
                yield from (
                    f"--- FAIL: TestCase{n} (0.00s)",
                    f"    a_test.go:{n}: in {task}:",
                    f"        got {task}-{n % 2}",
                )
            else:
                yield from (f"=== RUN   TestCase{n}", f"--- PASS: TestCase{n} (0.00s)", "")
        yield f"{len(failing.get(task, ()))} failed in {task}"

    runs = [
        [prefix.format(task=task, number=n) + line for line in run(task)]
        for n, task in enumerate(("api", "cli", "web"))
    ]
    return "".join(f"{line}\n" for turn in zip(*runs, strict=True) for line in turn) + " Tasks: 3 total\n"


PREFIXES = ["@shop/{task}:test: ", "packages/{task} test: ", "[{number}] ", "app-{number}  | ", "10:00:00 {task}.1 | "]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_interleaved_tasks_are_read_one_by_one(prefix):
    printed = tasks(prefix, {"cli": [41]})
    text = reply(printed)
    assert_quotes_are_true(text, printed)
    assert re.search(r"FAIL: TestCase41 .*\n.*in cli:\n.*got cli-1\n", text) and "matching" not in text

    printed = tasks(prefix, {"api": range(10), "web": range(10)})
    text = reply(printed)
    assert_quotes_are_true(text, printed)
    assert "20 failures: 4 causes" in text and re.search(r"--- 5 failures in \S.*\n.*\n.*in web:\n.*got web-", text)

    text = ok(tasks(prefix, {}))
    assert all(f"0 failed in {task}" in text for task in ("api", "cli", "web")) and len(text) < 2000


@pytest.mark.slow
def test_reports_in_captured_output_are_not_counted(box):
    box.write("inner.py", lines("def test_inner_{n}(): assert {n} == 99", 3))
    box.write("cases.py", "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): self.fail()\n")
    commands = ["pytest inner.py", "pytest -q inner.py", "python3 -m unittest cases 2>&1", "echo --- FAIL: TestA"]
    outer = "".join(f"def test_{n}(): os.system({command!r}); assert {n} > 7\n" for n, command in enumerate(commands))
    box.write("test_outer.py", f"import os\n{outer}")
    text = box.cli("run", "shell", "pytest test_outer.py", "--budget", "4000").stdout
    assert "\n4 failures: 4 causes\n" in text and "4 failed" in text


def test_a_count_that_differs_from_the_runner_s_is_explained():
    failure = "--- FAIL: TestCase{n} (0.00s)\n    a_test.go:1: " + "wrong " * 200
    assert "12 failures: 1 cause\n" in reply(lines(failure, 12) + "12 failed, 3 passed\n")
    assert "12 failures: 1 cause; the last report counts 4, and" in reply(lines(failure, 12) + "4 failed, 3 passed\n")
