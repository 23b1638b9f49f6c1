"""Tells a job's processes on macOS by their sandbox, which none of them can leave. It has not yet run on a Mac.

A job's profile allows looking up a service that doesn't exist, and is named after that job alone.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from hashlib import sha256

SANDBOX_FILTER_GLOBAL_NAME, SANDBOX_CHECK_NO_REPORT = 2, 0x40000000
_ALLOWED, _DENIED = 0, 1


def marker_of(scratch: str) -> str:
    return f"ctxbox.job.{sha256(os.fsencode(scratch)).hexdigest()[:32]}"


@cache
def _sandbox_check() -> Callable[..., int] | None:
    if function := getattr(ctypes.CDLL(None), "sandbox_check", None):
        # The name is a variadic argument. On Arm, ctypes passes it rightly only if it is left out here.
        function.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
    return function


def has_marker(pid: int, scratch: str) -> bool:
    """Whether the process is in that job's sandbox. One that may look up any name, as the user's own can, is not."""
    if not (check := _sandbox_check()):
        return False
    marker, kind = marker_of(scratch).encode(), SANDBOX_FILTER_GLOBAL_NAME | SANDBOX_CHECK_NO_REPORT
    return (
        check(pid, b"mach-lookup", kind, marker) == _ALLOWED
        and check(pid, b"mach-lookup", kind, marker + b".other") == _DENIED
    )
