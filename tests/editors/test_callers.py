"""An MCP call runs in the checkout of the agent that made it."""

import pytest

from editors.test_hooks import hook

pytestmark = pytest.mark.slow
WHERE = {"language": "sh", "code": "pwd"}


class Editor:
    """One editor's hooks and its MCP server, with a main checkout and a subagent's worktree."""

    def __init__(self, box):
        self.box, self.main, self.tree = box, box.project, box.project / ".claude/worktrees/tree"
        box.git_repository()
        box.sh(f"git worktree add -q {self.tree}")
        box.write(self.tree / "readme.txt", "the subagent's kettle\n")
        box.call("doctor", {"runtimes": False})
        self.wire = box.bridge()

    def announce(self, folder, tool="ctx_execute", arguments=WHERE, event="PreToolUse", **fields):
        fields = ({} if folder == self.main else {"agent_id": "sub"}) | fields
        hook(self.box, event, cwd=str(folder), tool_name=f"mcp__ctxbox__{tool}", tool_input=arguments, **fields)

    def call(self, tool="ctx_execute", arguments=WHERE, call_id=None):
        request = {"name": tool, "arguments": arguments, "_meta": {"claudecode/toolUseId": call_id}}
        return self.wire.request("tools/call", request)["result"]["content"][0]["text"].strip()

    def use(self, folder, tool, **arguments):
        self.announce(folder, tool, arguments)
        return self.call(tool, arguments)


@pytest.fixture(params=["named", "unnamed"])
def editor(box, request):
    if request.param == "named":
        box.env["CLAUDE_PROJECT_DIR"] = str(box.project)
    return Editor(box)


def test_each_tool_works_in_its_callers_checkout(editor):
    main, tree, use = editor.main, editor.tree, editor.use
    assert "kettle" in use(tree, "ctx_read", id="readme.txt") and "hello" in use(main, "ctx_read", id="readme.txt")
    assert str(tree) in use(tree, "ctx_batch_execute", commands=["pwd"])
    use(tree, "ctx_index", path=".")
    assert "subagent's" in use(tree, "ctx_search", queries="kettle")
    assert "subagent's" not in use(main, "ctx_search", queries="kettle")
    for folder in (tree, main):
        use(folder, "ctx_execute", language="sh", code=f"name={folder.name}; touch made", session="one")
    assert use(tree, "ctx_execute", language="sh", code="echo $name", session="one").startswith("tree")
    use(tree, "ctx_undo")
    assert (main / "made").exists() and not (tree / "made").exists()


def test_calls_are_matched_by_id_or_by_arguments_and_not_by_order(editor):
    editor.announce(editor.tree, tool_use_id="a")
    editor.announce(editor.main, tool_use_id="b")
    assert [editor.call(call_id=name) for name in "ab"] == [str(editor.tree), str(editor.main)]
    editor.announce(editor.tree, arguments=WHERE | {"timeout": 9000.0}, agent_id=None, session_id="second")
    editor.announce(editor.main)
    assert editor.call(arguments={"timeout": 9000} | WHERE) == str(editor.tree) and editor.call() == str(editor.main)


def test_a_call_that_could_be_anothers_is_refused_until_it_gives_cwd(editor):
    editor.announce(editor.tree)
    editor.announce(editor.main)
    assert "`cwd`" in editor.call() and "`cwd`" in editor.call()
    assert editor.call(arguments=WHERE | {"cwd": str(editor.tree)}) == str(editor.tree)
    for folder in (editor.tree, editor.main):
        editor.announce(folder, event="PostToolUseFailure")
    assert editor.use(editor.main, "ctx_execute", **WHERE) == str(editor.main)

    # A denied call's event is not taken for that of another call, which has none.
    editor.announce(editor.tree, tool_use_id="denied")
    assert "`cwd`" in editor.call(call_id="other") and "`cwd`" in editor.call("ctx_read", {"id": "readme.txt"})
    assert "kettle" in editor.call("ctx_read", {"id": "readme.txt", "cwd": str(editor.tree)})
    assert "must be" in editor.call("ctx_read", {"id": "readme.txt", "cwd": str(editor.box.home)})
    editor.box.cli("daemon", "stop")
    assert "has restarted" in editor.call()


def test_a_checkout_that_is_gone_or_another_projects_is_refused(editor):
    box = editor.box
    box.sh("git clone -q . ../clone")
    editor.announce(box.root / "clone", agent_id="cloned")
    assert "was started for" in editor.call()
    editor.announce(editor.tree)
    box.sh(f"git worktree remove --force {editor.tree}")
    assert "no longer exists" in editor.call()
    assert editor.call() == str(editor.main)


def test_an_agent_that_changes_directory_keeps_its_checkout(editor):
    editor.box.sh(f"git init -q {editor.tree}/vendor")
    for folder in (editor.tree / "vendor", editor.tree, editor.box.home):
        assert editor.use(folder, "ctx_execute", **WHERE) == str(editor.tree)


def test_one_checkout_needs_no_event(editor):
    assert editor.call() == str(editor.main)
    editor.announce(editor.main, tool_use_id="denied")
    editor.announce(editor.main, agent_id="helper")
    assert [editor.call(call_id=name) for name in "ab"] == [str(editor.main)] * 2
    editor.box.cli("daemon", "stop")
    assert editor.call() == str(editor.main)


def test_a_command_works_in_the_checkout_where_it_is_typed(editor):
    editor.announce(editor.tree, agent_id=None)
    editor.announce(editor.main)
    assert editor.box.ok("sh", "pwd", cwd=editor.tree) == str(editor.tree)
