"""Sets up matplotlib, Pillow and pandas for a session, each as soon as a script has imported it."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from .pictures import show_figure, show_open_figures, show_picture_of


def _use_no_window(matplotlib: Any) -> None:
    if "MPLBACKEND" not in os.environ:
        matplotlib.use("agg")


def _replace_show(owner: Any, show: "Callable[..., None]") -> None:
    owner.show = wraps(owner.show)(lambda *arguments, **options: show(*arguments, **options))


def _widen(pandas: Any) -> None:
    # Otherwise it leaves out the columns that wouldn't fit a terminal of 80 characters.
    pandas.set_option("display.max_columns", 50, "display.width", 400)


_SET_UP: "dict[str, Callable[[Any], None]]" = {
    "matplotlib": _use_no_window,
    "matplotlib.pyplot": lambda pyplot: _replace_show(pyplot, show_open_figures),
    "matplotlib.figure": lambda module: _replace_show(module.Figure, show_figure),
    "PIL.Image": lambda module: _replace_show(module.Image, show_picture_of),
    "pandas": _widen,
}


class _Loader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        try:  # noqa: SIM105
            _SET_UP[self.name](module)
        except (AttributeError, KeyError):  # It is another module of that name.
            pass


class _Finder:
    @staticmethod
    def find_spec(name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        spec = PathFinder.find_spec(name, path) if name in _SET_UP else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def set_up_on_import() -> None:
    sys.meta_path.insert(0, _Finder)
