"""Tells from its content what kind of output a stream is."""

from ctxboxd.digest.failures.finding import find_failures
from ctxboxd.digest.shapes.diff import Diff
from ctxboxd.digest.shapes.document import Document
from ctxboxd.digest.shapes.listing import Listing
from ctxboxd.digest.shapes.matches import Matches
from ctxboxd.digest.shapes.records import Records
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.shapes.table import Table
from ctxboxd.digest.stream import Stream
from ctxboxd.support.text import clean

# The first that fits wins, so the least particular comes last.
SHAPES: tuple[type[Shape], ...] = (Records, Diff, Matches, Table, Listing, Document)
_OPENING_BYTES, _OPENING_LINES = 1 << 16, 400


def recognise(stream: Stream, explains_failure: bool) -> Shape | None:
    """The shape, or None for a log. `explains_failure` says that the run failed and only this can say why."""
    opening = clean(next((block.data[:_OPENING_BYTES] for block in stream.blocks()), b"")).split("\n")
    opening = (opening[:-1] or opening if stream.size > _OPENING_BYTES else opening)[:_OPENING_LINES]
    suitable = [kind for kind in SHAPES if not (explains_failure and kind.is_a_guess) and kind.suits(opening)]
    if not suitable or (lines := stream.all_lines()) is None:
        return None
    shape = next(filter(None, (kind.parse(lines) for kind in suitable)), None)
    if shape is None:
        return None
    # A test's failure may quote a diff or a table, and is still a failure.
    foreign = lines if shape.is_a_guess else [lines[at] for at in shape.strays]
    failures = find_failures({stream.name: foreign}, lambda: False).failures
    return None if any(item.form.is_certain and item.place for item in failures) else shape
