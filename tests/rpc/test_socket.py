import json
import os
import socket
import stat

from hypothesis import given
from hypothesis import strategies as st

from ctxbox.connection import LineBuffer
from ctxboxd.rpc.framing import ErrorResponse, Framer, Message, nests_deeper, parse


def request(method, params, request_id=1):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


def test_bad_requests_get_clear_errors_and_service_goes_on(box):
    def execute(**params):
        return request("ctx_execute", {"caller": box.caller, **params})

    cases = [
        (b"{not json", -32700, "Parse error"),
        (b'"\xff"', -32700, "UTF-8"),
        (b"[]", -32600, "empty"),
        ({"id": 1, "method": "doctor"}, -32600, "jsonrpc"),
        (request("nothing", {}), -32601, "ctx_execute"),
        (request("ctx_execute", [1]), -32602, "object"),
        (request("ctx_execute", {"language": "sh", "code": ""}), -32602, "caller"),
        (execute(language="cobol", code=""), -32602, "python"),
        (execute(language="sh", code=["x"]), -32602, "`code`"),
        (execute(language="sh", code="", timeout=-1), -32602, "`timeout`"),
        (execute(language="sh", code="", colour="red"), -32602, "colour"),
        (execute(language="sh", code="#" * (1 << 20) + "#"), -32000, "limits.scriptBytes"),
        (execute(language="sh", code="#" * (16 << 20)), -32600, "limits.requestBytes"),
        (b'{"id":1,"params":' + b"[" * 100 + b"]" * 100 + b"}", -32600, "limits.jsonDepth"),
    ]
    with box.wire() as wire:
        for message, code, cause in cases:
            wire.send(message)
            response = wire.receive()
            assert response["error"]["code"] == code and cause in response["error"]["message"]
            assert response["id"] == (None if code == -32700 or message == b"[]" else 1)
        wire.send(execute(language="sh", code="echo fine"))
        assert wire.receive()["result"]["text"] == "fine\n"


def test_batches_notifications_and_concurrent_calls(box):
    def shell(code, request_id):
        return request("ctx_execute", {"caller": box.caller, "language": "sh", "code": code}, request_id)

    with box.wire() as wire:
        wire.send(shell("until [ -e go ]; do sleep 0.02; done", "waits"))
        wire.send([shell("echo a", "a"), 5, {"jsonrpc": "2.0", "method": "daemon.status"}])
        assert [response["id"] for response in wire.receive()] == ["a", None]
        wire.send({name: value for name, value in shell("touch go", 0).items() if name != "id"})
        wire.peer.shutdown(socket.SHUT_WR)
        assert wire.receive()["id"] == "waits"


def test_the_socket_is_private(box):
    path = box.socket_path
    assert [stat.S_IMODE(os.stat(item).st_mode) for item in (path, os.path.dirname(path))] == [0o600, 0o700]


@given(st.lists(st.binary(max_size=30).map(lambda line: b"x" + line.replace(b"\n", b""))), st.integers(1, 40))
def test_both_ends_find_the_same_lines_however_they_arrive(lines, step):
    data = b"".join(line + b"\n" for line in lines) + b"unfinished"
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    daemon, client = Framer(), LineBuffer()
    assert [line for piece in pieces for line in daemon.feed(piece, 1024)] == lines
    assert [line for piece in pieces for line in client.feed(piece)] == lines


def test_an_oversized_line_keeps_its_id_wherever_that_stands():
    for line in (b'{"jsonrpc":"2.0","id":7,"params":"%s"}', b'{"params":{"id":1,"a":"%s"},"jsonrpc":"2.0","id":7}'):
        fault, following = Framer().feed(line % (b"x" * 5000) + b"\nnext\n", 1024)
        assert (fault.id, following) == (7, b"next")


json_values = st.recursive(
    st.none() | st.integers() | st.text('ab[]{}"\\'),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["id", "method", "jsonrpc", "{"]), inner),
)


def depth(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if items is None else 1 + max(map(depth, items), default=0)


@given(json_values, st.integers(0, 4))
def test_depth_ignores_brackets_in_strings(value, limit):
    assert nests_deeper(json.dumps(value).encode(), limit) == (depth(value) > limit)


@given(st.binary() | json_values.map(lambda value: json.dumps(value).encode()))
def test_any_line_parses_to_messages_or_faults(line):
    parsed = parse(line, 100)
    assert all(isinstance(item, Message | ErrorResponse) for item in (parsed if isinstance(parsed, list) else [parsed]))
