"""Makes pictures of matplotlib's figures, and of values that can draw themselves."""

import io
import sys
from typing import Any

from .outbox import add_note, add_picture, summary_of

# Models scale a larger picture down themselves.
_MAX_PIXELS_A_SIDE = 1600
_LARGE_PNG_BYTES = 1 << 20


def _is_instance(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def show_figure(figure: Any, *_: object, **__: object) -> None:
    """Draws a figure and closes it, so that it is shown once and the next plot starts a new one."""
    try:
        content = io.BytesIO()
        dpi = min(figure.dpi, _MAX_PIXELS_A_SIDE / max(figure.get_size_inches()))
        figure.savefig(content, format="png", dpi=dpi, bbox_inches="tight")
        add_picture(content.getvalue())
    except Exception as error:
        add_note(f"a figure could not be drawn: {summary_of(error)}")
    finally:
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)


def show_open_figures(*_: object, **__: object) -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    for figure in map(pyplot.figure, pyplot.get_fignums()) if pyplot else ():
        if len(figure.get_children()) > 1:  # An empty figure has only its background.
            show_figure(figure)
    close_figures()


def close_figures() -> None:
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


def _drawn(value: Any, method: str) -> bytes:
    content = getattr(value, method)() if hasattr(type(value), method) else None
    if isinstance(content, tuple):  # The second item is metadata.
        content = content[0]
    return content if isinstance(content, bytes) else b""


def show_picture_of(value: Any, *_: object, **__: object) -> None:
    """Shows the value as a picture, if it has one."""
    if _is_instance(value, "matplotlib.figure", "Figure"):
        show_figure(value)
        return
    try:
        if _is_instance(value, "PIL.Image", "Image"):
            if value.mode in ("CMYK", "YCbCr", "HSV", "F"):  # PNG has no such modes.
                value = value.convert("RGB")
            if max(value.size) > _MAX_PIXELS_A_SIDE:
                value = value.copy()
                value.thumbnail((_MAX_PIXELS_A_SIDE, _MAX_PIXELS_A_SIDE))
        content = _drawn(value, "_repr_png_")
        if not 0 < len(content) < _LARGE_PNG_BYTES:
            content = _drawn(value, "_repr_jpeg_") or content
        if content:
            add_picture(content)
    except Exception as error:
        add_note(f"the value's picture could not be made: {summary_of(error)}")
