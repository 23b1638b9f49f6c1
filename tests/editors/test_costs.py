"""Which tools each editor is told of, how long a digest may be, and what `stats` counts."""

import ast
import json
import random
import re
from pathlib import Path

import pytest

import ctxboxd
from ctxboxd.config.schema import Settings
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.installer import apply_edits, installation_state, plan_edits, registrations_for
from ctxboxd.editors.settings import parse_settings
from ctxboxd.tools.listing import MCP_TOOLS, bytes_in_request, listing_for
from digest.test_shapes import SAMPLES
from editors.test_hooks import hook

DUPLICATES = {"run_python", "run_javascript"}
# What the installers of earlier releases added to the server's entry.
FORMER = {"claude-code": {"alwaysLoad": True}, "codex": {"omit_tools_from": ["deferred"]}}


def listed(wire):
    return {tool["name"]: tool for tool in wire.request("tools/list")["result"]["tools"]}


def ran(box, stdout, command="tool"):
    """Returns what replaces the output of a command that succeeded in Claude Code."""
    response = {"stdout": stdout, "stderr": ""}
    answer = hook(box, "PostToolUse", tool_name="Bash", tool_input={"command": command}, tool_response=response)
    return answer["hookSpecificOutput"]["updatedToolOutput"]["stdout"] if answer else stdout


def extracted_files():
    """What `tar -xv` prints: about 50 KB, whose digest could fill any budget."""
    chance = random.Random(1)
    return "".join(f"app/part{n // 20}/{''.join(chance.choices('bdgklmnpst', k=12))}.py\n" for n in range(1800))


@pytest.mark.parametrize("editor", EDITORS.values(), ids=EDITORS)
def test_an_editor_gets_a_short_list_and_a_way_to_all_but_the_duplicates(editor):
    listing = listing_for(editor, Settings())
    assert {*listing.listed, *listing.withheld} == set(MCP_TOOLS) - DUPLICATES
    # The rest of each limit is for the opening sentences.
    assert bytes_in_request(listing, editor) < (2000 if editor.name == "claude-code" else 4600)
    assert listing_for(editor, Settings(list_all_tools=True)).loaded == MCP_TOOLS
    assert listing_for(editor, Settings(), hidden=["ctx_read", "ctx_execute"]).listed == MCP_TOOLS


def test_no_message_names_a_tool_that_the_model_may_lack():
    """A tool that some editor doesn't list at first is named only by its fellows, or by the hook, which checks."""
    sure = set.intersection(*(set(listing_for(editor, Settings()).listed) for editor in EDITORS.values()))
    fellows = {"index/fetch.py", "index/first_search.py", "tools/fetch.py", "tools/index.py", "tools/search.py"}
    package, named = Path(ctxboxd.__file__).parent, {}
    for file in package.rglob("*.py"):
        source = file.read_text()
        if not any(tool in source for tool in set(MCP_TOOLS) - sure):
            continue
        nodes = list(ast.walk(ast.parse(source)))
        docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
        texts = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
        words = {word for text in texts if isinstance(text, str) and " " in text for word in re.findall(r"\w+", text)}
        if tools := words & (set(MCP_TOOLS) - sure):
            named[str(file.relative_to(package))] = tools
    assert named and named.keys() <= fellows
    assert not DUPLICATES & set.union(*named.values())


def test_a_plain_client_lists_every_tool_and_an_unlisted_one_can_still_be_called(box):
    assert tuple(listed(box.bridge())) == MCP_TOOLS
    wire = box.bridge("--editor", "claude-code")
    tools = listed(wire)
    assert [name for name in tools if "_meta" in tools[name]] == ["ctx_execute", "ctx_read"]
    assert "run_python" not in tools and "42" in wire.tool("run_python", code="print(42)")
    assert box.cli("mcp", "--editor", "emacs").returncode == 2


@pytest.mark.slow
def test_gemini_is_told_of_the_other_tools_when_the_model_asks(box):
    wire = box.bridge("--editor=gemini")
    tools = listed(wire)
    assert list(tools) == ["ctx_execute", "ctx_read", "ctx_undo"] and "ctx_search" in tools["ctx_read"]["description"]
    wire.ask_tool("ctx_read", {"id": "tools:all"}, "load")
    assert wire.receive()["method"] == "notifications/tools/list_changed"
    assert listed(wire).keys() == set(MCP_TOOLS) - DUPLICATES
    assert "ctx_search" in wire.receive()["result"]["content"][0]["text"]


@pytest.mark.slow
def test_the_model_is_told_if_the_editor_ignores_a_changed_list(box):
    wire = box.bridge("--editor", "gemini")
    wire.ask_tool("ctx_read", {"id": "tools:all"}, "load")
    _, reply = wire.receive(), wire.receive()["result"]
    assert reply["isError"] and "listAllTools" in reply["content"][0]["text"]


def as_released(item, editor):
    server = {key: value[:-2] if "--editor" in str(value) else value for key, value in item.server.items()}
    return item._replace(server=server | FORMER.get(editor, {}), former_server={})


def install_as_released(editor, home, data, env):
    items = registrations_for(editor, None, env, str(home))
    old = [as_released(item, editor) if item.server else item for item in items]
    apply_edits(plan_edits(old, str(data), True), str(data), True)
    return items


@pytest.mark.parametrize("editor", EDITORS)
def test_an_earlier_releases_entry_is_updated_or_removed(tmp_path, editor):
    home, data = tmp_path / "home", str(tmp_path / "data")
    items = install_as_released(editor, home, data, {})
    assert installation_state(items, data) == "outdated"
    for item, edit in zip(items, plan_edits(items, data, installing=True), strict=True):
        assert not item.server or parse_settings(item.file, edit.after)[item.section]["ctxbox"] == item.server
    assert all(edit.after is None for edit in plan_edits(items, data, installing=False))


@pytest.mark.slow
def test_doctor_says_to_install_again_over_an_earlier_release(box):
    install_as_released("claude-code", box.home, box.data, box.env)
    assert "warn editors" in box.call("doctor", {"runtimes": False})["text"]
    box.cli("install", "claude-code")
    state = box.home / ".claude.json"
    assert "alwaysLoad" not in state.read_text()
    # From now on the setting is the user's own.
    state.write_text(state.read_text().replace('"command"', '"alwaysLoad": true, "command"'))
    assert "wrote" not in box.cli("install", "claude-code").stdout
    assert "warn editors" not in box.call("doctor", {"runtimes": False})["text"]


@pytest.mark.slow
def test_a_digest_is_longer_than_the_editors_preview_only_to_show_something(box):
    files = extracted_files()
    assert len(ran(box, files).encode()) <= 2200
    # The editor would show this one whole, the agent has searched for the next, and the last hides a failure.
    assert len(ran(box, files[:29_000])) > 3000 and len(ran(box, files, "find app")) > 3000
    failed = ran(box, f"{files}tar: Error: app/data is corrupt\n")
    assert len(failed) > 3000 and "corrupt" in failed
    assert len(ran(box, SAMPLES["Matches"](1500))) > 3000
    assert len(ran(box, SAMPLES["Text"](1500))) > 3000


@pytest.mark.slow
def test_stats_subtracts_all_that_is_added_and_counts_each_request(box):
    opening = hook(box, "SessionStart")["hookSpecificOutput"]["additionalContext"]
    hook(box, "UserPromptSubmit")
    digest = ran(box, extracted_files())
    advice = hook(box, "PreToolUse", tool_name="Bash", tool_input={"command": "curl https://example.org"})
    ran(box, "short")
    box.cli("daemon", "stop")
    stats = json.loads(box.cli("stats", "--json").stdout)
    returned = {name: row["returned"] for name, row in stats["byTool"].items()}
    editor = EDITORS["claude-code"]
    assert returned == {
        "openings": len(opening),
        "tool list": bytes_in_request(listing_for(editor, Settings()), editor),
        "hook": len(digest.encode()),
        "notes": len(advice["hookSpecificOutput"]["additionalContext"]),
    }
    saved = 2200 - sum(returned.values())
    assert stats["total"]["saved"] == saved < 0 and re.search(r"^total .* -\d", stats["text"], re.MULTILINE)
    carried = 3 * (returned["openings"] + returned["tool list"]) + 2 * returned["hook"] + returned["notes"]
    assert (stats["overRequests"]["calls"], stats["overRequests"]["saved"]) == (3, 2 * 2200 - carried)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("editor", "success", "failure"),
    [("", 30_000, 30_000), ("claude-code", 2200, 10_000), ("opencode", 11_777, 11_777), ("copilot", 900, 900)],
)
def test_a_tools_reply_is_counted_against_the_editors_own_shell(box, editor, success, failure):
    wire = box.bridge(*(["--editor", editor] if editor else []))
    listed(wire)
    replies = [wire.tool("ctx_execute", language="sh", code=f"seq 100000; exit {code}") for code in (0, 1)]
    replies += [wire.tool("ctx_read", id="run:1", lines="1-50"), wire.tool("ctx_read", id="run:9")]
    stats = box.call("stats")
    tool_list = stats["byTool"].get("tool list", {"returned": 0})["returned"]
    assert stats["total"]["saved"] == success + failure - len("".join(replies).encode()) - tool_list
    assert bool(tool_list) == (not editor)
