"""Tells from its content what kind of output a stream is."""

from ctxboxd.digest.failures.scan import find_failures
from ctxboxd.digest.request import Shape
from ctxboxd.digest.shapes.diff import Diff
from ctxboxd.digest.shapes.document import SourceOrProse
from ctxboxd.digest.shapes.listing import Listing
from ctxboxd.digest.shapes.matches import Matches
from ctxboxd.digest.shapes.records import Records
from ctxboxd.digest.shapes.table import TextTable
from ctxboxd.digest.stream import Stream
from ctxboxd.support.text import clean

# The first shape that parses wins, so the most general one comes last.
SHAPES: tuple[type[Shape], ...] = (Records, Diff, Matches, TextTable, Listing, SourceOrProse)
_OPENING_BYTES = 1 << 16
_OPENING_LINES = 400


def recognise(stream: Stream, explains_failure: bool) -> Shape | None:
    """Returns the parsed shape, or None for a log. With `explains_failure`, only this stream can say why it failed."""
    opening = clean(next((block.data[:_OPENING_BYTES] for block in stream.blocks()), b"")).split("\n")
    if stream.size > _OPENING_BYTES and len(opening) > 1:
        opening.pop()  # The last line may be cut short.
    opening = opening[:_OPENING_LINES]
    suitable = [kind for kind in SHAPES if not (explains_failure and kind.is_heuristic) and kind.may_match(opening)]
    if not suitable or (lines := stream.all_lines) is None:
        return None
    shape = next(filter(None, (kind.parse(lines) for kind in suitable)), None)
    if shape is None:
        return None
    # A test's failure may quote a diff or a table, and is still a failure.
    foreign = lines if shape.is_heuristic else [lines[i] for i in shape.other_lines]
    failures = find_failures({stream.name: foreign}, lambda: False).failures
    return None if any(item.format.is_certain and item.location for item in failures) else shape
