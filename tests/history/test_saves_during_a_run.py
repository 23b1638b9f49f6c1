"""Writes that the record could miss: someone else's between two of a job's, and a session's through a memory map."""

import sys

import pytest

from history.trees import during_a_job, project, run, undo

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="the record is Linux's"), pytest.mark.slow]


@pytest.mark.parametrize("again", ["echo job > a", "echo job > b; mv b a", "rm a"])
def test_a_save_between_two_writes_is_kept(box, again):
    project(box, a="first\n")
    with during_a_job(box, "echo job > a", again) as result:
        box.sh("echo mine > a")
    [copy] = box.data.glob("projects/*/runs/1/saved-*")
    assert copy.read_text() == "mine\n" and str(copy) in result["text"]


def test_a_sessions_write_through_a_memory_map_is_undone(box):
    project(box, a="a")
    large = box.write("large", bytes(5 << 20))
    mapping = "import mmap; file = open('large', 'r+b'); memory = mmap.mmap(file.fileno(), 0); memory[0] = 1"
    run(box, mapping, "--session", "s", language="python")
    assert run(box, "memory[0] = 2", "--session", "s", language="python")["changes"]
    assert not undo(box)["failed"] and large.read_bytes()[0] == 1
