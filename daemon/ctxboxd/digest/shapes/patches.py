"""Parses unified diffs, alone or as a series of commits."""

import re

from msgspec import Struct

_COMMIT = re.compile(r"(?:commit |From (?=[0-9a-f]{40} )|changeset: +\d+:)([0-9a-f]{7,64})\b")
_ONE_LINE_COMMIT = re.compile(r"(?=[a-f]*\d)(?=\d*[a-f]|\d{7} )([0-9a-f]{7,40}) (\S.*)")
_COMMIT_DETAIL = re.compile(
    r"$|[ \t]|[A-Z][\w-]*:(?: |$)|[a-z]+: {2}|[A-Z]\d*\t|[\d-]+\t[\d-]+\t|---$|[\w./@+-]+$"
)
_FILE = re.compile(
    r"diff (?:--git (?:\"?\w/)?.*? \"?\w/(.+?)\"?|--(?:cc|combined) (.+)|-.* (\S+))$|Index: (.+)"
)
_FILE_DETAIL = re.compile(
    r"(new|deleted) file mode |(?:rename|copy) from (.+)|(Binary) files |GIT (binary) |index |(?:old|new) (mode) "
    r"|(?:dis)?similarity |(?:rename|copy) to |={10,}$"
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


class File(Struct):
    start: int
    path: str
    commit: Commit | None
    # Such as "new" or "renamed from a.py".
    remark: str = ""
    added: int = 0
    removed: int = 0


class Hunk(Struct):
    file: File
    span: range


class Patches:
    """Places are indexes into the lines."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self.commits: list[Commit] = []
        self.files: list[File] = []
        self.hunks: list[Hunk] = []
        self.strays: list[int] = []
        # What the next line may be a part of.
        self._commit: Commit | None = None
        self._file: File | None = None
        self._in_mail = self._in_binary = False
        at = 0
        while at < len(lines):
            at = self._read(at)

    def _read(self, at: int) -> int:
        """Takes in what begins at this line, and gives the line after it."""
        line = self._lines[at][:2000]
        if self._file and (hunk := _HUNK.match(line)):
            return self._read_hunk(self._file, at, hunk)
        if commit := _COMMIT.match(line) or (not self._in_mail and _ONE_LINE_COMMIT.match(line)):
            subject = commit[2] if commit.lastindex == 2 else ""
            self._commit, self._file = Commit(at, commit[1][:10], subject, at), None
            self.commits.append(self._commit)
            self._in_mail, self._in_binary = line.startswith("From "), False
        elif file := _FILE.match(line):
            self._begin_file(at, file[file.lastindex or 0])
        elif line.startswith("--- ") and "".join(self._lines[at + 1 : at + 2]).startswith("+++ "):
            if not self._file or (self.hunks and self.hunks[-1].file is self._file):
                old, new = (text[4:].partition("\t")[0] for text in self._lines[at : at + 2])
                self._begin_file(at, old.removeprefix("a/") if new == "/dev/null" else new.removeprefix("b/"))
            return at + 2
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
        self._file, self._in_binary = File(at, path, self._commit), False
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

    def _read_hunk(self, file: File, start: int, header: re.Match[str]) -> int:
        """Goes by the header's counts, since a removed line can look like the start of another file."""
        is_merge = bool(header[3])
        old, new = (len(self._lines) if is_merge else int(count or 1) for count in header.group(1, 2))
        end = start + 1
        while end < len(self._lines) and (old > 0 or new > 0):
            marks = self._lines[end][: 1 + is_merge]
            if (marks.strip(" +-") and marks[0] != "\\") or (is_merge and not marks):
                break
            file.added += "+" in marks
            file.removed += "-" in marks
            old -= marks in ("", " ", "-")
            new -= marks in ("", " ", "+")
            end += 1
        self.hunks.append(Hunk(file, range(start, end)))
        return end
