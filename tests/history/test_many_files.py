"""What the record does to be quick with many files must not make it less exact."""

import json
import os
import shutil
import sys

import pytest

from ctxboxd.history.record_import import MANY_FILES
from ctxboxd.history.recorder import RecorderSettings
from ctxboxd.supervisor.handler import JobContext
from ctxboxd.supervisor.syscall import PathResolver, Rename
from harness import wait_until
from history.trees import needs_the_record, project, run, undo

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the record is Linux's")


@needs_the_record
@pytest.mark.slow
def test_files_that_are_copied_after_the_reply_can_be_shown_and_undone(box):
    project(box, a="a")
    run(box, f"mkdir new; for n in $(seq {MANY_FILES}); do echo line $n > new/$n; done")
    store = next(box.data.glob("projects/*/runs")).parent / "history/content"
    wait_until(lambda: len([*store.glob("*/" + "[0-9a-f]" * 8 + "*")]) == MANY_FILES)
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
def test_writers_are_told_apart_in_a_folder_that_has_been_replaced(tmp_path, by_the_job):
    root, folder = tmp_path / "project", tmp_path / "project/folder"
    folder.mkdir(parents=True)
    recorder = RecorderSettings((str(root),), ()).start(JobContext("", [], None, [], []))
    recorder.begin(str(tmp_path / "changes"), 1 << 20)

    def write(name):
        recorder.open_to_write(None, f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o644, False)
        (folder / name).write_text("the job's")

    write("ours")
    if by_the_job:
        recorder.rename(None, Rename(str(folder), f"{root}/moved", 0))
    else:
        recorder.between_syscalls(0)
    folder.rename(root / "moved")
    folder.mkdir()
    write("both")
    write("ours")
    (folder / "both").write_text("someone else's")
    recorder.finish(None)
    os.close(recorder.event_queue)
    changes = json.loads((tmp_path / "changes/changes.json").read_text())["changes"]
    assert [path for path, _, _, _, is_certain, _ in changes if not is_certain] == [f"{folder}/both"]
