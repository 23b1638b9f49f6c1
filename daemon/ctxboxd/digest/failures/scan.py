"""Scans a run's output for failed tests and for findings."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ctxboxd.digest.failures.failure import (
    Failure,
    Heading,
    failure_of,
    is_frame,
    is_pointer,
    short_name,
    states_values,
)
from ctxboxd.digest.failures.formats import FORMATS, MAX_HEADING_LENGTH, FailureFormat, may_be_heading
from ctxboxd.digest.prefixes import find_prefix, has_tasks, task_of
from ctxboxd.digest.severity import TROUBLE, severity_of
from ctxboxd.support.text import indent_of

_MAX_FAILURES, _MAX_DETAILS, _MAX_UNCERTAIN_DETAILS = 20_000, 3000, 60
_MAX_SUITE_DEPTH = 8
_MARGIN_LINES = 15
_CRASH = re.compile(r"panic: |fatal error: ")
_ANY_VERDICT = re.compile(r"\s*--- (?:PASS|FAIL|SKIP)|=== PAUSE|\[ +(?:OK|FAILED|SKIPPED) +\]")
# The titles above the tests that failed, above those that didn't, and above anything else.
_SECTION = re.compile(
    r"(?:=+ )?(?:(FAILURES|ERRORS|failures)|(PASSES|XFAILURES|XPASSES|successes))(?: =+|:)$|={3,} \w.* =+$"
)
_CAPTURED = re.compile(r"-+ Captured \w+ \w+ -+$|---- .+ stdout ----$")
_AFTER_CAPTURED = re.compile(
    r"_+ (?!_ )\S.* _+$|failures:$|!{3,} |-+ (?:coverage|generated)"
    r"|=+ (?:FAILURES|ERRORS|X?PASSES|XFAILURES|slowest .*|.* summary.*|.*coverage.*) =+$"
)
_REPORT_START = re.compile(r"=+ test session starts =+$|running \d+ tests?$")
# A quiet report has no title, and begins with its progress or its errors.
_QUIET_START = re.compile(r"[.FEsxX]+ +\[ *\d+%\]$|=+ ERRORS =+$")
_REPORT_END = re.compile(r"(?:=+ )?(?:\d+ \w+|no tests ran)(?:, \d+ \w+)* in [\d.]+ ?s|test result: ")
# This stands for a captured line. It is not blank, and no format takes it for a heading or an end.
_MASKED = "|"
_SUBTESTS_FAILED = re.compile(r"\d+ subtests? failed")
_SECOND_LISTING = ("Summary of all failing tests", "✖ failing tests:")


class FailureScan(NamedTuple):
    failures: list[Failure]
    # A runner may name a failure as it happens, in full, and again in its summary. These are the repeats.
    duplicates: list[Failure]
    # This is False if time ran out, or there was too much to look through.
    complete: bool


def find_failures(streams: dict[str, list[str]], out_of_time: Callable[[], bool]) -> FailureScan:
    """Scans each stream's lines, which are given by the stream's name. Their prefixes don't hide a failure."""
    found: list[Failure] = []
    complete = True
    for failure in (each for name, lines in streams.items() for each in _Scanner(name, lines).failures()):
        if len(found) == _MAX_FAILURES or out_of_time():
            complete = False
            break
        found.append(failure)
    return FailureScan(*_split_off_duplicates(found), complete)


def _split_off_duplicates(found: list[Failure]) -> tuple[list[Failure], list[Failure]]:
    """Splits what was found into the failures themselves and the repeats of them."""
    in_full = [item for item in found if item.name and not item.format.is_summary]
    full_names = {short_name(item.name) for item in in_full}
    # Names in a summary can differ from those above, so only a longer summary is taken to have others.
    has_others = len({item.name for item in found if item.format.is_summary}) > len(in_full)
    parents = {item.name[: slash.start()] for item in found for slash in re.finditer("/", item.name[:300])}
    failures, duplicates = list[Failure](), list[Failure]()
    seen = set[object]()
    for item in found:
        key = item.task, item.name, item.location, item.message
        # Two tests may have one name, but a finding can't be at one location twice.
        is_copy = key in seen and (item.is_in_second_listing or not item.name)
        is_listed = item.format.is_summary and (not has_others or short_name(item.name) in full_names)
        # A test that fails only because its parts did isn't counted as a failure.
        is_parent = (item.name in parents and not item.message) or _SUBTESTS_FAILED.search(" ".join(item.message[:2]))
        if is_copy or is_listed or is_parent:
            duplicates.append(item)
        else:
            failures.append(item)
        seen.add(key)
    return failures, duplicates


def _did_fail(failure: Failure, section: re.Match[str] | None) -> bool:
    """Whether the test did fail. Some formats also head tests that passed or were skipped."""
    if failure.format.needs_evidence and failure.format.is_certain and section and section.lastindex:
        return bool(section[1])
    if failure.location or not failure.format.needs_evidence:
        return True
    return any(states_values(text) or severity_of(text[:300]) > TROUBLE for text in failure.message[:3])


def _without_captured(lines: list[str]) -> list[str]:
    """Masks what a runner shows of a test's own output, since that may hold the report of another run."""
    masked = list(lines)
    is_captured = False
    # Where each report began that is open inside captured output.
    inner: list[int] = []
    last_end = next((i for i in reversed(range(len(lines))) if _REPORT_END.match(lines[i], 0, 300)), 0)
    for i, text in enumerate(line[:MAX_HEADING_LENGTH] for line in lines[:last_end]):
        if is_captured and (_REPORT_START.match(text) or (not inner and _QUIET_START.match(text))):
            inner.append(i)
        elif inner and _REPORT_END.match(text):
            start = inner.pop()
            masked[start : i + 1] = [_MASKED] * (i + 1 - start)
        elif not inner and (_CAPTURED.match(text) or _AFTER_CAPTURED.match(text) or _REPORT_END.match(text)):
            is_captured = bool(_CAPTURED.match(text))
        elif is_captured and not inner and text:
            masked[i] = _MASKED
    return masked


class _Scanner:
    """Goes through one stream, from heading to heading."""

    def __init__(self, stream: str, lines: list[str]) -> None:
        self._stream = stream
        prefix = find_prefix(lines)
        self._whole = lines if has_tasks(lines) else []
        self._unprefixed = [prefix.sub("", line, count=1) for line in lines]
        self._lines = _without_captured(self._unprefixed)
        # For each format with an opener, the lines that were printed under each test's name.
        self._printed: dict[FailureFormat, dict[str, list[int]]] = {}

    def failures(self) -> Iterator[Failure]:
        # The first line after the last failure, and the last line that wasn't indented.
        resume = unindented = 0
        # Headings that wait for the details that they share with a later one.
        waiting: list[Heading] = []
        section = None
        in_second_listing = False
        for i, text in enumerate(self._lines):
            section = _SECTION.match(text) or section
            in_second_listing |= text in _SECOND_LISTING
            if text[:1].strip():
                unindented = i
            if i < resume or not may_be_heading(text) or not (heading := self._heading(i, FORMATS)):
                continue
            if heading.format.stands_under_file:
                heading.indexes.insert(0, unindented)
                heading.fields["location"] = f"{self._lines[unindented].strip()}:{heading.fields['location']}"
            if heading.format.has_nested_name:
                self._add_nested_name(heading)
            if heading.format.shares_details and self._heading(i + 1, (heading.format,)):
                waiting.append(heading)
                continue
            below = self._details_below(heading)
            details = below or self._details_above(heading)
            made = [failure_of(self._stream, self._unprefixed, each, details) for each in [*waiting, heading]]
            waiting = []
            if _did_fail(made[-1], section):
                resume = max([*heading.indexes, *below]) + 1
                for failure in made:
                    failure.is_in_second_listing = in_second_listing
                    failure.task = task_of(self._whole[i]) if self._whole else ""
                    yield failure

    def _heading(self, i: int, formats: tuple[FailureFormat, ...]) -> Heading | None:
        """Returns the heading that begins at this line, in the first of these formats that matches."""
        if i >= len(self._lines):
            return None
        for fmt in formats:
            if not (match := fmt.heading.match(self._lines[i], 0, MAX_HEADING_LENGTH)):
                continue
            if not fmt.second_line:
                return Heading(fmt, [i], match.groupdict(""))
            # A test's description may stand between its name and the rule.
            distance = 2 if "name" in fmt.heading.groupindex else 1
            for below, text in enumerate(self._lines[i + 1 : i + 1 + distance], i + 1):
                if second := fmt.second_line.match(text, 0, MAX_HEADING_LENGTH):
                    return Heading(fmt, [*range(i, below + 1)], match.groupdict("") | second.groupdict(""))
        return None

    def _add_nested_name(self, heading: Heading) -> None:
        """Extends a heading whose name goes on in further indented lines, as mocha prints it."""
        i = heading.indexes[0]
        column = self._lines[i].index(heading.fields["name"])
        parts = [heading.fields["name"]]
        for below, text in enumerate(self._lines[i + 1 : i + _MAX_SUITE_DEPTH], i + 1):
            if indent_of(text) <= column or is_frame(text):
                return
            parts.append(text.strip())
            if text.endswith(":"):
                heading.indexes = [*range(i, below + 1)]
                heading.fields["name"] = " > ".join(parts)[:-1]
                return

    def _has_frames_below(self, fmt: FailureFormat, i: int) -> bool:
        """Whether a message that returns to the margin at this line still has frames below it."""
        if not fmt.may_indent:
            return False
        for below in range(i, min(i + _MARGIN_LINES, len(self._lines))):
            if self._heading(below, (fmt,)):
                break
            if self._lines[below].startswith(" ") and is_frame(self._lines[below]):
                return True
        return False

    def _details_below(self, heading: Heading) -> list[int]:
        """Returns the indexes of the lines below a heading that belong to it."""
        fmt = heading.format
        lines = self._lines
        start = heading.indexes[-1] + 1
        depth = indent_of(lines[heading.indexes[1 if fmt.stands_under_file else 0]])
        following = next((text for text in lines[start : start + 3] if text.strip()), "")
        if fmt.opener and _ANY_VERDICT.match(following):
            return []
        # A crash is printed at the margin, below the verdict of the test that it ended.
        is_crash = bool(fmt.opener and _CRASH.match(following))
        is_indented = not fmt.end or (fmt.may_indent and indent_of(following) > depth)
        ends_with_indent = is_indented and not is_crash
        max_lines = _MAX_DETAILS if fmt.is_certain and not is_crash else _MAX_UNCERTAIN_DETAILS
        end = start
        for text in lines[start : start + max_lines]:
            # The code that a pointer marks is quoted as it stands in its file, even at the margin.
            is_code = any(map(is_pointer, lines[end + 1 : end + 2]))
            if (fmt.end and fmt.end.match(text) and not is_code) or self._heading(end, (fmt,)):
                break
            is_outdented = ends_with_indent and text.strip() and indent_of(text) <= depth
            if is_outdented and not self._has_frames_below(fmt, end):
                break
            end += 1
        while end > start and not lines[end - 1].strip():
            end -= 1
        return [*range(start, end)]

    def _details_above(self, heading: Heading) -> list[int]:
        """Returns the indexes of the lines that were printed while this test was the one last announced."""
        if not (opener := heading.format.opener):
            return []
        if heading.format not in self._printed:
            self._printed[heading.format] = self._printed_by_test(opener)
        printed = self._printed[heading.format].get(heading.fields["name"], [])
        above = [i for i in printed if i < heading.indexes[0]]
        del printed[: len(above)]  # Another package may have a test of the same name.
        return above[-_MAX_DETAILS:]

    def _printed_by_test(self, opener: re.Pattern[str]) -> dict[str, list[int]]:
        """Returns, by each test's name, the indexes of the lines between its announcement and a verdict."""
        printed: dict[str, list[int]] = {}
        current = None
        for i, text in enumerate(self._lines):
            if match := opener.match(text):
                current = printed.setdefault(match["name"], [])
            elif _ANY_VERDICT.match(text):
                current = None
            elif current is not None:
                current.append(i)
        return printed
