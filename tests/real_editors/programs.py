"""`programs.py suite BYTES CODE` prints a test log, and `programs.py server` offers the same log over MCP."""

import json
import sys

KEY_LINE = "ERROR test_refund: AssertionError: expected 41 got 42"
LAST_LINE = "SUMMARY: 3000 tests ran"


def log_of(size):
    """3,000 lines and a summary, with the key line in the middle."""
    names = (f"ok {n}" if size < 60_000 else f"tests/test_mod.py::test_case_{n} PASSED" for n in range(1, 3001))
    lines = [name.ljust(size // 3000 - 1, ".") for name in names]
    return "\n".join([*lines[:1499], KEY_LINE, *lines[1500:], LAST_LINE, ""])


def _answer(method, params):
    if method == "initialize":
        server = {"serverInfo": {"name": "other", "version": "1"}, "capabilities": {"tools": {}}}
        return {"result": {"protocolVersion": params["protocolVersion"], **server}}
    if method == "tools/list":
        schema = {"type": "object", "properties": {"size": {"type": "integer"}, "fails": {"type": "boolean"}}}
        return {"result": {"tools": [{"name": "logs", "description": "Logs", "inputSchema": schema}]}}
    if method == "tools/call":
        content = [{"type": "text", "text": log_of(params["arguments"]["size"])}]
        return {"result": {"content": content, "isError": params["arguments"].get("fails", False)}}
    return {"error": {"code": -32601, "message": "Unknown method"}}


if __name__ == "__main__":
    if sys.argv[1] == "suite":
        for line in log_of(int(sys.argv[2])).splitlines():
            print(line)
        sys.exit(int(sys.argv[3]))
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            answer = _answer(message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
