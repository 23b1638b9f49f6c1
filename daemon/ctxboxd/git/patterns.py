"""Matches paths against gitignore patterns, exactly as git's wildmatch does. No I/O.

Each pattern becomes a regular expression. A wildcard takes the earliest match of what follows it and never
gives that up, so no pattern can take exponential time.
"""

import re
import string
from collections.abc import Iterable
from typing import NamedTuple

# No path is this long, so a longer pattern would only cost time.
_MAX_PATTERN_LENGTH = 8192
_LOWER_ASCII = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_CHARACTER = r"\\.|[^\\]"
# One member of a bracket expression: a named class, a range or a character.
_MEMBER = re.compile(rf"\[:([^\]]*):\]|({_CHARACTER})(?:-(?!\])({_CHARACTER}))?", re.DOTALL)
_TOKEN = re.compile(rf"\*+|{_CHARACTER}", re.DOTALL)
_NAMED_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": re.escape(string.punctuation),
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}


class _Malformed(Exception):
    """The pattern has an unclosed bracket, an unknown class or a final backslash. In git it matches nothing."""


def fold_case(text: str) -> str:
    """Lowers ASCII letters only, as git does for core.ignoreCase."""
    return text.lower() if text.isascii() else text.translate(_LOWER_ASCII)


def _member_regex(member: re.Match[str], ignore_case: bool) -> str:
    name, first, last = member.groups()
    if name is not None:
        if name not in _NAMED_CLASSES:
            raise _Malformed
        return _NAMED_CLASSES["alpha" if ignore_case and name == "upper" else name]
    # A range always matches its first character, even if it is written backwards.
    if last is None or last[-1] < first[-1]:
        return re.escape(first[-1])
    regex = f"{re.escape(first[-1])}-{re.escape(last[-1])}"
    if ignore_case:
        regex += "".join(letter for letter in string.ascii_lowercase if first[-1] <= letter.upper() <= last[-1])
    return regex


def _bracket(glob: str, position: int, ignore_case: bool) -> tuple[str, int]:
    """Translates the bracket expression whose `[` is just before `position`. Returns it, and where it ends."""
    is_negated = glob.startswith(("!", "^"), position)
    if is_negated:
        position += 1
    members = ""
    # A `]` that comes first is a member.
    while not members or not glob.startswith("]", position):
        if (member := _MEMBER.match(glob, position)) is None:
            raise _Malformed
        members += _member_regex(member, ignore_case)
        position = member.end()
    return (f"[^/{members}]" if is_negated else f"(?!/)[{members}]"), position + 1


def _segments(glob: str, ignore_case: bool) -> list[list[str]]:
    """Splits a glob at its slashes. Each token is "*", "**", or a regex for one character."""
    segments: list[list[str]] = [[]]
    position = 0
    while position < len(glob):
        if (match := _TOKEN.match(glob, position)) is None:
            raise _Malformed
        token, position = match[0], match.end()
        if token in ("/", "\\/"):
            if token == "\\/" and segments[-1] == ["**"]:
                segments.insert(-1, ["*"])  # Before an escaped slash, `**` stands for at least one folder.
            segments.append([])
            continue
        if token == "[":
            token, position = _bracket(glob, position, ignore_case)
        elif token == "?":
            token = "[^/]"
        elif token[0] == "*":
            token = token[:2]
        elif ignore_case and token[0] != "\\":
            token = re.escape(fold_case(token))
        else:
            token = re.escape(token[-1])
        segments[-1].append(token)
    return segments


def _join_at_wildcards(parts: list[str], wildcard: str) -> str:
    """Returns a regex for `parts` in order, with any number of `wildcard` between them."""
    if len(parts) == 1:
        return parts[0]
    first, *middle, last = parts
    return first + "".join(f"(?>{wildcard}*?{part})" for part in middle) + f"{wildcard}*{last}"


def _segment_regex(tokens: list[str]) -> str:
    parts = [""]
    for token in tokens:
        if token in ("*", "**"):
            parts.append("")
        else:
            parts[-1] += token
    return f"(?>{_join_at_wildcards(parts, '[^/]')}/)"


def _compile(glob: str, ignore_case: bool) -> re.Pattern[str]:
    """Returns a regex for the matching paths, each with a slash added at its end."""
    segments = _segments(glob, ignore_case)
    if segments[-1] == ["**"]:
        segments.append(["*"])  # `a/**` matches what is inside `a`, but not `a` itself.
    parts = [""]
    for tokens in segments:
        if tokens == ["**"]:
            parts.append("")
        else:
            parts[-1] += _segment_regex(tokens)
    return re.compile(_join_at_wildcards(parts, "(?:[^/]*+/)"))


def glob_matches(glob: str, path: str, ignore_case: bool = False) -> bool:
    """Whether a glob matches the whole path."""
    try:
        return bool(_compile(glob, ignore_case).fullmatch(f"{fold_case(path) if ignore_case else path}/"))
    except _Malformed:
        return False


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    is_negated: bool
    only_folders: bool
    # A pattern with a slash is matched against the whole path, and any other against the last name.
    is_anchored: bool


def _without_trailing_spaces(line: str) -> str:
    trimmed = line.rstrip(" ")
    backslashes = len(trimmed) - len(trimmed.rstrip("\\"))
    return line[: len(trimmed) + 1] if backslashes % 2 else trimmed


def _parse(line: str, ignore_case: bool) -> _Pattern | None:
    """Returns None for a comment, a blank line or a pattern that can match nothing."""
    line = _without_trailing_spaces(line.removesuffix("\r").partition("\0")[0])
    if not line or line.startswith("#") or len(line) > _MAX_PATTERN_LENGTH:
        return None
    glob = line.removeprefix("!").removesuffix("/")
    try:
        regex = _compile(glob.removeprefix("/"), ignore_case)
    except _Malformed:
        return None
    return _Pattern(regex, line.startswith("!"), line.endswith("/"), "/" in glob)


class IgnorePatterns:
    """The lines of one ignore file, or a list of globs in the same syntax. Paths are relative."""

    def __init__(self, lines: Iterable[str], ignore_case: bool = False) -> None:
        self._ignore_case = ignore_case
        self._last_first = [pattern for line in lines if (pattern := _parse(line, ignore_case))][::-1]

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """True if the last pattern that matches the path is plain, False if it has a `!`, None if none matches."""
        whole = f"{fold_case(path) if self._ignore_case else path}/"
        name = whole[whole.rfind("/", 0, -1) + 1 :]
        for regex, is_negated, only_folders, is_anchored in self._last_first:
            if (is_folder or not only_folders) and regex.fullmatch(whole if is_anchored else name):
                return not is_negated
        return None

    def covers(self, path: str, is_folder: bool = False) -> bool:
        """Whether the patterns select the path, or else the nearest folder above it that any of them matches."""
        path = path.lstrip("/")
        while path and self._last_first:
            if (verdict := self.verdict(path, is_folder)) is not None:
                return verdict
            path, is_folder = path.rpartition("/")[0], True
        return False
