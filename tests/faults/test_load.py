"""Under load, small work doesn't wait behind large, a job's ending is the true one, and a team fits the limits."""

import json
import os
import re
import signal
import socket
import threading
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from ctxbox.paths import Paths
from ctxboxd.config.scope import ScopeResolver
from ctxboxd.history.attribution import ToolCall
from ctxboxd.history.checkout import file_time
from ctxboxd.history.histories import Histories
from ctxboxd.history.own_steps import CallEnd
from ctxboxd.index.follower import Follower
from ctxboxd.index.knowledge_base import KnowledgeBase
from ctxboxd.index.semantic import ModelWorkers
from ctxboxd.index.sources import Source
from ctxboxd.project import Caller
from ctxboxd.runs.store import RunStore
from ctxboxd.supervisor import client
from ctxboxd.supervisor.messages import Answer, Pause, encode
from ctxboxd.supervisor.process_tree import LISTING
from ctxboxd.support import background
from ctxboxd.support.workers import WorkerPool
from harness import wait_until

slow = pytest.mark.slow


@slow
@pytest.mark.anyio
async def test_a_small_call_gets_a_worker_while_large_ones_hold_and_await_all(tmp_path):
    os.mkfifo(never := tmp_path / "never-written")
    pool = WorkerPool(1, idle_seconds=0.01)
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(partial(pool.run, never.read_bytes, size=10_000_000))
        await trio.testing.wait_all_tasks_blocked()
        with trio.fail_after(60):
            assert await pool.run(len, "abc", size=1_000_000) == 3
        nursery.cancel_scope.cancel()


@pytest.mark.anyio
async def test_slow_threads_make_way_for_a_quick_one():
    threads, release = trio.CapacityLimiter(2), threading.Event()
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(partial(trio.to_thread.run_sync, release.wait, limiter=threads))
        await trio.testing.wait_all_tasks_blocked()
        try:
            nursery.start_soon(background.make_way_for_quick_threads, threads)
            with trio.fail_after(60):
                assert await trio.to_thread.run_sync(len, "abc", limiter=threads) == 3
        finally:
            release.set()
        nursery.cancel_scope.cancel()
    assert threads.total_tokens == 2


@pytest.mark.anyio
async def test_a_checkouts_indexing_pauses_for_another_checkout_and_goes_on_later():
    batches = []

    async def write(_function, _source, _checkout, _files, gone, *_, **__):
        batches.append(gone)
        await trio.lowlevel.checkpoint()
        return 0

    follower = Follower(SimpleNamespace(write=write), Source(name=".", kind="folder"), lambda: None)
    follower.scan = SimpleNamespace(allowed=SimpleNamespace(checkout_of=str, gate=None, max_file_bytes=0))
    follower.backlog.add(dict.fromkeys(names := [str(number) for number in range(1000)]))
    await follower.write_backlog(must_pause=lambda: True)
    assert 0 < len(follower.backlog) < len(names) and not follower.is_complete
    await follower.write_backlog()
    assert sorted(name for batch in batches for name in batch) == sorted(names) and follower.is_complete


@contextmanager
def behind_with_a_late_call(box):
    """Yields a checkout whose worker is held up, a call that has gone ahead of it, and the event that frees it."""
    paths, release = Paths(box.env), threading.Event()
    runs = RunStore(paths.projects)
    scopes = ScopeResolver(paths, lambda _: None, runs.is_writing)
    box.write("a", "old")
    with closing(Histories(scopes, runs).checkout(scopes.resolve(Caller(**box.caller)))) as checkout:
        checkout.catch_up()
        checkout._submit(release.wait, 60)
        checkout.start_turn("s")
        checkout.begin(call := ToolCall("1", "command", "editor", "echo new > a", file_time(), session="s"), 0)
        box.write("a", "new!")
        try:
            yield checkout, call, release
        finally:
            release.set()


def test_a_call_that_goes_ahead_of_a_slow_checkpoint_belongs_to_its_own_turn(box):
    with behind_with_a_late_call(box) as (checkout, call, release):
        release.set()
        checkout.catch_up()
        assert checkout.end(call, CallEnd()).result().summary.text.startswith("1 modified (a)")
    assert not list(box.data.rglob("*.late"))


def test_a_call_that_goes_ahead_of_a_slow_checkpoint_outlives_the_daemon(box):
    # To the daemon that this starts, a worker that never goes on is one that was killed.
    with behind_with_a_late_call(box):
        log = box.cli("log").stdout
        assert "echo new > a" in log and "1 modified (a)" in log, log
        box.cli("daemon", "stop")


def test_a_late_reply_of_a_supervisor_is_not_taken_for_the_next_requests():
    async def ask_twice():
        ours, theirs = socket.socketpair()
        supervisor = client.SupervisorClient(ours)
        with theirs:
            assert await supervisor.request(Pause()) == (None, [])
            theirs.sendall(encode(Answer("late")))
            assert await supervisor.request(Pause()) == (None, [])
        supervisor.close()

    trio.run(ask_twice, clock=trio.testing.MockClock(autojump_threshold=0))


@slow
def test_the_time_for_which_the_daemon_was_suspended_counts_against_no_job(box):
    editor, pid = box.bridge(), box.pid
    editor.tool("ctx_execute", language="sh", code="true", session="s")
    # The last one can't end until the daemon reads its output.
    calls = {"a": ("echo done", {}), "b": ("echo done", {"session": "s"}), "c": ("seq 99999; echo done", {})}
    for name, (ending, given) in calls.items():
        code = f": > {name}; until [ -e go ]; do sleep 0.02; done; {ending}"
        editor.ask_tool("ctx_execute", {"language": "sh", "code": code, "timeout": 10_000, **given}, name)
    wait_until(lambda: all((box.project / name).exists() for name in calls))
    os.kill(pid, signal.SIGSTOP)
    box.write("go")
    threading.Timer(10.1, os.kill, (pid, signal.SIGCONT)).start()
    for _ in calls:
        result = editor.receive()["result"]
        assert not result["isError"] and "done" in result["content"][0]["text"], result


@slow
def test_purging_the_caches_as_jobs_start(box):
    editor = box.bridge()
    with box.wire() as wire:
        for number in range(6):
            editor.ask_tool("ctx_execute", {"language": "sh", "code": "echo ok > /tmp/a; cat /tmp/a"}, number)
            wire.ask("purge", {"caller": box.caller, "caches": True})
            assert editor.receive()["result"]["content"][0]["text"] == "ok\n"
            # A job that is slow enough is a reason to refuse.
            assert re.search(r"removed the project's tool caches|is using the caches", json.dumps(wire.receive()))
        for _ in range(3):
            command = box.start("shell", "-c", "echo ok")
            while command.poll() is None:
                wire.request("purge", {"caller": box.caller, "caches": True})
            assert command.communicate() == (b"ok\n", b"")


@slow
def test_one_projects_background_jobs_leave_room_for_calls_and_for_other_projects(box):
    box.configure({"limits.runningJobs": 2})
    start = partial(box.run, "shell", "echo up; sleep 600", "--background", "--until", "up")
    assert [start().returncode for _ in range(2)] == [0, 0]
    assert "limits.runningJobs" in start().stderr
    assert box.ok("shell", "echo served") == "served" and box.call("daemon.status")["jobs"] == 2
    assert start(cwd=box.write(box.root / "other/a").parent).returncode == 0


@slow
def test_a_killed_supervisors_scratch_folder_is_removed(box):
    box.configure({"limits.standbys": 0})
    job = box.start("run", "shell", "touch begun; sleep 600")
    wait_until((box.project / "begun").exists)
    os.kill(LISTING.descendants(box.pid)[1], signal.SIGKILL)
    assert b"supervisor was killed" in job.communicate()[0]
    wait_until(lambda: not list((box.data / "tmp").iterdir()))


@slow
def test_ten_worktrees_keep_their_sessions(box):
    box.git_repository()
    box.sh("for n in 0 1 2 3 4 5 6 7 8 9; do git worktree add -q ../tree$n; done")
    editor, trees = box.bridge(), sorted(box.root.glob("tree*"))
    for code, reply in (("kept=1; echo set", "set\n"), ("echo $kept", "1\n")):
        for tree in trees:
            assert editor.tool("ctx_execute", language="sh", code=code, session="s", cwd=str(tree)) == reply


@pytest.mark.anyio
async def test_the_index_goes_on_following_a_teams_worktrees(tmp_path):
    base = KnowledgeBase(str(tmp_path), WorkerPool(1), ModelWorkers(None, None, ""))
    callers = [SimpleNamespace(root=f"/tree{number}", lists_same_files=lambda _: True) for number in range(20)]
    assert [base.syncer(caller) for caller in callers] == [base.syncer(caller) for caller in callers]
