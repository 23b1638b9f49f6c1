"""Whether ctxbox's files on disk are still the ones that this daemon started from."""

import ctxbox
from ctxboxd.files import stamp


class Installation:
    """Its methods block."""

    def __init__(self) -> None:
        self._at_start = stamp(ctxbox.__file__)

    def is_replaced(self) -> bool:
        return stamp(ctxbox.__file__) != self._at_start
