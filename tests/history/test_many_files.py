"""What the record does to be quick with many files must not make it less exact."""

import os
import shutil
import sys

import pytest

from ctxboxd.history.concurrent_writes import ConcurrentWrites
from ctxboxd.history.record_import import MANY_FILES
from ctxboxd.supervisor.syscall import PathResolver
from harness import wait_until
from history.trees import needs_the_record, project, run, undo

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the record is Linux's")


@needs_the_record
@pytest.mark.slow
def test_files_that_are_copied_after_the_reply_can_be_shown_and_undone(box):
    project(box, a="a")
    run(box, f"mkdir new; for n in $(seq {MANY_FILES}); do echo line $n > new/$n; done")
    store = next(box.data.glob("projects/*/runs")).parent / "history/content"
    wait_until(lambda: sum(file.stat().st_size > 0 for file in store.glob("*/*")) == MANY_FILES)
    box.write("new/1", "mine\n")
    assert "+line 1\n" in box.cli("diff", "run:1", "new/1").stdout

    # This is how a daemon leaves the store if it is killed just after the reply.
    box.cli("daemon", "stop")
    shutil.rmtree(store)
    assert "+line 2\n" in box.cli("diff", "run:1", "new/2").stdout
    assert undo(box)["failed"] and os.listdir(box.project / "new") == ["1"]
    assert box.cli("redo").returncode == 0 and (box.project / "new/3").read_text() == "line 3\n"


def test_a_descriptors_path_follows_its_reuse_and_a_rename(tmp_path):
    resolver, pid = PathResolver(str(tmp_path)), os.getpid()
    for name in "ab":
        (tmp_path / name).mkdir()
    first, second = (os.open(tmp_path / name, os.O_PATH) for name in "ab")
    assert resolver.path_of(pid, first) == f"{tmp_path}/a"
    os.dup2(second, first)
    assert resolver.path_of(pid, first) == f"{tmp_path}/b"
    (tmp_path / "b").rename(tmp_path / "c")
    assert resolver.path_of(pid, first) == f"{tmp_path}/c"
    os.close(first)
    os.close(second)
    assert not resolver.path_of(pid, first).startswith("/")


@pytest.mark.parametrize("by_the_job", [True, False])
def test_a_save_is_noticed_in_a_folder_that_has_been_replaced(tmp_path, by_the_job):
    writes, folder = ConcurrentWrites(), tmp_path / "folder"
    folder.mkdir()
    writes.expect(f"{folder}/old")
    if by_the_job:
        writes.expect_move(str(folder), f"{tmp_path}/moved", is_top=True)
        writes.expect_move(f"{folder}/old", f"{tmp_path}/moved/old", is_top=False)
    else:
        writes.catch_up()
    folder.rename(tmp_path / "moved")
    folder.mkdir()
    for name in ("ours", "both"):
        writes.expect(f"{folder}/{name}", closes=1, arrivals=1)
        (folder / name).write_text("the job's")
    writes.catch_up()
    (folder / "both").write_text("someone else's")
    writes.catch_up()
    os.close(writes.queue)
    assert writes.shared == {f"{folder}/both"}
