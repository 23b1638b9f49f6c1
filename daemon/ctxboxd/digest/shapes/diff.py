"""A diff or a series of commits: every file or commit with its counts, then whole hunks under their own header."""

import re
from collections import Counter
from typing import Self

from ctxboxd.digest.excerpts import fitted
from ctxboxd.digest.quoting import first_that_fit, gap, gap_if_any, numbered, quoted, size_of_lines
from ctxboxd.digest.request import ByteBudget, Digest, DigestRequest
from ctxboxd.digest.shapes.folders import NotedPath, by_folder
from ctxboxd.digest.shapes.patches import Commit, FileDiff, Hunk, Patches
from ctxboxd.digest.shapes.shape import Shape
from ctxboxd.digest.terms import most_relevant
from ctxboxd.support.text import counted, shorten

_TOKEN = re.compile(r"\w+|[^\w\s]+")
_GENERATED = re.compile(r"(?:\.lock|-lock\.\w+|\.min\.\w+|\.map|\.snap|\.sum)$")
_WIDEST, _MOST_COMPARED, _GAP_BYTES = 300, 2000, 18


def _counts(files: list[FileDiff]) -> str:
    return f"+{sum(file.added for file in files):,} -{sum(file.removed for file in files):,}"


class Diff(Shape):
    """A unified diff, or a series of commits with or without their diffs."""

    is_read_verbatim = True

    def __init__(self, patches: Patches) -> None:
        self._lines = patches.lines
        self._patches = patches
        self.strays = patches.strays

    @classmethod
    def suits(cls, opening: list[str]) -> bool:
        patches = Patches(opening)
        return bool(patches.files or patches.commits) or len(patches.strays) * 10 < len(opening)

    @classmethod
    def parse(cls, lines: list[str]) -> Self | None:
        patches = Patches(lines)
        has_bodies = any(commit.origin for commit in patches.commits)
        if (patches.hunks or len(patches.files) > 1 or has_bodies) and len(patches.strays) * 3 < len(lines):
            return cls(patches)
        return None

    def digest(self, question: DigestRequest, room: ByteBudget) -> Digest:
        patches = self._patches
        parts = [counted(len(patches.commits), "commit")] if patches.commits else []
        if patches.files:
            parts += [counted(len({file.path for file in patches.files}), "file"), _counts(patches.files)]
        title = f"diff: {', '.join(parts)}" if patches.files else parts[0]
        order, asked = self._hunks_by_worth(question.wanted)
        left = room.most - size_of_lines([title]) - 50
        for_index = left if not patches.hunks else left // 2 if asked else left * 5 // 6
        index = self._commits(question, for_index) if len(patches.commits) > 1 else self._files(for_index)
        shown, whole = self._choose(order, question.wanted, left - size_of_lines(index))
        lines = [title, *index]
        if shown:
            lines += [f"--- {len(whole):,} of {counted(len(order), 'hunk')} whole", *quoted(shown)]
            lines += gap_if_any(len(self._lines) - max(shown))
        unshown = next((hunk for hunk in patches.hunks if hunk.span.start not in whole), None)
        read_on = f"{unshown.file.start + 1}-" if unshown else ""
        return Digest(first_that_fit(lines, room.most), read_on=read_on)

    def _files(self, room: int) -> list[str]:
        """A line for each file, which says where it begins, or else the files by folder."""
        about = [self._commit_line(commit, [], 200) for commit in self._patches.commits]
        files = self._patches.files
        notes = [f"{_counts([file])} {file.remark}".rstrip() for file in files]
        roomy = [
            f"{file.path} {note} · line {file.start + 1}" for file, note in zip(files, notes, strict=True)
        ]
        if size_of_lines(roomy) <= room // 2:
            return about + roomy
        entries = [NotedPath(file.path, note) for file, note in zip(files, notes, strict=True)]
        return about + by_folder(entries, room - size_of_lines(about))

    @staticmethod
    def _commit_line(commit: Commit, files: list[FileDiff], width: int) -> str:
        parts = [f"{commit.id} {shorten(commit.subject, width)}"]
        parts += [shorten(commit.origin, 60)] if commit.origin and width > 80 else []
        if files:
            which = files[0].path if len(files) == 1 and width > 80 else counted(len(files), "file")
            parts.append(f"{which} {_counts(files)}")
        elif commit.stat:
            parts.append(commit.stat)
        return " · ".join([*parts, f"line {commit.start + 1}"])

    def _commits(self, question: DigestRequest, room: int) -> list[str]:
        commits, files = self._patches.commits, dict[int, list[FileDiff]]()
        for file in self._patches.files:
            files.setdefault(file.commit.start if file.commit else -1, []).append(file)
        for width, share in ((120, 2 if files else 1), (72, 1), (44, 1)):
            lines = [self._commit_line(commit, files.get(commit.start, []), width) for commit in commits]
            if size_of_lines(lines) <= room // share:
                return lines
        ends = [*(commit.start for commit in commits[1:]), len(self._lines)]
        texts = [
            "\n".join(self._lines[commit.start : end]) for commit, end in zip(commits, ends, strict=True)
        ]
        order = list(dict.fromkeys([*most_relevant(texts, question.wanted), *range(len(commits))]))
        lines = [self._commit_line(commits[at], files.get(commits[at].start, []), 72) for at in order[:room]]
        lines = first_that_fit(lines, room - 30)
        return [*lines, gap(len(commits) - len(lines), "more commit")]

    def _changed(self, hunk: Hunk) -> list[str]:
        return [line for line in self._lines[hunk.span.start : hunk.span.stop] if line.startswith(("+", "-"))]

    def _hunks_by_worth(self, wanted: re.Pattern[str]) -> tuple[list[Hunk], bool]:
        """Returns the hunks in the order to show them, and whether the intent asks for any.

        Those that it asks for come first, then one from each file and commit in turn, shorter ones first.
        Hunks of generated files, and those that repeat another's edit, come last.
        """
        hunks = self._patches.hunks
        texts = ["\n".join([hunk.file.path, *self._changed(hunk)]) for hunk in hunks] if wanted.groups else []
        asked, seen, ranks = most_relevant(texts, wanted), Counter[object](), {}
        for index, hunk in enumerate(hunks[:_MOST_COMPARED]):
            words: dict[str, set[str]] = {"+": set(), "-": set()}
            for line in self._changed(hunk)[:200]:
                words[line[0]].update(_TOKEN.findall(line, 1, _WIDEST))
            edit = frozenset(words["+"] ^ words["-"])
            commit = hunk.file.commit and hunk.file.commit.id
            is_minor = seen[edit] > 0 or bool(_GENERATED.search(hunk.file.path))
            in_commit = seen[commit] if commit else 0
            ranks[index] = is_minor, seen[hunk.file.start], in_commit, len(hunk.span) // 25
            seen.update([edit, hunk.file.start, commit])
        order = [*asked, *sorted(ranks, key=ranks.__getitem__), *range(_MOST_COMPARED, len(hunks))]
        return [hunks[index] for index in dict.fromkeys(order)], bool(asked)

    def _choose(
        self, order: list[Hunk], wanted: re.Pattern[str], room: int
    ) -> tuple[dict[int, str], set[int]]:
        """The lines to show by their numbers, and the starts of the hunks that they hold whole."""
        shown: dict[int, str] = {}
        whole: set[int] = set()

        def unshown(hunk: Hunk, span: range) -> dict[int, str]:
            commit = hunk.file.commit
            headers = [*([commit.start, commit.subject_at] if commit else []), hunk.file.start]
            if self._lines[hunk.file.start].startswith("--- "):
                headers.append(hunk.file.start + 1)
            indexes = [*headers, hunk.span.start, *span]
            return {at + 1: fitted(self._lines[at], wanted, _WIDEST) for at in indexes if at + 1 not in shown}

        def add_if_fits(new: dict[int, str], gaps: int) -> bool:
            nonlocal room
            if fits := (size := size_of_lines(quoted(new)) + gaps * _GAP_BYTES) <= room:
                shown.update(new)
                room -= size
            return fits

        room -= _GAP_BYTES
        for position, hunk in enumerate(order[:_MOST_COMPARED]):
            if len(hunk.span) * 4 < room and (new := unshown(hunk, hunk.span)) and add_if_fits(new, gaps=1):
                whole.add(hunk.span.start)
            elif not position and (found := [at for at in hunk.span if wanted.search(self._lines[at])]):
                around = range(max(found[0] - 4, hunk.span.start), min(found[0] + 8, hunk.span.stop))
                add_if_fits(unshown(hunk, around), gaps=2)
        # With room to spare, a file's header is whole too, so that no gap breaks its patch.
        for hunk in self._patches.hunks if len(whole) == len(order) else ():
            add_if_fits(unshown(hunk, range(hunk.file.start, hunk.span.start)), gaps=0)
        # A hunk too long for any reply, such as a new file, still shows how it begins.
        hunk_left = next((hunk for hunk in order if hunk.span.start + 1 not in shown), None)
        if hunk_left and room > 1500:
            start = unshown(hunk_left, hunk_left.span[:room])
            fitting = first_that_fit((numbered(*item) for item in start.items()), room - 5 * _GAP_BYTES)
            shown.update(list(start.items())[: len(fitting)])
        return shown, whole
