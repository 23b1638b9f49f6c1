"""On WSL2, watchfiles polls unless told not to, and a Windows drive reports none of the changes that Windows makes."""

import sys

from harness import wait_until

# Starts a daemon as on WSL2. The folder DRIVE looks like a Windows drive, and sends no events.
AS_ON_WSL = """
import runpy, watchfiles.main
from ctxboxd.support import mounts, watching
watchfiles.main._auto_force_polling = lambda: True
native, real = watchfiles.main.RustNotify, mounts.mount_table
def without_polling(paths, debug, polls, *rest):
    assert not polls
    return native([path for path in paths if "windows" not in path], debug, polls, *rest)
watchfiles.main.RustNotify = without_polling
mounts.mount_table = lambda: real() | {DRIVE: "9p"}
runpy.run_module("ctxboxd", run_name="__main__")
"""


def test_two_quick_edits_are_found_on_both_kinds_of_disk(box):
    box.start("-c", f"DRIVE = {str(box.project / 'windows')!r}\n{AS_ON_WSL}", program=sys.executable)
    wait_until(lambda: box.cli("daemon", "status").returncode == 0)
    for folder in ("linux", "windows"):
        box.write(f"{folder}/a.md", "first")
        box.call("ctx_index", {"path": folder})
    for word in ("tamarind", "mandarin"):
        box.write("linux/b.md", word)
        wait_until(lambda word=word: box.found(word) == ["linux/b.md"])
    for word in ("physalis", "cherimoya"):
        box.write(f"windows/{word}.md", word)
        assert box.found(word) == [f"windows/{word}.md"]
    assert "Error" not in box.log
