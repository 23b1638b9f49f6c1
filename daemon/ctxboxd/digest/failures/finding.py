"""Finds each failed test and each finding in the lines of a stream."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec import Struct

from ctxboxd.digest.failures.forms import ANY_HEADING, FORMS, Form
from ctxboxd.digest.failures.statement import statement_of, states_values, without_places
from ctxboxd.digest.severity import assess

_LONGEST_HEADING, _MOST_DETAILS = 2000, 3000
# These differ between two failures that have one cause.
_INCIDENTAL = re.compile(
    r"\b0x[0-9a-fA-F]{6,}|\(\d+(?:\.\d+)? ?m?s\)|^thread .* (?=panicked)|/tmp/[^\s'\"]+|^E(?= )"
    r"|\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\.\d+|^[\s:]+"
)
_WARNING = re.compile(r"(?i)⚠|warn|info|style|\w*Warning:")
_CRASH = re.compile(r"panic: |fatal error: ")


class Failure(Struct, gc=False):
    """A failed test or a finding. Lists have indexes into `lines`, which has all of its stream."""

    stream: str
    lines: list[str]
    form: Form
    # A finding has no name.
    name: str
    place: str
    is_warning: bool
    # What went wrong, without what is incidental. Failures with the same message have the same cause.
    message: tuple[str, ...]
    headings: list[int]
    details: list[int]
    # The details that the message comes from, and those that say where.
    stated: list[int]
    trail: list[int]

    @property
    def indexes(self) -> list[int]:
        return [*self.headings, *self.details]


class Found(NamedTuple):
    failures: list[Failure]
    # False if time ran out, or the stream was too large to look through.
    complete: bool


class _Heading(NamedTuple):
    form: Form
    # One line, or up to three where the form has a second line.
    indexes: list[int]
    fields: dict[str, str]


def find_failures(stream: str, lines: list[str], out_of_time: Callable[[], bool]) -> Found:
    finder, failures = _Finder(stream, lines), []
    for failure in finder.failures():
        if out_of_time():
            return Found(_without_restatements(failures), complete=False)
        failures.append(failure)
    return Found(_without_restatements(failures), complete=True)


def _without_restatements(failures: list[Failure]) -> list[Failure]:
    """A runner may name a failure as it happens, in full, and again in its summary."""
    if any(failure.form.certainty != "summary" and failure.name for failure in failures):
        failures = [failure for failure in failures if failure.form.certainty != "summary"]
    # A test that fails only because its parts did is no failure of its own.
    parents = {failure.name[:cut] for failure in failures for cut in _slashes(failure.name)}
    distinct: dict[object, Failure] = {}
    for failure in failures:
        if (failure.message or failure.name not in parents) and "subtest failed" not in _singular(failure):
            distinct.setdefault((failure.name, failure.place, failure.message), failure)
    return list(distinct.values())


def _slashes(name: str) -> Iterator[int]:
    return (match.start() for match in re.finditer("/", name[:300]))


def _singular(failure: Failure) -> str:
    return " ".join(failure.message[:2]).replace("subtests", "subtest")


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


class _Finder:
    def __init__(self, stream: str, lines: list[str]) -> None:
        self._stream = stream
        self._lines = lines
        self._announced: dict[Form, dict[str, list[int]]] = {}

    def failures(self) -> Iterator[Failure]:
        resume, waiting = 0, list[_Heading]()
        candidates = [
            at for at, text in enumerate(self._lines) if ANY_HEADING.match(text, 0, _LONGEST_HEADING)
        ]
        for at in candidates:
            if at < resume or not (heading := self._heading(at, FORMS)):
                continue
            details = self._details_after(heading)
            if heading.form.shares_details and self._heading(at + 1, (heading.form,)):
                waiting.append(heading)
                continue
            shown = details or self._details_before(heading)
            made = [self._failure(each, shown) for each in [*waiting, heading]]
            waiting = []
            if made[-1].form.certainty == "certain" or made[-1].place or self._has_evidence(made[-1]):
                resume = max([*heading.indexes, *details]) + 1
                yield from (failure for failure in made if not self._is_only_a_title(failure))

    def _heading(self, at: int, forms: tuple[Form, ...]) -> _Heading | None:
        for form in forms if at < len(self._lines) else ():
            if not (match := form.heading.match(self._lines[at], 0, _LONGEST_HEADING)):
                continue
            if not form.second_line:
                return _Heading(form, [at], match.groupdict(""))
            # A test's description may stand between its name and the rule.
            for below in range(
                at + 1, min(at + (3 if "name" in match.re.groupindex else 2), len(self._lines))
            ):
                if second := form.second_line.match(self._lines[below], 0, _LONGEST_HEADING):
                    return _Heading(form, [*range(at, below + 1)], match.groupdict("") | second.groupdict(""))
        return None

    def _details_after(self, heading: _Heading) -> list[int]:
        form, lines, start = heading.form, self._lines, heading.indexes[-1] + 1
        depth, end = _indent(lines[heading.indexes[0]]), start
        # The details of a numbered item are either all indented below it, or not at all.
        following = next((text for text in lines[start : start + 3] if text.strip()), "")
        by_indent = not form.end or (
            form.certainty == "possible" and form.noun == "failure" and _indent(following) > depth
        )
        is_crash = bool(form.opener and _CRASH.match(following))
        most = _MOST_DETAILS if form.certainty == "certain" and not is_crash else 60
        if form.opener and not is_crash:
            most = 0 if following.lstrip().startswith("--- ") else most
        while end < min(len(lines), start + most):
            text = lines[end]
            if (form.end and form.end.match(text)) or (
                form.heading.match(text, 0, _LONGEST_HEADING) and self._heading(end, (form,))
            ):
                break
            if by_indent and not is_crash and text.strip() and _indent(text) <= depth:
                break
            end += 1
        while end > start and not lines[end - 1].strip():
            end -= 1
        return [*range(start, end)]

    def _details_before(self, heading: _Heading) -> list[int]:
        """What was printed while this test was the one last announced."""
        if not (opener := heading.form.opener):
            return []
        if heading.form not in self._announced:
            printed = self._announced[heading.form] = {}
            current = None
            for at, text in enumerate(self._lines):
                if match := opener.match(text):
                    current = printed.setdefault(match["name"], [])
                elif (
                    text.lstrip().startswith(("--- ", "=== ", "[  "))
                    and _indent(text) % 4 == 0
                    and _VERDICT.match(text)
                ):
                    current = None
                elif current is not None:
                    current.append(at)
        before = self._announced[heading.form].get(heading.fields["name"], [])
        taken = [at for at in before if at < heading.indexes[0]]
        del before[: len(taken)]  # Another package may have a test of the same name.
        return taken[-_MOST_DETAILS:]

    def _failure(self, heading: _Heading, details: list[int]) -> Failure:
        form, fields, lines = heading.form, heading.fields, self._lines
        name, place, headings = fields.get("name", "").strip(), fields.get("place", ""), heading.indexes
        if form.noun == "finding":
            if place[0].isdigit() and place.replace(":", "").isdigit():
                above = self._file_above(headings[0])
                place, headings = f"{lines[above].strip()}:{place}", [above, *headings]
            message = " ".join(fields["message"].split())
            is_warning = bool(_WARNING.match(fields.get("level") or message))
            return Failure(
                self._stream,
                lines,
                form,
                "",
                place,
                is_warning,
                (message,),
                headings,
                details,
                [],
                details[:4],
            )
        statement = statement_of([lines[at] for at in details])
        stated, trail = ([details[at] for at in chosen] for chosen in (statement.message, statement.trail))
        said = [fields.get("message", ""), *(lines[at] for at in stated)]
        plain = (" ".join(_INCIDENTAL.sub("", without_places(text[:2000])).split()) for text in said)
        message_lines = tuple(text for text in plain if text.strip(": ") not in ("", "panicked at"))
        return Failure(
            self._stream,
            lines,
            form,
            name,
            place or statement.place,
            False,
            message_lines,
            headings,
            details,
            stated,
            trail,
        )

    def _file_above(self, at: int) -> int:
        if not self._last_file[0] < at <= self._last_file[1] + 1:
            above = next((up for up in range(at, max(at - 200, -1), -1) if self._lines[up][:1].strip()), at)
        else:
            above = self._last_file[0]
        self._last_file = above, at
        return above

    _last_file = (0, -2)

    @staticmethod
    def _has_evidence(failure: Failure) -> bool:
        if failure.form.certainty == "summary":
            return bool(failure.message) or failure.form.end is None
        return any(states_values(text) or assess(text[:300])[0] > 2 for text in failure.message[:3])

    def _is_only_a_title(self, failure: Failure) -> bool:
        """A name between rules also heads the output of a test that passed."""
        if self._lines[failure.headings[0]].startswith(("_", "---- ")):
            return not failure.place and not self._has_evidence(failure)
        return False


_VERDICT = re.compile(r"\s*--- (?:PASS|FAIL|SKIP)|=== PAUSE|\[ +(?:OK|FAILED|SKIPPED) +\]")
