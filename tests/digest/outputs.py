"""Replies to made-up output, and what must be true of any reply."""

import re

from ctxboxd.digest.reply import RunReport, compose_reply
from ctxboxd.digest.stream import stream_of
from ctxboxd.support.text import clean


def never():
    return False


def as_bytes(text):
    return text.encode() if isinstance(text, str) else text


def report(stdout, stderr=b"", succeeded=False, **others):
    streams = stream_of("stdout", as_bytes(stdout)), stream_of("stderr", as_bytes(stderr))
    return RunReport("run:1", f"exit {int(not succeeded)} · 0.1 s", succeeded, *streams, [], **others)


def reply(stdout, intent="", budget=8192, **options):
    text = compose_reply(report(stdout, **options), intent, budget, never)
    assert len(text.encode()) <= budget and "failed to digest" not in text
    return text


def lines(template, count):
    return "".join(template.format(n=n) + "\n" for n in range(count))


def quotes(text):
    """Yields the stream, the line number and the text of each line that the reply quotes."""
    stream = "stdout"
    for line in text.split("\n")[1:]:
        if line.startswith(("stdout:", "stderr:")):
            stream = line[:6]
        elif re.match(r"--- (other lines|[\d,]+ (failure|finding|warning)s?\b)", line):
            stream = "stderr" if line.endswith("(stderr)") else "stdout"
        elif quoted := re.fullmatch(r"(\d+)  (.*)", line, re.DOTALL):
            yield stream, int(quoted[1]), quoted[2]


def assert_quotes_are_true(text, stdout, stderr=b""):
    printed = {"stdout": as_bytes(stdout).split(b"\n"), "stderr": as_bytes(stderr).split(b"\n")}
    for stream, number, quoted in quotes(text):
        actual = clean(printed[stream][number - 1])
        assert all(piece in actual for piece in quoted.split("…")), (stream, number, quoted)
