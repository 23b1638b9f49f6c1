"""Lists many paths in few bytes, folder by folder."""

import heapq
from typing import NamedTuple

from ctxboxd.digest.quoting import first_that_fit, listed, size_of_lines
from ctxboxd.support.text import counted, shared_folder, size_of


class NotedPath(NamedTuple):
    """A path, and what to say after its name, such as a count."""

    path: str
    note: str = ""


_ByFolder = dict[str, list[NotedPath]]


def _line(folder: str, entries: list[NotedPath], room: int) -> str:
    names = [f"{entry.path[len(folder) :]} {entry.note}".rstrip() for entry in entries[: max(room, 0)]]
    title = f"{folder or './'} ({len(entries):,})"
    some = listed([*names, *[""] * (len(entries) - len(names))], room - 2)
    return f"{title}: {some}" if some else title


def _split(folder: str, entries: list[NotedPath]) -> _ByFolder:
    """What is below each subfolder, and the rest. A subfolder with an entry or two isn't worth a line."""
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


def _opened(entries: list[NotedPath], room: int) -> _ByFolder:
    """Opens the fullest folders first, while the titles of all still fit."""
    groups, waiting = {"": entries}, [(0, "")]
    spent = _titles_size(groups)
    while waiting:
        _, folder = heapq.heappop(waiting)
        parts = _split(folder, groups[folder])
        growth = _titles_size(parts) - _titles_size({folder: groups[folder]})
        if spent + growth <= room or len(parts) == 1 or len(groups) == 1:
            del groups[folder]
            groups |= parts
            spent += growth
            for part in parts.keys() - {folder}:
                heapq.heappush(waiting, (-len(parts[part]), part))
    return groups


def by_folder(entries: list[NotedPath], room: int) -> list[str]:
    """Lists every name if they fit, and otherwise each folder with its count and some of its names."""
    direct: _ByFolder = {}
    for entry in entries:
        direct.setdefault(entry.path[: entry.path.rfind("/", 0, -1) + 1], []).append(entry)
    if _titles_size(direct) + 3 * len(entries) <= room:
        whole = [_line(folder, inside, 1 << 30) for folder, inside in direct.items()]
        if size_of_lines(whole) <= room:
            return whole
    if 8 < len(root := shared_folder(entry.path for entry in entries)) < room // 4:
        inside = [entry._replace(path=entry.path[len(root) :]) for entry in entries]
        title = f"in {root}:"
        return [title, *by_folder(inside, room - size_of_lines([title]))]
    groups = _opened(entries, room * 2 // 5)
    spare, lines = room - _titles_size(groups), {}
    # The small folders go first, and leave what they don't need to the large ones.
    for done, folder in enumerate(sorted(groups, key=lambda folder: len(groups[folder]))):
        lines[folder] = _line(folder, groups[folder], spare // (len(groups) - done))
        spare -= size_of(lines[folder]) - size_of(_line(folder, groups[folder], 0))
    if size_of_lines(lines.values()) <= room:
        return [lines[folder] for folder in sorted(groups)]
    fullest = sorted(groups, key=lambda folder: -len(groups[folder]))
    shown = first_that_fit((lines[folder] for folder in fullest), room - 50)
    rest = fullest[len(shown) :]
    return [*shown, f"  … {counted(len(rest), 'more folder')}, with {sum(len(groups[at]) for at in rest):,}"]
