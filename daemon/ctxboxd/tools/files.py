"""Reads a workspace file for ctx_read: text by lines, and a picture whole. Call these from a thread or a worker."""

import io
import os
import re

from ctxbox.saved import path_of
from ctxboxd.config.gate import ReadGate
from ctxboxd.config.schema import Limits
from ctxboxd.config.scope import Scope
from ctxboxd.digest.conversion import with_rows_as_lines
from ctxboxd.digest.reading import Selection, read_streams
from ctxboxd.digest.stream import stream_of
from ctxboxd.project.workspace import worktree_holding
from ctxboxd.support.decoding import checked_encoding, decode
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import expand_home, is_within
from ctxboxd.support.text import counted, human_size, printable

_PICTURES = {
    "png": rb"\x89PNG\r\n",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"(?s)RIFF.{4}WEBP",
}
# A model's API rejects a larger picture, and then every later request of that conversation.
_MOST_PIXELS_A_SIDE = 8000


def locate(scope: Scope, name: str) -> tuple[str, str] | None:
    """The path that the name means and the checkout that holds it, or None if no such file exists."""
    if "\0" in name or not name:
        return None
    bases = [*([scope.caller.cwd] if scope.caller.reader == "command" else []), scope.workspace.root]
    paths = [os.path.normpath(os.path.join(base, expand_home(name, scope.caller.home))) for base in bases]
    for path in paths:
        root = worktree_holding(path, scope.workspace, scope.caller.home).root
        if not is_within(os.path.realpath(path), root):
            if (path == paths[-1] and "/" in name) or os.path.islink(path):
                raise Refusal(
                    f"{name[:200]} is outside the workspace {root}, and no run or source has that name. "
                    "Have scripts save in the project what you want to read; /tmp and $TMPDIR go with each run."
                )
        elif os.path.isdir(path):
            raise Refusal(f"{name} is a folder. Give one of its files.")
        elif os.path.lexists(path):
            return path, root
    return None


def read_file(
    name: str,
    place: tuple[str, str],
    gate: ReadGate,
    selection: Selection,
    budget: int,
    limits: Limits,
) -> tuple[str, tuple[str, bytes] | None]:
    """Gives the reply's text and, for a picture, its media type and content."""
    with gate.open(place[0]) as file:
        if not is_within(path_of(file.fileno()), place[1]):  # A script may have swapped a link in.
            raise Refusal(f"{name} leads out of the workspace, so it was not read.")
        start, size = file.read(16), os.fstat(file.fileno()).st_size
        kind = next((kind for kind, signature in _PICTURES.items() if re.match(signature, start)), None)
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
    text, encoding, is_binary = decode(content, checked_encoding(selection.encoding))
    if is_binary:
        raise Refusal(
            f"{name} is not text, nor a PNG, JPEG, GIF or WebP picture. Run a script on it, or index a PDF."
        )
    stream = with_rows_as_lines(stream_of("text", text.encode(errors="replace")))
    facts = printable(name), counted(stream.lines, "line"), encoding and f"read as {encoding}"
    headline = " · ".join(filter(None, facts))
    return (read_streams(name, headline, [stream], selection, budget) if text else headline), None


def picture_reply(name: str, kind: str, content: bytes) -> tuple[str, tuple[str, bytes]]:
    import imagesize  # type: ignore[import-untyped]

    width, height = imagesize.get(io.BytesIO(content))
    is_cut = {
        "png": b"IEND" not in content,
        "jpeg": b"\xff\xd9" not in content,
        "webp": len(content) < 8 + int.from_bytes(content[4:8], "little"),
    }
    if min(width, height) < 1 or is_cut.get(kind):
        raise Refusal(f"{name} is a damaged or unfinished {kind.upper()} file. Save it again.")
    if max(width, height) > _MOST_PIXELS_A_SIDE:
        raise Refusal(
            f"{name} is {width}x{height}, over the {_MOST_PIXELS_A_SIDE:,} pixels a side that models take. Scale it."
        )
    return f"{name} · {kind.upper()}, {width}x{height}, {human_size(len(content))}", (
        f"image/{kind}",
        content,
    )
