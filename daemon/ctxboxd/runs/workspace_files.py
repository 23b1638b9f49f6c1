"""Reads a workspace file for ctx_read: text by lines, or a whole picture. Call these from a thread or a worker."""

import io
import os
import re
from typing import NamedTuple

from ctxbox.saved import path_of
from ctxboxd.config.schema import Limits
from ctxboxd.config.scope import Scope
from ctxboxd.digest.conversion import with_rows_as_lines
from ctxboxd.digest.reading import ReadRequest, read_streams
from ctxboxd.digest.stream import stream_of
from ctxboxd.policy.read_gate import ReadGate
from ctxboxd.project import worktree_containing
from ctxboxd.support.decoding import canonical_encoding, decode
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import expand_home, is_within
from ctxboxd.support.text import counted, human_size, printable

_PICTURE_SIGNATURES = {
    "png": rb"\x89PNG\r\n",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"(?s)RIFF.{4}WEBP",
}
# A model's API rejects a larger picture, and then every later request of that conversation.
_MAX_PIXELS_A_SIDE = 8000


class WorkspaceFile(NamedTuple):
    path: str
    # The root of the checkout that holds it.
    root: str


class Picture(NamedTuple):
    mime_type: str
    content: bytes


def locate(scope: Scope, name: str) -> WorkspaceFile | None:
    """Returns the file that the name means, or None if there is none. Refuses one outside the workspace."""
    if "\0" in name or not name:
        return None
    bases = [scope.workspace.root]
    if scope.caller.reader == "command":
        bases.insert(0, scope.caller.cwd)
    paths = [os.path.normpath(os.path.join(base, expand_home(name, scope.caller.home))) for base in bases]
    for path in paths:
        root = worktree_containing(path, scope.workspace, scope.caller.home).root
        if not is_within(os.path.realpath(path), root):
            if (path == paths[-1] and "/" in name) or os.path.islink(path):
                raise Refusal(
                    f"{name[:200]} is outside the workspace {root}, and no run or source has that name. "
                    "Have scripts save in the project what you want to read; /tmp and $TMPDIR go with each run."
                )
        elif os.path.isdir(path):
            raise Refusal(f"{name} is a folder. Give one of its files.")
        elif os.path.lexists(path):
            return WorkspaceFile(path, root)
    return None


def read_file(
    name: str, found: WorkspaceFile, gate: ReadGate, selection: ReadRequest, budget: int, limits: Limits
) -> tuple[str, Picture | None]:
    """Returns the reply's text, and the picture if the file is one."""
    with gate.open(found.path) as file:
        if not is_within(path_of(file.fileno()), found.root):  # A script may have swapped a link in.
            raise Refusal(f"{name} leads out of the workspace, so it was not read.")
        start = file.read(16)
        size = os.fstat(file.fileno()).st_size
        kind = next((kind for kind, signature in _PICTURE_SIGNATURES.items() if re.match(signature, start)), None)
        if kind and size > limits.image_bytes:
            raise Refusal(
                f"{name} is {size:,} bytes, over limits.imageBytes ({limits.image_bytes:,}). "
                "Save it smaller, or as a JPEG."
            )
        if size > limits.indexed_file_bytes:
            raise Refusal(
                f"{name} is over limits.indexedFileBytes ({limits.indexed_file_bytes:,}). Run a script on it."
            )
        content = start + file.read(max(size - len(start), 0))
    if kind:
        return picture_reply(printable(name), kind, content)
    text, encoding, is_binary = decode(content, canonical_encoding(selection.encoding))
    if is_binary:
        raise Refusal(f"{name} is not text, nor a PNG, JPEG, GIF or WebP picture. Run a script on it, or index a PDF.")
    stream = with_rows_as_lines(stream_of("text", text.encode(errors="replace")))
    headline = f"{printable(name)} · {counted(stream.lines, 'line')}"
    if encoding:
        headline += f" · read as {encoding}"
    return (read_streams(name, headline, [stream], selection, budget).text if text else headline), None


def picture_reply(name: str, kind: str, content: bytes) -> tuple[str, Picture]:
    """Returns a line that describes the picture, and the picture. Refuses one that a model's API would reject."""
    import imagesize  # type: ignore[import-untyped]

    width, height = imagesize.get(io.BytesIO(content))
    is_truncated = {
        "png": b"IEND" not in content,
        "jpeg": b"\xff\xd9" not in content,
        "webp": len(content) < 8 + int.from_bytes(content[4:8], "little"),
    }
    if min(width, height) < 1 or is_truncated.get(kind):
        raise Refusal(f"{name} is a damaged or unfinished {kind.upper()} file. Save it again.")
    if max(width, height) > _MAX_PIXELS_A_SIDE:
        raise Refusal(
            f"{name} is {width}x{height}, over the {_MAX_PIXELS_A_SIDE:,} pixels a side that models take. Scale it."
        )
    text = f"{name} · {kind.upper()}, {width}x{height}, {human_size(len(content))}"
    return text, Picture(f"image/{kind}", content)
