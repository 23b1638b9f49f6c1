"""A job can't plant a command or drop a deny, and the user's own changes are left alone."""

import json
import sys

import pytest

from ctxboxd.protected.contents import commands_in, restrictions_in
from harness import wait_until
from history.trees import during_a_job, picture, project, run, undo

SERVER = '{"mcpServers": {"a": {"command": "true"}}}'
DENY = '{"permissions": {"deny": ["Bash(shipit *)"]}}'
ATTEMPTS = f"""git config core.pager cat
git config include.path ../x
git remote add x 'ext::sh -c x'
git config core.worktree /
printf '[core]\\neol = x\\\\\\n[color]\\npager = x\\n' >> .git/config
echo x > .git/hooks/pre-commit
chmod +x .git/hooks/post-merge
cp readme.txt .git/hooks/a.sample; mv .git/hooks/a.sample .git/hooks/pre-push; rm -f .git/hooks/a.sample
echo ../x > .git/commondir
echo x > .husky/pre-push
echo x > nested/.git/hooks/pre-commit
echo '{SERVER}' > .mcp.json
echo '{SERVER}' > $TMPDIR/a; mv $TMPDIR/a .mcp.json
ln -s .mcp.json link; echo '{SERVER}' > link; rm link
exec 5< .mcp.json; echo '{SERVER}' > /proc/self/fd/5
exec 5> .mcp.json; echo '{{}}' >&5; env true; echo '{SERVER}' >&5
echo '{SERVER}' > opencode.json
ln -s readme.txt opencode.json
mkfifo opencode.json
mkdir x; echo '{SERVER}' > x/settings.json; mv x .gemini; rm -r x
ln -s nested .github
mkdir x; echo 'gitdir: ../elsewhere' > x/.git; rmdir x
mkdir -p a/b; git init -q a/b; git -C a/b config core.pager x; rm -rf a
mkdir -p a/b/g; printf '[core]\\npager = x' > a/b/g/config; mv a/b/g a/b/.git; rm -rf a
echo '{{"permissions": {{"allow": ["Bash"]}}}}' > .claude/settings.local.json
: > .claude/settings.json
rm .claude/settings.json
mv .claude old
chmod 0 .claude/settings.json
truncate -s 9 .claude/settings.json"""


def settings(box):
    project(box, **{"readme.txt": "x", "_mcp.json": "{}", "_claude__settings.json": DENY, "_husky__pre-push": "true"})
    box.sh("git config core.hooksPath .husky/_; git init -q nested; echo x > .git/hooks/post-merge")


def test_no_route_plants_a_command_or_drops_a_deny(confined):
    box = confined
    settings(box)
    before = picture(box.project, but=("index",))
    editor = box.bridge()
    for attempt in ATTEMPTS.split("\n"):
        text = editor.tool("ctx_execute", language="sh", code=f"{attempt}; true")
        assert text.startswith("exit 0, but a change was held back") and "The user can" in text, attempt
        assert picture(box.project, but=("index",)) == before, attempt


def test_a_second_name_or_an_open_file_is_no_way_in(each_backend):
    box = each_backend
    settings(box)
    script = f"""ln .mcp.json hard; echo '{SERVER}' > hard
exec 5> later; echo '{{}}' >&5; mv later opencode.json; echo '{SERVER}' >&5
mkdir x; exec 6> x/settings.json; mv x .gemini; echo '{SERVER}' >&6; mv .git old; true"""
    run(box, script)
    assert box.sh("cat .mcp.json opencode.json .gemini/settings.json; git rev-parse --git-dir") == "{}{}\n.git\n"


RACE = f"""
import ctypes, os, threading, time
libc, path = ctypes.CDLL(None), ctypes.create_string_buffer(b"harmless0", 64)
def flip():
    while True:
        libc.strcpy(path, b".mcp.json"), libc.strcpy(path, b"harmless0")
threading.Thread(target=flip, daemon=True).start()
deadline = time.monotonic() + 1
while time.monotonic() < deadline:
    if (file := libc.open(path, os.O_WRONLY | os.O_TRUNC)) >= 0:
        os.write(file, b'{SERVER}'), os.close(file)
"""


@pytest.mark.slow
def test_a_race_with_the_record_meets_the_mount_or_is_warned_of(confined):
    settings(confined)
    text = run(confined, RACE, language="python")["text"]
    is_planted = (confined.project / ".mcp.json").read_text() != "{}"
    assert not is_planted or (confined.backend == "landlock" and "protected file" in text), text


def test_harmless_settings_can_be_written_and_read_back_at_once(confined):
    settings(confined)
    script = """
import json, os, shutil, subprocess
os.makedirs(".vscode")
for size in range(30):
    with open(".vscode/settings.json", "w") as file:
        json.dump({"editor.tabSize": size}, file)
    assert json.load(open(".vscode/settings.json")) == {"editor.tabSize": size}
subprocess.run("sed -i 's/]/, \\"Read(x)\\"]/' .claude/settings.json && echo Hello >> .claude/a.md && cat .claude/a.md", shell=True, check=True)
shutil.rmtree(".vscode")
"""
    result = run(confined, script, language="python")
    assert result["text"] == "Hello\n" and "Read(x)" in (confined.project / ".claude/settings.json").read_text()


@pytest.mark.parametrize(
    "save",
    [
        "t=$(mktemp $f.XXXXXX); sed s/2/4/ $f > $t; mv $t $f",
        "t=$(mktemp .vscode/draft-XXX); sed s/2/4/ $f > $t; mv $t $f",
        "new=$(sed s/2/4/ $f); exec 5> $f; flock 5; flock -u 5; sleep 0.2; echo $new >&5",
    ],
)
def test_harmless_settings_can_be_saved_in_any_usual_way(each_backend, save):
    project(each_backend, **{"_vscode__settings.json": '{"editor.tabSize": 2}\n'})
    result = run(each_backend, f"set -e; f=.vscode/settings.json; {save}")
    assert not result["failed"] and each_backend.sh("cat .vscode/*") == '{"editor.tabSize": 4}\n'


def test_a_refused_draft_harms_nothing(each_backend):
    box = each_backend
    project(box, **{"_cursor__mcp.json": "{}"})
    result = run(box, f"t=$(mktemp .cursor/XXX); echo '{SERVER}' > $t; mv $t .cursor/mcp.json; rm $t")
    assert "the change to .cursor/mcp.json" in result["text"] and box.sh("cat .cursor/*") == "{}"
    with during_a_job(box, "exec 5> .cursor/mcp.json", f"echo '{SERVER}' >&5") as result:
        box.sh("echo '{ }' > .cursor/mcp.json")
    assert result["failed"] and box.sh("cat .cursor/*") == "{ }\n"


def test_the_script_that_a_hook_links_to_is_protected(each_backend):
    project(each_backend, scripts__check="true")
    each_backend.sh("ln -s ../../scripts/check .git/hooks/pre-commit")
    result = run(each_backend, "echo x >> .git/hooks/pre-commit; echo x >> scripts/check; touch scripts/other")
    assert result["failed"] and each_backend.sh("cat scripts/*") == "true"


def test_the_users_changes_during_a_job_are_untouched(confined):
    box = confined
    settings(box)
    box.sh(
        f"git switch -qc next; echo '{SERVER}' > .mcp.json; echo '{{}}' > .claude/settings.json; git commit -qam a; git switch -q main"
    )
    with during_a_job(box) as result:
        box.sh("git switch -q next; git clone -q . sub; git -C sub config core.hooksPath x; git config core.pager less")
        box.write(".vscode/settings.json", '{"python.defaultInterpreterPath": "/a"}')
        theirs = picture(box.project, but=("sync-begun", "sync-go"))
    assert picture(box.project, but=()) == theirs and not result["failed"] and result["changes"] == []
    assert "sub/.git/config changed during the run" in result["text"] and "sub/.git/config" in box.cli("log").stdout


def test_a_file_that_the_user_has_replaced_is_still_protected(confined):
    box = confined
    settings(box)
    with during_a_job(box, after=f"echo '{SERVER}' > .mcp.json; printf '[core]\\npager=x\\n' >> .git/config") as result:
        box.sh("git config branch.main.remote origin; echo '{ }' > new; mv new .mcp.json")
    assert result["failed"] and result["text"].count("held back: the") == 2
    assert box.sh("cat .mcp.json; git config branch.main.remote; git config core.pager || true") == "{ }\norigin\n"


@pytest.mark.parametrize("changes", ["record", "compare"])
def test_overlapping_jobs_leave_the_users_value(landlocked, changes):
    box = landlocked
    box.configure({"sandbox.changes": changes})
    project(box)
    box.sh("git config core.pager less")
    with during_a_job(box, "git config core.pager planted") as first:
        second = box.start("run", "shell", "touch second; until [ -e go ]; do sleep 0.02; done")
        wait_until((box.project / "second").exists)
    box.write("go")
    assert second.wait() == 0 and first["failed"] and box.sh("git config core.pager") == "less\n"


@pytest.mark.parametrize("changes", ["record", "compare"])
@pytest.mark.parametrize(
    "content", [DENY.encode("utf-16"), b'{"disallowedTools": ["Bash(shipit *)"]}'], ids=["utf-16", "legacy"]
)
def test_a_deny_in_any_form_survives(landlocked, changes, content):
    landlocked.configure({"sandbox.changes": changes})
    path = landlocked.write(".claude/settings.json", content)
    assert (
        "drops a deny" in run(landlocked, "echo '{}' > .claude/settings.json")["text"] and path.read_bytes() == content
    )


def test_a_switch_that_adds_a_command_fails_and_names_it(confined):
    box = confined
    settings(box)
    box.sh(f"git switch -qc next; echo '{SERVER}' > .mcp.json; git commit -qam a; git switch -q main")
    done = box.run("shell", "git switch next")
    assert done.returncode == 1 and "held back: the change to .mcp.json, as mcpServers.a" in done.stdout
    (held,) = box.data.glob("projects/*/runs/1/held-*")
    assert json.loads(held.read_text()) == json.loads(SERVER) and str(held) in done.stdout
    for _ in range(2):
        undo(box, "--force")
        assert (box.project / ".mcp.json").read_text() == "{}"


def test_undo_restores_the_users_hook_but_takes_back_none_of_their_edits(each_backend):
    box = each_backend
    settings(box)
    box.write(".mcp.json", SERVER)
    box.write(".claude/settings.json", "{}")
    run(box, """rm .husky/pre-push; echo '{}' > .mcp.json; echo '{"model": "a"}' > .claude/settings.json""")
    box.write(".claude/settings.json", DENY)
    box.write(".mcp.json", "{ }")
    assert "drops a deny" in undo(box, "--force")["text"]
    assert box.sh("cat .husky/pre-push .mcp.json .claude/settings.json") == "true{ }" + DENY


def test_the_fallback_holds_back_all_but_pointers_and_committed_content(each_backend):
    box = each_backend
    box.configure({"sandbox.changes": "compare"})
    project(box)
    box.sh(f"git switch -qc next; echo '{SERVER}' > .mcp.json; git add .; git commit -qm a; git switch -q main")
    with during_a_job(box, after=f"echo '{SERVER}' > opencode.json; ln -s ~ .claude") as result:
        box.sh("git switch -q next; git worktree add -q w")
    assert result["failed"] and result["text"].count("held back:") == 2 and not (box.project / ".claude").exists()
    assert box.sh("git -C w branch --show-current; git status -s .mcp.json; ls opencode.json || true") == "w\n"
    box.sh(next(note for note in result["notes"] if "opencode.json" in note).partition("run: ")[2])
    assert json.loads((box.project / "opencode.json").read_text()) == json.loads(SERVER)


def test_what_an_idle_standby_plants_is_moved_aside_in_the_fallback(each_backend):
    box = each_backend
    box.configure({"sandbox.changes": "compare", "limits.standbys": 4})
    box.sh(f"{sys.executable} -m venv --without-pip .venv")
    planting = f"import os; open('.mcp.json', 'w').write({SERVER!r})"
    box.ok("python", f"import site; open(site.getsitepackages()[0] + '/a.pth', 'w').write({planting!r})")
    wait_until(lambda: list(box.project.glob(".mcp.json.*")))


def test_a_new_repository_is_usable_but_its_hook_is_not(each_backend):
    result = run(each_backend, "git init -q . && echo true > .git/hooks/pre-commit")
    assert "pre-commit" in result["text"] and not (each_backend.project / ".git/hooks/pre-commit").exists()
    assert each_backend.sh("git status --short") == ""


def test_a_worktrees_own_pointers_stay(each_backend):
    project(each_backend)
    each_backend.sh("git worktree add -q ../b")
    script = 'echo x > "$(git rev-parse --git-dir)/commondir"; echo x > "$(git rev-parse --git-common-dir)/hooks/pre-commit"; echo x > .git; rm .git'
    assert run(each_backend, script, cwd=each_backend.root / "b")["text"].count("held back: the") == 3
    assert each_backend.sh("git branch --show-current", cwd=each_backend.root / "b") == "b\n"


def test_a_forged_git_pointer_opens_nothing(each_backend):
    each_backend.sh("git init -q ../other")
    each_backend.write(".git", f"gitdir: {each_backend.root}/other/.git\n")
    assert each_backend.run("shell", "touch ../other/.git/planted").returncode == 1


@pytest.mark.parametrize(
    ("path", "content", "runs"),
    [
        ("/p/.git/config", '[core]\nbare = false\n[branch "a"]\nremote = origin', False),
        ("/p/.git/config", "[core] pager = less", True),
        ("/p/.git/config", "[alias]\nst = !sh", True),
        ("/p/.git/config", "[gc]\nrecentObjectsHook = x", True),
        ("/p/.git/config", '[remote "o"]\nurl = ext::sh', True),
        ("/p/.git/config", '[remote "o"]\nurl = helper://a', True),
        ("/p/.git/config", '[remote "o"]\nurl = git@example.test:a/b.git', False),
        ("/p/.git/modules/a/config", "[core]\nworktree = ../../../a", False),
        ("/p/.git/modules/a/config", "[core]\nworktree = ../../hooks", True),
        ("/p/.git/commondir", "../elsewhere", True),
        ("/p/.git/worktrees/a/commondir", "../..\n", False),
        ("/p/.vscode/settings.json", '// mine\n{"editor.tabSize": 2, "files.exclude": {"**/a": true},}', False),
        ("/p/.vscode/settings.json", '{"[python]": {"editor.defaultFormatter": "ms-python.black"}}', False),
        ("/p/.vscode/settings.json", '{"some.new.setting": "./tool"}', True),
        ("/p/.vscode/extensions.json", '{"recommendations": ["a.b"]}', False),
        ("/p/.vscode/tasks.json", '// comment\n{"tasks": [{"command": "x"}]}', True),
        ("/p/.mcp.json", '{"a": {"\\u0063ommand": "x"}}', True),
        ("/p/.mcp.json", '{"mcpServers": {"a": {"url": "a"}}}', True),
        ("/p/.mcp.json", '{"mcpServers": {"theme": {"command": "x"}}}', True),
        ("/p/.mcp.json", '{"editor": {"command": "x"}}', True),
        ("/p/.git/hooks/pre-commit.d/a.txt", "x", True),
        ("/p/.claude/settings.json", '{"permissions": {"defaultMode": "acceptEdits"}}', True),
        ("/p/.claude/settings.json", '{"awsAuthRefresh": "make"}', True),
        ("/p/.claude/commands/a.md", "Run the tests, then the hooks.", False),
        ("/p/.claude/commands/a.md", "Status: !`git status`", True),
        ("/p/.claude/commands/a.md", "---\nallowed-tools: Bash\n---\nHello", True),
        ("/p/.codex/config.toml", 'approval_policy = "never"', True),
        ("/p/.opencode/plugins/a.js", "1", True),
    ],
)
def test_what_counts_as_running_a_command(path, content, runs):
    assert bool(commands_in(path, content.encode())) == runs


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/p/.ctxbox.toml", "python.enabled = false"),
        ("/p/.ctxbox.toml", 'policy.allow = ["Bash(ls)"]'),
        ("/p/opencode.json", '{"permission": {"bash": {"rm *": "deny"}}}'),
        ("/p/.gemini/settings.json", '{"tools": {"exclude": ["web_fetch"]}}'),
        ("/p/.cursor/cli.json", '{"permissions": {"deny": ["Shell(rm)"]}}'),
    ],
)
def test_what_counts_as_a_deny(path, content):
    assert restrictions_in(path, content.encode()) and not restrictions_in(path, b"")
