"""When each editor last ran ctxbox's hook, for `doctor`. Call these from a thread."""

import os
from contextlib import suppress
from pathlib import Path


def note_hook_run(data: str, editor: str) -> None:
    with suppress(OSError):
        os.makedirs(f"{data}/fired", mode=0o700, exist_ok=True)
        Path(data, "fired", editor).touch(0o600)


def last_hook_run(data: str, editor: str) -> float | None:
    with suppress(OSError):
        return os.path.getmtime(f"{data}/fired/{editor}")
    return None
