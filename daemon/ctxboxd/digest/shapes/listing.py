"""Digests a file listing: its folders with their counts, and names from each. Other shapes list paths so too."""

import heapq
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

from ctxboxd.digest.budget import ByteBudget, Packer, comma_list, first_that_fit, size_of_lines
from ctxboxd.digest.request import Digest, DigestRequest, Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import counted, shared_folder, shorten, size_of

_NAME = r"[^\s:=|\"{};<>](?:[^\t:=|\"{};<> ]| (?! |\.{2})){0,400}"
# The rows of ls -l; du and wc; grep -c; git status; and a bare path. Each has the groups `note` and `name`.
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
_LS_LONG = _ROWS[0]
_BRANCH = re.compile(r"((?:[│| ][ \xa0]{3})*)[├└|`][─-]{2} (?:\[ *([^\]]{1,60})\]  )?(.+)")
_FOLDER = re.compile(r"(\.|[^\s:/]*+/[^:]*+|[\w.-]+):$")
_FILLER = re.compile(r"$|total [\d.,]+\w?$|\d+ director(?:y|ies), \d+ files?$| *\d+ total$")
_LOOKS_LIKE_A_PATH = re.compile(r"/|\.[A-Za-z]\w{0,9}$")
_EXTENSION = re.compile(r"(?<=[^/])\.[A-Za-z]\w{0,8}$")
_MAX_ROW_LENGTH = 1000
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([KMGT]?)B?$")


class PathEntry(NamedTuple):
    """A path, and what to say after its name, such as a count."""

    path: str
    note: str = ""


_ByFolder = dict[str, list[PathEntry]]


def _size(note: str) -> float:
    """Returns the number that a note such as "4.0K" gives, or 0."""
    match = _SIZE.match(note)
    return float(match[1]) * 1024 ** " KMGT".index(match[2] or " ") if match else 0


def _entry(path: str, note: str) -> PathEntry:
    name, arrow, target = path.partition(" -> ")
    return PathEntry(name, f"-> {target}" if arrow else note)


def _read_rows(lines: list[str]) -> dict[int, PathEntry]:
    """Parses a listing with one path on each line. It returns the entries by their lines' indexes."""
    # Any row also passes for a bare path, so the first form that fits about as many lines as the best wins.
    fitting = [sum(bool(row.match(line)) for line in lines[:200]) for row in _ROWS]
    row = next(row for row, count in zip(_ROWS, fitting, strict=True) if count >= 0.9 * max(fitting))
    entries = {}
    folder = ""
    for i, line in enumerate(lines):
        if (heading := _FOLDER.match(line)) and not (i and lines[i - 1]):
            folder = heading[1].rstrip("/") + "/"
            entries[i] = PathEntry("")
        elif match := row.match(line):
            name = match["name"]
            if row is _LS_LONG and line[0] == "d":
                name += "/"
            entries[i] = _entry("" if name in ("./", "../") else folder + name, match["note"].strip())
    return entries


def _read_tree(lines: list[str]) -> dict[int, PathEntry]:
    """Parses the output of `tree`. It returns the entries by their lines' indexes."""
    entries = {}
    above = [""]
    for i, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True)):
        if match := _BRANCH.match(line):
            note, name = match[2] or "", match[3].rstrip("/")
            # With -f, each name is a whole path already.
            above[len(match[1]) // 4 + 1 :] = [name.partition(" -> ")[0].rpartition("/")[2]]
            entries[i] = _entry("/".join([*above[:-1], name if " -> " in name else above[-1]]), note)
        elif _BRANCH.match(following):
            above = [re.sub(r"^\[.*?\]  ", "", line).rstrip("/")]
            entries[i] = PathEntry("")
    return entries


@dataclass
class Listing(Shape):
    """Paths, as ls, find, du, tree or git status prints them."""

    entries: list[PathEntry]
    other_lines: list[int]

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        # No path is this long, and patterns would be slow on such a line.
        lines = [line if len(line) < _MAX_ROW_LENGTH else "(a long line):" for line in lines]
        is_tree = len(lines) > 1 and bool(_BRANCH.match(lines[1]))
        rows = _read_tree(lines) if is_tree else _read_rows(lines)
        other_lines = [i for i, line in enumerate(lines) if i not in rows and not _FILLER.match(line)]
        entries = {i: entry for i, entry in rows.items() if entry.path and not _FILLER.match(lines[i])}
        paths = [entry.path for entry in entries.values()]
        if len(other_lines) * 5 >= len(paths) or len(set(paths)) < 0.9 * len(paths):
            return None
        # Rows of `ls -l` are a listing whatever their names look like.
        if any(_LS_LONG.match(line) for line in lines[:5]):
            return cls(list(entries.values()), other_lines)
        if sum(bool(_LOOKS_LIKE_A_PATH.search(path)) for path in paths) < 0.6 * len(paths):
            return None
        # If many paths have words before them, this is a log. A lone sentence among paths is a message.
        worded = [i for i, entry in entries.items() if " " in entry.path.partition("/")[0]]
        if len(worded) * 3 > len(paths) or sum(" " in path for path in paths) > 0.7 * len(paths):
            return None
        sentences = {i for i in worded if not _LOOKS_LIKE_A_PATH.search(entries[i].path)}
        return cls([entries[i] for i in entries if i not in sentences], sorted({*other_lines, *sentences}))

    def digest(self, request: DigestRequest, budget: ByteBudget) -> Digest:
        entries = [entry._replace(path=entry.path.removeprefix("./")) for entry in self.entries]
        folders = {entry.path.rpartition("/")[0] for entry in entries if "/" in entry.path.rstrip("/")}
        # A folder that has entries of its own is shown as their heading, and not as an entry.
        leaves = [entry for entry in entries if entry.path.rstrip("/") not in folders]
        kinds = Counter(match[0] for entry in leaves if (match := _EXTENSION.search(entry.path)))
        by_kind = comma_list([f"{count:,} {kind}" for kind, count in kinds.most_common()], 150)
        lines = [f"listing: {len(entries):,} paths" + (f"; {by_kind}" if by_kind else "")]
        if sized := [entry for entry in entries if _size(entry.note)]:
            largest = sorted(sized, key=lambda entry: -_size(entry.note))
            lines.append(f"largest: {', '.join(f'{entry.path} {entry.note}' for entry in largest[:8])}")
        # A note that isn't a size is a state, such as git's mark for a conflict.
        states = Counter(entry.note for entry in entries if 0 < len(entry.note) <= 2 and not entry.note[0].isdigit())
        for state, count in states.most_common()[::-1]:
            names = [entry.path for entry in entries if entry.note == state and count * 5 < len(entries)]
            lines.append(f"{state} ×{count:,}: {comma_list(names, budget.hard // 8)}".removesuffix(": "))
        lines = [shorten(line, budget.hard // 4) for line in lines]
        if relevant := most_relevant([entry.path for entry in entries], request.intent):
            found = (f"  {entries[i].path} {entries[i].note}".rstrip() for i in relevant)
            fitting = first_that_fit(found, budget.hard // 2)
            lines += [f"--- {len(relevant):,} for the intent", *fitting, "--- all"]
        lines += by_folder(leaves, budget.hard - size_of_lines(lines))
        return Digest(first_that_fit(lines, budget.hard))


def _folder_line(folder: str, entries: list[PathEntry], max_bytes: int) -> str:
    """Returns a folder's line: its name, its count, and as many of its entries as fit."""
    names = [f"{entry.path[len(folder) :]} {entry.note}".rstrip() for entry in entries[: max(max_bytes, 0)]]
    title = f"{folder or './'} ({len(entries):,})"
    # The entries past these can't fit, so they only need to be counted.
    names += [""] * (len(entries) - len(names))
    some = comma_list(names, max_bytes - 2)
    return f"{title}: {some}" if some else title


def _split(folder: str, entries: list[PathEntry]) -> _ByFolder:
    """Groups a folder's entries by subfolder. Those of a subfolder with only one or two stay with the folder."""
    below: _ByFolder = {}
    for entry in entries:
        end = entry.path.find("/", len(folder), len(entry.path) - 1) + 1
        below.setdefault(entry.path[:end] if end else folder, []).append(entry)
    parts: _ByFolder = {}
    for name, inside in below.items():
        parts.setdefault(name if len(inside) > 2 else folder, []).extend(inside)
    return parts


def _titles_size(groups: _ByFolder) -> int:
    return sum(size_of(folder) + len(f"{len(entries):,}") + 6 for folder, entries in groups.items())


def _split_folders(entries: list[PathEntry], max_bytes: int) -> _ByFolder:
    """Groups entries by folder. It splits the fullest folders first, while the titles of all still fit."""
    groups = {"": entries}
    waiting = [(0, "")]
    packer = Packer(max_bytes)
    packer.charge(_titles_size(groups))
    while waiting:
        _, folder = heapq.heappop(waiting)
        parts = _split(folder, groups[folder])
        growth = _titles_size(parts) - _titles_size({folder: groups[folder]})
        if growth <= packer.free or len(parts) == 1 or len(groups) == 1:
            del groups[folder]
            groups |= parts
            packer.charge(growth)
            for part in parts.keys() - {folder}:
                heapq.heappush(waiting, (-len(parts[part]), part))
    return groups


def by_folder(entries: list[PathEntry], max_bytes: int) -> list[str]:
    """Lists every name if they fit, and otherwise each folder with its count and some of its names."""
    direct: _ByFolder = {}
    for entry in entries:
        direct.setdefault(entry.path[: entry.path.rfind("/", 0, -1) + 1], []).append(entry)
    if _titles_size(direct) + 3 * len(entries) <= max_bytes:
        whole = [_folder_line(folder, inside, 1 << 30) for folder, inside in direct.items()]
        if size_of_lines(whole) <= max_bytes:
            return whole
    if 8 < len(root := shared_folder(entry.path for entry in entries)) < max_bytes // 4:
        inside = [entry._replace(path=entry.path[len(root) :]) for entry in entries]
        title = f"in {root}:"
        return [title, *by_folder(inside, max_bytes - size_of_lines([title]))]
    groups = _split_folders(entries, max_bytes * 2 // 5)
    packer = Packer(max_bytes - _titles_size(groups))
    lines = {}
    for folder, share in packer.shares(sorted(groups, key=lambda folder: len(groups[folder]))):
        lines[folder] = _folder_line(folder, groups[folder], share)
        packer.charge(size_of(lines[folder]) - size_of(_folder_line(folder, groups[folder], 0)))
    if size_of_lines(lines.values()) <= max_bytes:
        return [lines[folder] for folder in sorted(groups)]
    fullest = sorted(groups, key=lambda folder: -len(groups[folder]))
    shown = first_that_fit((lines[folder] for folder in fullest), max_bytes - 50)
    rest = fullest[len(shown) :]
    count = sum(len(groups[folder]) for folder in rest)
    return [*shown, f"  … {counted(len(rest), 'more folder')}, with {count:,}"]
