"""Digests a diff or a series of commits: every file or commit with its counts, then whole hunks."""

import re
from collections import Counter
from typing import Self

from msgspec import Struct

from ctxboxd.digest.budget import ByteBudget, Packer, first_that_fit, size_of_lines
from ctxboxd.digest.quoting import fit_line, gap, gap_if_any, numbered, quote_lines
from ctxboxd.digest.request import Digest, DigestRequest, Shape
from ctxboxd.digest.shapes.listing import PathEntry, by_folder
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import counted, printable, shorten

_COMMIT = re.compile(r"(?:commit |From (?=[0-9a-f]{40} )|changeset: +\d+:)([0-9a-f]{7,64})\b")
_ONE_LINE_COMMIT = re.compile(r"(?=[a-f]*\d)(?=\d*[a-f]|\d{7} )([0-9a-f]{7,40}) (\S.*)")
_COMMIT_DETAIL = re.compile(r"$|[ \t]|[A-Z][\w-]*:(?: |$)|[a-z]+: {2}|[A-Z]\d*\t|[\d-]+\t[\d-]+\t|---$|[\w./@+-]+$")
# A path may have spaces, so the first alternative finds its start by matching it twice.
_FILE = re.compile(
    r'diff (?:--git "?(?:\w/)?(.+)"? "?(?:\w/)?\1"?$|--git .* "?(?:\w/)?(\S.*?)"?$|--(?:cc|combined) (.+)|-.* (\S+)$)'
    r"|Index: (.+)"
)
_WORD_CHANGE = re.compile(r"\[-.*?-\]|\{\+.*?\+\}")
_FILE_DETAIL = re.compile(
    r"(new|deleted) file mode |(?:rename|copy) from (.+)|(Binary) files |GIT (binary) |index |(?:old|new) (mode) "
    r"|(?:dis)?similarity |={10,}$"
)
_HUNK = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@|(@@@) ")
_STAT_WORDS = re.compile(r" changed|, (\d+) \w+\(([+-])\)")
_STAT = re.compile(r"$| \S.* \| +(?:\d|Bin)| \d+ files? changed|\\ |-- $|\d+\.\d+\.\d+\S*$")

_TOKEN = re.compile(r"\w+|[^\w\s]+")
_GENERATED = re.compile(r"(?:\.lock|-lock\.\w+|\.min\.\w+|\.map|\.snap|\.sum)$")
_MAX_WIDTH = 300
_MAX_RANKED_HUNKS = 2000
_GAP_BYTES = 18


class Commit(Struct):
    """One commit of a log. `start` and `subject_at` are the indexes of its first line and its subject."""

    start: int
    id: str
    subject: str = ""
    subject_at: int = 0
    # Its author and date.
    origin: str = ""
    # What --stat says of it, where its diff isn't printed.
    stat: str = ""


class FileDiff(Struct):
    start: int
    path: str
    commit: Commit | None
    # Examples are "new" and "from a.py".
    remark: str = ""
    added: int = 0
    removed: int = 0


class Hunk(Struct):
    """One hunk of a file's diff. `span` has the indexes of its lines, from the @@ line on."""

    file: FileDiff
    span: range


def _unquoted(path: str) -> str:
    """Decodes a path that git has quoted, with its bytes outside ASCII in octal."""
    raw = re.sub(rb"\\([0-3][0-7]{2})", lambda byte: bytes([int(byte[1], 8)]), path.strip('"').encode())
    return printable(raw.decode(errors="replace"))


class Patches:
    """The commits, files and hunks in some lines. Every `start` and `span` is in indexes into `lines`."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.commits: list[Commit] = []
        self.files: list[FileDiff] = []
        self.hunks: list[Hunk] = []
        self.other_lines: list[int] = []
        # The commit and the file that the next line may belong to.
        self._commit: Commit | None = None
        self._file: FileDiff | None = None
        self._in_mail = self._in_binary = False
        i = 0
        while i < len(lines):
            i = self._read(i)

    def _read(self, i: int) -> int:
        """Parses what begins at this line, and returns the index of the line after it."""
        line = self.lines[i][:600]
        if self._file and (hunk := _HUNK.match(line)):
            return self._read_hunk(self._file, i, hunk)
        if commit := _COMMIT.match(line) or (not self._in_mail and _ONE_LINE_COMMIT.match(line)):
            subject = commit[2] if commit.lastindex == 2 else ""
            self._commit = Commit(i, commit[1][:10], subject, i)
            self._file = None
            self.commits.append(self._commit)
            self._in_mail = line.startswith("From ")
            self._in_binary = False
        elif file := _FILE.match(line):
            self._begin_file(i, _unquoted(file[file.lastindex or 0]))
        elif line.startswith("--- ") and "".join(self.lines[i + 1 : i + 2]).startswith("+++ "):
            old, new = (_unquoted(text[4:].partition("\t")[0]) for text in self.lines[i : i + 2])
            path = old.removeprefix("a/") if new == "/dev/null" else new.removeprefix("b/")
            if not self._file or (self.hunks and self.hunks[-1].file is self._file):
                self._begin_file(i, path)
            elif not self.lines[self._file.start].startswith("diff --git"):
                self._file.path = path
            return i + 2
        elif self._file and line.startswith(("rename to ", "copy to ")):
            self._file.path = _unquoted(line.partition(" to ")[2])
        elif self._file and (detail := _FILE_DETAIL.match(line)):
            self._in_binary = bool(detail[4])
            if detail.lastindex:
                self._file.remark = f"from {detail[2]}" if detail[2] else detail[detail.lastindex].lower()
        elif self._commit and not self._file and (self._in_mail or _COMMIT_DETAIL.match(line)):
            self._describe(self._commit, i, line)
        elif not self._in_binary and not _STAT.match(line):
            self.other_lines.append(i)
            self._file = None
            self._commit = None if self.files else self._commit
        return i + 1

    def _begin_file(self, i: int, path: str) -> None:
        self._file = FileDiff(i, path, self._commit)
        self._in_binary = False
        self.files.append(self._file)

    @staticmethod
    def _describe(commit: Commit, i: int, line: str) -> None:
        """Takes a commit's author, date, counts or subject from one line of its header."""
        label, _, value = line.partition(":")
        if label in ("Author", "From", "user", "Date", "date") and not commit.subject:
            plain = re.sub(r" *<.*>|^\w{3},? (?=\w+ \w+ \d)| \d\d:\d\d(?::\d\d)?| [+-]\d{4}$", "", value.strip())
            commit.origin = f"{commit.origin}, {plain}".removeprefix(", ")
        elif re.match(r" \d+ files? changed", line):
            commit.stat = _STAT_WORDS.sub(lambda part: f" {part[2]}{part[1]}" if part[1] else "", line[1:100])
        elif not commit.subject and (label in ("Subject", "summary") or line.startswith("    ")):
            commit.subject = (line if line[0] == " " else value).strip()
            commit.subject_at = i

    def _read_hunk(self, file: FileDiff, start: int, header: re.Match[str]) -> int:
        """Parses a hunk and returns its end. It counts lines, since a removed line can look like a file's header."""
        is_merge = bool(header[3])
        old, new = (len(self.lines) if is_merge else int(count or 1) for count in header.group(1, 2))
        end = start + 1
        added = removed = 0
        while end < len(self.lines) and (old > 0 or new > 0):
            marks = self.lines[end][: 2 if is_merge else 1]
            if (marks.strip(" +-") and marks[0] != "\\") or (is_merge and not marks):
                break
            added += "+" in marks
            removed += "-" in marks
            old -= marks in ("", " ", "-")
            new -= marks in ("", " ", "+")
            end += 1
        if not is_merge and (old or new or not added + removed):
            end, added, removed = self._as_word_diff(start) or (end, added, removed)
        file.added += added
        file.removed += removed
        self.hunks.append(Hunk(file, range(start, end)))
        return end

    def _as_word_diff(self, start: int) -> tuple[int, int, int] | None:
        """Returns the hunk's end and its lines added and removed, if it marks changes inside lines."""
        end = start + 1
        while end < len(self.lines) and not self.lines[end].startswith(("@@ ", "diff --", "commit ")):
            end += 1
        marks = [{mark[0] for mark in _WORD_CHANGE.findall(line[:600])} for line in self.lines[start + 1 : end]]
        added, removed = sum("{" in line for line in marks), sum("[" in line for line in marks)
        return (end, added, removed) if added or removed else None


def _counts(files: list[FileDiff]) -> str:
    return f"+{sum(file.added for file in files):,} -{sum(file.removed for file in files):,}"


class Diff(Shape):
    """A unified diff, or a series of commits with or without their diffs."""

    is_read_verbatim = True

    def __init__(self, patches: Patches) -> None:
        self._lines = patches.lines
        self._patches = patches
        self.other_lines = patches.other_lines

    @classmethod
    def may_match(cls, opening: list[str]) -> bool:
        patches = Patches(opening)
        return bool(patches.files or patches.commits) or len(patches.other_lines) * 10 < len(opening)

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        patches = Patches(lines)
        has_bodies = any(commit.origin for commit in patches.commits)
        if (patches.hunks or len(patches.files) > 1 or has_bodies) and len(patches.other_lines) * 3 < len(lines):
            return cls(patches)
        return None

    def digest(self, request: DigestRequest, budget: ByteBudget) -> Digest:
        patches = self._patches
        parts = [counted(len(patches.commits), "commit")] if patches.commits else []
        if patches.files:
            parts += [counted(len({file.path for file in patches.files}), "file"), _counts(patches.files)]
        title = f"diff: {', '.join(parts)}" if patches.files else parts[0]
        order, matches_intent = self._ranked_hunks(request.intent)
        left = budget.hard - size_of_lines([title]) - 50
        for_index = left
        if patches.hunks:
            for_index = left // 2 if matches_intent else left * 5 // 6
        index = self._commits(request, for_index) if len(patches.commits) > 1 else self._files(for_index)
        shown, whole = self._choose(order, request.intent, left - size_of_lines(index))
        lines = [title, *index]
        if shown:
            lines += [f"--- {len(whole):,} of {counted(len(order), 'hunk')} whole", *quote_lines(shown)]
            lines += gap_if_any(len(self._lines) - max(shown))
        elif not patches.hunks and left - size_of_lines(index) > 1000:
            # Without patches, the commits' messages are what was asked for.
            lines += ["--- from the start", *map(numbered, range(1, left), self._lines)]
        unshown = next((hunk for hunk in patches.hunks if hunk.span.start not in whole), None)
        next_range = f"{unshown.file.start + 1}-" if unshown else ""
        return Digest(first_that_fit(lines, budget.hard), next_range=next_range)

    def _files(self, max_bytes: int) -> list[str]:
        """Returns a line for each file, which says where it begins, or else the files by folder."""
        commits = [self._commit_line(commit, [], 200) for commit in self._patches.commits]
        files = self._patches.files
        notes = [f"{_counts([file])} {file.remark}".rstrip() for file in files]
        one_each = [f"{file.path} {note} · line {file.start + 1}" for file, note in zip(files, notes, strict=True)]
        if size_of_lines(one_each) <= max_bytes // 2:
            return commits + one_each
        entries = [PathEntry(file.path, note) for file, note in zip(files, notes, strict=True)]
        return commits + by_folder(entries, max_bytes - size_of_lines(commits))

    @staticmethod
    def _commit_line(commit: Commit, files: list[FileDiff], width: int) -> str:
        parts = [f"{commit.id} {shorten(commit.subject, width)}"]
        if commit.origin and width > 80:
            parts.append(shorten(commit.origin, 60))
        if files:
            which = files[0].path if len(files) == 1 and width > 80 else counted(len(files), "file")
            parts.append(f"{which} {_counts(files)}")
        elif commit.stat:
            parts.append(commit.stat)
        return " · ".join([*parts, f"line {commit.start + 1}"])

    def _commits(self, request: DigestRequest, max_bytes: int) -> list[str]:
        """Returns a line for each commit, as wide as fits. If none fits, those that match the intent come first."""
        commits = self._patches.commits
        files: dict[int, list[FileDiff]] = {}
        for file in self._patches.files:
            files.setdefault(file.commit.start if file.commit else -1, []).append(file)
        for width, share in ((120, 2 if files else 1), (72, 1), (44, 1)):
            lines = [self._commit_line(commit, files.get(commit.start, []), width) for commit in commits]
            if size_of_lines(lines) <= max_bytes // share:
                return lines
        ends = [*(commit.start for commit in commits[1:]), len(self._lines)]
        texts = ["\n".join(self._lines[commit.start : end]) for commit, end in zip(commits, ends, strict=True)]
        order = list(dict.fromkeys([*most_relevant(texts, request.intent), *range(len(commits))]))
        lines = [self._commit_line(commits[i], files.get(commits[i].start, []), 72) for i in order[:max_bytes]]
        lines = first_that_fit(lines, max_bytes - 30)
        return [*lines, gap(len(commits) - len(lines), "more commit")]

    def _changed(self, hunk: Hunk) -> list[str]:
        return [line for line in self._lines[hunk.span.start : hunk.span.stop] if line.startswith(("+", "-"))]

    def _ranked_hunks(self, intent: re.Pattern[str]) -> tuple[list[Hunk], bool]:
        """Returns the hunks in the order to show them, and whether any matches the intent.

        Those that match it come first, then one from each file and commit in turn, shorter ones first.
        Hunks of generated files, and those that repeat another's edit, come last.
        """
        hunks = self._patches.hunks
        texts = ["\n".join([hunk.file.path, *self._changed(hunk)]) for hunk in hunks] if intent.groups else []
        relevant = most_relevant(texts, intent)
        seen = Counter[object]()
        ranks = {}
        for index, hunk in enumerate(hunks[:_MAX_RANKED_HUNKS]):
            words: dict[str, set[str]] = {"+": set(), "-": set()}
            for line in self._changed(hunk)[:200]:
                words[line[0]].update(_TOKEN.findall(line, 1, _MAX_WIDTH))
            edit = frozenset(words["+"] ^ words["-"])
            commit = hunk.file.commit.id if hunk.file.commit else None
            is_minor = seen[edit] > 0 or bool(_GENERATED.search(hunk.file.path))
            in_commit = seen[commit] if commit else 0
            ranks[index] = is_minor, seen[hunk.file.start], in_commit, len(hunk.span) // 25
            seen.update([edit, hunk.file.start, commit])
        order = [*relevant, *sorted(ranks, key=ranks.__getitem__), *range(_MAX_RANKED_HUNKS, len(hunks))]
        return [hunks[index] for index in dict.fromkeys(order)], bool(relevant)

    def _choose(self, order: list[Hunk], intent: re.Pattern[str], max_bytes: int) -> tuple[dict[int, str], set[int]]:
        """Returns the lines to show by their numbers, and the starts of the hunks that they hold whole."""
        shown: dict[int, str] = {}
        whole: set[int] = set()
        packer = Packer(max_bytes - _GAP_BYTES)

        def unshown(hunk: Hunk, span: range) -> dict[int, str]:
            """Returns the lines of `span`, with the headers above them, that aren't shown yet."""
            commit = hunk.file.commit
            headers = [*([commit.start, commit.subject_at] if commit else []), hunk.file.start]
            if self._lines[hunk.file.start].startswith("--- "):
                headers.append(hunk.file.start + 1)
            indexes = [*headers, hunk.span.start, *span]
            return {i + 1: fit_line(self._lines[i], intent, _MAX_WIDTH) for i in indexes if i + 1 not in shown}

        def add_if_fits(new: dict[int, str], gaps: int) -> bool:
            if fits := packer.take(size_of_lines(quote_lines(new)) + gaps * _GAP_BYTES):
                shown.update(new)
            return fits

        for position, hunk in enumerate(order[:_MAX_RANKED_HUNKS]):
            may_fit = len(hunk.span) * 4 < packer.free
            if may_fit and (new := unshown(hunk, hunk.span)) and add_if_fits(new, gaps=1):
                whole.add(hunk.span.start)
            elif not position and (found := [i for i in hunk.span if intent.search(self._lines[i])]):
                around = range(max(found[0] - 4, hunk.span.start), min(found[0] + 8, hunk.span.stop))
                add_if_fits(unshown(hunk, around), gaps=2)
        # With room to spare, a file's header is whole too, so that no gap breaks its patch.
        if len(whole) == len(order):
            for hunk in self._patches.hunks:
                add_if_fits(unshown(hunk, range(hunk.file.start, hunk.span.start)), gaps=0)
        # A hunk too long for any reply, such as a new file, still shows how it begins.
        hunk_left = next((hunk for hunk in order if hunk.span.start + 1 not in shown), None)
        if hunk_left and packer.free > 1500:
            start = list(unshown(hunk_left, hunk_left.span[: packer.free]).items())
            fitting = first_that_fit((numbered(*item) for item in start), packer.free - 5 * _GAP_BYTES)
            shown.update(start[: len(fitting)])
        return shown, whole
