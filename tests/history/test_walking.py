"""Undo, redo, diff and the log are the same for every kind of step."""

import os
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.history.merge import without_change
from history.trees import kinds, picture, project, run, undo

LINES = "".join(f"{number}\n" for number in range(1, 21))
# The built-in rules refuse a job that names `.git` outright.
REMOVE_GIT = "x=$(basename a/.git); rm -rf $x || true"


def dirty_project(box):
    project(box, _gitignore=".env\n*.db\nnode_modules/\n", src__a=LINES, docs__b="b\n")
    box.sh("echo 2 > two; git add two; git commit -qm two; echo dirty >> src/a; echo n > notes; echo K=1 > .env")
    with closing(sqlite3.connect(box.project / "dev.db")) as db:
        db.executescript("create table t(x); insert into t values (1)")


def state(box):
    return picture(box.project), box.sh("git fsck; git log --format=%H; git ls-files --stage; git status -s")


@pytest.mark.parametrize("last", ["true", "git reset -q --hard HEAD~", REMOVE_GIT])
@pytest.mark.slow
def test_a_turn_is_undone_to_the_byte_and_redone(stepper, last):
    box = stepper
    dirty_project(box)
    box.step("echo earlier > docs/b")
    before = state(box)
    box.prompt()
    for script in ("sed -i s/^3$/three/ src/a; echo new > new", "git clean -fdxq", "rm -r docs", last):
        box.step(script)
    damaged = picture(box.project)
    preview = undo(box, "--turn", "--dry-run")
    assert "would undo" in preview["text"] and "restored  .env" in preview["text"] and picture(box.project) == damaged
    for _ in range(2):
        result = undo(box, "--turn")
        assert not result["failed"] and state(box) == before, result["text"]
        assert ("can't tell who wrote" in result["text"]) == (box.way != "recorded")
        assert box.cli("redo").returncode == 0 and picture(box.project) == damaged
        assert (box.project / ".git/HEAD").exists() == (last != REMOVE_GIT)


def test_each_undo_goes_one_step_back_and_redo_goes_forward(stepper):
    box = stepper
    project(box, a="0\n")
    for number in (1, 2, 3):
        box.step(f"echo {number} > a")
        box.step("git add a; mkdir -p __pycache__ build; date +%N | tee build/out > __pycache__/a.pyc")
    walked = [(box.cli(command).returncode, box.sh("cat a")) for command in ["undo"] * 4 + ["redo"] * 4 + ["undo"]]
    assert [code for code, _ in walked] == [0, 0, 0, 1, 0, 0, 0, 1, 0]
    assert "".join(text for _, text in walked).split() == list("210012332")


def test_a_step_that_later_ones_built_on_names_them(stepper):
    box = stepper
    project(box, a="0\n", b="0\n")
    for script in ("echo 1 | tee a b", "echo 2 > a", "touch c"):
        box.step(script)
    blocked = undo(box, "run:1")
    assert blocked["failed"] and "as run:2 changed" in blocked["text"] and "--through run:1" in blocked["text"]
    assert box.sh("cat a b") == "2\n1\n"
    assert undo(box, "--through", "run:1")["steps"] == ["run:3", "run:2", "run:1"] and box.sh("git status -s") == ""


def test_the_users_edits_between_steps_stay(stepper):
    box = stepper
    project(box, a=LINES, b=LINES, c="c\n")
    box.prompt()
    box.step("sed -i s/^3$/three/ a b")
    box.sh("sed -i s/^4$/mine/ a; sed -i s/^three$/mine/ b; echo mine > c; echo mine > d")
    box.step("sed -i s/^15$/fifteen/ a b")
    result = undo(box, "--turn")
    assert result["failed"] and "left 1, changed since (`force` overrides): b" in result["text"]
    assert box.sh("cat a") == LINES.replace("\n4\n", "\nmine\n") and box.sh("cat c d") == "mine\nmine\n"
    assert box.sh("cat b") == LINES.replace("\n3\n", "\nmine\n")
    assert not undo(box, "--force")["failed"] and box.sh("cat b") == LINES


def test_a_walk_goes_on_past_a_file_that_stays(stepper):
    box = stepper
    project(box, a="0\n", b="0\n")
    box.step("echo 1 > a")
    box.step("echo 1 > b")
    box.sh("echo mine > b")
    assert undo(box)["failed"] and undo(box)["steps"] == ["run:1"] and box.sh("cat a b") == "0\nmine\n"


def test_globs_choose_files(stepper):
    box = stepper
    project(box, **{"a.py": "0", "src__b.py": "0", "src__c.js": "0", "[id].js": "0"})
    box.step('for file in *.* src/*; do echo 1 > "$file"; done')
    box.step("touch later")
    assert kinds(undo(box, "**/*.py")) == {"a.py": "modified", "src/b.py": "modified"}
    assert kinds(undo(box, "run:1", "[id].js")) == {"[id].js": "modified"}
    assert "didn't change *.rs" in undo(box, "run:1", "*.rs")["error"]["message"]
    assert kinds(undo(box)) == {"later": "deleted"} and kinds(undo(box)) == {"src/c.js": "modified"}


def test_a_diff_outlives_later_changes_and_leaves_out_the_users(stepper):
    box = stepper
    project(box, a=LINES)
    box.prompt()
    box.step("sed -i s/^3$/three/ a; echo KEY=tamarind > .env; printf '\\033[2Jnew\\n' > new")
    box.sh("sed -i s/^10$/mine/ a")
    box.step("sed -i s/^three$/drei/ a")
    first, turn = box.cli("diff", "run:1").stdout, box.cli("diff", "--turn").stdout
    assert "-3\n+three\n" in first and "+new" in first and "drei" not in first and "+drei" in box.cli("diff").stdout
    assert "+drei" in turn and "+mine" not in turn and "tamarind" not in turn and "\033" not in turn
    assert "+three" in box.cli("read", "run:1", "--stream", "changes").stdout


def test_a_long_diff_is_shortened_and_can_be_read_on(box):
    project(box, **{f"file{number}": LINES * 5 for number in range(60)})
    run(box, "sed -i 's/^7$/seven/' file*")
    wire = box.bridge()
    text = wire.tool("ctx_read", id="run:1", stream="changes", budget=4000)
    assert len(text.encode()) <= 4000 and "60 files" in text and "+seven" in text
    assert text.splitlines()[-1].startswith('more: ctx_read(id="run:1", stream="changes", lines=')
    assert 'stream="changes"' in wire.tool("ctx_read", id="run:1", stream="changes", lines="1-").splitlines()[-1]


def test_the_whole_script_is_kept_without_secrets(box):
    script = "".join(f"value_{number} = {number}\n" for number in range(21)) + "print('s3cr3t-token') # os.remove"
    run(box, script, language="python", env={"MY_TOKEN": "s3cr3t-token"})
    text = box.cli("read", "run:1", "--stream", "script").stdout
    assert "22  print('[masked]') # os.remove" in text and "value_20 = 20" in box.cli("log").stdout


@pytest.mark.slow
def test_a_file_is_not_removed_while_its_original_cannot_come_back(stepper):
    box = stepper
    project(box)
    box.write("data", os.urandom(9 << 20))
    box.write("node_modules/only", "copy")
    before = picture(box.project)
    box.step("gzip data")
    assert not undo(box)["failed"] and picture(box.project) == before
    box.step("mv node_modules/only .")
    undo(box)
    assert box.sh("cat only node_modules/only || true") == "copy"
    box.cli("purge", "--runs")
    box.configure({"limits.undoBytes": 2 << 20})
    said = box.step("gzip data")
    result = undo(box)
    if (box.project / "data").exists():
        assert not result["failed"] and box.way == "recorded"
    else:
        assert "(data)" in said and "all that is left of data" in result["text"] and (box.project / "data.gz").exists()


def test_a_cache_gets_no_line_without_a_gitignore(stepper):
    stepper.write("module.py")
    stepper.sh("git init -q")
    assert "changed" not in stepper.step("env -u PYTHONDONTWRITEBYTECODE python3 -c 'import module'; ls __pycache__")
    assert "nothing to undo" in undo(stepper)["error"]["message"]


def test_a_rename_that_changes_only_case(stepper):
    project(stepper, **{"src__button.tsx": "b"})
    before = picture(stepper.project)
    stepper.step("mv src/button.tsx src/Button.tsx; mv src Src")
    assert not undo(stepper)["failed"] and picture(stepper.project) == before


def test_bad_requests_name_their_cause(box):
    project(box, a="0")
    run(box, "echo 1 > a")
    for arguments, cause in (
        (("undo", "run:1", "--turn"), "only one of"),
        (("undo", "--turn"), "No editor has reported a prompt"),
        (("undo", "--through", "x"), "not a run's id"),
        (("redo",), "nothing to redo"),
        (("diff", "run:9"), "has no run:9"),
        (("log", "--since", "soon"), "Write 30m, 2h"),
    ):
        done = box.cli(*arguments)
        assert done.returncode == 1 and cause in done.stderr
    assert box.sh("cat a") == "1\n"


EDITS = st.dictionaries(st.integers(0, 19), st.sampled_from(["delete", "replace", "extend"]), max_size=6)


def edited(*edits):
    chosen = {number: how for each in edits for number, how in each.items()}
    forms = {"delete": "", "replace": "new {0}\n", "extend": "first {0}\nsecond {0}\n", None: "{0}\n"}
    return "".join(forms[chosen.get(number)].format(number) for number in range(20)).encode()


@given(EDITS, EDITS)
def test_a_merge_keeps_the_users_lines_or_declines(step, user):
    user = {number: how for number, how in user.items() if number not in step}
    merged = without_change(edited(), edited(step), edited(step, user))
    is_apart = all(abs(one - other) > 1 for one in step for other in user)
    assert merged == edited(user) or (merged is None and not is_apart)


def test_a_merge_declines_overlaps_and_binary_files():
    assert without_change(b"a\nb\n", b"a\nB\n", b"a\nmine\n") is None
    assert without_change(b"a\n\0\nb\n", b"A\n\0\nb\n", b"A\n\0\nmine\n") is None
    assert without_change(b"a\r\nb\r\n", b"A\r\nb\r\n", b"A\r\nmine") == b"a\r\nmine"
