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


class Failure(Struct, gc=False, kw_only=True):
    """The lists have indexes into `lines`, which has all of the failure's stream."""

    stream: str
    lines: list[str]
    form: Form
    # A finding has no name.
    name: str = ""
    place: str
    is_warning: bool = False
    # Some runners print each failure in full again at the end.
    is_in_second_listing: bool = False
    # What went wrong, without what is incidental. Failures with the same message have the same cause.
    message: tuple[str, ...]
    headings: list[int]
    details: list[int]
    # The details that the message comes from, and those that say where it happened.
    stated: list[int] = []
    trail: list[int]

    @property
    def indexes(self) -> list[int]:
        return [*self.headings, *self.details]


def short_name(name: str) -> str:
    """A test's own name. Runners give it with more or less of its file and class."""
    test, bracket, parameters = name.strip().partition("[")
    return re.split(r"::| [>›] |\.(?=\w+$)| at \w+ of ", test)[-1] + bracket + parameters


class Heading(Struct):
    form: Form
    # Its lines: with a file's name above it or a second line below it, there are several.
    indexes: list[int]
    # What the form's groups matched.
    fields: dict[str, str]


def failure_of(stream: str, lines: list[str], heading: Heading, details: list[int]) -> Failure:
    fields = heading.fields
    if heading.form.noun == "finding":
        message = " ".join(fields["message"].split())
        stated = [at for at in details if finding_values(lines[at])]
        return Failure(
            stream=stream,
            lines=lines,
            form=heading.form,
            place=fields["place"],
            is_warning=bool(_WARNING.match(fields.get("level") or message)),
            message=(message, *(finding_values(lines[at]) for at in stated)),
            headings=heading.indexes,
            details=details,
            stated=stated,
            trail=details[:_CODE_LINES],
        )
    name = fields["name"].strip() or "(unnamed)"
    statement = statement_of([lines[at] for at in details])
    stated = [details[at] for at in statement.message]
    said = map(_without_incidentals, [fields.get("message", ""), *(lines[at] for at in stated)])
    return Failure(
        stream=stream,
        lines=lines,
        form=heading.form,
        name=name,
        place=fields.get("place") or statement.place,
        message=tuple(
            text for text in dict.fromkeys(said) if text not in ("", "Error Trace:", f"Test: {name}")
        ),
        headings=heading.indexes,
        details=details,
        stated=stated,
        trail=[details[at] for at in statement.trail],
    )


def _without_incidentals(text: str) -> str:
    plain = _INCIDENTAL.sub("…", _LEAD_IN.sub("", without_places(text[:2000])))
    return " ".join(plain.split()).removeprefix(":").strip()
