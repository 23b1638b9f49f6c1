"""A failed test, or a finding of a compiler or a linter."""

import re

from msgspec import Struct

from ctxboxd.digest.failures.forms import Form
from ctxboxd.digest.failures.statement import finding_values, statement_of, without_places

# These differ between two failures that have one cause.
_INCIDENTAL = re.compile(
    r"(?<=\b0x)[0-9a-fA-F]{6,}|(?<=/tmp/)[^\s'\"]+|(?<=\()\d+(?:\.\d+)? ?m?s(?=\))"
    r"|\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\.\d+"
)
_LEAD_IN = re.compile(r"^(?:E |thread .* panicked at|[\s:]+)")
_WARNING = re.compile(r"(?i)⚠|warn|info|style|\w*Warning:")
_CODE_LINES = 4


class Failure(Struct, gc=False):
    """One failed test or finding. Its lists of numbers are indexes into `lines`, which is its whole stream."""

    stream: str
    lines: list[str]
    form: Form
    headings: list[int]
    details: list[int]
    place: str
    # A finding has no name.
    name: str = ""
    is_warning: bool = False
    # Some runners print each failure in full again at the end.
    is_in_second_listing: bool = False
    # What went wrong, without what is incidental. Failures with the same message have the same cause.
    message: tuple[str, ...] = ()
    # The details that the message comes from, and those that say where it happened.
    stated: list[int] = []
    trail: list[int] = []

    @property
    def indexes(self) -> list[int]:
        return [*self.headings, *self.details]


def short_name(name: str) -> str:
    """A test's own name. Runners give it with more or less of its file and class."""
    test, bracket, parameters = name.strip().partition("[")
    return re.split(r"::| [>›] |\.(?=\w+$)| at \w+ of ", test)[-1] + bracket + parameters


class Heading(Struct):
    """The lines that announce a failure, in one of the known forms."""

    form: Form
    # It has several lines if a file's name stands above it, or a second line below it.
    indexes: list[int]
    # What the form's groups matched.
    fields: dict[str, str]


def failure_of(stream: str, lines: list[str], heading: Heading, details: list[int]) -> Failure:
    fields = heading.fields
    failure = Failure(stream, lines, heading.form, heading.indexes, details, fields.get("place", ""))
    if heading.form.noun == "finding":
        message = " ".join(fields["message"].split())
        failure.is_warning = bool(_WARNING.match(fields.get("level") or message))
        failure.stated = [at for at in details if finding_values(lines[at])]
        failure.message = (message, *(finding_values(lines[at]) for at in failure.stated))
        failure.trail = details[:_CODE_LINES]
    else:
        statement = statement_of([lines[at] for at in details])
        failure.name = fields["name"].strip() or "(unnamed)"
        failure.place = failure.place or statement.place
        failure.stated = [details[at] for at in statement.message]
        said = map(_without_incidentals, [fields.get("message", ""), *(lines[at] for at in failure.stated)])
        filler = ("", "Error Trace:", f"Test: {failure.name}")
        failure.message = tuple(text for text in dict.fromkeys(said) if text not in filler)
        failure.trail = [details[at] for at in statement.trail]
    return failure


def _without_incidentals(text: str) -> str:
    plain = _INCIDENTAL.sub("…", _LEAD_IN.sub("", without_places(text[:2000])))
    return " ".join(plain.split()).removeprefix(":").strip()
