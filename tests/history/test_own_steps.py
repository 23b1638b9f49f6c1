"""What an editor's own tools change becomes steps, through its hook."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from harness import wait_until
from history.agent import Agent
from history.trees import kinds, picture, project, run, undo


def log(box, *flags, **options):
    return box.cli("log", *flags, **options).stdout


def stored(box):
    found = []
    for path in box.data.glob("projects/*/history/content/*/*"):
        with suppress(FileNotFoundError):  # Housekeeping may be trimming the store.
            found.append(path.read_bytes())
    return found


def test_a_deleted_file_comes_back_even_without_git(agent):
    box = agent.box
    box.write("sub/notes.txt", "mine")
    assert "deleted 1 file (sub/notes.txt)" in agent.shell("rm sub/notes.txt") and "run:1" in agent.told
    assert box.cli("undo", cwd=box.project / "sub").returncode == 0 and box.sh("cat sub/notes.txt") == "mine"


def test_the_model_is_told_only_of_what_git_cannot_bring_back(agent):
    box = agent.box
    project(box, a="1\n2\n3\n", b="b\n", c="c\n")
    box.sh("echo K=1 > .env; seq 9 > notes; echo line > build.log; echo '*.log' >> .git/info/exclude; git branch side")
    assert agent.write("notes", box.sh("seq 2 9"), tool="Edit") == ""
    for quiet in (
        "rm b; echo new > c; touch d",
        "echo more >> build.log; echo more >> .env",
        "mv notes moved",
        "sed -i s/1/one/ a; git commit -qam next",
        "sed -i s/2/two/ a",
        "sed -i s/3/three/ a",
        "git stash -q",
        "git stash pop -q",
        "git branch -m side other",
    ):
        assert agent.shell(quiet) == "", quiet
    assert "overwrote 1 file (a)" in agent.shell("git checkout -q a")
    box.write("staged", "work")
    box.sh("git add staged")
    assert "deleted 1 file (staged)" in agent.shell("git reset -q --hard")
    box.write(".env", "K=2\n")
    assert "overwrote 1 file (.env)" in agent.write(".env", "K=\n")
    assert "deleted 2 files (moved, .env)" in agent.shell("rm moved .env") and agent.told.count("\n") == 0
    assert "deleted branch other" in agent.shell("git branch -qD other")


def test_an_edit_owns_only_its_file(agent):
    box = agent.box
    project(box, a="0")
    with agent.calling("Write", file_path=str(box.project / "new/deep/file")):
        box.sh("mkdir -p new/deep; echo 1 > new/deep/file; echo mine > a")
    result = undo(box)
    assert result["exact"] and kinds(result) == {"new/deep/file": "deleted"} and box.sh("ls; cat a") == "a\nmine\n"


def test_another_servers_tool_is_a_step(agent):
    project(agent.box, a="0")
    with agent.calling("mcp__files__remove", name="a"):
        agent.box.sh("rm a")
    assert "mcp__files__remove" in undo(agent.box)["text"] and agent.box.sh("git status -s") == ""


def test_a_failed_command_has_one_id_for_its_output_and_its_changes(agent):
    project(agent.box, a="0")
    call = agent.begin("Bash", command="rm a; false")
    agent.box.sh("rm a")
    agent.event("PostToolUseFailure", **call, error="Exit code 1\nit broke")
    assert "it broke" in agent.box.cli("read", "run:1").stdout and undo(agent.box)["steps"] == ["run:1"]


def test_a_save_during_the_permission_prompt_is_the_users(agent):
    box = agent.box
    project(box, a="0\n", b="0\n")
    call = agent.begin("Bash", command="git checkout .")
    box.sh("echo mine > a; echo mine > notes")
    time.sleep(1.5)
    started = time.monotonic()
    box.sh("git checkout -q .; rm b")
    agent.end(call, duration_ms=int((time.monotonic() - started) * 1000))
    assert kinds(undo(box)) == {"a": "modified", "b": "added"} and box.sh("cat a notes") == "mine\nmine\n"


def test_undo_asks_on_a_terminal_when_it_cannot_tell_who_wrote(agent):
    box = agent.box
    project(box, a="0", b="0")
    agent.shell("rm a")
    agent.write("b", "1")
    succeeded, printed = box.at_a_terminal("n", "undo")
    assert succeeded and "[y/N]" not in printed
    succeeded, printed = box.at_a_terminal("n", "undo")
    assert not succeeded and "restored  a" in printed and "can't tell who" in printed and box.sh("ls") == "b\n"
    assert box.at_a_terminal("y", "undo")[0] and box.sh("git status -s") == ""


def test_overlapping_calls_each_get_what_they_name(agent):
    box = agent.box
    project(box, a="0", b="0", c="0")
    first, second = agent.begin("Bash", command="rm a"), agent.begin("Bash", command="rm b")
    box.sh("rm a b")
    agent.end(second), agent.end(first)
    assert "rm a\n                   → changed: 1 deleted (a); another call ran at the same time" in log(box)
    assert sorted(kinds(undo(box)) | kinds(undo(box))) == ["a", "b"]


def test_overlapping_changes_to_one_file_are_undone_in_order(agent):
    box, other = agent.box, Agent(agent.box, agent_id="helper")
    project(box, a="0\n")
    long = other.begin("Bash", command="./codemod")
    box.sh("echo 1 > a")
    agent.write("a", "2\n")
    box.sh("echo 3 > a")
    other.end(long)
    assert [(undo(box)["failed"], box.sh("cat a")) for _ in range(3)] == [(False, f"{n}\n") for n in (2, 1, 0)]


def test_an_interrupted_call_is_a_step_and_a_denied_one_takes_no_save(agent):
    box = agent.box
    project(box, a="0", b="0", c="0", d="0")
    agent.prompt()
    agent.begin("Bash", command="./clean")
    box.sh("rm a")
    assert "its end wasn't reported" in log(box) and kinds(undo(box)) == {"a": "added"}
    agent.begin("Bash", command="./denied")
    box.sh("echo mine > b")
    agent.shell("rm c")
    box.sh("echo mine > d")
    agent.shell("touch e")
    assert kinds(undo(box, "--turn")) == {"c": "added", "e": "deleted"} and box.sh("cat b d") == "mine\nmine\n"


def test_what_changes_beside_a_background_command_is_undone_only_by_name(agent):
    box = agent.box
    project(box, a="0", b="0")
    agent.prompt()
    agent.end(agent.begin("Bash", command="./slow", run_in_background=True), tool_response={"backgroundTaskId": "x"})
    box.sh("rm a")
    agent.shell("rm b")
    result = undo(box, "--turn")
    assert kinds(result) == {"b": "added"} and "passed over run:2" in result["text"]
    assert "while it ran in the background" in log(box) and kinds(undo(box, "run:2")) == {"a": "added"}


def test_ctxboxs_own_writes_from_the_editors_shell_count_once(agent):
    box = agent.box
    project(box, a="0", b="0")
    agent.shell("rm b")
    agent.shell("ctxbox run shell 'rm a' 2>&1")
    assert agent.shell("ctxbox undo") == "" and box.sh("ls") == "a\n"
    assert undo(box)["steps"] == ["run:1"] and "nothing to undo" in undo(box)["error"]["message"]


@pytest.mark.parametrize("place", ["../tree", ".claude/worktrees/tree"])
def test_each_worktree_has_its_own_steps(agent, place):
    box = agent.box
    project(box, a="0", b="0")
    box.sh(f"git worktree add -q -b side {place}")
    tree = (box.project / place).resolve()
    helper = Agent(box, cwd=tree, env={"CLAUDE_PROJECT_DIR": str(box.project)}, agent_id="helper")
    agent.prompt()
    with agent.calling("Bash", command="rm a"):
        helper.shell("echo 1 > b; git commit -qam side")
        box.sh("rm a")
    result = undo(box, "--turn")
    assert kinds(result) == {"a": "added"} and box.sh("git log --format=%s side") == "side\nfirst\n", result["text"]
    assert not undo(box, "--turn", cwd=tree)["failed"] and box.sh("git log --format=%s; cat b", cwd=tree) == "first\n0"


def test_an_editor_opened_in_a_subfolder_has_the_checkouts_history(agent):
    box = agent.box
    project(box, app__a="0", lib__b="0")
    box.sh("echo dirty > lib/b")
    inside = Agent(box, cwd=box.project / "app", env={"CLAUDE_PROJECT_DIR": str(box.project / "app")})
    assert "`ctxbox undo run:1`" in inside.shell("git reset -q --hard")
    assert not undo(box, cwd=inside.cwd)["failed"] and box.sh("cat lib/b") == "dirty\n"


def test_a_turn_leaves_out_the_users_other_conversation(agent):
    box, other = agent.box, Agent(agent.box, session="other")
    project(box, a="0", b="0")
    other.prompt()
    agent.prompt()
    other.shell("rm a")
    agent.shell("rm b")
    assert kinds(undo(box, "--turn")) == {"b": "added"}
    agent.shell("rm b")
    agent.prompt()
    assert "--through run:4" in undo(box, "--turn")["error"]["message"]


def test_hooks_without_a_prompt_event_go_by_the_turns_id(agent):
    box = agent.box
    project(box, a="0", b="0")
    box.cli("install", "claude-code")
    settings = json.loads((file := box.home / ".claude/settings.json").read_text())
    del settings["hooks"]["UserPromptSubmit"]
    file.write_text(json.dumps(settings))
    assert "run `ctxbox install claude-code`" in box.call("doctor", {"runtimes": False})["text"]
    Agent(box, prompt_id="1").shell("rm a")
    Agent(box, prompt_id="2").shell("rm b")
    box.cli("daemon", "stop")
    Agent(box, prompt_id="2").shell("touch c")
    assert kinds(undo(box, "--turn")) == {"b": "added", "c": "deleted"}


def test_a_step_outlives_a_kill_of_the_daemon(agent):
    box = agent.box
    project(box, a="0", b="0")
    agent.shell("true")
    box.cli("daemon", "stop")
    box.sh("echo mine > b")
    with agent.calling("Bash", command="rm a"):
        os.kill(box.pid, signal.SIGKILL)
        box.sh("rm a")
    assert kinds(undo(box)) == {"a": "added"} and box.sh("cat b") == "mine\n"


def test_a_hidden_file_is_restored_and_never_shown(agent):
    box = agent.box
    project(box)
    box.write("vault.key", "tamarind")
    box.configure({"policy.deny": ["Read(*.key)"]})
    said = agent.shell("git clean -fdq") + log(box) + box.cli("diff").stdout + box.bridge().tool("ctx_undo")
    assert "hidden file" in said and "vault" not in said and "tamarind" not in said
    assert box.sh("cat vault.key") == "tamarind"


def test_what_can_be_rebuilt_is_skipped_unless_git_tracks_it(agent):
    box = agent.box
    project(box, _gitignore="/target/\n", vendor__node_modules__x="tracked", src__target__y="source")
    for name in ("node_modules/a", "target/b", "env/pyvenv.cfg", "odd/CACHEDIR.TAG"):
        box.write(name, "rebuildable")
    agent.shell("rm -r vendor src; git clean -fdxq")
    assert b"rebuildable" not in stored(box)
    result = undo(box)
    assert "can make it again: env, node_modules, odd, target" in result["text"] and box.sh("git status -s") == ""


def test_odd_files_come_back(agent):
    box = agent.box
    project(box)
    box.sh("""mkdir -p empty ro/sub; echo 1 > ro/f; chmod 555 ro; ln -s nowhere link; mkfifo pipe; echo x > "$(printf 'a\\377\\nb')"
echo 1 > one; ln one two; echo x > file; mkdir folder; echo x > folder/x""")
    before = picture(box.project)
    agent.shell("chmod 755 ro; rm -r empty ro link pipe a* file folder; echo 2 >> one; mkdir file; touch file/x folder")
    result = undo(box)
    assert not result["failed"] and picture(box.project) == before, result["text"]
    assert box.sh("stat -c %h one") == "2\n"


@pytest.mark.slow
def test_a_watcher_that_overflows_loses_nothing(agent):
    box = agent.box
    project(box, deep__a="0")
    queue = Path("/proc/sys/fs/inotify/max_queued_events")
    with agent.calling("Bash", command="./flood"):
        os.kill(pid := box.pid, signal.SIGSTOP)
        for number in range(int(queue.read_text()) if queue.exists() else 20_000):
            box.write(f"flood{number % 2}").unlink()
        box.sh("rm deep/a")
        os.kill(pid, signal.SIGCONT)
    assert kinds(undo(box)) == {"deep/a": "added"}


@pytest.mark.slow
def test_a_step_before_the_first_checkpoint_is_not_held_up_and_is_marked(agent):
    box = agent.box
    project(box, a="0")
    for number in range(3):
        with open(box.project / f"large{number}", "wb") as file:
            file.truncate((500 << 20) + number)
    with agent.calling("Bash", command="rm large*"):
        box.sh("rm large* a")
    assert "can't be undone" in log(box)
    assert "the first checkpoint hadn't reached it" in undo(box)["text"] and box.sh("cat a") == "0"


def test_it_can_be_turned_off_and_is_off_in_home(agent):
    box = agent.box
    box.write(box.home / "a"), box.write("a")
    assert Agent(box, cwd=box.home).shell("rm a") == ""
    assert "none is kept for your home folder" in box.call("doctor", {"runtimes": False}, cwd=box.home)["text"]
    box.configure({"hooks.history": False})
    assert agent.shell("rm a") == "" and not list(box.data.glob("projects/*/history"))
    box.configure({"hooks.history": True, "hooks.routing": "off"})
    box.write("a")
    agent.shell("rm a")
    assert kinds(undo(box)) == {"a": "added"}


@pytest.mark.slow
def test_the_store_keeps_to_its_limit_and_purge_clears_it(agent):
    box = agent.box
    box.configure({"limits.undoBytes": 200_000})
    project(box, notes="tamarind")
    box.write("video", os.urandom(2 << 20))
    for _ in range(14):
        agent.shell("head -c 190000 /dev/urandom > data")
        assert sum(map(len, stored(box))) <= 8 * 200_000
    assert "but not 1 (video): no copy was kept, as it is too large" in box.call("doctor", {"runtimes": False})["text"]
    agent.shell("rm notes # marmalade")
    assert not undo(box)["failed"] and not undo(box)["failed"]
    box.cli("purge", "--runs")
    assert stored(box) == [] and box.command("grep", "-rlE", "tamarind|marmalade", box.data).stdout == ""
    agent.shell("rm notes")
    assert kinds(undo(box)) == {"notes": "added"}


def test_a_damaged_checkpoint_is_made_again(agent):
    box = agent.box
    project(box, a="0")
    agent.shell("true")
    box.cli("daemon", "stop")
    for file in box.data.glob("projects/*/history/checkpoints/*"):
        file.write_bytes(b"junk" * 2000)
    agent.shell("rm a")
    assert kinds(undo(box)) == {"a": "added"}


def test_the_log_tells_the_days_story(agent):
    box = agent.box
    project(box, a="0")
    box.configure({"policy.deny": ["Bash(shipit *)"]})
    agent.prompt()
    agent.shell("ls")
    agent.shell("true \033[2J\nrm a")
    agent.begin("Bash", command="shipit now")
    box.at_a_terminal("y", "grant", "gh")
    undo(box)
    (box.root / "other").mkdir()
    run(box, "echo elsewhere", cwd=box.root / "other")
    text = log(box, "--since", "1h")
    parts = ["── claude-code", " ls\n", "run:1    true ?[2J\n", "rm a\n", "changed: 1 deleted (a); UNDONE by run:2"]
    parts += ["refused  shipit now", "granted  gh", "run:2    undid run:1"]
    assert [text.index(part) for part in parts] == sorted(text.index(part) for part in parts)
    assert "elsewhere" not in text and "elsewhere" in log(box, "--all") and "rm a" not in log(box, "--refused")
    assert "UNDONE" in box.bridge().tool("ctx_read", id="log")
    assert wait_until(lambda: "Nothing has run" in log(box, "--since", "1s"))
