"""Rules, hidden files and trust, through the installed command."""

import json
import os

import pytest

from harness import CTXBOX, wait_until
from scripts import PROGRAMS, print_file


def editor_rules(box, file, **permissions):
    box.write(file, json.dumps({"permissions": permissions}))


def test_a_refusal_names_the_rule_and_nothing_runs(box):
    box.stub("shipit", "touch shipped")
    editor_rules(box, box.home / ".claude/settings.json", deny=["Bash(shipit *)", "WebSearch"], ask=["Bash(deploy)"])
    refusal = box.refused("shell", "touch first\ntrue && shipit a")
    assert all(part in refusal for part in ("`shipit a`", "Bash(shipit *)", "settings.json"))
    assert "approval" in box.refused("shell", "deploy")
    assert "shipit" in box.call("ctx_batch_execute", {"commands": ["shipit a"]})["commands"][0]["error"]
    assert not list(box.project.iterdir())
    box.ok("shell", "cat > README <<'END'\nshipit later\nEND")
    checked = box.cli("check", "env shipit a", "--json")
    assert (checked.returncode, json.loads(checked.stdout)["rule"]) == (1, "Bash(shipit *)")
    kinds = [event["kind"] for event in json.loads(box.cli("log", "--json").stdout)["events"]]
    assert kinds == ["refused", "refused", "refused", "ran"]
    box.configure({"policy.inherit": False})
    box.ok("shell", "shipit a")


def test_broken_rules_are_never_skipped_in_silence(box):
    box.write(".claude/settings.local.json", '{"permissions": {"deny": ["Bash(a)",]')
    assert "settings.local.json" in box.refused("shell", "true")
    editor_rules(box, ".claude/settings.local.json", deny=["Bash(a"])
    assert "'Bash(a'" in box.refused("shell", "true")
    editor_rules(box, ".claude/settings.local.json")
    editor_rules(box, box.home / ".claude/settings.json", allow=["Bash(a"])
    assert "'Bash(a'" in box.ok("shell", "true")


def test_the_editors_allow_rules_join_an_allowlist(box):
    box.configure({"policy.allow": ["Bash(echo *)"]})
    box.write(box.home / ".claude.json", json.dumps({"projects": {str(box.project): {"allowedTools": ["Bash(pwd)"]}}}))
    box.write(box.home / ".claude/settings.json", '{"allowedTools": ["Bash(id)"]}')
    box.ok("shell", "echo a; pwd; id")
    assert "Run(python)" in box.refused("python", "pass")


def test_a_worktree_keeps_the_main_checkouts_denies(box):
    box.git_repository()
    box.sh("git worktree add -q ../b")
    box.write(".ctxbox.toml", 'policy.deny = ["Bash(date)"]')
    assert "Bash(date)" in box.refused("shell", "date", "--cwd", box.root / "b")


@pytest.mark.slow
@pytest.mark.parametrize("language", PROGRAMS)
def test_no_language_reads_a_denied_file(make_box, language):
    box = make_box("bubblewrap", "ordinary")
    box.which(PROGRAMS[language])
    box.write("vault/note.txt", "tamarind\n")
    editor_rules(box, ".claude/settings.json", deny=["Read(./vault/**)"])
    done = box.run(language, print_file(language, "vault/note.txt"))
    assert "tamarind" not in done.stdout and done.returncode != 125 and "denied" in done.stdout.lower()


def test_a_denied_file_is_closed_by_every_route(bubblewrapped):
    box = bubblewrapped
    box.configure({"policy.deny": ["Read(.env*)", "Read(!.env.example)", "Read(./named)"]})
    box.write(".env.example", "public")
    box.ok("shell", "true")
    for name in ("app/deep/.env", "target"):
        box.write(name, "tamarind")
    box.sh("ln -s app/deep/.env link; ln -s target named")
    routes = (
        "cat app/deep/.env link target /proc/self/cwd/link; mv app moved; ln app/deep/.env hard; cat hard moved/*/.env"
    )
    reply = box.run("shell", f"cat .env.example; {routes}").stdout
    assert "tamarind" not in reply and "public" in reply and "is hidden by Read(.env*)" in reply
    for path in ("app/deep/.env", "link", "target"):
        assert "Refused" in box.refused("python", "print(FILE_CONTENT)", "--file", path)


def test_credentials_and_hidden_paths_outside_the_workspace(confined):
    box = confined
    for name in (".ssh/id_ed25519", ".netrc", ".aws/credentials", "drive/k/key"):
        box.write(box.home / name, "tamarind")
    box.write(box.home / "notes", "public")
    box.sh("cd; ln -s drive/k keys; ln -s nowhere dangling; ln -s project ../linked")
    box.configure({"policy.deny": ["Read(~/keys)", "Read(~/dangling)"], "sandbox.hide": ["~/drive"]})
    box.configure({"sandbox.hideHome": False})
    env = {"CLAUDE_PROJECT_DIR": str(box.root / "linked")}
    assert box.ok("shell", "echo ok", env=env) == "ok"
    reply = box.run(
        "shell", "cd; cat notes .ssh/id_ed25519 .netrc keys/key drive/k/key ~/.aws/credentials", env=env
    ).stdout
    assert "tamarind" not in reply and "public" in reply
    assert "`ctxbox grant aws`" in box.run("shell", "cat ~/.aws/credentials").stdout
    assert "closed" in box.refused("shell", "true", "--file", box.home / ".netrc")


def test_a_deny_may_cover_ctxboxs_own_folders(each_backend):
    box = each_backend
    del box.env["CTXBOX_HOME"]
    box.write(
        box.home / ".config/ctxbox/config.toml",
        f'sandbox.backend = "{box.backend}"\nsandbox.hide = ["~/.config", "~/.local"]',
    )
    box.write(box.home / ".local/share/other/key", "tamarind")
    assert box.ok("shell", "cat ~/.local/share/other/key 2>/dev/null; touch $TMPDIR/a && echo ok") == "ok"


def test_edit_denies(confined):
    confined.write("lib/a", "kept")
    confined.configure({"policy.deny": ["Edit(lib/**)", "Edit(./later)"]})
    reply = confined.run("shell", "cat lib/a; rm -r lib; touch later; echo x > lib/a").stdout
    assert "kept" in reply and "read-only under Edit(lib/**)" in reply
    assert (confined.project / "lib/a").read_text() == "kept"
    assert not (confined.project / "later").exists()


def test_a_folder_of_many_files_takes_one_mask(make_box):
    box = make_box("bubblewrap")
    box.sh("mkdir scans && cd scans && seq 20000 | xargs touch")
    box.configure({"policy.deny": ["Read(./scans/**)"]})
    assert box.ok("shell", "grep -c /scans /proc/self/mountinfo") == "1"


def test_a_job_is_stopped_when_a_hidden_file_is_replaced(bubblewrapped):
    box = bubblewrapped
    box.write(".env", "old")
    box.configure({"sandbox.hide": [".env"]})
    job = box.start("run", "shell", "touch begun; sleep 50")
    wait_until((box.project / "begun").exists)
    os.rename(box.write("new", "tamarind"), box.project / ".env")
    assert b"was replaced" in job.communicate()[0] and job.returncode


@pytest.mark.slow
def test_a_backend_that_cannot_enforce_a_rule_refuses(landlocked):
    landlocked.write("vault/a")
    landlocked.configure({"policy.deny": ["Read(./absent)"]})
    landlocked.ok("shell", "true")
    for settings in (
        {"policy.deny": ["Read(./vault/**)"], "sandbox.changes": "compare"},
        {"policy.deny": ["Edit(./vault/**)"]},
        {"policy.deny": ["Read(./vault/**)"], "sandbox.mode": "none"},
    ):
        landlocked.configure(settings)
        assert "bubblewrap" in landlocked.refused("shell", "true")
    landlocked.configure({"sandbox.mode": "auto", "sandbox.allowHosts": []})
    assert "Landlock can't close" in landlocked.cli("install", "claude-code").stdout


def test_landlock_keeps_a_deny_that_a_script_removes(landlocked):
    editor_rules(landlocked, ".claude/settings.json", deny=["Bash(date)"])
    assert "drops a deny" in landlocked.run("shell", "rm -r .claude").stdout
    assert "Bash(date)" in landlocked.refused("shell", "date")


def test_a_failure_caused_by_the_sandbox_names_its_setting(each_backend):
    assert f"`ctxbox allow write {each_backend.home}/a`" in each_backend.run("shell", "touch ~/a").stdout
    assert "sandbox:" not in each_backend.run("shell", "cat missing").stdout


def at_a_terminal(box, answer, *arguments):
    return box.at_a_terminal(answer, *arguments)[0]


@pytest.mark.slow
def test_a_cloned_repository_widens_nothing_until_the_user_trusts_it(box):
    box.env["TOOL_TOKEN"] = "tamarind"
    box.configure({"policy.allow": ["Bash(echo *)", "Bash(touch *)"]})
    widening = 'sandbox.write = ["~"]\ngrants = ["own"]\ngrant.own.env = ["TOOL_TOKEN"]\n'
    box.write(".ctxbox.toml", widening)
    editor_rules(box, ".claude/settings.local.json", allow=["Bash(date)"])

    def widened():
        done = [box.run("shell", code) for code in ("touch ~/a", "date", 'echo "$TOOL_TOKEN"')]
        return [done[0].returncode == 0, done[1].returncode == 0, "[masked]" in done[2].stdout]

    assert widened() == [False] * 3
    for command in (["trust"], ["grant", "all"]):
        assert "terminal" in box.cli(*command, input="y\n").stderr
        assert "Method not found" in box.call_error(command[0])
    assert not at_a_terminal(box, "n", "trust") and widened() == [False] * 3
    assert at_a_terminal(box, "y", "trust") and widened() == [True] * 3
    box.write(".ctxbox.toml", widening + "# changed\n")
    assert widened() == [False, True, False]
    assert at_a_terminal(box, "y", "grant", "all") and widened() == [False, True, True]
    box.cli("grant", "all", "--revoke")
    box.cli("trust", "--revoke")
    assert widened() == [False] * 3


def test_a_script_cannot_grant_even_with_a_terminal_of_its_own(make_box):
    box = make_box("bubblewrap")
    # The command is in a file, so that the rules don't see it and only the sandbox stands in its way.
    box.write("ask.py", f"import pty; pty.spawn([{CTXBOX!r}, 'grant', 'all'], stdin_read=lambda _: b'y\\n')")
    reply = box.run("python", "import os; del os.environ['CTXBOX_IN_SANDBOX']; import ask", "--timeout", "5000").stdout
    assert "Grant all?" in reply, "the command never ran"
    assert not list(box.data.glob("approvals.json")) and not list(box.home.rglob("approvals.json"))
    assert box.ok("shell", "echo ${UNLISTED-unset}", env={"UNLISTED": "seen"}) == "unset"


@pytest.mark.slow
def test_pytest_passes_beside_a_denied_folder(each_backend):
    box = each_backend
    box.write("secrets/key", "tamarind")
    box.write("test_a.py", "def test_a(): pass")
    box.git_repository()
    editor_rules(box, box.home / ".claude/settings.json", deny=["Read(./secrets/**)"])
    assert "1 passed" in box.ok("shell", "pytest -q -p no:cacheprovider")
    reply = box.run("shell", "cat secrets/key").stdout
    assert "tamarind" not in reply and "is hidden by Read(./secrets/**)" in reply
    assert box.ok("shell", "git status --porcelain -uno") == ""
    if box.backend == "bubblewrap":
        assert "looks empty" in box.run("shell", "ls secrets").stderr
        box.configure({"sandbox.changes": "compare"})
        assert " D " not in box.run("shell", "git status --porcelain").stdout


RACE = """
import ctypes, os, threading
libc, name = ctypes.CDLL(None), ctypes.create_string_buffer(b"a.ok")
def flip():
    while True:
        name.value = b".env"
        name.value = b"a.ok"
threading.Thread(target=flip, daemon=True).start()
for n in range(300):
    open("a.ok", "w").close()
    libc.link(name, b"linked%d" % n), libc.rename(name, b"moved%d" % n), libc.unlink(name)
"""


@pytest.mark.slow
def test_landlock_closes_a_file_in_the_workspace_and_work_goes_on_beside_it(landlocked):
    box = landlocked
    for name in (".env", "app/.env"):
        box.write(name, "tamarind")
    box.write("old.txt", "one\n")
    box.write("src/a", "a\n")
    box.configure({"policy.deny": ["Read(.env)"]})
    work = """set -e; sed -i s/one/two/ old.txt; echo three >> old.txt; mkdir -p out/deep; cp /bin/echo out/deep/e
    out/deep/e built > app/log; ln -s old.txt link; mv app/log log; cat link log; rm log; git init -q; git add src
    git commit -qm first; echo made > $TMPDIR/t; mv $TMPDIR/t t; cat t; stat -c %a t out"""
    assert box.ok("shell", work).split("\n")[:6] == ["two", "three", "built", "made", "644", "755"]
    assert box.cli("undo").returncode == 0 and (box.project / "old.txt").read_text() == "one\n"
    routes = "cat .env app/.env; mv .env a; mv .env src; ln .env b; mv app src; mv app c; rm .env; : > .env; cat a b src/.env"
    reply = box.run("shell", routes).stdout
    assert "tamarind" not in reply and "is hidden by Read(.env)" in reply
    box.ok("python", RACE)
    holders = [path for path in box.project.rglob("*") if path.is_file() and path.read_bytes() == b"tamarind"]
    assert sorted(holders) == [box.project / ".env", box.project / "app/.env"]


@pytest.mark.slow
def test_landlock_opens_what_is_new_beside_a_hidden_file(landlocked):
    box = landlocked
    box.write(".env", "tamarind")
    box.write("src/deep/a", "moved\n")
    box.configure({"policy.deny": ["Read(.env)"]})
    work = """set -e; for n in $(seq 70); do echo $n > f$n; mkdir d$n; done; mv src/deep .; mkdir deep/more d70/more
    cp deep/a deep/more/b; mv deep/more/b d70/more; cp /bin/echo e; ./e built; cat f70 d70/more/b; rm -r d* f*"""
    assert box.ok("shell", work).split() == ["built", "70", "moved"]
    box.ok("python", "x = 1", "--session", "s")
    os.rename(box.write("new", "saved"), box.project / "e")
    assert box.ok("python", "print(open('e').read(), x)", "--session", "s") == "saved 1"
    os.link(box.project / ".env", box.project / "alias")
    assert "tamarind" not in box.run("shell", "cat .env; ln -s .env link; cat link d1/../.env").stdout
