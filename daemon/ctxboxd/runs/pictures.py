"""Recognises pictures, and checks that a model's API would take them."""

import io
import re
from typing import NamedTuple

from ctxboxd.config.schema import Limits
from ctxboxd.support.errors import Refusal
from ctxboxd.support.text import human_size

_SIGNATURES = {"png": rb"\x89PNG\r\n", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8[79]a", "webp": rb"(?s)RIFF.{4}WEBP"}
# A model's API rejects a larger picture, and then every later request of that conversation.
_MAX_PIXELS_A_SIDE = 8000


class Picture(NamedTuple):
    mime_type: str
    content: bytes


def picture_kind(start: bytes) -> str | None:
    """Returns the format of a picture that begins with these bytes, or None if they begin no picture."""
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start)), None)


def check_picture_size(name: str, size: int, limits: Limits) -> None:
    if size > limits.image_bytes:
        raise Refusal(
            f"{name} is {size:,} bytes, over limits.imageBytes ({limits.image_bytes:,}). Save it smaller, or as a JPEG."
        )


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
