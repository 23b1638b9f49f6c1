"""What ctxbox adds to each request, how the model gets the other tools, and whether `stats` counts what happened."""

import json
import re

import pytest

from ctxboxd.tools.listing import MCP_TOOLS
from real_editors.drivers import PlainCodex

CLAUDE_CODE_LIMIT, LIMIT = 2500, 5000
# Codex gives a model that can't search for tools these three with its first MCP server, whichever that is.
CODEX_RESOURCE_TOOLS = ("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource")


def size_of(value):
    """The bytes of JSON, written as the editors send it."""
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def added_by_installing(editor, steps):
    """Returns how much longer each request of the same conversation is once ctxbox is installed."""

    def sizes():
        editor.play(*steps)
        return [size_of(request.body) for request in editor.model.requests]

    usual = sizes()
    editor.install()
    return [ours - theirs for ours, theirs in zip(sizes(), usual, strict=True)]


def codexs_own_bytes(editor):
    tools = editor.model.requests[0].body.get("tools", ()) if type(editor) is PlainCodex else ()
    return sum(size_of(tool) + 1 for tool in tools if tool.get("name") in CODEX_RESOURCE_TOOLS)


def test_each_request_carries_little_of_ctxbox(bare, record_property):
    added = added_by_installing(bare, [bare.shell("echo broken; exit 3"), bare.shell("echo fine")] * 2)
    record_property("added", added[0])
    # Timings and process ids vary by a few characters.
    assert max(added) - min(added) < 100, added
    ours = max(added) - codexs_own_bytes(bare)
    assert 0 < ours <= (CLAUDE_CODE_LIMIT if bare.name == "claude-code" else LIMIT), added
    stats = bare.box.call("stats")
    assert -stats["total"]["saved"] == pytest.approx(ours, abs=350) and stats["overRequests"]["calls"] == len(added)


def test_codex_defers_the_tools_for_a_newer_model_that_calls_them_directly(open_editor, monkeypatch, record_property):
    monkeypatch.setattr(PlainCodex, "model_name", "gpt-5.5")
    editor = open_editor("codex-plain")
    [added] = added_by_installing(editor, [])
    record_property("added", added)
    assert added <= LIMIT and "tool_search" in editor.model.requests[0].tools


def test_a_tool_that_is_not_loaded_can_be_found_and_called(editor):
    editor.box.approve(editor.name)
    editor.box.write("notes.md", "The tamarind is ripe.\n")
    loading = editor.loading("ctx_index")
    *_, indexed = editor.play(*loading, editor.mcp("ctx_index", path="notes.md", chunk_size=100))
    first, *_, calling, _ = [editor.model.requests[0], *editor.model.requests]
    assert "indexed" in indexed and "notes.md" in indexed
    assert ("chunk_size" in json.dumps(first.body)) == (not loading) and "chunk_size" in json.dumps(calling.body)
    assert "run_python" not in json.dumps(first.body)


def test_the_tool_that_advice_names_can_be_called(editor):
    editor.box.approve(editor.name)
    editor.box.write("big.csv", "".join(f"{n},row\n" for n in range(12_000)))
    call = editor.mcp("ctx_execute_file", path="big.csv", language="shell", code="echo $(wc -l < $FILE) rows")
    advice, *_, answer = editor.play(editor.shell("cat big.csv"), *editor.loading("ctx_execute_file"), call)
    assert "12000 rows" in answer and set(re.findall(r"use (ctx_\w+)", advice)) == {"ctx_execute_file"}
    assert ("tools:all" in advice) == (editor.name == "gemini")


def test_the_user_can_have_every_tool_in_each_request(open_editor):
    editor = open_editor("claude-code")
    editor.install()
    editor.box.configure({"listAllTools": True})
    editor.play()
    assert {editor.mcp(tool).name for tool in MCP_TOOLS} <= set(editor.model.requests[0].tools)


def test_stats_counts_what_the_editor_would_have_shown(bare):
    def totals(_request):
        counted.append(bare.box.call("stats")["byTool"].get("hook", {"shown": 0, "returned": 0}))

    steps = [bare.shell(f"suite {size} {code}") for size in (23_000, 150_000) for code in (0, 1)]
    usual = bare.play(*steps)
    bare.install()
    counted = []
    ours = bare.play(*(lambda request, step=step: totals(request) or step for step in [*steps, bare.shell("true")]))
    for without, shown, before, after in zip(usual, ours, counted, counted[1:], strict=False):
        # The editor's own words around an output, and Codex's escapes, aren't counted.
        for name, text in (("shown", without), ("returned", shown)):
            assert after[name] - before[name] == pytest.approx(len(text.encode()), rel=0.15, abs=400), name


def test_routine_output_takes_no_more_than_claude_codes_preview(open_editor):
    editor = open_editor("claude-code")
    editor.box.stub("unpack", "for n in $(seq 3000); do echo app/part$((n / 20))/file_$n.py; done")
    step = editor.shell("unpack")
    [preview] = editor.play(step)
    editor.install()
    [digest] = editor.play(step)
    assert "3,000 lines" in digest and len(digest.encode()) <= len(preview.encode())
