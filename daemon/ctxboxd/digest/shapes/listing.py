"""A file listing: its folders with their counts, and names from each."""

import re
from collections import Counter
from typing import Self

from ctxboxd.digest.quoting import first_that_fit, listed, size_of_lines
from ctxboxd.digest.request import ByteBudget, Digest, DigestRequest
from ctxboxd.digest.shapes.folders import NotedPath, by_folder
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import shorten

_NAME = r"[^\s:=|\"{};<>](?:[^\t:=|\"{};<> ]| (?! |\.{2})){0,400}"
# Each has the groups `note` and `name`: ls -l; du and wc; grep -c; git's status; a bare path.
_ROWS = tuple(
    re.compile(row)
    for row in (
        r"[-dlbcps][-rwxsStT]{9}\S? .{1,80}? (?P<note>\d[\d.,]*[KMGTB]?) +"
        r"(?:\w{3} +\d+|\d+ \w{3}|[\d-]{10}) +[\d:.]+ (?P<name>.+)",
        rf" *(?P<note>\d[\d.,]*[KMGTB]?)(?:\t| (?=\S+$))(?P<name>{_NAME})$",
        rf"(?P<name>{_NAME}):(?P<note>\d+)$",
        rf"(?P<note>[ MADRCU?!][ MADRCU?!] |[MADT]\t)(?P<name>{_NAME})$",
        rf"(?P<note>)(?P<name>{_NAME})$",
    )
)
_BRANCH = re.compile(r"((?:[│| ][ \xa0]{3})*)[├└|`][─-]{2} (?:\[ *([^\]]{1,60})\]  )?(.+)")
_FOLDER = re.compile(r"(\.|[^\s:/]*+/[^:]*+|[\w.-]+):$")
_FILLER = re.compile(r"$|total [\d.,]+\w?$|\d+ director(?:y|ies), \d+ files?$| *\d+ total$")
_LOOKS_LIKE_A_PATH = re.compile(r"/|\.[A-Za-z]\w{0,9}$")
_LONGEST_ROW = 1000
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([KMGT]?)B?$")


def _size(note: str) -> float:
    match = _SIZE.match(note)
    return float(match[1]) * 1024 ** " KMGT".index(match[2] or " ") if match else 0


def _entry(path: str, note: str) -> NotedPath:
    name, arrow, target = path.partition(" -> ")
    return NotedPath(name, f"-> {target}" if arrow else note)


def _read_rows(lines: list[str]) -> dict[int, NotedPath]:
    # Any row also passes for a bare path, so the first form that fits about as many lines as the best wins.
    fitting = [sum(bool(row.match(line)) for line in lines[:200]) for row in _ROWS]
    row = next(row for row, count in zip(_ROWS, fitting, strict=True) if count >= 0.9 * max(fitting))
    entries, folder = {}, ""
    for at, line in enumerate(lines):
        if (heading := _FOLDER.match(line)) and not (at and lines[at - 1]):
            folder, entries[at] = heading[1].rstrip("/") + "/", NotedPath("")
        elif match := row.match(line):
            name = match["name"] + "/" * (row is _ROWS[0] and line[0] == "d")
            entries[at] = _entry("" if name in ("./", "../") else folder + name, match["note"].strip())
    return entries


def _read_tree(lines: list[str]) -> dict[int, NotedPath]:
    entries, above = {}, [""]
    for at, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True)):
        if match := _BRANCH.match(line):
            note, name = match[2] or "", match[3].rstrip("/")
            # With -f, each name is a whole path already.
            above[len(match[1]) // 4 + 1 :] = [name.partition(" -> ")[0].rpartition("/")[2]]
            entries[at] = _entry("/".join([*above[:-1], name if " -> " in name else above[-1]]), note)
        elif _BRANCH.match(following):
            above, entries[at] = [re.sub(r"^\[.*?\]  ", "", line).rstrip("/")], NotedPath("")
    return entries


class Listing(Shape):
    """Paths, as ls, find, du, tree or git status prints them."""

    def __init__(self, entries: list[NotedPath], strays: list[int]) -> None:
        self._entries = entries
        self.strays = strays

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        # No path is this long, and patterns would be slow on such a line.
        lines = [line if len(line) < _LONGEST_ROW else "(a long line):" for line in lines]
        is_tree = len(lines) > 1 and bool(_BRANCH.match(lines[1]))
        rows = _read_tree(lines) if is_tree else _read_rows(lines)
        strays = [at for at, line in enumerate(lines) if at not in rows and not _FILLER.match(line)]
        entries = {at: entry for at, entry in rows.items() if entry.path and not _FILLER.match(lines[at])}
        paths = [entry.path for entry in entries.values()]
        if len(strays) * 5 >= len(paths) or len(set(paths)) < 0.9 * len(paths):
            return None
        # Rows of `ls -l` are a listing whatever their names look like.
        if any(_ROWS[0].match(line) for line in lines[:5]):
            return cls(list(entries.values()), strays)
        if sum(bool(_LOOKS_LIKE_A_PATH.search(path)) for path in paths) < 0.6 * len(paths):
            return None
        # Words before a path are a log's, and a sentence among paths is a message.
        worded = [at for at, entry in entries.items() if " " in entry.path.partition("/")[0]]
        if len(worded) * 3 > len(paths) or sum(" " in path for path in paths) > 0.7 * len(paths):
            return None
        sentences = {at for at in worded if not _LOOKS_LIKE_A_PATH.search(entries[at].path)}
        return cls([entries[at] for at in entries if at not in sentences], sorted({*strays, *sentences}))

    def digest(self, question: DigestRequest, room: ByteBudget) -> Digest:
        entries = [entry._replace(path=entry.path.removeprefix("./")) for entry in self._entries]
        folders = {entry.path.rpartition("/")[0] for entry in entries if "/" in entry.path.rstrip("/")}
        # A folder that has entries of its own is their heading, unless it has something to say itself.
        leaves = [entry for entry in entries if entry.path.rstrip("/") not in folders]
        kinds = Counter(
            match[0] for entry in leaves if (match := re.search(r"(?<=[^/])\.[A-Za-z]\w{0,8}$", entry.path))
        )
        by_kind = listed([f"{count:,} {kind}" for kind, count in kinds.most_common()], 150)
        lines = [f"listing: {len(entries):,} paths" + (f"; {by_kind}" if by_kind else "")]
        if sized := [entry for entry in entries if _size(entry.note)]:
            largest = sorted(sized, key=lambda entry: -_size(entry.note))
            lines.append(f"largest: {', '.join(f'{entry.path} {entry.note}' for entry in largest[:8])}")
        lines = [shorten(line, room.most // 4) for line in lines]
        if asked := most_relevant([entry.path for entry in entries], question.wanted):
            found = (f"  {entries[at].path} {entries[at].note}".rstrip() for at in asked)
            lines += [f"--- {len(asked):,} for the intent", *first_that_fit(found, room.most // 2), "--- all"]
        lines += by_folder(leaves, room.most - size_of_lines(lines))
        return Digest(first_that_fit(lines, room.most))
