"""Nothing is lost in silence, and undo does no harm: the six rules of docs/changes.md, for every kind of step."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from harness import unavailable
from history.trees import during_a_job, picture, project, run, undo

pytestmark = pytest.mark.slow
IGNORED = ".env\n*.db*\n*.log\nresults/\nnode_modules/\n/sync-*\n/out\n"
# It runs each line of its input, and answers with an empty line.
SERVER = """import sqlite3, sys
db = sqlite3.connect('dev.db', isolation_level=None)
log = open('app.log', 'a', buffering=1)
for line in sys.stdin:
    exec(line)
    print(flush=True)"""


def sql(box, script):
    with closing(sqlite3.connect(box.project / "dev.db")) as db:
        db.executescript(script)
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        return [row for (row,) in db.execute("select x from t")]


def tell(server, line):
    server.stdin.write(f"{line}\n".encode())
    server.stdin.flush()
    assert server.stdout.readline()


def stop(box, server, line=""):
    server.communicate(line.encode())
    box.forget(server)


def log_of(box):
    return box.cli("log").stdout


# Rule 1: every loss is said


def test_the_loss_of_an_ignored_file_is_said(stepper):
    project(stepper, _gitignore=IGNORED)
    stepper.sh("mkdir results; echo 1 > results/a; echo 1 > results/b; echo K=1 > .env")
    before = picture(stepper.project)
    assert ".env" in stepper.step("echo > .env")
    assert "results/a" in stepper.step("rm results/a")
    assert "results/b" in stepper.step('mv results/b "$(mktemp -d)"')
    assert not undo(stepper, "--through", "run:1")["failed"] and picture(stepper.project) == before


def test_the_loss_of_a_branch_or_a_stash_is_said(stepper):
    project(stepper, a="1\n")
    stepper.sh("git switch -qc side; echo 2 > a; git commit -qam two; git switch -q main; echo 3 > a; git stash -q")
    assert "side" in stepper.step("git branch -qD side")
    assert "stash" in stepper.step("git stash clear")
    assert "stash" in undo(stepper)["text"] and "branch side created" in undo(stepper)["text"]
    assert stepper.sh("git show side:a stash:a") == "2\n3\n"


def test_a_loss_that_cannot_come_back_says_so(agent):
    agent.box.configure({"limits.undoBytes": 100_000})
    project(agent.box, _gitignore=IGNORED)
    agent.box.write("results/large", os.urandom(300_000))
    assert "results/large" in agent.shell("rm results/large") and "can't be undone" in log_of(agent.box)


def test_the_record_keeps_a_deleted_file_beyond_the_limit(each_backend):
    box = each_backend
    box.configure({"limits.undoBytes": 100_000})
    project(box, _gitignore=IGNORED)
    box.write("results/large", content := os.urandom(3_000_000))
    assert "results/large" in run(box, "rm -r results")["notes"][-1]
    assert not undo(box)["failed"] and (box.project / "results/large").read_bytes() == content


def test_the_record_refuses_a_deletion_that_it_cannot_keep(box):
    # No hard link reaches ctxbox's data from another file system.
    box.project = Path(f"/dev/shm/{box.root.name}")
    box.project.mkdir()
    try:
        box.configure({"limits.undoBytes": 100_000})
        project(box, _gitignore=IGNORED)
        large = box.write("results/large", os.urandom(300_000))
        result = run(box, "rm results/large")
        assert large.exists() and result["exitCode"] == 1
        assert "results/large" in " ".join(result["notes"]) and "limits.undoBytes" in " ".join(result["notes"])
    finally:
        shutil.rmtree(box.project)


# Rule 2: undo removes nothing that it can't give back


def test_what_undo_removes_comes_back_whatever_its_size(stepper):
    stepper.configure({"limits.undoBytes": 100_000})
    project(stepper, _gitignore=IGNORED)
    stepper.step("mkdir results; head -c 900000 /dev/urandom > results/large")
    after = picture(stepper.project)
    assert not undo(stepper, "run:1")["failed"] and not (stepper.project / "results").exists()
    assert stepper.cli("redo").returncode == 0 and picture(stepper.project) == after


def test_an_undo_that_is_repeated_changes_nothing_more(stepper):
    project(stepper, a="1\n2\n3\n")
    stepper.step("sed -i 1d a")
    stepper.sh("echo mine >> a")
    for _ in range(2):
        assert not undo(stepper, "run:1")["failed"] and (stepper.project / "a").read_text() == "1\n2\n3\nmine\n"


def test_many_undos_at_once_each_take_one_step(box):
    project(box)
    for number in range(45):
        box.call("ctx_execute", {"language": "shell", "code": f"touch f{number}"})

    def ask(_):
        with box.wire() as wire:
            return wire.request("ctx_undo", {"caller": box.caller})["result"]["steps"][0]

    with ThreadPoolExecutor(45) as threads:
        assert len(set(threads.map(ask, range(45)))) == 45
    assert not list(box.project.glob("f*"))


# Rule 3: undo says what it did


def test_a_bare_undo_takes_the_last_step_that_was_reported(stepper):
    project(stepper, _gitignore=IGNORED, a="1\n")
    stepper.step("echo 2 > a")
    stepper.step("mkdir results; echo 1 > results/$((1 + 1))")
    stepper.step("git add a")
    reply = undo(stepper)
    assert reply["steps"] == ["run:1"] and "reverted  a" in reply["text"] and (stepper.project / "results/2").exists()


def test_a_bare_undo_does_not_skip_a_running_job_or_a_damaged_step(box):
    project(box, a="1\n", b="1\n")
    run(box, "echo 2 > a")
    with during_a_job(box, "rm b"):
        assert "run:2" in box.cli("undo").stderr
    for file in next(box.data.glob("projects/*/runs/2/changes")).iterdir():
        if file.is_file():
            file.write_bytes(b"\0")
    box.cli("daemon", "stop")
    assert "run:2" in box.cli("undo").stderr and (box.project / "a").read_text() == "2\n"


def test_a_project_below_a_cache_folder_is_no_cache(stepper):
    (folder := stepper.root / ".cache/node_modules/app").mkdir(parents=True)
    stepper.project = folder
    stepper.write("notes", "mine\n")
    assert "notes" in stepper.step("rm notes")
    assert not undo(stepper)["failed"] and (folder / "notes").exists()


def test_a_log_that_its_writer_goes_on_with_comes_back(stepper):
    project(stepper, _gitignore=IGNORED)
    server = stepper.start("-c", SERVER, program=sys.executable)
    tell(server, "print('first', file=log)")
    stepper.step("rm app.log")
    tell(server, "print('second', file=log)")
    assert not undo(stepper, "run:1")["failed"] and (stepper.project / "app.log").read_text().startswith("first\n")


def test_the_next_build_matches_the_restored_sources(stepper):
    project(stepper, _gitignore=IGNORED, source="old\n", Makefile="out: source\n\tcp source out\n")
    stepper.sh("make -s; touch -d '1 minute ago' out; echo new > source")
    stepper.step("rm out")
    undo(stepper, "run:1")
    assert stepper.sh("cat out; make -s; cat out") == "old\nnew\n"
    stepper.step("sleep 0.02; echo newer > source")
    stepper.sh("make -s; sleep 0.02")
    undo(stepper)
    assert stepper.sh("make -s; cat out") == "new\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's extended attributes are kept")
def test_attributes_and_sockets_are_changes(stepper):
    project(stepper, a="1\n")
    os.setxattr(stepper.project / "a", "user.origin", b"mine")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(stepper.project / "old.sock"))
    bind = "import os, socket; os.removexattr('a', 'user.origin'); socket.socket(socket.AF_UNIX).bind('new.sock')"
    stepper.step(f'{sys.executable} -c "{bind}"; rm old.sock')
    assert not undo(stepper)["failed"] and os.getxattr(stepper.project / "a", "user.origin") == b"mine"
    assert [path.name for path in stepper.project.glob("*.sock")] == ["old.sock"]


# Rule 4: files that belong together go together


def test_a_database_goes_back_with_its_journals_or_not_at_all(stepper):
    project(stepper, _gitignore=IGNORED)
    sql(stepper, "pragma journal_mode=wal; create table t(x); insert into t values ('first')")
    stepper.step(f"""{sys.executable} -c "import sqlite3; sqlite3.connect('dev.db').executescript('delete from t')" """)
    server = stepper.start("-c", SERVER, program=sys.executable)
    tell(server, """db.execute("insert into t values ('later')")""")
    reply = undo(stepper, "run:1", "--force")
    assert reply["failed"] and (stepper.way == "macos" or str(server.pid) in reply["text"]), reply["text"]
    stop(stepper, server, "import os; os._exit(0)")
    assert undo(stepper, "run:1")["failed"] and (stepper.project / "dev.db-wal").exists()
    assert not undo(stepper, "run:1", "--force")["failed"] and sql(stepper, "") == ["first"]


def test_a_branch_is_switched_back_with_its_files(stepper):
    project(stepper, a="main\n")
    stepper.sh("git switch -qc side; echo side > a; git commit -qam side; git switch -q main")
    stepper.step("git switch -q side")
    stepper.sh("git commit -q --allow-empty -m mine")
    assert undo(stepper)["failed"] and stepper.sh("git status -s; cat a") == "side\n"


def test_packages_go_back_with_their_renamed_folder(stepper):
    project(stepper, _gitignore=IGNORED, web__a="1\n")
    stepper.write("web/node_modules/left-pad/index.js", "1\n")
    before = picture(stepper.project)
    stepper.step("mv web site")
    assert not undo(stepper)["failed"] and picture(stepper.project) == before


@pytest.mark.parametrize("before", ["true", "git gc -q"])
def test_refs_go_back_after_git_has_packed_them(stepper, before):
    project(stepper, a="1\n")
    stepper.sh(before)
    stepper.step("echo 2 > a; git commit -qam two; git branch topic/new")
    stepper.sh("git gc -q; git branch mine HEAD~")
    reply = undo(stepper)
    assert not reply["failed"] and "branch main moved" in reply["text"], reply["text"]
    assert (
        stepper.sh("git fsck --no-dangling; git status -s; git log --format=%s; git branch")
        == "first\n* main\n  mine\n"
    )
    assert stepper.cli("redo").returncode == 0
    assert stepper.sh("git status -s; git log --format=%s main topic/new") == "two\nfirst\n"


def test_an_undo_does_not_uncover_a_newer_packed_ref(stepper):
    project(stepper, a="1\n")
    stepper.sh("git gc -q")
    for number in "23":
        stepper.step(f"echo {number} > a; git commit -qam {number}")
    stepper.sh("git gc -q")
    assert not undo(stepper)["failed"] and not undo(stepper)["failed"]
    assert stepper.sh("git status -s; git log --format=%s") == "first\n"


def test_a_split_index(stepper):
    project(stepper, a="1\n")
    stepper.sh("git config core.splitIndex true; git update-index --split-index")
    stepper.step("echo 2 > a; git commit -qam two")
    stepper.sh("sleep 0.02; touch a; git status -s")
    assert not undo(stepper)["failed"]
    assert stepper.sh("git fsck --no-dangling; git status -s; git log --format=%s") == "first\n"


def test_a_reftable_repository(stepper):
    # CI has a newer git beside the system's.
    newer = shutil.which("git-newer", path=stepper.env["PATH"])
    if newer:
        stepper.env["PATH"] = f"{os.path.dirname(os.path.realpath(newer))}:{stepper.env['PATH']}"
    if "ref-format" not in stepper.command("git", "init", "-h").stdout:
        unavailable("git 2.45 or later")
    stepper.sh("git init -q -b main --ref-format=reftable; echo 1 > a; git add a; git commit -qm first")
    stepper.sh("for n in $(seq 30); do git branch b$n; done")
    stepper.step("echo 2 > a; git commit -qam two; git branch -qD b7")
    assert "branch b7 deleted" in log_of(stepper)
    stepper.sh("git gc -q; git branch mine b1")
    reply = undo(stepper)
    assert not reply["failed"] and "branch b7 created" in reply["text"]
    assert stepper.sh("git fsck --no-dangling; git status -s; git log --format=%s; git branch | wc -l") == "first\n32\n"


# Rule 5: the user's writes aren't the job's


def test_a_save_between_two_of_a_jobs_writes_is_left_and_named(each_backend):
    box = each_backend
    project(box, a="1\n")
    with during_a_job(box, "echo job >> a", "echo again >> a") as result:
        box.sh("echo mine >> a")
    assert "someone else" in " ".join(result["notes"])
    reply = undo(box)
    assert reply["failed"] and ": a" in reply["text"] and "mine" in (box.project / "a").read_text()


def test_a_save_that_the_job_overwrites_is_named_even_if_the_file_ends_as_it_began(each_backend):
    box = each_backend
    project(box, a="1\n")
    with during_a_job(box, "rm a; touch b", "git checkout -q a; rm b") as result:
        box.sh("echo mine > a; echo mine > b")
    assert "someone else saved during it (a, b)" in " ".join(result["notes"])


def test_a_file_that_the_job_only_opened_keeps_the_users_writes(each_backend):
    box = each_backend
    project(box, a="1\n")
    with during_a_job(box, "exec 3<> a; touch made"):
        box.sh("echo mine >> a")
    undo(box)
    assert (box.project / "a").read_text() == "1\nmine\n" and not (box.project / "made").exists()


# Rule 6: what can be rebuilt gives way first


def test_a_database_is_kept_before_packages(stepper):
    stepper.configure({"limits.undoBytes": 500_000})
    project(stepper, _gitignore=IGNORED + "zz.db\n")
    for number in range(60):
        stepper.write(f"node_modules/{number}", os.urandom(10_000))
    stepper.write("zz.db", content := os.urandom(300_000))
    stepper.step("git clean -fdxq")
    assert not undo(stepper)["failed"] and (stepper.project / "zz.db").read_bytes() == content


def test_one_project_does_not_evict_anothers_recent_history(box):
    box.configure({"limits.runBytes": 3_000_000})
    (other := box.root / "other").mkdir()
    box.write(other / "notes", "mine\n")
    run(box, "echo > notes", cwd=other)
    box.write("dev.db", os.urandom(1_000_000))
    for _ in range(8):
        run(box, "echo row >> dev.db")
    box.cli("daemon", "restart")
    time.sleep(1)
    assert not undo(box, cwd=other)["failed"] and (other / "notes").read_text() == "mine\n"


def test_the_history_follows_a_renamed_project(stepper):
    project(stepper, a="1\n")
    stepper.step("rm a")
    (elsewhere := stepper.root / "elsewhere").mkdir()
    stepper.project = stepper.project.rename(stepper.root / "renamed")
    stepper.cli("purge", "--caches", cwd=elsewhere)
    stepper.step("echo 2 > b")
    assert not undo(stepper, "--through", "run:1")["failed"] and stepper.sh("git status -s") == ""


@pytest.mark.parametrize("way", ["record", "compare"])
def test_a_rename_under_a_job_hides_none_of_its_writes(box, way):
    box.configure({"sandbox.changes": way})
    project(box, a="1\n", b="1\n")
    with during_a_job(box, "rm a", "rm b") as result:
        box.project = box.project.rename(box.root / "renamed")
    assert "deleted, so" not in result["text"]
    assert (box.project / "b").exists() or "b" in {change["path"] for change in result["changes"]}, result
    undo(box)
    assert box.sh("git status -s") == ""


def test_a_rename_under_an_own_step(agent):
    box = agent.box
    project(box, a="1\n", b="1\n")
    with agent.calling("Bash", command="rm a b"):
        box.sh("rm a")
        box.project = agent.cwd = box.project.rename(box.root / "renamed")
        agent.fields["cwd"] = str(box.project)
        box.sh("rm b")
    assert not undo(box)["failed"] and box.sh("git status -s") == ""


# All of them, at random


def test_a_short_run_of_the_model():
    command = [sys.executable, "-m", "history.model", "250"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
