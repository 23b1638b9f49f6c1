import json
import os
import signal
import sys

import pytest
from mcp.types import ListRootsResult, Root

from harness import CTXBOX, processes_with, unique_seconds, wait_until
from scripts import PRINT_42, PROGRAMS

either_era = pytest.mark.parametrize("mode", ["legacy", "auto"])


def shell(code):
    return {"name": "ctx_execute", "arguments": {"language": "shell", "code": code}}


@pytest.mark.slow
async def test_the_official_client_runs_every_language(box, anyio_backend):
    async with box.mcp() as client:
        assert client.protocol_version == "2026-07-28"
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert {"ctx_execute", "run_python", "run_javascript"} <= tools.keys()
        assert "timeout: ms" in tools["ctx_execute"].description
        for language, code in PRINT_42.items():
            box.which(PROGRAMS[language])
            result = await client.call_tool("ctx_execute", {"language": language, "code": code})
            assert (result.content[0].text.strip(), result.is_error) == ("42", False), language


@either_era
async def test_progress_roots_and_errors(box, anyio_backend, mode):
    opened = box.write(box.root / "opened 项目" / "a").parent
    heard = []

    async def roots(_context):
        return ListRootsResult(roots=[Root(uri=opened.as_uri())])

    async def progress(value, _total, _message):
        heard.append(value)

    async with box.mcp(mode=mode, list_roots_callback=roots) as client:
        result = await client.call_tool(**shell("sleep 1.3; pwd"), progress_callback=progress)
        assert result.content[0].text.strip() == str(opened)
        assert len(heard) >= 2 and heard == sorted(set(heard))
        for arguments, cause in [
            ({"language": "cobol", "code": ""}, "Unknown language"),
            ({"language": "sh", "code": 5}, "`code`"),
            ({"language": "sh", "code": "exit 3"}, "exit 3"),
        ]:
            result = await client.call_tool("ctx_execute", arguments)
            assert result.is_error and cause in result.content[0].text


def test_versions(box):
    wire = box.bridge(handshake=False)
    refused = wire.request("tools/list", {"_meta": {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}})
    assert (refused["error"]["code"], refused["error"]["data"]["supported"]) == (-32022, ["2026-07-28"])
    for asked, given in [("2024-11-05", "2024-11-05"), ("2025-03-26", "2025-03-26"), ("1999", "2025-11-25")]:
        assert wire.request("initialize", {"protocolVersion": asked})["result"]["protocolVersion"] == given
    assert wire.request("tools/call", {"name": "doctor"})["error"]["code"] == -32602
    assert wire.request("daemon.stop")["error"]["code"] == -32601


def test_plain_tools_reply_in_json_and_follow_the_config(box):
    wire = box.bridge()
    reply = wire.tool("run_python", code="import sys; print('a'); sys.exit('b')")
    assert json.loads(reply) == {"exitCode": 1, "stdout": "a\n", "stderr": "b\n"}
    reply = wire.tool("run_javascript", code="console.log(await Promise.resolve(typeof import.meta.url))")
    assert json.loads(reply)["stdout"] == "string\n"
    assert json.loads(wire.tool("run_python", code="while True: pass", timeout=300))["timedOut"]
    box.configure({"maxOutputSize": 1000})
    assert "maxOutputSize" in json.loads(wire.tool("run_python", code="print('x' * 5000)"))["stdout"]
    assert "run_python" in json.dumps(wire.request("tools/list"))
    box.configure({"python.enabled": False})
    assert wire.receive()["method"] == "notifications/tools/list_changed"
    assert "run_python" not in json.dumps(wire.request("tools/list"))


@pytest.mark.slow
def test_replies_are_strict_utf8(box):
    wire = box.bridge()
    box.configure({"maxOutputSize": 5000})
    (box.project / os.fsdecode(b"caf\xe9")).touch()
    scripts = [f"print('{'a' * n}' + '🦉語' * 30000)" for n in range(4)]
    scripts += ["import os; os.write(1, b'\\xff\\xfe\\x00')", "import os; os.system('ls')", "print('\ud83e')"]
    for code in scripts:
        assert wire.tool("ctx_execute", language="python", code=code).encode()
        assert json.loads(wire.tool("run_python", code=code))["stdout"].encode()


def test_cancelling_ends_the_script_and_gets_no_response(box):
    wire, seconds = box.bridge(), unique_seconds()
    wire.ask("tools/call", shell(f"sleep {seconds}"), "slow")
    wait_until(lambda: processes_with(seconds))
    wire.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "slow"}})
    wait_until(lambda: not processes_with(seconds))
    assert wire.request("ping") == {"jsonrpc": "2.0", "id": 1, "result": {}}


@pytest.mark.slow
def test_a_session_outlives_the_daemon_and_nothing_runs_twice(box):
    wire, seconds = box.bridge(), unique_seconds()
    box.cli("daemon", "stop")
    assert wire.tool("ctx_execute", language="sh", code="echo back") == "back\n"
    wire.ask("tools/call", shell(f"echo once >> count; sleep {seconds}"))
    wait_until(lambda: processes_with(seconds))
    os.kill(box.pid, signal.SIGKILL)
    assert "Interrupted" in wire.receive()["error"]["message"]
    assert wire.tool("ctx_execute", language="sh", code="cat count") == "once\n"


HOST = """
import subprocess, sys, time
bridges = [subprocess.Popen([sys.argv[1], "mcp"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(20)]
request = sys.stdin.buffer.readline()
for bridge in bridges:
    bridge.stdin.write(request); bridge.stdin.flush()
print(*[bridge.pid for bridge in bridges], flush=True)
sys.stdin.readline()
for bridge in bridges[:10]:
    bridge.stdin.close()
time.sleep(600)
"""


@pytest.mark.slow
def test_bridges_and_their_jobs_end_with_the_editor(box):
    seconds = unique_seconds()
    host = box.start("-c", HOST, CTXBOX, program=sys.executable)
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": shell(f"sleep {seconds}")}
    host.stdin.write(json.dumps(request).encode() + b"\n")
    host.stdin.flush()
    bridges = set(map(int, host.stdout.readline().split()))
    wait_until(lambda: len(processes_with(seconds)) == 20, 60)
    host.stdin.write(b"\n")
    host.stdin.flush()
    wait_until(lambda: len(processes_with(seconds)) == 10)
    host.kill()
    wait_until(lambda: not processes_with(seconds) and not bridges & set(processes_with("ctxbox mcp")))
    assert box.call("daemon.status")["jobs"] == 0


@pytest.mark.parametrize(("version", "has_id"), [("2025-06-18", True), ("2025-11-25", False), (None, False)])
def test_errors_follow_each_revisions_schema(box, version, has_id):
    wire = box.bridge(handshake=False)
    if version:
        wire.request("initialize", {"protocolVersion": version, "capabilities": {}})
    wire.send(b"{not json")
    assert (answer := wire.receive())["error"]["code"] == -32700 and ("id" in answer) == has_id
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
    error = wire.request("tools/list", {"_meta": meta})["error"]
    assert error["code"] == -32602 and "clientCapabilities" in error["message"]
