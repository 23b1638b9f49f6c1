"""Groups failures by cause, and shows each cause as fully as the byte budget allows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ctxboxd.digest.budget import ByteBudget, Packer, comma_list, size_of_lines
from ctxboxd.digest.failures.describe import essential_lines, name_of, names_of, one_line_message, whole_lines
from ctxboxd.digest.failures.failure import Failure, states_values
from ctxboxd.digest.quoting import quote_lines
from ctxboxd.digest.severity import severity_of
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import counted, shared_folder, shorten, size_of

# A linter's name for its rule, before or after the message.
_RULE = re.compile(
    r"^(?:(?:error|warning):? ?\[?)?([A-Z]{1,6}\d{2,5})\b|^([a-z]+(?:-[a-z]+)+):"
    r"| ((?:no|prefer)-[a-z-]+|[@\w-]+/[\w-]+)$"
    r"|[\[(]([\w=+@/-]*[a-z][\w=+@/-]*)[\])]$"
)
_VALUE = re.compile(
    r"""(?<!\w)(?:'[^']*'|"[^"]*"|`[^`']*[`']|‘[^’]*’)|[\[{(<].*|\S*\d\S*|\b(?i:true|false|none|null)\b"""
)
_BROKEN = re.compile(r"(?i)undefined|not defined|syntax|cannot|unresolved|incompatible")
# The single line that a cause gets is as long as the first of these that lets every cause have one.
_ONE_LINE_SIZES = (600, 320, 200)
_MAX_CAUSES_SHOWN = 150
_FEW_ERRORS = 10
# A folder that all the locations share is named once, at the top, if its name has one of these lengths.
_SHARED_FOLDER_LENGTHS = range(20, 200)
# The bytes of the line that names a cause's other failures.
_MIN_NAMES_BYTES, _NAMES_BYTES = 60, 500


class Cause(NamedTuple):
    """Failures that have the same message, values included. The first is their example."""

    failures: list[Failure]
    # Causes of one kind differ only in their values.
    kind: str
    is_new: bool

    @property
    def example(self) -> Failure:
        return self.failures[0]


def _kind_of(failure: Failure) -> str:
    """Returns the linter's rule, or else the message without its values."""
    lines = [text[:400] for text in failure.message] or [""]
    if failure.format.noun == "finding" and (rule := _RULE.search(lines[0])):
        return rule[rule.lastindex or 0]
    # A test may log its input before it says what is wrong.
    problem = next((text for text in lines if states_values(text) or severity_of(text)), lines[0])
    return " ".join(_VALUE.sub("", problem).split()[:12])


def _is_style_finding(failure: Failure) -> bool:
    """Whether it is a finding that speaks of nothing broken. Those are shown after the others."""
    return not failure.name and not _BROKEN.search(failure.message[0])


def group_by_cause(failures: list[Failure], new: list[Failure], intent: re.Pattern[str]) -> list[Cause]:
    """Returns the causes in order: new ones, those that match the intent, errors, and the first of each kind."""
    new_ones = set(map(id, new))
    groups: dict[object, list[Failure]] = {}
    for failure in sorted(failures, key=lambda failure: id(failure) not in new_ones):
        # Failures that say nothing have only their location to go by.
        groups.setdefault((failure.is_warning, failure.message or failure.location), []).append(failure)
    causes = [Cause(group, _kind_of(group[0]), id(group[0]) in new_ones) for group in groups.values()]
    causes.sort(key=lambda cause: (not cause.is_new, _is_style_finding(cause.example), -len(cause.failures)))
    words = ([*cause.example.message, *(item.name or item.location for item in cause.failures)] for cause in causes)
    relevant = set(most_relevant([" ".join(each) for each in words], intent))
    seen = Counter[object]()
    ranks = {}
    for i, cause in enumerate(causes):
        # Tests that fail at one location share a fault, whereas every finding has a location of its own.
        site = cause.kind, cause.example.location if cause.example.name else ""
        ranks[i] = not cause.is_new, i not in relevant, cause.example.is_warning, seen[site], seen[cause.kind]
        seen.update([site, cause.kind])
    return [causes[i] for i in sorted(ranks, key=ranks.__getitem__)]


_Renderer = Callable[[Cause], list[str]]


def _noun(cause: Cause) -> str:
    return "warning" if cause.example.is_warning else cause.example.format.noun


def _title(cause: Cause) -> str:
    title = f"--- {counted(len(cause.failures), _noun(cause))}"
    if tasks := comma_list(list(dict.fromkeys(item.task for item in cause.failures if item.task)), 100):
        title += f" in {tasks}"
    return f"{title}, new" if cause.is_new else title


def _quoting(cause: Cause, lines: dict[int, str]) -> list[str]:
    title = f"{_title(cause)} (stderr)" if cause.example.stream == "stderr" else _title(cause)
    return [title, *quote_lines(lines, cause.example.printed_at)]


def _in_brief(cause: Cause) -> list[str]:
    return _quoting(cause, essential_lines(cause.example))


def _in_full(cause: Cause) -> list[str]:
    return _quoting(cause, whole_lines(cause.example))


def _in_one_line(size: int, folder: str = "") -> _Renderer:
    """Returns a renderer that gives a message `size` bytes, and leaves `folder` out of its location."""

    def render(cause: Cause) -> list[str]:
        example = cause.example
        name = name_of(example) if example.name else ""
        location = shorten(example.location.removeprefix(folder), 160)
        subject = " at ".join(filter(None, [name, location]))
        return [f"{_title(cause)}: {subject}: {one_line_message(example, size)}".removesuffix(": ")]

    return render


class _Sections(Packer):
    """What is shown of each cause so far. Each step may replace a cause's lines with fuller ones."""

    def __init__(self, causes: list[Cause]) -> None:
        super().__init__(0)
        self.causes = causes
        # By the cause's index: its example, and the line that names its other failures.
        self.examples: dict[int, list[str]] = {}
        self._others: dict[int, list[str]] = {}

    def show(self, indexes: Iterable[int], render: _Renderer, limit: int) -> None:
        """Renders each of these causes so, if the total stays within `limit`."""
        self.limit = limit
        for index in indexes:
            self._put(self.examples, index, render(self.causes[index]))

    def name_others(self, bytes_each: int, limit: int) -> None:
        """Names the failures besides each example, if the total stays within `limit`."""
        self.limit = limit
        waiting = [index for index in self.examples if len(self.causes[index].failures) > 1]
        waiting.sort(key=lambda index: len(self.causes[index].failures))
        for index, share in self.shares(waiting):
            example, *others = self.causes[index].failures
            size = max(size_of_lines(self._others.get(index, [])) + share, _MIN_NAMES_BYTES)
            if names := names_of(others, min(bytes_each, size) - 9, example.location):
                self._put(self._others, index, [f"  also: {names}"])

    def _put(self, where: dict[int, list[str]], index: int, lines: list[str]) -> None:
        if self.take(size_of_lines(lines) - size_of_lines(where.get(index, []))):
            where[index] = lines

    def lines(self) -> list[str]:
        """Returns all that is shown, with the causes of one kind together."""
        by_kind: dict[tuple[bool, str], list[str]] = {}
        for index, cause in enumerate(self.causes):
            lines = by_kind.setdefault((cause.is_new, cause.kind), [])
            lines += [*self.examples.get(index, []), *self._others.get(index, [])]
        return [line for lines in by_kind.values() for line in lines]


def _left_out_line(causes: list[Cause], max_bytes: int) -> list[str]:
    """Returns the line, if any, that counts and names the causes that got no section."""
    if not causes:
        return []
    failures = [failure for cause in causes for failure in cause.failures]
    title = f"--- {counted(len(causes), 'more cause')}, of {counted(len(failures), failures[0].format.noun)}: "
    free = max_bytes - size_of(title) - 1
    if failures[0].name:
        names = names_of(failures, free)
    else:
        kinds = Counter(cause.kind for cause in causes for _ in cause.failures)
        names = comma_list([f"{shorten(kind, 50)} ×{count:,}" for kind, count in kinds.most_common()], free)
    return [(title + names).removesuffix(": ")]


def tally(causes: list[Cause]) -> str:
    """Returns a line such as "4 failures: 2 causes"."""
    nouns = Counter(_noun(cause) for cause in causes for _ in cause.failures)
    counts = ", ".join(counted(count, noun) for noun, count in nouns.items())
    return f"{counts}: {counted(len(causes), 'cause')}"


def sections(causes: list[Cause], budget: ByteBudget) -> list[str]:
    """Returns a section for each cause that fits, in order. Only what tells causes apart may pass the soft limit."""
    shown = _Sections(causes)
    shown.show([0], _in_brief, budget.hard * 3 // 4)
    waiting = [index for index in range(len(causes)) if index not in shown.examples]
    if len(causes) <= _MAX_CAUSES_SHOWN:
        for size in _ONE_LINE_SIZES:
            render = _in_one_line(size)
            if shown.used + size_of_lines(render(causes[index])[0] for index in waiting) <= budget.hard:
                shown.show(waiting, render, budget.hard)
                return _with_every_cause(shown, waiting, budget)
    # A few errors among many warnings need no more than the soft limit.
    has_few_errors = sum(not cause.example.is_warning for cause in causes) <= _FEW_ERRORS < len(causes) // 2
    size = max(budget.soft, min(budget.hard, shown.used * 2)) if has_few_errors else budget.hard
    return _with_some_causes(shown, waiting[:_MAX_CAUSES_SHOWN], size)


def _first_of_each_kind(causes: list[Cause], indexes: list[int]) -> list[int]:
    """Returns the first of these indexes for each kind of cause, except the kind of the very first cause."""
    firsts = {causes[index].kind: index for index in reversed([0, *indexes])}
    return sorted(set(firsts.values()) - {0})


def _with_every_cause(shown: _Sections, in_one_line: list[int], budget: ByteBudget) -> list[str]:
    """Spends the bytes that are left on fuller examples, once each cause has a line."""
    causes = shown.causes
    firsts = _first_of_each_kind(causes, in_one_line)
    # A finding's one line has all that it says, so its code is shown only within the soft limit.
    limit = budget.hard if causes[0].example.name else budget.soft
    shown.name_others(_NAMES_BYTES // 3, budget.hard)
    shown.show(firsts, _in_brief, limit)
    shown.show([0], _in_full, min(budget.hard, shown.used + budget.hard // 3))
    shown.name_others(_NAMES_BYTES * 2, budget.hard)
    shown.show([index for index in in_one_line if index not in firsts], _in_brief, limit)
    shown.show([index for index in firsts if len(shown.examples[index]) > 1], _in_full, budget.soft)
    return shown.lines()


def _with_some_causes(shown: _Sections, waiting: list[int], max_bytes: int) -> list[str]:
    """Shows the first causes where not all can have a line, and keeps room to count and name the rest."""
    causes = shown.causes
    folder = shared_folder(cause.example.location for cause in causes)
    folder = folder if len(folder) in _SHARED_FOLDER_LENGTHS else ""
    opening = [f"(the files below are in {folder})"] if folder else []
    max_bytes -= size_of_lines(opening)
    limit = max_bytes - max(size_of_lines(_left_out_line(causes, max_bytes // 5)), 60)
    errors = [index for index in waiting if not causes[index].example.is_warning]
    if len(errors) <= _FEW_ERRORS:
        shown.show(errors, _in_brief, limit * 2 // 3)
    elif causes[0].example.name:
        shown.show(_first_of_each_kind(causes, waiting)[:2], _in_brief, limit // 3)
    waiting = [index for index in waiting if index not in shown.examples]
    shown.show(waiting, _in_one_line(_ONE_LINE_SIZES[-1], folder), limit * 9 // 10)
    shown.name_others(_NAMES_BYTES, limit)
    left_out = [cause for index, cause in enumerate(causes) if index not in shown.examples]
    return [*opening, *shown.lines(), *_left_out_line(left_out, max_bytes - shown.used)]
