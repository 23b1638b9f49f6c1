"""What a run changed is reported, and can be taken back."""

import os
import signal

import pytest

from harness import wait_until
from history import rounds
from history.trees import during_a_job, kinds, needs_the_record, picture, project, run, undo

HARM = """echo more >> src/a; : > src/b; rm notes .env; chmod +x src/c; mv lib moved; mkdir -p new/deep build/x
echo 1 > new/deep/file; ln -sfn src/b link; rm -r empty; echo 2 > build/kept; chmod 500 new/deep"""
EXCHANGE = "import ctypes; assert ctypes.CDLL(None).renameat2(-100, b'src', -100, b'new/src', 2) == 0"


def harmed(box):
    project(box, src__a="a\n", src__b="b\n", src__c="c\n", lib__d="d\n")
    box.sh("echo draft > notes; echo KEY=1 > .env; ln -s src/a link; mkdir -m 750 empty build; echo 1 > build/kept")
    return picture(box.project), run(box, HARM)


@needs_the_record
def test_a_runs_changes_are_reported_and_undone(confined):
    box = confined
    before, result = harmed(box)
    assert kinds(result) == {
        **dict.fromkeys(("src/a", "src/b", "src/c", "link"), "modified"),
        **dict.fromkeys(("notes", "lib/d"), "deleted"),
        **dict.fromkeys(("moved/d", "new/deep/file"), "added"),
    }
    line = "changed: 2 added, 4 modified, 2 deleted (lib/d, link, notes, …) · ignored by git: 1 deleted (.env)"
    assert result["text"] == "" and result["notes"] == [f"{line} · ctxbox undo run:1"]
    assert line in box.cli("log").stdout
    listing = box.cli("read", "run:1", "--stream", "changes").stdout
    assert (
        all(part in listing for part in ("deleted  notes", "ignored  .env", "+more", "-draft")) and "KEY" not in listing
    )
    after = picture(box.project)
    assert not undo(box)["failed"] and picture(box.project) == before
    assert "redid run:1: its changes are in place again" in box.cli("redo").stdout and picture(box.project) == after


@needs_the_record
def test_the_line_is_for_files_that_git_does_not_ignore(box):
    project(box, a="a")
    box.write(box.home / ".config/git/ignore", "*.swp\n")
    box.sh("mkdir build; echo 1 > build/tracked; git add -f build; git commit -qm two")
    wire = box.bridge()
    quiet = (
        "touch build/o x.swp; mkdir -p own empty; echo '*' > own/.gitignore; touch a t; rm t; git status -s; echo ok"
    )
    assert wire.tool("ctx_execute", language="sh", code=quiet) == "ok\n"
    assert wire.tool("ctx_execute", language="sh", code="rm -r empty; echo ok") == "ok\n"
    reply = wire.tool("ctx_execute", language="sh", code="echo 2 > build/tracked; echo ok")
    assert reply == 'ok\nchanged: 1 modified (build/tracked) · ctx_undo(id="run:3")'
    assert "changed: 1 added (b)" in wire.tool("run_python", code="open('b', 'w')")
    assert "changed: 1 deleted (b)" in wire.tool("ctx_batch_execute", commands=["rm b"])
    done = box.run("shell", "touch c; echo ok")
    assert done.stdout == "ok\n" and "changed: 1 added (c)" in done.stderr
    box.ok("shell", "mkdir __pycache__; touch __pycache__/a.pyc; git status -s")
    assert "undid run:6" in wire.tool("ctx_undo")


def test_what_has_changed_since_is_left_and_named(each_backend):
    box = each_backend
    before, _ = harmed(box)
    box.sh("echo mine > src/b; chmod 700 new/deep; echo mine > new/deep/mine")
    result = undo(box, "run:1")
    assert result["failed"] and "changed since (`force` overrides): src/b" in result["text"]
    assert "holds other files: new/deep" in result["text"]
    assert (box.project / "src/b").read_text() == "mine\n" and (box.project / "src/a").read_text() == "a\n"
    box.sh("rm -r new")
    assert not undo(box, "run:1", "--force")["failed"] and picture(box.project) == before
    box.cli("redo")
    assert (box.project / "src/b").read_text() == "mine\n"


def test_paths_choose_what_is_undone(box):
    harmed(box)
    assert "didn't change nothing" in undo(box, "run:1", "src", "nothing")["error"]["message"]
    assert kinds(undo(box, "run:1", "src/a", "lib")) == {"src/a": "modified", "lib/d": "added"}
    assert (box.project / "src/b").read_text() == "" and not (box.project / "notes").exists()


def test_runs_can_be_undone_one_after_another(box):
    project(box, a="0\n")
    before = picture(box.project)
    for number in (1, 2, 3):
        run(box, f"echo {number} >> a; echo {number} > b; git add .; git commit -qm {number}")
    assert [undo(box, f"run:{number}")["failed"] for number in (3, 2, 1)] == [False] * 3
    assert picture(box.project) == before and box.sh("git status -s; git log --format=%s") == "first\n"


@needs_the_record
def test_a_file_that_the_user_replaces_during_the_job_is_theirs(each_backend):
    project(each_backend, a="0", b="0")
    with during_a_job(each_backend, "echo job > a; rm -f c") as result:
        each_backend.sh("for name in a b c; do echo mine > new; mv new $name; done")
    assert kinds(result) == {"a": "modified"} and "changed since" in undo(each_backend)["text"]
    assert each_backend.sh("cat a b c") == "mine\n" * 3


def test_a_write_is_seen_by_whatever_name_it_comes(each_backend):
    project(each_backend, **{f"sub__{name}": "0" for name in "abcdef"})
    script = """ln -s "$PWD/sub" $TMPDIR/l; echo 1 > $TMPDIR/l/a; ln -s /proc/self/cwd $TMPDIR/here; echo 1 > $TMPDIR/here/sub/b
exec 5< sub/c; echo 1 > /dev/fd/5; cd sub; echo 1 > ../sub/d; ln e ../build-link; echo 1 > ../build-link; rm ../build-link
echo 1 > $TMPDIR/f; mv $TMPDIR/f f"""
    assert kinds(run(each_backend, script)) == {f"sub/{name}": "modified" for name in "abcdef"}
    undo(each_backend)
    assert each_backend.sh("git status -s") == ""


def test_undo_is_not_steered_by_links(each_backend):
    box = each_backend
    project(box, docs__a="old", docs__b="old")
    outside = box.write(box.home / "elsewhere/b", "theirs").parent
    run(box, "rm docs/a; echo new > docs/b")
    run(box, f"rm -r docs; ln -s {outside} docs")
    assert "a link or a file is where its folder was" in undo(box, "run:1", "--force")["text"]
    assert os.listdir(outside) == ["b"] and (outside / "b").read_text() == "theirs"


@needs_the_record
def test_undo_obeys_the_rules_and_never_shows_a_hidden_path(bubblewrapped):
    box = bubblewrapped
    project(box, locked="old", secret="tamarind", plain="old")
    box.write("vault/key", "quince")
    box.configure({"policy.deny": ["Read(./vault/**)", "Read(*.pem)"]})
    with during_a_job(
        box, "ln -s vault/key link; echo x > link", "echo new | tee locked secret plain; rm late.pem"
    ) as result:
        box.write("late.pem", "quince")
    assert "late.pem" not in kinds(result)
    box.configure({"policy.deny": ["Edit(./locked)", "Read(./secret)"]})
    listing = box.cli("read", "run:1", "--stream", "changes").stdout
    reply = undo(box, "--force")["text"]
    assert "covered by Edit(./locked)" in reply and "secret" not in reply + listing and "tamarind" not in listing
    assert box.sh("cat locked secret plain") == "new\ntamarindold" and box.sh("cat late.pem") == "quince"


@needs_the_record
def test_the_users_own_work_is_kept_before_what_can_be_rebuilt(each_backend):
    box = each_backend
    box.configure({"limits.undoBytes": 400_000})
    project(box, **{f"src__{number}": "x" * 20_000 for number in range(10)})
    for name, size in {**{f"build/{number}": 9000 for number in range(80)}, "video": 500_000, "data": 500_000}.items():
        box.write(name, os.urandom(size))
    data = (box.project / "data").read_bytes()
    result = run(box, "rm -r build; rm -r src; : > video; mkdir new; mv data new/data")
    assert "can't be undone, as no copy was kept (" in result["notes"][0]
    assert sum(path.stat().st_size for path in box.data.glob("projects/*/history/content/*/*")) <= 650_000
    assert "no copy was kept (limits.undoBytes): build/" in undo(box)["text"]
    assert box.sh("git status -s") == "?? data\n?? video\n" and (box.project / "data").read_bytes() == data
    box.cli("purge", "--runs")
    assert not list(box.data.glob("projects/*/history/content/*/*"))


def test_the_record_survives_a_kill_of_the_daemon(each_backend):
    box = each_backend
    project(box, a="old", b="old")
    box.start("run", "shell", "echo new > a; rm b; touch c; sleep 60")
    wait_until((box.project / "c").exists)
    assert "still running" in undo(box, "run:1")["error"]["message"]
    os.kill(box.pid, signal.SIGKILL)
    assert wait_until(lambda: undo(box).get("id")) and box.sh("git status -s") == ""


@pytest.mark.slow
def test_a_standbys_own_start_is_recorded_with_its_job(each_backend):
    box = each_backend
    project(box, _gitignore=".venv\n")
    box.sh("python -m venv --without-pip .venv")
    box.write(next(box.project.glob(".venv/lib/*/site-packages")) / "a.pth", 'import os; open("count", "a").write("x")')
    for kind in ("added", "modified", "modified"):
        assert kinds(run(box, "pass", language="python")) == {"count": kind}
        size = (box.project / "count").stat().st_size
        box.cli("doctor")
        assert (box.project / "count").stat().st_size == size


@pytest.mark.parametrize("setting", [{"sandbox.changes": "compare"}, {"sandbox.mode": "none"}], ids=str)
def test_checkpoints_stand_in_for_the_record(box, setting):
    box.configure(setting)
    before, result = harmed(box)
    assert "found by comparison" in result["notes"][0] and len(kinds(result)) == 8
    assert "files are compared" in box.call("doctor", {"runtimes": False})["text"]
    assert kinds(undo(box, "run:1", "notes")) == {"notes": "added"}
    assert not undo(box)["failed"] and picture(box.project) == before


LISTENING = """
import os, sys
from ctxboxd.support import kernel
os.set_inheritable(kernel.intercept_syscalls(bytes.fromhex("060000000000ff7f")), True)
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_a_kernel_that_refuses_the_record_gets_the_fallback(each_backend):
    """A process tree can have only one listener, and here another program has it."""
    project(each_backend, a="old")
    each_backend.serve("python", "-c", LISTENING)
    assert "found by comparison" in run(each_backend, "echo new > a")["notes"][0]
    assert "already intercepts syscalls" in each_backend.call("doctor", {"runtimes": False})["text"]


@pytest.mark.slow
def test_random_operations(each_backend):
    rounds.play(each_backend, range(8), kills=False)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_random_operations_with_kills(box, backend):
    """It opens the socket itself, so the daemon must run as the same user."""
    box.configure({"sandbox.backend": backend})
    assert rounds.play(box, range(100, 130)) > 0


@pytest.mark.parametrize("script", ["mv new/src .", "mv new/src . || cp -r new/src .", EXCHANGE])
def test_a_folder_moved_onto_another_loses_nothing(each_backend, script):
    box = each_backend
    project(box, src__a="mine", src__b="mine too", new__src__a="other", new__src__c="third")
    before = picture(box.project)
    result = run(box, script, language="python" if script == EXCHANGE else "shell")
    expected = rounds.expected_kinds(before, picture(box.project))
    assert kinds(result) == {path.removeprefix("job/"): kind for path, kind in expected.items()}
    box.cli("undo")
    assert picture(box.project) == before


def test_the_last_copy_of_a_large_ignored_file_stays(box):
    box.configure({"limits.undoBytes": 100_000})
    project(box)
    box.write("build/dump", os.urandom(200_000))
    run(box, "gzip build/dump")
    assert "build/dump.gz" in undo(box)["text"] and os.listdir(box.project / "build") == ["dump.gz"]
    run(box, "cp build/dump.gz build/copy")
    assert not undo(box, "run:3")["failed"] and os.listdir(box.project / "build") == ["dump.gz"]
    assert box.cli("redo").returncode == 0 and box.sh("cmp build/dump.gz build/copy") == ""


@needs_the_record
def test_a_file_that_the_user_edits_after_the_job_has_closed_it_is_theirs(each_backend):
    box = each_backend
    project(box, old="0\n", held="0\n")
    script = "exec 5>> held; echo 1 >&5; echo 1 | tee old new replaced; sleep 1.5"
    with during_a_job(box, script, "echo 2 >&5; touch -c -d yesterday held"):
        box.sh("echo mine >> old; echo mine >> new; echo mine > a; mv a replaced")
    assert "changed since (`force` overrides): new, old, replaced" in undo(box)["text"]
    assert box.sh("cat held old new replaced") == "0\n1\nmine\n1\nmine\nmine\n"


def test_a_file_with_two_names_comes_back_under_both(each_backend):
    box = each_backend
    project(box, a="old")
    box.sh("ln a b")
    run(box, "echo longer > a")
    assert not undo(box)["failed"] and box.sh("cat a b") == "oldold"
    assert box.cli("redo").returncode == 0 and box.sh("cat a b") == "longer\nlonger\n"


def test_the_fallback_is_not_fooled_by_fixed_times(box):
    box.configure({"sandbox.changes": "compare"})
    release = "echo 1.0.{} > v; touch -d 1985-10-26 v"
    for version in (1, 2):
        box.sh(release.format(version))
        run(box, "true")
    assert kinds(run(box, release.format(3))) == {"v": "modified"}
    assert not undo(box, "--path", "v")["failed"] and box.sh("cat v") == "1.0.2\n"


def test_a_path_may_come_through_a_link_to_the_workspace(box):
    project(box, a="old")
    (box.home / "link").symlink_to(box.project)
    run(box, "echo new > a")
    assert not undo(box, "--path", str(box.home / "link/a"))["failed"] and box.sh("cat a") == "old"


@needs_the_record
def test_a_large_file_that_is_replaced_from_another_mount_comes_back(confined):
    """A folder that holds a hidden file is a mount of its own, so the supervisor makes this rename."""
    box = confined
    box.configure({"limits.undoBytes": 400_000, "policy.deny": ["Read(./data/.env)"]})
    project(box, data__large="x" * 200_000, small="new")
    box.write("data/.env", "KEY=1")
    assert kinds(run(box, "mv small data/large")) == {"data/large": "modified", "small": "deleted"}
    undo(box)
    assert box.sh("git status -s") == ""
