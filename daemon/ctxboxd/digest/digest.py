"""The digest of a run's output: stdout by its shape where it has one, and all else as a log."""

from collections.abc import Sequence
from dataclasses import replace

from ctxboxd.digest.excerpts import LONG_LINE
from ctxboxd.digest.log.digest import digest_log
from ctxboxd.digest.quoting import size_of_lines
from ctxboxd.digest.request import ByteBudget, Digest, DigestRequest
from ctxboxd.digest.shapes.recognise import recognise
from ctxboxd.digest.stream import Block, Stream
from ctxboxd.digest.terms import searched_for

_ENDING_LINES = 10


def _only(stream: Stream, indexes: Sequence[int]) -> Stream:
    """Some of a stream's lines, with their own numbers."""
    lines = (stream.all_lines() or []) if indexes else []
    kept = [Block(at + 1, lines[at].encode(), at + 1) for at in indexes]
    return replace(stream, blocks=lambda: iter(kept), size=sum(len(block.data) + 1 for block in kept))


def digest(stdout: Stream, stderr: Stream, question: DigestRequest, room: ByteBudget) -> Digest:
    # A stdout that is small beside stderr is digested with it as a log.
    is_main = stdout.size > min(stderr.size, room.most) // 2
    explains_failure = not question.succeeded and not stderr.size
    shape = recognise(stdout, explains_failure) if is_main else None
    if shape is None:
        if stdout.size > LONG_LINE * stdout.lines and not question.terms:
            # Very long lines, as from a minified file, are cut around what the script searched for.
            question = question._replace(terms=searched_for(question.script))
        return digest_log([stdout, stderr], question, room)
    strays = set(shape.strays)
    if shape.is_a_guess and not question.succeeded:
        strays.update(range(max(stdout.lines - _ENDING_LINES, 0), stdout.lines))
    rest, beside = [_only(stdout, sorted(strays)), stderr], []
    if any(stream.size for stream in rest):
        # Why a run failed matters more than what it printed before.
        share = room.most // 4 if question.succeeded else room.most // 2
        log = digest_log(rest, question._replace(find_earlier=lambda: None), room.capped(share)).lines
        beside = ["--- other lines", *log] if rest[0].size else log
    left = room.less(size_of_lines(beside))
    shaped = shape.digest(question, left.capped(left.usual) if beside and not question.succeeded else left)
    return shaped._replace(lines=shaped.lines + beside)
