"""Finds each failed test and each finding in a run's output."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ctxboxd.digest.failures.failure import Failure, Heading, failure_of, short_name
from ctxboxd.digest.failures.forms import FORMS, LONGEST_HEADING, Form, may_be_heading
from ctxboxd.digest.failures.statement import is_frame, is_pointer, states_values
from ctxboxd.digest.severity import TROUBLE, assess
from ctxboxd.support.text import indent_of

_MOST_FAILURES, _MOST_DETAILS, _MOST_UNSURE_DETAILS = 20_000, 3000, 60
_DEEPEST_SUITE, _MARGIN_LINES = 8, 15
_CRASH = re.compile(r"panic: |fatal error: ")
_ANY_VERDICT = re.compile(r"\s*--- (?:PASS|FAIL|SKIP)|=== PAUSE|\[ +(?:OK|FAILED|SKIPPED) +\]")
# The titles above the tests that failed, above those that didn't, and above anything else.
_SECTION = re.compile(
    r"(?:=+ )?(?:(FAILURES|ERRORS|failures)|(PASSES|XFAILURES|XPASSES|successes))(?: =+|:)$|={3,} \w.* =+$"
)
_BLAMES_ITS_PARTS = re.compile(r"\d+ subtests? failed")
_SECOND_LISTING = ("Summary of all failing tests", "✖ failing tests:")


class FailureScan(NamedTuple):
    """The failures that a search of a run's output found."""

    failures: list[Failure]
    # A runner may name a failure as it happens, in full, and again in its summary. These are the repeats.
    restated: list[Failure]
    # False if time ran out, or there was too much to look through.
    complete: bool


def find_failures(streams: dict[str, list[str]], out_of_time: Callable[[], bool]) -> FailureScan:
    every, complete = list[Failure](), True
    for failure in (each for name, lines in streams.items() for each in _Finder(name, lines).failures()):
        if len(every) == _MOST_FAILURES or out_of_time():
            complete = False
            break
        every.append(failure)
    return FailureScan(*_told_apart(every), complete)


def _told_apart(every: list[Failure]) -> tuple[list[Failure], list[Failure]]:
    """Splits what was found into the failures themselves and the repeats of them."""
    in_full = [item for item in every if item.name and not item.form.is_summary]
    told_in_full = {short_name(item.name) for item in in_full}
    # Names in a summary can differ from those above, so only a longer summary is taken to have others.
    has_others = len({item.name for item in every if item.form.is_summary}) > len(in_full)
    parents = {item.name[: slash.start()] for item in every for slash in re.finditer("/", item.name[:300])}
    failures, restated, seen = list[Failure](), list[Failure](), set[object]()
    for item in every:
        key = item.name, item.place, item.message
        # Two tests may have one name, but a finding can't be at one place twice.
        is_copy = key in seen and (item.is_in_second_listing or not item.name)
        is_listed = item.form.is_summary and (not has_others or short_name(item.name) in told_in_full)
        # A test that fails only because its parts did isn't counted as a failure.
        is_parent = _BLAMES_ITS_PARTS.search(" ".join(item.message[:2])) or (
            item.name in parents and not item.message
        )
        (restated if is_copy or is_listed or is_parent else failures).append(item)
        seen.add(key)
    return failures, restated


def _is_credible(failure: Failure, section: re.Match[str] | None) -> bool:
    """Whether the test did fail. Some forms also head tests that passed or were skipped."""
    if failure.form.needs_evidence and failure.form.is_certain and section and section.lastindex:
        return bool(section[1])
    if failure.place or not failure.form.needs_evidence:
        return True
    return any(states_values(text) or assess(text[:300])[0] > TROUBLE for text in failure.message[:3])


class _Finder:
    """Goes through one stream, from heading to heading."""

    def __init__(self, stream: str, lines: list[str]) -> None:
        self._stream = stream
        self._lines = lines
        # For each form with an opener, the lines that were printed under each test's name.
        self._printed: dict[Form, dict[str, list[int]]] = {}

    def failures(self) -> Iterator[Failure]:
        resume, unindented, waiting = 0, 0, list[Heading]()
        section, in_second_listing = None, False
        for at, text in enumerate(self._lines):
            section = _SECTION.match(text) or section
            in_second_listing |= text in _SECOND_LISTING
            unindented = at if text[:1].strip() else unindented
            if at < resume or not may_be_heading(text) or not (heading := self._heading(at, FORMS)):
                continue
            if heading.form.stands_under_file:
                heading.indexes.insert(0, unindented)
                heading.fields["place"] = f"{self._lines[unindented].strip()}:{heading.fields['place']}"
            if heading.form.has_nested_name:
                self._add_nested_name(heading)
            if heading.form.shares_details and self._heading(at + 1, (heading.form,)):
                waiting.append(heading)
                continue
            below = self._details_below(heading)
            details = below or self._details_above(heading)
            made = [failure_of(self._stream, self._lines, each, details) for each in [*waiting, heading]]
            waiting = []
            if _is_credible(made[-1], section):
                resume = max([*heading.indexes, *below]) + 1
                for failure in made:
                    failure.is_in_second_listing = in_second_listing
                    yield failure

    def _heading(self, at: int, forms: tuple[Form, ...]) -> Heading | None:
        for form in forms if at < len(self._lines) else ():
            if not (match := form.heading.match(self._lines[at], 0, LONGEST_HEADING)):
                continue
            if not form.second_line:
                return Heading(form, [at], match.groupdict(""))
            # A test's description may stand between its name and the rule.
            reach = 2 if "name" in form.heading.groupindex else 1
            for below, text in enumerate(self._lines[at + 1 : at + 1 + reach], at + 1):
                if second := form.second_line.match(text, 0, LONGEST_HEADING):
                    return Heading(form, [*range(at, below + 1)], match.groupdict("") | second.groupdict(""))
        return None

    def _add_nested_name(self, heading: Heading) -> None:
        at = heading.indexes[0]
        column, parts = self._lines[at].index(heading.fields["name"]), [heading.fields["name"]]
        for below, text in enumerate(self._lines[at + 1 : at + _DEEPEST_SUITE], at + 1):
            if indent_of(text) <= column or is_frame(text):
                return
            parts.append(text.strip())
            if text.endswith(":"):
                heading.indexes, heading.fields["name"] = [*range(at, below + 1)], " > ".join(parts)[:-1]
                return

    def _goes_on(self, form: Form, at: int) -> bool:
        """Whether a message that returns to the margin here has frames below it that still belong to it."""
        for below in range(at, min(at + _MARGIN_LINES, len(self._lines))) if form.may_indent else ():
            if self._heading(below, (form,)):
                break
            if self._lines[below].startswith(" ") and is_frame(self._lines[below]):
                return True
        return False

    def _details_below(self, heading: Heading) -> list[int]:
        form, lines, start = heading.form, self._lines, heading.indexes[-1] + 1
        depth = indent_of(lines[heading.indexes[form.stands_under_file]])
        following = next((text for text in lines[start : start + 3] if text.strip()), "")
        if form.opener and _ANY_VERDICT.match(following):
            return []
        # A crash is printed at the margin, below the verdict of the test that it ended.
        is_crash = bool(form.opener and _CRASH.match(following))
        is_indented = not form.end or (form.may_indent and indent_of(following) > depth)
        ends_with_indent = is_indented and not is_crash
        end, most = start, _MOST_DETAILS if form.is_certain and not is_crash else _MOST_UNSURE_DETAILS
        for text in lines[start : start + most]:
            # The code that a pointer marks is quoted as it stands in its file, even at the margin.
            is_code = any(map(is_pointer, lines[end + 1 : end + 2]))
            if (form.end and form.end.match(text) and not is_code) or self._heading(end, (form,)):
                break
            is_outdented = ends_with_indent and text.strip() and indent_of(text) <= depth
            if is_outdented and not self._goes_on(form, end):
                break
            end += 1
        while end > start and not lines[end - 1].strip():
            end -= 1
        return [*range(start, end)]

    def _details_above(self, heading: Heading) -> list[int]:
        """What was printed while this test was the one last announced."""
        if not (opener := heading.form.opener):
            return []
        if heading.form not in self._printed:
            self._printed[heading.form] = self._printed_by_test(opener)
        printed = self._printed[heading.form].get(heading.fields["name"], [])
        above = [at for at in printed if at < heading.indexes[0]]
        del printed[: len(above)]  # Another package may have a test of the same name.
        return above[-_MOST_DETAILS:]

    def _printed_by_test(self, opener: re.Pattern[str]) -> dict[str, list[int]]:
        printed: dict[str, list[int]] = {}
        current = None
        for at, text in enumerate(self._lines):
            if match := opener.match(text):
                current = printed.setdefault(match["name"], [])
            elif _ANY_VERDICT.match(text):
                current = None
            elif current is not None:
                current.append(at)
        return printed
