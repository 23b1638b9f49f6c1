"""Decides whether a project's first search indexes it, and says what to index where it doesn't. No I/O."""

import json
import shlex
from collections import Counter
from typing import NamedTuple

from ctxboxd.digest.read_calls import Reader
from ctxboxd.index.chunking import is_code_file
from ctxboxd.index.rerank import role_of
from ctxboxd.index.writer import ScannedFile
from ctxboxd.support.text import counted, human_size, printable

MAX_FILES, MAX_BYTES = 20_000, 200_000_000
_MAX_SUGGESTIONS = 6


class NotIndexed(NamedTuple):
    reason: str
    # The folders that are worth indexing instead, best first.
    folders: tuple[str, ...] = ()

    def text(self, reader: Reader) -> str:
        folder = self.folders[0] if self.folders else "FOLDER"
        if reader == "tool":
            call = f"call ctx_index(path={json.dumps(folder, ensure_ascii=False)})"
            page = "ctx_fetch_and_index"
        else:
            call = f"run `ctxbox index {shlex.quote(f'./{folder}' if folder.startswith('-') else folder)}`"
            page = "`ctxbox fetch URL`"
        lines = [
            f"Nothing is indexed in this project: {self.reason}. To index a folder, {call}; for a web page, {page}."
        ]
        if len(self.folders) > 1:
            lines.append(f"The folders with the most source code are {', '.join(self.folders)}.")
        return printable("\n".join(lines))


IN_HOME = NotIndexed("a search never indexes your home folder, or one above it, by itself")


def too_large(files: list[ScannedFile]) -> NotIndexed:
    """Suggests the top folders with the most source among these files, which need not be all of the project's."""
    source = (file.name for file in files if role_of(file.name, is_code_file(file.name)) == "source")
    folders = Counter(name.partition("/")[0] for name in source if "/" in name)
    limits = f"{counted(MAX_FILES, 'file')} or {human_size(MAX_BYTES)}"
    best = tuple(folder for folder, _ in folders.most_common(_MAX_SUGGESTIONS))
    return NotIndexed(f"it has over {limits}, which is more than a search indexes by itself", best)


def refusal_for(files: list[ScannedFile]) -> NotIndexed | None:
    if not files:
        return NotIndexed("it has no files that can be indexed")
    return too_large(files) if len(files) > MAX_FILES or sum(file.size for file in files) > MAX_BYTES else None
