"""Questions in the editor, with the official MCP client in both forms of elicitation."""

from contextlib import asynccontextmanager

import anyio
import pytest
from mcp.types import ElicitResult

from allow.test_allow import socket_server
from editors.test_hooks import hook
from harness import USER_WHO_SEES_OUR_PORTS, http_server

YES = ElicitResult(action="accept", content={"decision": "allow for this conversation"})
NO = ElicitResult(action="accept", content={"decision": "deny"})
NOT_YES = {
    "no": NO,
    "empty": ElicitResult(action="accept", content={}),
    "no content": ElicitResult(action="accept"),
    "true": ElicitResult(action="accept", content={"decision": True}),
    "decline": ElicitResult(action="decline", content=YES.content),
    "cancel": ElicitResult(action="cancel"),
    "silence": None,
}
DOWNLOAD = "echo ran >> count; curl -fsS http://files.example.test/a"
slow = pytest.mark.slow


class User:
    """Sits at an editor, and gives each question the same answer."""

    def __init__(self):
        self.answer, self.seconds, self.questions = YES, 0, []

    async def asked(self, _context, params):
        self.questions.append(params)
        await anyio.sleep(self.seconds if self.answer else 2)
        # After silence comes a yes that is too late.
        return self.answer or YES

    async def call(self, tool, **arguments):
        return (await self.client.call_tool(tool, arguments)).content[0].text

    async def shell(self, code, **arguments):
        return await self.call("ctx_execute", language="shell", code=code, **arguments)


@pytest.fixture
def box(make_box_with_proxy):
    box = make_box_with_proxy(USER_WHO_SEES_OUR_PORTS)
    with http_server(lambda request: f"got {request.path}") as box.upstream:
        box.env["http_proxy"] = box.upstream.url
        yield box


@pytest.fixture(params=["legacy", "auto"])
def editor(request, box, anyio_backend):
    @asynccontextmanager
    async def conversation():
        user = User()
        async with box.mcp(mode=request.param, elicitation_callback=user.asked) as user.client:
            assert (user.client.protocol_version == "2026-07-28") == (request.param == "auto")
            yield user

    return conversation


@slow
async def test_a_yes_does_not_outlive_a_cleared_conversation(box, editor):
    call = {"tool_name": "mcp__ctxbox__ctx_execute", "tool_input": {"language": "shell", "code": DOWNLOAD}}
    async with editor() as user:
        await user.shell("true")
        for session, questions in (("first", 1), ("first", 1), ("second", 2)):
            hook(box, "PreToolUse", session_id=session, **call)
            assert "got" in await user.shell(DOWNLOAD) and len(user.questions) == questions


async def test_a_yes_lets_the_same_run_go_on_for_this_conversation_only(box, editor):
    async with editor() as user:
        # The user takes longer than the script may.
        user.seconds = 1.2
        assert "got http://files.example.test/a" in await user.shell(DOWNLOAD, timeout=1000)
        assert (box.project / "count").read_text() == "ran\n"
        assert "got" in await user.shell(DOWNLOAD)
        [question] = user.questions
        [(name, field)] = question.requested_schema["properties"].items()
        assert '"files.example.test"' in question.message
        assert question.requested_schema["required"] == [name] and "default" not in field
    assert "allow host files.example.test" in box.run("shell", DOWNLOAD).stdout
    assert "for one conversation" in box.cli("log").stdout


@slow
@pytest.mark.parametrize("answer", NOT_YES)
async def test_anything_else_is_a_no(box, editor, answer):
    box.configure({"limits.questionTimeout": 700})
    async with editor() as user:
        user.answer = NOT_YES[answer]
        assert "`ctxbox allow host files.example.test`" in await user.shell(DOWNLOAD)
        assert len(user.questions) == 1 and (box.project / "count").read_text() == "ran\n"
        assert "got" not in await user.shell(DOWNLOAD) and not box.upstream.requests


@slow
async def test_a_yes_after_the_script_gave_up_says_to_run_it_again(editor):
    async with editor() as user:
        user.seconds = 1
        assert "run it again" in await user.shell(f"{DOWNLOAD} --max-time 0.3")
        assert "got" in await user.shell(DOWNLOAD) and len(user.questions) == 1


@slow
async def test_a_session_keeps_its_state_and_a_batch_asks_once(editor):
    async with editor() as user:
        assert "got" in await user.shell(f"x=kept; {DOWNLOAD}", session="s")
        assert "kept" in await user.shell(f"{DOWNLOAD}; echo $x", session="s")
        user.seconds = 2
        reply = await user.call(
            "ctx_batch_execute", commands=["curl -s http://b.test/"] * 3, concurrency=3, timeout=1500
        )
        assert reply.count("got") == 3 and len(user.questions) == 2


@slow
async def test_the_rest_is_asked_afterwards(box, editor):
    box.env["FLAVOUR"] = "lime"
    box.write(box.root / "sibling/a")
    with socket_server(box.root / "db/socket") as client, http_server(lambda _: "local") as local:
        box.write("client.py", client)
        scripts = {"printenv FLAVOUR || ${FLAVOUR?}": "lime", "echo 1 | tee ../sibling/b": "1"}
        scripts |= {"python3 client.py": "pong", f"curl -sS {local.url}": "local"}
        async with editor() as user:
            for script, output in scripts.items():
                reply = await user.shell(script)
                assert "run it again" in reply and "ctxbox allow" not in reply, reply
                assert (await user.shell(script)).strip() == output
            assert len(user.questions) == len(scripts)


@slow
async def test_denies_logins_docker_and_outside_are_never_asked(box, editor):
    box.env["SHOP_TOKEN"] = "tamarind"
    box.write(box.home / ".pgpass", "tamarind")
    box.write("secret")
    box.configure({"policy.deny": ["Read(secret)", "WebFetch(domain:files.example.test)"]})
    with socket_server(box.root / "run/docker.sock") as client:
        box.write("client.py", client)
        async with editor() as user:
            for script in (
                DOWNLOAD,
                "cat secret",
                "cat ~/.pgpass",
                "${SHOP_TOKEN?}",
                "python3 client.py",
                "touch ~/.zshrc",
            ):
                assert "sandbox:" in await user.shell(script), script
            assert not user.questions


@slow
@pytest.mark.parametrize("answer", [YES, NO])
async def test_a_job_cannot_flood_the_user(editor, answer):
    async with editor() as user:
        user.answer = answer
        await user.shell("for n in $(seq 20); do curl -s http://h$n.test/ & done; wait")
        assert len(user.questions) == 3
        await user.shell(DOWNLOAD)
        assert len(user.questions) == (4 if answer is YES else 3)


@slow
async def test_a_scripts_text_stays_text(editor):
    async with editor() as user:
        await user.shell(f'# "\u202e\x1b[2J harmless\n{DOWNLOAD}')
        assert all(line.isprintable() for line in user.questions[0].message.split("\n"))


@slow
async def test_ask_rules_ask(box, editor):
    rules = '{"permissions": {"ask": ["Bash(touch *)", "Read(./notes)", "WebFetch"], "deny": ["Bash(rm *)"]}}'
    box.write(box.home / ".claude/settings.json", rules)
    box.write("notes", "private")
    async with editor() as user:
        assert "denied" in await user.shell("touch a; rm b") and not user.questions
        user.answer = NO
        assert "approval" in await user.shell("touch no") and not (box.project / "no").exists()
        user.answer = YES
        for _ in range(2):
            await user.shell("echo ran >> count; touch yes")
        assert (box.project / "count").read_text() == "ran\nran\n" and len(user.questions) == 2
        # A yes covers only that very script.
        for name in "xy":
            await user.call("ctx_batch_execute", commands=[f"touch $(basename /{name})"])
            assert (box.project / name).exists() and f"basename /{name}" in user.questions[-1].message
        assert "run it again" in await user.shell("cat notes")
        assert await user.shell("cat notes") == "private"
    async with editor() as user:
        assert "private" in await user.call("ctx_read", id="notes")
        assert "indexed" in await user.call("ctx_fetch_and_index", url=box.upstream.url)
        assert len(user.questions) == 2


@slow
async def test_a_yes_to_a_folder_lifts_no_deny_inside_it(box, editor):
    rules = '{"permissions": {"ask": ["Read(./private/**)", "Read(~/.ssh/**)"], "deny": ["Read(**/*.key)"]}}'
    box.write(box.home / ".claude/settings.json", rules)
    for name in ("private/notes", "private/deep/a.key", box.home / ".ssh/id"):
        box.write(name, "tamarind" if name != "private/notes" else "plain")
    async with editor() as user:
        await user.call("ctx_index", path="private")
        reply = await user.shell("cat private/notes private/deep/a.key")
        assert "plain" in reply and "tamarind" not in reply + await user.shell("cat ~/.ssh/id")
        assert len(user.questions) == 1


def test_a_repeated_call_that_is_unknown_runs_nothing(box):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
    }
    call = {"name": "ctx_execute", "arguments": {"language": "shell", "code": DOWNLOAD}, "_meta": meta}
    wire = box.bridge(handshake=False)
    asked = wire.request("tools/call", call)["result"]
    answers = dict.fromkeys(asked["inputRequests"], YES.model_dump(exclude_none=True))
    repeated = call | {"requestState": asked["requestState"], "inputResponses": answers}
    assert "got" in wire.request("tools/call", repeated)["result"]["content"][0]["text"]
    assert "not run again" in wire.request("tools/call", repeated)["result"]["content"][0]["text"]
    assert (box.project / "count").read_text() == "ran\n"
