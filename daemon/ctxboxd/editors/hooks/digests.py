"""Chooses how long the digest of an editor's own output is. This may run in a worker."""

import re
from collections import Counter

from ctxboxd.digest.read_calls import Reader
from ctxboxd.digest.severity import ERROR, severity_of
from ctxboxd.digest.shapes.recognise import recognise
from ctxboxd.digest.stream import Stream
from ctxboxd.runs.record import StoredRun
from ctxboxd.runs.replies import ReplyText, run_reply
from ctxboxd.support.text import size_of

_WORD = re.compile(r"[^\W\d_]+")
_JSON = re.compile(r'\s*(?:\[\s*)?(?:\{\s*)?"')
_SEARCH = re.compile(r"(?<![\w.-])(?:find|fd|ls|ls-files|tree|rg|grep)(?![\w./-])")
# An output is repetitive if this many words begin this share of the lines in its opening.
_COMMON_WORDS, _COMMON_SHARE = 10, 0.8


def _is_routine(command: str, stdout: Stream) -> bool:
    """Returns whether the output only repeats one kind of line. Hits, data and text are what the agent asked for."""
    opening = stdout.opening()
    words = Counter(word[0] for line in opening.split("\n") if (word := _WORD.search(line)))
    common = sum(count for _, count in words.most_common(_COMMON_WORDS))
    if common < _COMMON_SHARE * words.total() or _JSON.match(opening) or _SEARCH.search(command):
        return False
    shape = recognise(stdout)
    return shape is None or not shape.is_read_verbatim


def digest_of(run: StoredRun, reader: Reader, budget: int, routine_budget: int, seconds: float) -> ReplyText:
    """Returns the digest, within `routine_budget` if the run succeeded and printed only what is routine."""
    full = run_reply(run, reader, "", budget, seconds)
    if size_of(full.text) <= routine_budget or not run.record.succeeded:
        return full
    # A pipe or a later command can hide a failure behind exit 0.
    has_errors = any(severity_of(line[:300]) >= ERROR for line in full.text.split("\n"))
    if has_errors or not _is_routine(run.script, run.streams()[0]):
        return full
    return run_reply(run, reader, "", routine_budget, seconds)
