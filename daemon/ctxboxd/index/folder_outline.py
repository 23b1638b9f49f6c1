"""Makes the reply of ctx_read for a folder: its main files, each with its main definitions. Call this in a worker."""

import math
import os
import re
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from ctxboxd.digest.budget import Packer, comma_list, size_of_lines
from ctxboxd.digest.read_calls import Reader, read_call
from ctxboxd.git.ignore import IgnoredPaths
from ctxboxd.git.repository import claimed_layout, find_checkout
from ctxboxd.index.chunking import format_by_name, is_program_file
from ctxboxd.index.outline import Symbol, short_label
from ctxboxd.index.pages import symbols_in
from ctxboxd.index.rerank import role_of
from ctxboxd.index.secrets import is_named_like_a_secret
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.support.caches import is_rebuildable
from ctxboxd.support.decoding import decode
from ctxboxd.support.errors import UNREADABLE, Refusal
from ctxboxd.support.text import counted, printable, shorten, size_of

# These keep a huge folder quick: the entries to list, the files whose imports are read, and the time for parsing.
_MAX_ENTRIES = 30_000
_MAX_IMPORTERS, _IMPORTS_BYTES = 1500, 4096
_PARSE_SECONDS, _MAX_PARSED_BYTES = 2.0, 1 << 20
# The bytes that a file's names get at least, and at most.
_MIN_NAMES_BYTES, _MAX_NAMES_BYTES = 70, 700
_ROLE_WEIGHTS = {"source": 1.0, "docs": 0.4, "test": 0.25, "example": 0.25, "generated": 0.05}
_HIDDEN_OR_BUILT = re.compile(r"(?:^|/)(?:\.|build/|out/|target/)|\.d\.ts$")
_STARTING_POINT = re.compile(
    r"(?i)readme(?:\.\w+)?|pyproject\.toml|package\.json|cargo\.toml|go\.mod|makefile|pom\.xml"
)
_IMPORT = re.compile(
    r"(?m)^[ \t]*+(?:from \S+ import \([^)]*+|(?:import|from|use|using|alias|#include|export \*|\} from) .*"
    r"|.*\brequire\b.*)"
)


class Folder(NamedTuple):
    # The id that it was asked for by.
    name: str
    path: str
    gate: ReadGate
    # The caller's home folder and variables, which say where git's global config is.
    home: str
    git_env: dict[str, str]


def _one_line(path: str) -> str:
    return printable(path).replace("\n", "?")


def _has_outline(path: str) -> bool:
    return is_program_file(path) or format_by_name(path) in ("markdown", "rst", "asciidoc")


def _stem(path: str) -> str:
    """Returns the name by which other files import this one."""
    folder, _, file = path.rpartition("/")
    stem = file.partition(".")[0]
    return folder.rpartition("/")[2] if stem in ("__init__", "index", "mod") else stem


def _list_files(folder: Folder) -> tuple[dict[str, int], bool]:
    """Returns each file's size by its relative path, and whether that is all. The nearest folders come first."""
    gate, real_root = folder.gate, os.path.realpath(folder.path)

    def enter(path: str, real: str) -> list[os.DirEntry[str]]:
        decision = gate.decide(path, real)
        # An allowlist names files, not the folders that hold them.
        if decision.rule or gate.closes(real):
            decision.enforce()
        return sorted(os.scandir(real), key=lambda entry: entry.name)

    try:
        waiting = [("", enter(folder.path, real_root))]
    except UNREADABLE as error:
        raise Refusal(f"Can't read {folder.path}: {error.strerror}. Check the path.") from None
    checkout = find_checkout(real_root)
    ignored = IgnoredPaths(real_root, claimed_layout(checkout) if checkout else None, folder.home, folder.git_env)
    sizes = {}
    seen = 0
    for prefix, entries in waiting:
        for entry in entries[:_MAX_ENTRIES]:
            relative, is_folder = prefix + entry.name, entry.is_dir(follow_symlinks=False)
            if entry.name in (".git", ".hg", ".svn") or ignored.ignores(entry.path, is_folder):
                continue
            path = os.path.join(folder.path, relative)
            with suppress(Refusal, OSError):  # What is denied, gone or a broken link isn't listed.
                if not is_folder:
                    real = os.path.realpath(path) if entry.is_symlink() else entry.path
                    if gate.decide(path, real).effect == "allow" and entry.is_file():
                        sizes[relative] = entry.stat().st_size
                elif seen < _MAX_ENTRIES and (not is_rebuildable(entry.name) or ignored.is_tracked(entry.path)):
                    waiting.append((f"{relative}/", enter(path, entry.path)))
                    seen += len(waiting[-1][1])
    return sizes, seen + len(waiting[0][1]) < _MAX_ENTRIES


def _text_of(folder: Folder, relative: str, max_bytes: int) -> str:
    try:
        with folder.gate.open(os.path.join(folder.path, relative)) as file:
            content = file.read(max_bytes)
    except (Refusal, OSError):
        return ""
    # Imports are in ASCII, and the start of a file may end inside a character.
    return content.decode(errors="replace") if len(content) == max_bytes else decode(content).text


def _prior(path: str, size: int) -> float:
    """Scores a file by its path and size. Source comes before tests, the near before the deep, the long first."""
    if _STARTING_POINT.fullmatch(path):
        return math.inf
    weight = _ROLE_WEIGHTS[role_of(path, is_program_file(path))]
    if _HIDDEN_OR_BUILT.search(path) or not _has_outline(path):
        weight *= 0.3
    return weight * math.log2(2 + min(size, 60_000) / 500) * 0.8 ** path.count("/")


def _ranked(folder: Folder, sizes: dict[str, int]) -> tuple[list[str], Counter[str]]:
    """Returns the files, best first, and for each word how many files have it among their imports."""
    scores = {path: _prior(path, size) for path, size in sizes.items()}
    code = sorted(filter(is_program_file, sizes), key=lambda path: -scores[path])
    imported = Counter[str]()
    for path in code[:_MAX_IMPORTERS]:
        imports = " ".join(_IMPORT.findall(_text_of(folder, path, _IMPORTS_BYTES)))
        imported.update(set(re.findall(r"\w[\w-]*", imports)))
    namesakes = Counter(map(_stem, code))
    for path in code:
        scores[path] *= 1 + math.log2(1 + imported[_stem(path)] / namesakes[_stem(path)]) / 5
    return sorted(scores, key=lambda path: -scores[path]), imported


def _main_names(symbols: list[Symbol], imported: Counter[str], max_bytes: int) -> str:
    """Lists the outer, public, much imported and long symbols that fit, in order. A member begins with a dot."""
    # Each entry holds a symbol, and whether it is inside another that is listed.
    listed: list[tuple[Symbol, bool]] = []
    outer: Symbol | None = None
    for each in symbols:
        if each.kind == "namespace" or (each.kind == "value" and each.is_private):
            continue
        if outer is None or each.line > outer.last or each.depth <= outer.depth:
            listed.append((outer := each, False))
        elif each.depth == outer.depth + 1 and outer.kind in ("container", "section", "titled"):
            listed.append((each, True))
    labels = {
        each: f"{'.' if is_member and each.kind not in ('section', 'titled') else ''}{short_label(each)}"
        for each, is_member in listed
    }

    def rank(entry: tuple[Symbol, bool]) -> tuple[int, float]:
        symbol, is_member = entry
        uses = 0 if is_member else imported[symbol.label]
        is_minor = symbol.is_private or (symbol.kind == "value" and not uses)
        return is_member + 2 * is_minor, -math.log2(1 + symbol.length) - 2 * math.log2(1 + uses)

    packer = Packer(max_bytes - len(" +999"))
    shown: dict[str, Symbol] = {}
    for symbol, _ in sorted(listed, key=rank):
        if symbol.name not in shown:
            if not packer.take(size_of(labels[symbol]) + 2):
                break
            shown[symbol.name] = symbol
    names = ", ".join(labels[each] for each in sorted(shown.values(), key=lambda each: (each.line, each.depth)))
    others = len({each.name for each in labels}) - len(shown)
    return f"{names} +{others}" if names and others else names


def _left_out(paths: list[str], shown: list[str], max_bytes: int) -> str:
    """Counts the files that aren't shown, by folder. One that holds most of those shown is split into its own."""
    shown_below = Counter(path[: end.end()] for path in shown for end in re.finditer("/", path))
    counts = Counter[str]()
    for path in paths:
        if folders := [path[: end.end()] for end in re.finditer("/", path)]:
            counts[next((each for each in folders if shown_below[each] <= len(shown) // 2), folders[-1])] += 1
    parts = [f"{_one_line(name)} {count:,}" for name, count in counts.items()]
    parts += [_one_line(path) for path in paths if "/" not in path]
    start = f"left out, {counted(len(paths), 'file')}"
    return f"{start}: {listed}" if (listed := comma_list(parts, max_bytes - len(start) - 3)) else start


def folder_page(folder: Folder, reader: Reader, budget: int) -> str:
    sizes, is_complete = _list_files(folder)
    prefix = "" if folder.name in (".", "./") else f"{folder.name.rstrip('/')}/"
    headline = f"{_one_line(prefix or './')} · {'' if is_complete else 'over '}{counted(len(sizes), 'file')}"
    if not sizes:
        return shorten(f"{headline}, apart from any that are ignored or denied", budget)
    ranked, imported = _ranked(folder, sizes)
    has_names = {
        path
        for path, size in sizes.items()
        if 0 < size < _MAX_PARSED_BYTES and _has_outline(path) and not is_named_like_a_secret(path)
    }
    example = next(filter(is_program_file, ranked), ranked[0])
    more = f"more: {read_call(reader, _one_line(prefix + example))}, or with ::NAME or :LINE after the path"
    packer = Packer(budget - size_of_lines([headline, more]))

    # If all the paths fit in half of the reply, every file is listed. Otherwise each that is listed gets some names.
    if size_of_lines(map(_one_line, ranked)) <= packer.free // 2:
        chosen, footer = ranked, []
    else:
        room = Packer(packer.free - min(packer.free // 4, 700))
        chosen = []
        for path in ranked:
            if not room.take(size_of(_one_line(path)) + 1 + (_MIN_NAMES_BYTES if path in has_names else 0)):
                break
            chosen.append(path)
        rest = ranked[len(chosen) :]
        footer = [_left_out(rest, chosen, packer.free - room.used)] if rest else []
    rows = {path: _one_line(path) for path in chosen}
    packer.charge(size_of_lines([*rows.values(), *footer]))

    deadline = time.thread_time() + _PARSE_SECONDS
    symbols = {
        path: symbols_in(_text_of(folder, path, _MAX_PARSED_BYTES), os.path.join(folder.path, path))
        for path in chosen
        if path in has_names and time.thread_time() < deadline
    }
    for path, share in packer.shares(sorted(symbols, key=lambda path: len(symbols[path]))):
        if names := _main_names(symbols[path], imported, min(share, _MAX_NAMES_BYTES) - 2):
            rows[path] += f": {names}"
            packer.charge(size_of(names) + 2)
    in_order = sorted(rows, key=lambda path: path.rpartition("/")[::2])
    return shorten("\n".join([headline, *(rows[path] for path in in_order), *footer, more]), budget)
