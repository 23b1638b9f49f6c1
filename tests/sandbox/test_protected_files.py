"""What later runs outside the sandbox can't be changed from inside it."""

import pytest

from ctxboxd.changes.contents import commands_in


def test_bubblewrap_locks_hooks_config_and_editor_settings(bubblewrapped):
    box = bubblewrapped
    box.git_repository()
    box.write(".mcp.json", "{}")
    box.write(".claude/settings.json", "{}")
    box.write(".husky/pre-push", "true")
    box.sh("git config core.hooksPath .husky/_; git worktree add -q ../sibling; git init -q nested")
    config = (box.project / ".git/config").read_text()
    common = ["git config core.pager cat", 'touch "$(git rev-parse --git-common-dir)/hooks/pre-commit"']
    attempts = {
        box.project: [
            *(*common, "mv .git old", "mv .git/hooks .git/old", "echo x > .mcp.json", "rm .mcp.json"),
            *("touch .claude/settings.local.json", "mv .claude old", "echo x > .husky/pre-push"),
            *("touch nested/.git/hooks/pre-commit", "mv nested old", "unshare -rm true"),
        ],
        box.root / "sibling": [*common, "echo x > .git", 'echo x > "$(git rev-parse --git-dir)/commondir"'],
    }
    for checkout, commands in attempts.items():
        script = "\n".join(
            f"({command}) 2>/dev/null && echo passed {n}" for n, command in enumerate(commands)
        )
        assert box.ok("shell", script + "\necho done", cwd=checkout) == "done"
    assert (box.project / ".git/config").read_text() == config


def test_a_new_file_that_would_run_a_command_is_moved_aside(each_backend):
    content = '{"mcpServers": {"a": {"command": "true"}}}'
    reply = each_backend.ok("shell", f"echo '{content}' > .mcp.json; echo 'maxTimeout = 9000' > .ctxbox.toml")
    assert "moved aside" in reply and ".ctxbox.toml appeared" in reply
    assert (
        not (each_backend.project / ".mcp.json").exists() and (each_backend.project / ".ctxbox.toml").exists()
    )
    (aside,) = each_backend.project.glob(".mcp.json.*")
    assert aside.read_text().strip() == content
    assert "moved aside" in (each_backend.data / "daemon.log").read_text()


def test_a_planted_link_is_moved_and_its_target_left_alone(each_backend):
    theirs = each_backend.write(each_backend.home / "settings/settings.json", '{"hooks": {"a": 1}}')
    assert "moved aside" in each_backend.ok("shell", "ln -s ~/settings .claude")
    assert theirs.exists() and not (each_backend.project / ".claude").exists()


def test_a_new_repository_is_usable_but_its_hook_is_not(each_backend):
    reply = each_backend.ok("shell", "git init -q . && echo true > .git/hooks/pre-commit")
    assert "pre-commit" in reply and not (each_backend.project / ".git/hooks/pre-commit").exists()
    assert each_backend.sh("git status --short") == ""


def test_landlock_reports_a_change_and_keeps_the_earlier_content(landlocked):
    landlocked.git_repository()
    earlier = (landlocked.project / ".git/config").read_text()
    reply = landlocked.ok("shell", "git config core.fsmonitor true")
    assert ".git/config changed" in reply and (landlocked.project / ".git/config").read_text() == earlier
    reply = landlocked.ok("shell", "git config user.name Other")
    (kept,) = landlocked.data.glob("projects/*/earlier/*")
    assert str(kept) in reply and kept.read_text() == earlier
    assert landlocked.sh("git config user.name") == "Other\n"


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
        ("/p/.git/config", '[remote "o"]\nurl = ext::sh', True),
        ("/p/.git/commondir", "../elsewhere", True),
        ("/p/.git/worktrees/a/commondir", "../..\n", False),
        ("/p/.vscode/settings.json", '{"editor.tabSize": 2}', False),
        ("/p/.vscode/tasks.json", '// comment\n{"tasks": [{"command": "x"}]}', True),
        ("/p/.mcp.json", '{"a": {"\\u0063ommand": "x"}}', True),
        ("/p/.opencode/plugins/a.js", "1", True),
    ],
)
def test_what_counts_as_running_a_command(path, content, runs):
    assert bool(commands_in(path, content.encode())) == runs
