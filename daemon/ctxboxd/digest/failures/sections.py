"""Shares a reply's room among causes: each is shown as fully as the others allow."""

from collections import Counter
from collections.abc import Callable, Iterable

from ctxboxd.digest.failures.causes import Cause
from ctxboxd.digest.failures.examples import essential_lines, gist, whole_lines
from ctxboxd.digest.failures.failure import Failure
from ctxboxd.digest.failures.names import name_of, names_of
from ctxboxd.digest.quoting import listed, quoted, size_of_lines
from ctxboxd.digest.request import ByteBudget
from ctxboxd.support.text import counted, shared_folder, shorten, size_of

Wording = Callable[[Cause], list[str]]
# The single line that a cause gets is as long as the first of these that lets every cause have one.
_GIST_SIZES = (600, 320, 200)
_MOST_SHOWN, _FEW_ERRORS = 150, 10
_WORTH_SAYING_ONCE = range(20, 200)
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


def _in_one_line(size: int, folder: str = "") -> Wording:
    def wording(cause: Cause) -> list[str]:
        example = cause.example
        place = shorten(example.place.removeprefix(folder), 160)
        who = " at ".join(filter(None, [example.name and name_of(example), place]))
        return [f"{_title(cause)}: {who}: {gist(example, size)}".removesuffix(": ")]

    return wording


_ESSENTIAL, _WHOLE = _quoting(essential_lines), _quoting(whole_lines)


class _Sections:
    """What is shown of each cause so far, and what that has cost."""

    def __init__(self, causes: list[Cause]) -> None:
        self.causes = causes
        # By the cause's index: its example, and the line that names its other failures.
        self.examples: dict[int, list[str]] = {}
        self._others: dict[int, list[str]] = {}
        self.spent = 0

    def show(self, indexes: Iterable[int], wording: Wording, limit: int) -> None:
        """Gives each of these causes this wording, if the total stays within `limit`."""
        for index in indexes:
            self._put(self.examples, index, wording(self.causes[index]), limit)

    def name_others(self, each: int, limit: int) -> None:
        """Names the failures besides each example, in up to `each` bytes for a cause."""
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

    def lines(self) -> list[str]:
        """All that is shown, with the causes of one kind together."""
        by_kind: dict[tuple[bool, str], list[str]] = {}
        for index, cause in enumerate(self.causes):
            lines = by_kind.setdefault((cause.is_new, cause.kind), [])
            lines += [*self.examples.get(index, []), *self._others.get(index, [])]
        return [line for lines in by_kind.values() for line in lines]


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
    counts = ", ".join(counted(count, noun) for noun, count in nouns.items())
    return f"{counts}: {counted(len(causes), 'cause')}"


def sections(causes: list[Cause], room: ByteBudget) -> list[str]:
    """Shows `causes`, which come most wanted first. Only what tells them apart may exceed the usual size."""
    shown = _Sections(causes)
    shown.show([0], _ESSENTIAL, room.most * 3 // 4)
    waiting = [index for index in range(len(causes)) if index not in shown.examples]
    for size in _GIST_SIZES if len(causes) <= _MOST_SHOWN else ():
        wording = _in_one_line(size)
        if shown.spent + size_of_lines(wording(causes[index])[0] for index in waiting) <= room.most:
            shown.show(waiting, wording, room.most)
            return _with_every_cause(shown, waiting, room)
    # A few errors among many warnings need no more than the usual size.
    has_few_errors = sum(not cause.example.is_warning for cause in causes) <= _FEW_ERRORS < len(causes) // 2
    size = max(room.usual, min(room.most, shown.spent * 2)) if has_few_errors else room.most
    return _with_some_causes(shown, waiting[:_MOST_SHOWN], size)


def _first_of_each_kind(causes: list[Cause], indexes: list[int]) -> list[int]:
    firsts = {causes[index].kind: index for index in reversed([0, *indexes])}
    return sorted(set(firsts.values()) - {0})


def _with_every_cause(shown: _Sections, in_one_line: list[int], room: ByteBudget) -> list[str]:
    """Each cause has a line already. What room is left makes fuller examples of them."""
    causes, firsts = shown.causes, _first_of_each_kind(shown.causes, in_one_line)
    # A finding's one line has all that it says, so its code is shown only within the usual size.
    limit = room.most if causes[0].example.name else room.usual
    shown.name_others(_USUAL_NAMES // 3, room.most)
    shown.show(firsts, _ESSENTIAL, limit)
    shown.show([0], _WHOLE, min(room.most, shown.spent + room.most // 3))
    shown.name_others(_USUAL_NAMES * 2, room.most)
    shown.show([index for index in in_one_line if index not in firsts], _ESSENTIAL, limit)
    shown.show([index for index in firsts if len(shown.examples[index]) > 1], _WHOLE, room.usual)
    return shown.lines()


def _with_some_causes(shown: _Sections, waiting: list[int], room: int) -> list[str]:
    """Not every cause can have a line, so room is kept to count and name the rest."""
    causes = shown.causes
    folder = shared_folder(cause.example.place for cause in causes)
    folder = folder if len(folder) in _WORTH_SAYING_ONCE else ""
    opening = [f"(the files below are in {folder})"] if folder else []
    room -= size_of_lines(opening)
    limit = room - max(size_of_lines(_left_out_line(causes, room // 5)), 60)
    errors = [index for index in waiting if not causes[index].example.is_warning]
    if len(errors) <= _FEW_ERRORS:
        shown.show(errors, _ESSENTIAL, limit * 2 // 3)
    elif causes[0].example.name:
        shown.show(_first_of_each_kind(causes, waiting)[:2], _ESSENTIAL, limit // 3)
    waiting = [index for index in waiting if index not in shown.examples]
    shown.show(waiting, _in_one_line(_GIST_SIZES[-1], folder), limit * 9 // 10)
    shown.name_others(_USUAL_NAMES, limit)
    left_out = [cause for index, cause in enumerate(causes) if index not in shown.examples]
    return [*opening, *shown.lines(), *_left_out_line(left_out, room - shown.spent)]
