"""Tells the lines of a failure that state its cause from those that only surround it."""

import re
from typing import NamedTuple

from ctxboxd.digest.severity import assess

# A host with its port looks like a file with its line, except for how it ends.
_PLACE = re.compile(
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
_FINDING_VALUES = re.compile(
    r"[\s|]*+[~^]++ (\w.* .*)|(?:\[\w+\])?\s++((?:symbol|required|found|Type|Argument)\b.*)"
)
_MARKED_STATEMENT = re.compile(r"E(?: |$)")
_ASIDE = re.compile(
    r"\s*(?:-+ Captured |stack backtrace:|goroutine \d+ |stacktrace:|Stack(?: [Tt]race)?:|stack: \|)"
)
_NOISE = re.compile(
    r"[\W_]*$|\s*(?:note: (?:run with|Some details)|duration_ms|failureType|type: 'test'|Traceback |stack backtrace:)"
)
_VALUES = re.compile(r"(?i)\W*(?:expect|receiv|actual|got|want|left|right|assert)|\s*[-+→]")
_STATEMENT_LINES, _FRAMES, _TELLING_CHARACTERS = 60, 4, 400


class Statement(NamedTuple):
    """The lines that explain a failed test, as indexes into its details."""

    # What went wrong, with its values.
    message: list[int]
    # The nearest frames in the project's own code, and the line of code that failed.
    trail: list[int]
    place: str


def place_in(text: str) -> str:
    return f"{match[1]}:{match[2]}" if (match := _PLACE.search(text[:_TELLING_CHARACTERS])) else ""


def without_places(text: str) -> str:
    return _PLACE.sub("", text)


def is_noise(text: str, following: str) -> bool:
    """Whether a whole example loses nothing without this line. A frame's file may be on the following one."""
    where = text + following * following.lstrip().startswith(("at /", "/"))
    return bool(_NOISE.match(text) or (_FRAME.match(text) and _LIBRARY.search(where)))


def states_values(text: str) -> bool:
    return bool(_VALUES.match(text))


def is_pointer(text: str) -> bool:
    return bool(_POINTER.match(text))


def is_frame(text: str) -> bool:
    return bool(_FRAME.match(text, 0, _TELLING_CHARACTERS))


def finding_values(text: str) -> str:
    return match[1] or match[2] if (match := _FINDING_VALUES.match(text, 0, _TELLING_CHARACTERS)) else ""


def statement_of(whole_details: list[str]) -> Statement:
    details = [text[:_TELLING_CHARACTERS] for text in whole_details]
    end = next((at for at, text in enumerate(details) if _ASIDE.match(text)), len(details))
    marked = [at for at in range(end) if _MARKED_STATEMENT.match(details[at])]
    traceback = next((at for at in range(end) if details[at].startswith("Traceback (most")), None)
    if marked:
        message = [at for at in marked if details[at][1:].strip()]
        frames = [at for at in range(end) if _PLACE.match(details[at])][::-1]
    elif traceback is not None:
        message = [
            at for at in range(traceback, end) if details[at][:1].strip() and not _NOISE.match(details[at])
        ]
        frames = [at for at in range(traceback, end) if details[at].startswith('  File "')][::-1]
    else:
        message = _plain_message(details[:end])
        start = message[0] if message else 0
        frames = [at for at in range(start, min(len(details), start + 200)) if place_in(details[at])]
        frames = frames or [at for at, text in enumerate(details[:20]) if place_in(text)]
    own = [at for at in frames if not _LIBRARY.search(details[at])] or frames[:1]
    trail = [*own[: _FRAMES - 1], *own[-1:]]
    if traceback is not None and not marked:
        trail += [at + 1 for at in trail if at + 1 < end and details[at + 1].startswith("    ")]
    code = [at for at in range(end) if _MARKED_CODE.match(details[at])]
    code += [at - 1 for at in range(1, end) if _POINTER.match(details[at]) and not marked][:1]
    trail += [*code[:1], *code[-1:]]
    return Statement(message[:_STATEMENT_LINES], sorted(set(trail)), place_in(details[own[0]]) if own else "")


def _plain_message(details: list[str]) -> list[int]:
    """The worded lines from the first telling one, since what the test printed earlier isn't the cause."""
    worded = [
        at
        for at, text in enumerate(details[:400])
        if not (_NOISE.match(text) or _FRAME.match(text) or _CODE.match(text) or _is_pointed_at(details, at))
    ]
    first = next((at for at in worded if is_telling(details[at])), 0)
    return [at for at in worded if at >= first]


def _is_pointed_at(details: list[str], at: int) -> bool:
    return at + 1 < len(details) and bool(_POINTER.match(details[at + 1])) and not states_values(details[at])


def is_telling(text: str) -> bool:
    return bool(states_values(text) or _PLACE.search(text) or assess(text)[0])
