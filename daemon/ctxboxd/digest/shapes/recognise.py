"""Tells from its content what kind of output a stream is."""

from ctxboxd.digest.failures.scan import find_failures
from ctxboxd.digest.request import Shape
from ctxboxd.digest.severity import ERROR, severity_of
from ctxboxd.digest.shapes.diff import Diff
from ctxboxd.digest.shapes.listing import Listing
from ctxboxd.digest.shapes.matches import Matches
from ctxboxd.digest.shapes.records import Records
from ctxboxd.digest.shapes.table import TextTable
from ctxboxd.digest.shapes.text import Text
from ctxboxd.digest.shapes.text_kind import is_sentence, unquoted
from ctxboxd.digest.stream import Stream

# The first shape that parses wins, so the most general one comes last.
SHAPES: tuple[type[Shape], ...] = (Records, Diff, Matches, TextTable, Listing, Text)
_OPENING_LINES, _ENDING_LINES = 400, 10


def recognise(stream: Stream, has_failed: bool = False, has_stderr: bool = False) -> Shape | None:
    """Returns the parsed shape, or None for a log."""
    if (lines := stream.all_lines) is None:
        return None
    # With nothing on stderr, the reason for a failure may be anywhere in this stream, so it isn't read as text.
    kinds = [kind for kind in SHAPES if kind is not Text or has_stderr or not has_failed]
    # A few lines tell whether the rest is worth parsing.
    shape = next(filter(None, (kind.parse(lines) for kind in kinds if kind.may_match(lines[:_OPENING_LINES]))), None)
    if shape is None:
        return None
    foreign = unquoted(lines) if isinstance(shape, Text) else [lines[i] for i in shape.other_lines]
    is_in_doubt = isinstance(shape, Text) and shape.kind == "other"
    if is_in_doubt:
        # A pipe can hide the exit status, but a failed run still ends on its errors.
        ending = [text for text in foreign if text.strip()][-_ENDING_LINES:]
        if has_failed or any(severity_of(text) >= ERROR and not is_sentence(text) for text in ending):
            return None
    # A test's failure may quote a diff or a table, and is still a failure.
    failures = find_failures({stream.name: foreign}, lambda: False).failures
    return None if any(item.location and (item.format.is_certain or is_in_doubt) for item in failures) else shape
