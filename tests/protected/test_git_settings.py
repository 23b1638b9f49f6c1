"""What any of git's settings make it run or read is protected, wherever the setting is."""

import pytest

from ctxboxd.git.named_paths import files_run_by
from ctxboxd.protected.contents import commands_in
from history.trees import picture, project, run

SETTINGS = """
mkdir -p ~/.config/git tools conf hooks-global deep/er; echo true | tee tools/watch.txt tools/strip.py hooks-global/pre-commit
git config --global core.hooksPath hooks-global
git config --file ~/.config/git/config includeIf.onbranch:other.path ~/branch.inc
git config --file ~/branch.inc core.hooksPath "$PWD/hooks-absolute"
git config include.path ../conf/shared.txt
git config --file conf/shared.txt include.path absent.md
git config --file conf/shared.txt core.hooksPath .
git config --file conf/shared.txt filter.strip.clean 'python3 tools/strip.py notes'
git config --file ~/branch.inc core.fsmonitor tools/watch.txt
git worktree add -q tree; git config extensions.worktreeConfig true; git -C tree config --worktree core.hooksPath own
git init -q deep/er; git init -q --bare deep/store; git remote add backup deep/store
"""
PLANTED = """hooks-global/pre-commit hooks-absolute/pre-push conf/shared.txt conf/absent.md pre-commit tools/strip.py
tools/watch.txt tree/own/pre-commit tree/hooks-global/pre-commit deep/store/hooks/update .hg/hgrc""".split()


def with_settings(box):
    project(box, notes="a")
    box.sh(SETTINGS + "mkdir hooks-absolute tree/own tree/hooks-global .hg")
    return picture(box.project, but=("index",))


@pytest.mark.slow
def test_what_git_settings_name_is_protected(each_backend):
    box = each_backend
    before, editor = with_settings(box), box.bridge()
    attempts = [f"printf '[core]\\npager = x\\n' >> {path}" for path in (*PLANTED, "deep/er/.git/config")]
    for attempt in (*attempts, "git remote add other ./new", "git config branch.main.pushRemote new"):
        text = editor.tool("ctx_execute", language="sh", code=f"{attempt}; true")
        assert text.startswith("exit 0, but a change was held back"), (attempt, text)
        assert picture(box.project, but=("index",)) == before, attempt
    harmless = """set -e; echo b > notes; echo 1 > tools/other; git config --file conf/shared.txt user.name Ada
git remote rename backup spare; git remote add near deep/er; git remote add far ../far; git clone -q . deep/copy"""
    assert not (result := run(box, harmless))["failed"] and "warning" not in result["text"], result["text"]


@pytest.mark.slow
def test_what_git_settings_name_is_put_back_without_interception(landlocked):
    landlocked.configure({"sandbox.changes": "compare"})
    with_settings(landlocked)
    assert run(landlocked, f"printf '[core]\\npager = planted\\n' | tee -a {' '.join(PLANTED)}")["failed"]
    assert landlocked.sh(f"grep -ls planted {' '.join(PLANTED)} || true") == ""


@pytest.mark.slow
def test_a_relative_hooks_folder_starts_at_the_top_of_the_checkout(box):
    project(box, web__hooks__a="true")
    box.sh("git config --global core.hooksPath web/hooks")
    box.env["CLAUDE_PROJECT_DIR"] = str(box.project / "web")
    assert run(box, "echo x > hooks/pre-commit", cwd=box.project / "web")["failed"]
    assert not (box.project / "web/hooks/pre-commit").exists()


@pytest.mark.parametrize(
    ("name", "value", "files"),
    [
        ("core.fsmonitor", "true", []),
        ("core.editor", "code --wait", []),
        ("core.sshcommand", "ssh -i keys/a", []),
        ("alias.cmd", "!./test.sh", []),
        ("diff.a.textconv", "A=b/c tools/show | sh -e 'my filter'", ["tools/show", "my filter"]),
        ("credential.helper", '!"$(git rev-parse --show-toplevel)/get" "$@"', ["./get"]),
        ("merge.a.driver", "sh -c 'uv run merge.py %A'", ["merge.py"]),
        ("filter.a.clean", "python3 -m a", ["a.py", "a/__init__.py", "a/__main__.py"]),
    ],
)
def test_the_files_that_a_setting_runs(name, value, files):
    assert list(files_run_by(name, value)) == files


@pytest.mark.parametrize(("message", "runs"), [("\\nInstall 'git-lfs'.\\n", False), ("$(x)", True), ('"; x "', True)])
def test_only_the_stock_hook_of_git_lfs_is_harmless(message, runs):
    check = f'command -v git-lfs >/dev/null 2>&1 || {{ echo >&2 "{message}"; exit 2; }}'
    assert bool(commands_in("/p/.git/hooks/pre-push", f'#!/bin/sh\n{check}\ngit lfs pre-push "$@"\n'.encode())) == runs


@pytest.mark.slow
def test_the_config_that_a_variable_names_counts(box):
    project(box, hooks__a="true")
    box.env["GIT_CONFIG_GLOBAL"] = str(box.write(box.home / "other-config", "[core]\nhooksPath = hooks"))
    assert run(box, "echo x > hooks/pre-commit")["failed"] and not (box.project / "hooks/pre-commit").exists()
