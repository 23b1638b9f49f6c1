"""Shares a reply's room among causes: each is shown as fully as the others allow."""

from collections import Counter
from collections.abc import Callable, Iterable

from ctxboxd.digest.failures.causes import Cause
from ctxboxd.digest.failures.examples import essential_lines, gist, whole_lines
from ctxboxd.digest.failures.finding import Failure
from ctxboxd.digest.failures.names import name_of, names_of
from ctxboxd.digest.question import Room
from ctxboxd.digest.quoting import listed, quoted, size_of_lines
from ctxboxd.digest.text import counted, shorten, size_of

Wording = Callable[[Cause], list[str]]
# The single line that a cause gets is as long as the first of these that lets every cause have one.
_GIST_SIZES = (600, 320, 200)
_MOST_SHOWN = 150
_LEAST_NAMES, _USUAL_NAMES = 60, 500


def _noun(cause: Cause) -> str:
    return "warning" if cause.example.is_warning else cause.example.form.noun


def _title(cause: Cause) -> str:
    return f"--- {counted(len(cause.failures), _noun(cause))}{', new' * cause.is_new}"


def _quoting(choose: Callable[[Failure], dict[int, str]]) -> Wording:
    def wording(cause: Cause) -> list[str]:
        where = " (stderr)" * (cause.example.stream == "stderr")
        return [f"{_title(cause)}{where}", *quoted(choose(cause.example))]

    return wording


def _in_one_line(size: int) -> Wording:
    def wording(cause: Cause) -> list[str]:
        example = cause.example
        who = " at ".join(filter(None, [example.name and name_of(example), shorten(example.place, 160)]))
        return [f"{_title(cause)}: {who}: {gist(example, size)}".removesuffix(": ")]

    return wording


class _Sections:
    def __init__(self, causes: list[Cause]) -> None:
        self.causes = causes
        # By the cause's index: its example, and the line that names its other failures.
        self.examples: dict[int, list[str]] = {}
        self._others: dict[int, list[str]] = {}
        self.spent = 0

    def show(self, indexes: Iterable[int], wording: Wording, limit: int) -> None:
        """Words each of these causes so, if the total stays within `limit`."""
        for index in indexes:
            self._put(self.examples, index, wording(self.causes[index]), limit)

    def name_others(self, each: int, limit: int) -> None:
        """The failures besides each example, in up to `each` bytes for a cause."""
        waiting = [index for index in self.examples if len(self.causes[index].failures) > 1]
        for done, index in enumerate(sorted(waiting, key=lambda index: len(self.causes[index].failures))):
            example, *others = self.causes[index].failures
            share = size_of_lines(self._others.get(index, [])) + (limit - self.spent) // (len(waiting) - done)
            if names := names_of(others, min(each, max(share, _LEAST_NAMES)) - 9, example.place):
                self._put(self._others, index, [f"  also: {names}"], limit)

    def _put(self, where: dict[int, list[str]], index: int, lines: list[str], limit: int) -> None:
        growth = size_of_lines(lines) - size_of_lines(where.get(index, []))
        if self.spent + growth <= limit:
            where[index] = lines
            self.spent += growth

    @property
    def left_out(self) -> list[Cause]:
        return [cause for index, cause in enumerate(self.causes) if index not in self.examples]

    def lines(self) -> list[str]:
        """Causes of one kind stand together."""
        order: dict[tuple[bool, str], int] = {}
        for cause in self.causes:
            order.setdefault((cause.is_new, cause.kind), len(order))
        shown = sorted(
            self.examples, key=lambda at: (order[self.causes[at].is_new, self.causes[at].kind], at)
        )
        return [line for index in shown for line in (*self.examples[index], *self._others.get(index, []))]


def _left_out_line(causes: list[Cause], room: int) -> list[str]:
    if not causes:
        return []
    failures = [failure for cause in causes for failure in cause.failures]
    title = f"--- {counted(len(causes), 'more cause')}, of {counted(len(failures), failures[0].form.noun)}: "
    room -= size_of(title) + 1
    if failures[0].name:
        names = names_of(failures, room)
    else:
        kinds = Counter(cause.kind for cause in causes for _ in cause.failures)
        names = listed([f"{shorten(kind, 50)} ×{count:,}" for kind, count in kinds.most_common()], room)
    return [(title + names).removesuffix(": ")]


def tally(causes: list[Cause]) -> str:
    nouns = Counter(_noun(cause) for cause in causes for _ in cause.failures)
    return (
        f"{', '.join(counted(count, noun) for noun, count in nouns.items())}: {counted(len(causes), 'cause')}"
    )


def sections(causes: list[Cause], rooms: Room) -> list[str]:
    """`causes` come most wanted first. Only what tells one cause from another may go past the usual size."""
    usual, room = rooms
    shown = _Sections(causes)
    candidates = range(min(len(causes), _MOST_SHOWN))
    firsts = sorted({causes[index].kind: index for index in reversed(candidates)}.values())
    essential, whole = _quoting(essential_lines), _quoting(whole_lines)

    shown.show([0], essential, room * 3 // 4)
    shown.show([0], whole, room // 4)
    waiting = [index for index in candidates if index not in shown.examples]
    needs = {size: size_of_lines(_in_one_line(size)(causes[at])[0] for at in waiting) for size in _GIST_SIZES}
    size = next((size for size, need in needs.items() if shown.spent + need <= room - 80), None)
    if size is None or len(causes) > _MOST_SHOWN:
        # Not every cause can have a line, so keep room to name the rest, and for an example of a few kinds.
        size, kept = _GIST_SIZES[-1], min(size_of_lines(_left_out_line(causes, room // 5)), room // 5)
        room -= max(kept, 60)
        shown.show([index for index in firsts[1:4] if causes[index].example.name], essential, room // 3)
        shown.show(
            [index for index in waiting if index not in shown.examples], _in_one_line(size), room * 9 // 10
        )
        shown.name_others(_USUAL_NAMES, room)
        return [*shown.lines(), *_left_out_line(shown.left_out, room + max(kept, 60) - shown.spent)]

    shown.show(waiting, _in_one_line(size), room)
    shown.name_others(_USUAL_NAMES // 3, room)
    # A finding's one line has all that it says, so its code is a luxury.
    limit = room if causes[0].example.name else usual
    shown.show([index for index in firsts if index in waiting], essential, limit)
    shown.name_others(_USUAL_NAMES * 2, room)
    shown.show([index for index in waiting if index not in firsts], essential, limit)
    shown.show(
        [index for index in candidates if len(shown.examples.get(index, [])) > 1], whole, min(usual, room)
    )
    return shown.lines()
