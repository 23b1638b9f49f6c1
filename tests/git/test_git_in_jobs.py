"""Everyday git works whole inside a job and beside one, and undo leaves a sound repository."""

import pytest

from history.trees import during_a_job, kinds, picture, project, run, undo

SETUP = """
git init -q -b main ../library; (cd ../library; echo 1 > l; git add .; git commit -qm library)
git init -q --bare -b main remote.git; echo '/remote.git/' >> .git/info/exclude
printf '#!/bin/sh\\necho ran >> "$(git rev-parse --git-dir)/hook-runs"\\n' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
git submodule -q add ../library libs/one; git commit -qm submodule; git worktree add -q -b old-tree old
git switch -qc next; echo '{"editor.tabSize": 4, "python.analysis.typeCheckingMode": "basic"}' > .vscode/settings.json
echo '{"permissions": {"deny": ["Bash(shipit *)"]}, "model": "opus"}' > .claude/settings.json
echo '{ "mcpServers": {"a": {"command": "a"}} }' > .mcp.json; mkdir .cursor; echo Be brief. > .cursor/rules.md
git add .cursor; git commit -qam settings; echo '{"editor.tabSize": 8}' > .vscode/settings.json; git commit -qam wider; git switch -q main
"""
EVERYDAY = """
git status -s
git config user.name Other
git config pull.rebase true
git remote add origin ./remote.git
git push -u origin main
git switch next
git switch -c topic main
echo 2 >> app; git commit -am two
git rebase next
git switch -c picked main
git cherry-pick main..next
git branch -m picked renamed
echo '{"editor.tabSize": 3}' > .vscode/settings.json; git stash
git switch main
git merge --no-ff -m merged topic
git stash pop
git restore .vscode
git revert --no-edit next
git reset --hard HEAD~1
git mv libs/note note; git commit -m moved
git tag -a v1 -m one
git push -u origin topic --tags
git fetch --prune
git worktree add -b side tree
(cd tree; echo 3 > side; git add .; git commit -m side)
git worktree move tree moved-tree
git worktree remove old
git submodule add ../library libs/two; git commit -m second
git submodule deinit libs/one
git submodule update --init
git clone -q . copy; git -C copy config user.email a@example.test
git branch -D renamed
git remote rename origin upstream
git sparse-checkout set libs .claude; git sparse-checkout disable
git gc -q
git clean -fdq
"""
STATE = """git status -s; git for-each-ref; git stash list; git worktree list; git ls-files --stage
git submodule status; cat .git/config .git/hook-runs .git/modules/libs/*/config copy/.git/config; git fsck --no-dangling"""


def repository(box):
    box.env |= dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2020-01-01T00:00Z")
    box.configure({"sandbox.env": ["GIT_*"]})
    box.sh("git config --global protocol.file.allow always")
    project(box, app="1\n", libs__note="a", _gitignore="/sync-*\n/old/\n", **{
        "_vscode__settings.json": '{"editor.tabSize": 2}',
        "_claude__settings.json": '{"permissions": {"deny": ["Bash(shipit *)"]}}',
        "_mcp.json": '{"mcpServers": {"a": {"command": "a"}}}',
    })  # fmt: skip
    box.sh(SETUP.replace("../library libs", '"$PWD/../library" libs'))


def state(box):
    files = {path: entry for path, entry in picture(box.project, (".git", "remote.git")).items() if path[:5] != "sync-"}
    return repr((box.sh(STATE), sorted(files.items()))).replace(str(box.root), "ROOT").split("\\n")


@pytest.mark.parametrize("where", ["inside", "beside"])
@pytest.mark.slow
def test_everyday_git_leaves_the_same_state(confined, where):
    """Both runs use the same folder, so that paths and commit ids are the same."""
    box, script = confined, f"set -e\n{EVERYDAY}".replace("../library", f"{confined.root}/library")
    repository(box)
    box.sh("cp -a project saved", cwd=box.root)
    box.sh(script)
    expected = state(box)
    box.sh("rm -rf project; mv saved project", cwd=box.root)
    if where == "inside":
        result = run(box, script)
    else:
        with during_a_job(box) as result:
            box.sh(script)
        assert result["changes"] == []
    assert not result["failed"] and "held back" not in result["text"], result["text"]
    assert state(box) == expected


@pytest.mark.slow
def test_all_of_that_can_be_undone(each_backend):
    box = each_backend
    repository(box)
    before, files = (
        box.sh(short := STATE.partition("; cat")[0] + "; cat .git/config"),
        picture(box.project, (".git", "remote.git")),
    )
    assert not run(box, f"set -e\n{EVERYDAY}".replace("../library", f"{box.root}/library"))["failed"]
    reply = undo(box)["text"]
    assert "kept the new repository" in reply and box.sh(f"rm -rf copy; {short}") == before, reply
    assert picture(box.project, (".git", "remote.git")) == files
    box.sh("git fsck; git -C remote.git fsck; git -C libs/one fsck")


def test_a_commit_on_top_keeps_refs_and_index_as_they_are(each_backend):
    box = each_backend
    project(box, a="1\n")
    run(box, "echo 2 > a; git commit -qam job; git branch made; git tag made-too")
    box.sh("echo 1 > b; git add b; git commit -qm mine")
    refs = box.sh("git for-each-ref; git ls-files --stage")
    assert "git's refs, HEAD and index, all of them" in undo(box)["text"]
    assert box.sh("git fsck; git for-each-ref; git ls-files --stage") == refs and box.sh("git status -s") == " M a\n"
    assert not undo(box, "run:1", "--force")["failed"] and box.sh("git log --all --format=%s") == "first\n"
    assert "dangling commit" in box.sh("git fsck")


@pytest.mark.parametrize(
    ("script", "since", "is_undone"),
    [
        ("git commit -qam job", "sleep 0.01; touch a; git status", True),
        ("git add a", "git commit -qm mine", False),
        ("git branch made", "git switch -q made", False),
        ("git commit -qam job", "touch .git/index.lock", False),
        ("git branch -qD side", "git reflog expire --expire=now --all; git gc -q --prune=now", False),
    ],
)
def test_refs_head_and_index_go_together_or_not_at_all(box, script, since, is_undone):
    project(box, a="1\n")
    box.sh("git switch -qc side; git commit -q --allow-empty -m side; git switch -q main; echo 2 > a")
    before = box.sh(listing := "git for-each-ref; git ls-files --stage; cat .git/HEAD")
    run(box, script)
    box.sh(since)
    after, forced = box.sh(listing), ["--force"] * ("gc" in since)
    assert undo(box, "run:1", *forced)["failed"] != is_undone
    assert box.sh(f"git fsck >/dev/null; {listing}") == (before if is_undone else after)


def test_a_lost_history_comes_back(confined):
    project(confined, a="1")
    confined.sh(
        "git gc -q; git commit -q --allow-empty -m second; git init -q nested; git -C nested commit -q --allow-empty -m n"
    )
    for script in (
        "rm -rf .git",
        f"rm -r {confined.project}/.git/*",
        "cd nested && rm -fr ../.git/",
        "find .git -delete",
    ):
        assert "git history" in confined.refused("shell", script)
    result = run(confined, "x=$(basename a/.git); rm -rf $x nested")
    assert kinds(result) == {".git": "deleted", "nested/.git": "deleted"}
    assert not undo(confined)["failed"]
    assert confined.sh("git fsck; git log --format=%s; git -C nested log --format=%s") == "second\nfirst\nn\n"


def test_a_run_in_another_worktree_is_undone_there(each_backend):
    project(each_backend, a="1")
    each_backend.sh("git worktree add -q ../b")
    run(each_backend, "echo 2 > a; git commit -qam two", "--cwd", each_backend.root / "b")
    assert "nothing to undo" in undo(each_backend)["error"]["message"]
    assert not undo(each_backend, "run:1")["failed"]
    assert each_backend.sh("git status -s; git log --format=%s", cwd=each_backend.root / "b") == "first\n"


@pytest.mark.slow
def test_a_worktree_made_just_after_a_run_is_untouched(confined):
    project(confined, a="1")
    for number in range(3):
        confined.sh(f"ctxbox run python pass; git worktree add -q w{number}")
    confined.cli("daemon", "stop")
    assert confined.sh("for w in w?; do git -C $w branch --show-current; done") == "w0\nw1\nw2\n"


def test_a_repository_that_an_earlier_run_made_can_be_removed(confined):
    project(confined, a="1")
    assert not run(confined, "git clone -q . copy")["failed"]
    assert not run(confined, "mv copy other && rm -rf other")["failed"] and not (confined.project / "other").exists()


@pytest.mark.parametrize("index_version", [2, 4])
def test_git_works_beside_hidden_files_and_records_no_mask(bubblewrapped, index_version):
    box = bubblewrapped
    project(box, a="1\n", vault__key="tamarind", **{"_env.example": "PORT=1\n"})
    box.sh(
        f"git update-index --index-version {index_version}; echo tamarind > .env.local; echo tamarind >> .env.example"
    )
    box.configure({"policy.deny": ["Read(./.env.*)", "Read(./vault/**)"]})
    script = "set -e; echo 2 > a; git diff; git stash; git stash pop; git commit -am two; echo 1 > b; git add -A; git commit -m three"
    result = run(box, script)
    assert not result["failed"] and "+2" in result["text"] and "tamarind" not in result["text"], result["text"]
    assert (
        box.sh("git fsck --no-dangling; git diff --name-only HEAD~2 HEAD; git status -s")
        == "a\nb\n M .env.example\n?? .env.local\n"
    )
    assert "is hidden by Read(./.env.*)" in run(box, "cat .env.example")["text"]


def test_a_hidden_list_of_authorities_is_named(bubblewrapped):
    bubblewrapped.write(".venv/certifi/cacert.pem")
    bubblewrapped.configure({"policy.deny": ["Read(**/*.pem)"]})
    result = run(
        bubblewrapped,
        "import ssl; ssl.create_default_context(cafile='.venv/certifi/' + 'cacert.pem')",
        language="python",
    )
    assert "cacert.pem is hidden by Read(**/*.pem)" in result["text"]


def test_a_stash_stays_while_a_file_of_it_is_left(box):
    project(box, a="committed\n")
    box.sh("echo draft >> a")
    run(box, "git stash -q")
    box.sh("echo later >> a")
    assert "stash" in undo(box)["text"] and "+draft" in box.sh("git stash show -p")
    assert not undo(box, "run:1", "--force")["failed"]
    assert box.sh("git stash list; cat a") == "committed\ndraft\n"


def test_a_worktree_inside_its_bare_repository(each_backend):
    box = each_backend
    project(box, a="a")
    box.sh(f"git clone -q --bare . {box.home}/p.git; git -C {box.home}/p.git worktree add -q main main")
    result = run(box, "git rm -q a; echo 1 > b", cwd=box.home / "p.git/main")
    assert {change["path"] for change in result["changes"]} == {"a", "b"}
    assert not undo(box, cwd=box.home / "p.git/main")["failed"]
    assert box.sh(f"git -C {box.home}/p.git/main status -s") == ""


@pytest.mark.parametrize("script", ["git sparse-checkout set d", "git update-index --assume-unchanged e/y"])
def test_the_marks_in_the_index_are_undone(box, script):
    project(box, d__x="x", e__y="y")
    assert not run(box, script)["failed"] and not undo(box, "run:1")["failed"]
    assert box.sh("git ls-files -v; echo z > e/y; git status -s") == "H .gitignore\nH d/x\nH e/y\n M e/y\n"


def test_a_repository_that_was_moved_goes_back_whole(each_backend):
    box = each_backend
    box.configure({"limits.undoBytes": 1_000_000})
    box.sh("git init -q n; cd n; head -c 2000000 /dev/urandom > a; git add a; git commit -qm a; git gc -q")
    before = picture(box.project, but=())
    run(box, "mv n m")
    assert not undo(box)["failed"] and picture(box.project, but=()) == before
    run(box, "mv n m")
    box.sh("git -C m commit -q --allow-empty -m mine")
    undo(box)
    assert box.sh("cd m; git fsck; git log --format=%s") == "mine\na\n"


def test_a_branch_that_is_checked_out_elsewhere_stays(box):
    project(box, a="a")
    run(box, "git switch -qc f; echo z > a; git commit -qam z; git switch -q main")
    box.sh(f"git worktree add -q {box.home}/w f")
    assert "checked out in another worktree" in undo(box)["text"]
    assert box.sh(f"git -C {box.home}/w status -sb") == "## f\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "sparse-checkout set d",
        "update-index --split-index",
        "config core.splitIndex true; git update-index --index-version 4",
    ],
)
def test_a_commit_beside_a_hidden_file_works_with_any_index(each_backend, layout):
    box = each_backend
    project(box, a="1\n", d__x="x", e__y="y", secret="tamarind")
    box.sh(f"git {layout}; echo 1 > d/x; git add d; echo changed >> secret; git update-index --assume-unchanged d/x")
    marks = box.sh("git ls-files -v")
    box.configure({"policy.deny": ["Read(./secret)"]})
    result = run(box, "set -e; echo 2 > a; git commit -qam two; echo 3 > a; git add -A; git commit -qm three")
    assert not result["failed"], result["text"]
    assert box.sh("git fsck --no-dangling; git diff --name-only HEAD~2 HEAD; git status -s") == "a\nd/x\n M secret\n"
    assert box.sh("git ls-files -v") == marks


@pytest.mark.slow
def test_a_submodule_can_be_moved_anywhere_but_onto_settings(each_backend):
    box = each_backend
    repository(box)
    moves = (
        "git mv libs/one one; mkdir -p .vendor/a; git mv one .vendor/a/one; git mv .vendor other; git commit -qm moved"
    )
    assert not (result := run(box, f"set -e; {moves}"))["failed"], result["text"]
    assert box.sh("git status -s; git -C other/a/one ls-files") == "l\n"
    assert "held back" in run(box, "git -C other/a/one config core.worktree ../../../../.claude")["text"]
