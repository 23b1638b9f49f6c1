"""Whether ctxbox's files on disk are still the ones that this daemon started from."""

import ctxbox
from ctxboxd.support.files import stamp

_AT_START = stamp(ctxbox.__file__)


def was_upgraded() -> bool:
    return stamp(ctxbox.__file__) != _AT_START
