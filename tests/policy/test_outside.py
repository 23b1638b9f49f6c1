"""A line that may run outside the sandbox is read just as bash reads it."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxboxd.policy.outside import NotPlain, plain_line, unlisted_commands

PIECES = [" ", " ", " show ", "a", "-b", "1", "=", "'", '"', "'x y'", ";", "&&", "|", "\n", *"$`\\*?~{},()#&!\t\r\xa0é"]


def may_run(line, patterns=("docker compose *", "make")):
    try:
        return not any(unlisted_commands(plain_line(line), patterns))
    except NotPlain:
        return False


@pytest.mark.parametrize("line", ["docker compose", "docker compose up -d && make\n", "make >> 'a b' 2>&1 | make"])
def test_listed_lines(line):
    assert may_run(line)


@pytest.mark.parametrize(
    "line",
    [
        "make x",
        "make && make > a",
        "make; id",
        "make &",
        "make <(id)",
        "make <<E",
        "(make)",
        "./make",
        "'docker compose' up",
        "A=1 make",
    ]
    + [
        f"docker compose {rest}" for rest in ("$A", '"$A"', "`id`", "*", "~", "{a,b}", "\\\nid", ">&file", "3>a", "<>a")
    ],
)
def test_other_lines(line):
    assert not may_run(line)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_bash_runs_only_the_words_that_were_read(rest):
    if not may_run(line := f"show {rest}", ["show *"]):
        return
    # Each command writes its words in one piece, since those of a pipeline run at once.
    show = "show() { local words; printf -v words '%s\\1' \"$@\"; printf '%s\\0' \"$#:$words\" >&2; }\n"
    done = subprocess.run(["bash", "-c", show + line], capture_output=True, check=False)
    expected = [f"{len(words)}:{chr(1).join(words)}\1" for _, *words in plain_line(line).commands]
    if b"syntax error" not in done.stderr:
        assert sorted(done.stderr.decode().split("\0")[:-1]) == sorted(expected)
