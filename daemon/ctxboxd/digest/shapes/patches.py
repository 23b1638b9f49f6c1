"""Parses unified diffs, alone or as a series of commits."""

import re

from msgspec import Struct

from ctxboxd.support.text import printable

_COMMIT = re.compile(r"(?:commit |From (?=[0-9a-f]{40} )|changeset: +\d+:)([0-9a-f]{7,64})\b")
_ONE_LINE_COMMIT = re.compile(r"(?=[a-f]*\d)(?=\d*[a-f]|\d{7} )([0-9a-f]{7,40}) (\S.*)")
_COMMIT_DETAIL = re.compile(
    r"$|[ \t]|[A-Z][\w-]*:(?: |$)|[a-z]+: {2}|[A-Z]\d*\t|[\d-]+\t[\d-]+\t|---$|[\w./@+-]+$"
)
# Where a path may have spaces, only its being there twice says where it starts.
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
_STAT = re.compile(r"$| \S.* \| +(?:\d|Bin)| \d+ files? changed|\\ |-- $|\d+\.\d+\.\d+\S*$")


class Commit(Struct):
    start: int
    id: str
    subject: str = ""
    subject_at: int = 0
    # Its author and date.
    origin: str = ""
    # What --stat says of it, where its diff isn't printed.
    stat: str = ""


class FileDiff(Struct):
    """One file's part of a diff."""

    start: int
    path: str
    commit: Commit | None
    # Examples are "new" and "from a.py".
    remark: str = ""
    added: int = 0
    removed: int = 0


class Hunk(Struct):
    file: FileDiff
    span: range


def _unquoted(path: str) -> str:
    """git writes the bytes of other alphabets in octal."""
    raw = re.sub(rb"\\([0-3][0-7]{2})", lambda byte: bytes([int(byte[1], 8)]), path.strip('"').encode())
    return printable(raw.decode(errors="replace"))


class Patches:
    """The commits, files and hunks in some lines. Every `start` and `span` is in indexes into `lines`."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.commits: list[Commit] = []
        self.files: list[FileDiff] = []
        self.hunks: list[Hunk] = []
        self.strays: list[int] = []
        # What the next line may be a part of.
        self._commit: Commit | None = None
        self._file: FileDiff | None = None
        self._in_mail = self._in_binary = False
        at = 0
        while at < len(lines):
            at = self._read(at)

    def _read(self, at: int) -> int:
        """Takes in what begins at this line, and gives the line after it."""
        line = self.lines[at][:600]
        if self._file and (hunk := _HUNK.match(line)):
            return self._read_hunk(self._file, at, hunk)
        if commit := _COMMIT.match(line) or (not self._in_mail and _ONE_LINE_COMMIT.match(line)):
            subject = commit[2] if commit.lastindex == 2 else ""
            self._commit, self._file = Commit(at, commit[1][:10], subject, at), None
            self.commits.append(self._commit)
            self._in_mail, self._in_binary = line.startswith("From "), False
        elif file := _FILE.match(line):
            self._begin_file(at, _unquoted(file[file.lastindex or 0]))
        elif line.startswith("--- ") and "".join(self.lines[at + 1 : at + 2]).startswith("+++ "):
            old, new = (_unquoted(text[4:].partition("\t")[0]) for text in self.lines[at : at + 2])
            path = old.removeprefix("a/") if new == "/dev/null" else new.removeprefix("b/")
            if not self._file or (self.hunks and self.hunks[-1].file is self._file):
                self._begin_file(at, path)
            elif not self.lines[self._file.start].startswith("diff --git"):
                self._file.path = path
            return at + 2
        elif self._file and line.startswith(("rename to ", "copy to ")):
            self._file.path = _unquoted(line.partition(" to ")[2])
        elif self._file and (detail := _FILE_DETAIL.match(line)):
            self._in_binary = bool(detail[4])
            if detail.lastindex:
                self._file.remark = f"from {detail[2]}" if detail[2] else detail[detail.lastindex].lower()
        elif self._commit and not self._file and (self._in_mail or _COMMIT_DETAIL.match(line)):
            self._describe(self._commit, at, line)
        elif not self._in_binary and not _STAT.match(line):
            self.strays.append(at)
            self._file = None
            self._commit = None if self.files else self._commit
        return at + 1

    def _begin_file(self, at: int, path: str) -> None:
        self._file, self._in_binary = FileDiff(at, path, self._commit), False
        self.files.append(self._file)

    @staticmethod
    def _describe(commit: Commit, at: int, line: str) -> None:
        label, _, value = line.partition(":")
        if label in ("Author", "From", "user", "Date", "date") and not commit.subject:
            plain = re.sub(
                r" *<.*>|^\w{3},? (?=\w+ \w+ \d)| \d\d:\d\d(?::\d\d)?| [+-]\d{4}$", "", value.strip()
            )
            commit.origin = f"{commit.origin}, {plain}".removeprefix(", ")
        elif re.match(r" \d+ files? changed", line):
            commit.stat = re.sub(
                r" changed|, (\d+) \w+\(([+-])\)",
                lambda part: f" {part[2]}{part[1]}" if part[1] else "",
                line[1:100],
            )
        elif not commit.subject and (label in ("Subject", "summary") or line.startswith("    ")):
            commit.subject, commit.subject_at = (line if line[0] == " " else value).strip(), at

    def _read_hunk(self, file: FileDiff, start: int, header: re.Match[str]) -> int:
        """Goes by the header's counts, since a removed line can look like the start of another file."""
        is_merge = bool(header[3])
        old, new = (len(self.lines) if is_merge else int(count or 1) for count in header.group(1, 2))
        end, added, removed = start + 1, 0, 0
        while end < len(self.lines) and (old > 0 or new > 0):
            marks = self.lines[end][: 1 + is_merge]
            if (marks.strip(" +-") and marks[0] != "\\") or (is_merge and not marks):
                break
            added, removed = added + ("+" in marks), removed + ("-" in marks)
            old, new = old - (marks in ("", " ", "-")), new - (marks in ("", " ", "+"))
            end += 1
        if not is_merge and (old or new or not added + removed):
            end, added, removed = self._as_word_diff(start) or (end, added, removed)
        file.added, file.removed = file.added + added, file.removed + removed
        self.hunks.append(Hunk(file, range(start, end)))
        return end

    def _as_word_diff(self, start: int) -> tuple[int, int, int] | None:
        """The hunk's end and its counts, if it marks its changes inside the lines."""
        end = start + 1
        while end < len(self.lines) and not self.lines[end].startswith(("@@ ", "diff --", "commit ")):
            end += 1
        marks = [
            {mark[0] for mark in _WORD_CHANGE.findall(line[:600])} for line in self.lines[start + 1 : end]
        ]
        added, removed = sum("{" in line for line in marks), sum("[" in line for line in marks)
        return (end, added, removed) if added or removed else None
