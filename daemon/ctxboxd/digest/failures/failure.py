"""A failed test or a finding of a compiler or a linter, and how its message and location are extracted."""

import re
from collections.abc import Callable

from msgspec import Struct

from ctxboxd.digest.failures.formats import FailureFormat
from ctxboxd.digest.severity import severity_of

# Addresses, temporary paths, durations and times differ between two failures that have one cause.
_INCIDENTAL = re.compile(
    r"(?<=\b0x)[0-9a-fA-F]{6,}|(?<=/tmp/)[^\s'\"]+|(?<=\()\d+(?:\.\d+)? ?m?s(?=\))"
    r"|\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\.\d+"
)
_LEAD_IN = re.compile(r"^(?:E |thread .* panicked at|[\s:]+)")
_WARNING = re.compile(r"(?i)⚠|warn|info|style|\w*Warning:")
_CODE_LINES = 4

# A file and a line number. Common domain endings are excluded, since host.com:80 has the same form.
_LOCATION = re.compile(
    r"(?<![\w./@~+-])(?!//[^/])([\w./@~+-]+\.(?!(?:com|org|net|io|dev|app|local|test|lan|host|cloud):)[A-Za-z]\w{0,6})"
    r'(?::|", line | line |:line )(\d+)(?::\d+)?'
)
_LIBRARY = re.compile(
    r"node_modules|node:|(?:site|dist)-packages|/usr/|/rustc/|/gems/|/lib/python|/pkg/mod/|/src/(?:runtime|testing)/"
    r"|\.cargo/registry|\bat (?:java|jdk|sun|org\.junit|org\.opentest4j)\."
)
_FRAME = re.compile(
    r'\s*+(?:at \S|❯ |from \S+:\d|File "|# \S+:\d|#\d+ +\S|\d+: +[\w<]\S*(?:$| as )|location: |stack: )'
    r"|\s*+(?:\(.+\) )?[^\s:]++:\d+(?::\d+)?(?::in .*|: in \S+|: \S+/\d|: \(test\)| \+0x\w+|:)?\s*$"
)
_CODE = re.compile(r"\s*+(?:Failure/Error:|>?\s*+(?:\d* ?[|│]|\d+:\d+ ))|[\s|]*+[~^]+\s*$")
_MARKED_CODE = re.compile(r"\s*+(?:>\s|Failure/Error:)")
_POINTER = re.compile(r"[\s|]*+~*+\^[~^]*+\s*$")
# What a compiler writes beside its pointer, or below the code, to say which values it means.
_FINDING_VALUES = re.compile(r"[\s|]*+[~^]++ (\w.* .*)|(?:\[\w+\])?\s++((?:symbol|required|found|Type|Argument)\b.*)")
# pytest puts E before each line of the message.
_MARKED_MESSAGE = re.compile(r"E(?: |$)")
# Captured output or a full stack follows these titles, and the message never does.
_APPENDIX = re.compile(
    r"\s*(?:-+ Captured |stack backtrace:|goroutine \d+ |stacktrace:|Stack(?: [Tt]race)?:|stack: \|)"
)
_NOISE = re.compile(
    r"[\W_]*$|\s*(?:note: (?:run with|Some details)|duration_ms|failureType|type: 'test'|Traceback |stack backtrace:)"
)
_VALUES = re.compile(r"(?i)\W*(?:expect|receiv|actual|got|want|left|right|assert)|\s*[-+→]")
_MAX_MESSAGE_LINES, _MAX_FRAMES, _MAX_LINE_CHARACTERS = 60, 4, 400


class Failure(Struct, gc=False):
    """One failed test or finding. Its lists of numbers are indexes into `lines`, which is its whole stream."""

    stream: str
    lines: list[str]
    format: FailureFormat
    headings: list[int]
    details: list[int]
    # FILE:LINE, or "" if the output doesn't say.
    location: str
    # A finding has no name.
    name: str = ""
    is_warning: bool = False
    # Some runners print each failure in full again at the end.
    is_in_second_listing: bool = False
    # The task runner's name for what printed it.
    task: str = ""
    # Its stream's `printed_at`, which gives a line's own number after the lines were sorted by task.
    printed_at: Callable[[int], int] = lambda number: number
    # What went wrong, without addresses and times. Failures with the same message have the same cause.
    message: tuple[str, ...] = ()
    # The details that the message comes from.
    message_lines: list[int] = []
    # The nearest frames in the project's own code, and the line of code that failed.
    trace: list[int] = []

    @property
    def indexes(self) -> list[int]:
        return [*self.headings, *self.details]


def short_name(name: str) -> str:
    """Returns a test's name without its file and class, which runners give more or less fully."""
    test, bracket, parameters = name.strip().partition("[")
    return re.split(r"::| [>›] |\.(?=\w+$)| at \w+ of ", test)[-1] + bracket + parameters


class Heading(Struct):
    """The lines that announce a failure, in one of the known formats."""

    format: FailureFormat
    # It has several lines if a file's name stands above it, or a second line below it.
    indexes: list[int]
    # What the named groups of the format's patterns matched.
    fields: dict[str, str]


def failure_of(stream: str, lines: list[str], heading: Heading, details: list[int]) -> Failure:
    fields = heading.fields
    failure = Failure(stream, lines, heading.format, heading.indexes, details, fields.get("location", ""))
    if heading.format.noun == "finding":
        message = " ".join(fields["message"].split())
        failure.is_warning = bool(_WARNING.match(fields.get("level") or message))
        failure.message_lines = [i for i in details if _finding_values(lines[i])]
        failure.message = (message, *(_finding_values(lines[i]) for i in failure.message_lines))
        failure.trace = details[:_CODE_LINES]
    else:
        message_at, trace_at, location = _parse_details([lines[i] for i in details])
        failure.name = fields["name"].strip() or "(unnamed)"
        failure.location = failure.location or location
        failure.message_lines = [details[i] for i in message_at]
        texts = map(_without_incidentals, [fields.get("message", ""), *(lines[i] for i in failure.message_lines)])
        filler = ("", "Error Trace:", f"Test: {failure.name}")
        failure.message = tuple(text for text in dict.fromkeys(texts) if text not in filler)
        failure.trace = [details[i] for i in trace_at]
    return failure


def _without_incidentals(text: str) -> str:
    """Removes the parts of a message that differ between failures with one cause."""
    plain = _INCIDENTAL.sub("…", _LEAD_IN.sub("", _LOCATION.sub("", text[:2000])))
    return " ".join(plain.split()).removeprefix(":").strip()


def location_in(text: str) -> str:
    """Returns the first FILE:LINE in the text, or ""."""
    return f"{match[1]}:{match[2]}" if (match := _LOCATION.search(text[:_MAX_LINE_CHARACTERS])) else ""


def is_noise(text: str, following: str) -> bool:
    """Whether the line is filler or a library's frame. A frame's file may be on the following line."""
    frame = text + following if following.lstrip().startswith(("at /", "/")) else text
    return bool(_NOISE.match(text) or (_FRAME.match(text) and _LIBRARY.search(frame)))


def states_values(text: str) -> bool:
    """Whether the line gives an expected or an actual value."""
    return bool(_VALUES.match(text))


def is_pointer(text: str) -> bool:
    """Whether the line only points at the code above it, as ^~~~ does."""
    return bool(_POINTER.match(text))


def is_frame(text: str) -> bool:
    return bool(_FRAME.match(text, 0, _MAX_LINE_CHARACTERS))


def _finding_values(text: str) -> str:
    """Returns the types or symbols that a line of a finding's details names, or ""."""
    match = _FINDING_VALUES.match(text, 0, _MAX_LINE_CHARACTERS)
    return (match[1] or match[2]) if match else ""


def _parse_details(whole_details: list[str]) -> tuple[list[int], list[int], str]:
    """Returns a failed test's message and trace, as indexes into its details, and its location."""
    details = [text[:_MAX_LINE_CHARACTERS] for text in whole_details]
    end = next((i for i, text in enumerate(details) if _APPENDIX.match(text)), len(details))
    marked = [i for i in range(end) if _MARKED_MESSAGE.match(details[i])]
    traceback = next((i for i in range(end) if details[i].startswith("Traceback (most")), None)
    if marked:
        message = [i for i in marked if details[i][1:].strip()]
        frames = [i for i in range(end) if _LOCATION.match(details[i])][::-1]
    elif traceback is not None:
        message = [i for i in range(traceback, end) if details[i][:1].strip() and not _NOISE.match(details[i])]
        frames = [i for i in range(traceback, end) if details[i].startswith('  File "')][::-1]
    else:
        message = _plain_message(details[:end])
        start = message[0] if message else 0
        frames = [i for i in range(start, min(len(details), start + 200)) if location_in(details[i])]
        frames = frames or [i for i, text in enumerate(details[:20]) if location_in(text)]
    own = [i for i in frames if not _LIBRARY.search(details[i])] or frames[:1]
    trace = [*own[: _MAX_FRAMES - 1], *own[-1:]]
    if traceback is not None and not marked:
        trace += [i + 1 for i in trace if i + 1 < end and details[i + 1].startswith("    ")]
    code = [i for i in range(end) if _MARKED_CODE.match(details[i])]
    if not marked:
        code += [i - 1 for i in range(1, end) if _POINTER.match(details[i])][:1]
    trace += [*code[:1], *code[-1:]]
    location = location_in(details[own[0]]) if own else ""
    return message[:_MAX_MESSAGE_LINES], sorted(set(trace)), location


def _plain_message(details: list[str]) -> list[int]:
    """Returns the lines of prose from the first informative one. What the test printed earlier isn't the cause."""
    prose = [
        i
        for i, text in enumerate(details[:400])
        if not (_NOISE.match(text) or _FRAME.match(text) or _CODE.match(text) or _is_pointed_at(details, i))
    ]
    first = next((i for i in prose if is_informative(details[i])), 0)
    return [i for i in prose if i >= first]


def _is_pointed_at(details: list[str], i: int) -> bool:
    """Whether the line is code with a pointer below it."""
    return i + 1 < len(details) and bool(_POINTER.match(details[i + 1])) and not states_values(details[i])


def is_informative(text: str) -> bool:
    """Whether the line has a value, a location or a word of failure."""
    return bool(states_values(text) or _LOCATION.search(text) or severity_of(text))
