"""Sends the real daemon calls and hook events with odd values. Each must get a result or a refusal, never a crash.

python -m fuzz.live [CALLS]
"""

import json
import random
import socket
import sys
from contextlib import suppress

from bench.common import throwaway_box
from ctxbox.hook import GREETING
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.tools.all_operations import OPERATIONS

TEXTS = [
    *("", " ", "\0", "a\nb", "\x1b[2J", "\ud83d", "🦉語", "²", "a" * 300, "é/" * 3000, "9" * 5000, "-", "(", "[z-a]"),
    *("\\", "!", "%", '"', ".", "a.md", "a.md/b", "loop", "pipe", "tmp:/a", "pluginData:/a", "run:1", "run:0", "1-"),
    *("sh", "python", "stdout", "echo a", "tamarind", "session:a", "changes", "a.png", "http://a.test", "http://[", "http://a.test:99999", "http://xn--"),
]  # fmt: skip
NUMBERS = [0, 1, -1, 2, 17, 300, 4000, 1.5, 1e308, 2**31, 2**63, 2**64, 10**400]
USUAL = {
    "language": "sh", "code": "echo a | tee made", "path": "a.md", "commands": ["echo a"], "id": "run:1", "queries": ["tamarind"],
    "url": "http://a.test", "command": "ls",
}  # fmt: skip
EVENTS = ("PreToolUse", "PostToolUse", "postToolUse", "PostToolUseFailure", "SessionStart", "PreCompact")


def odd_value(chance):
    one = chance.choice(chance.choice([TEXTS, TEXTS, NUMBERS, [True, False, None, [], {}]]))
    return chance.choice([one, one, one, [one], [one, one], [{"command": "true", "label": one}]])


def with_odd_values(chance, usual, names):
    return usual | {chance.choice(names): odd_value(chance) for _ in range(chance.randint(1, 2))}


def odd_call(box, chance):
    name = chance.choice([name for name in OPERATIONS if name != "doctor"])
    fields = OPERATIONS[name].params.__struct_fields__
    params = with_odd_values(chance, {key: USUAL[key] for key in fields if key in USUAL}, [*fields, "_meta"])
    caller = box.caller
    if chance.random() < 0.1:
        variables = ["PATH", "CLAUDE_PROJECT_DIR", "CLAUDE_CONFIG_DIR", "KUBECONFIG", "LC_=", "TERM"]
        caller = caller | {"env": with_odd_values(chance, box.env, variables), "parent": chance.choice(NUMBERS)}
    return name, {"caller": caller, **params}


def send_odd_event(box, socket_path, chance):
    given = with_odd_values(chance, {"command": "make"}, ["command", "file_path", "url", "files", "replacements"])
    response = with_odd_values(chance, {"stdout": "line\n" * 3000}, ["stdout", "stderr", "exit_code", "content"])
    event = {
        "hook_event_name": chance.choice(EVENTS),
        "tool_name": chance.choice(["Bash", "Read", "Edit", "WebFetch", "mcp__a"]),
        "tool_input": given,
        "tool_response": chance.choice([response, json.dumps(response)]),
    }
    event = with_odd_values(chance, event, ["cwd", "session_id", "source", "tool_input", "tool_response", "other"])
    header = "\0".join([chance.choice(list(EDITORS)), "1", str(box.project), *map("=".join, box.env.items())]).encode()
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(socket_path)
        link.sendall(GREETING + len(header).to_bytes(4, "big") + header + json.dumps(event).encode())
        link.shutdown(socket.SHUT_WR)
        with suppress(ConnectionResetError):
            json.loads(link.makefile("rb").read().strip() or "{}")


def crashes(box, calls, seed):
    """Makes the calls, and returns the distinct errors that the daemon logged."""
    box.configure({"policy.deny": ["WebFetch", "Read(secret)"], "limits.backgroundLifetime": 2000})
    box.write("a.md", "tamarind")
    box.write("a.png", b"\x89PNG\r\n")
    box.sh("ln -s loop loop; mkfifo pipe")
    chance, socket_path = random.Random(seed), box.socket_path
    with box.wire() as wire:
        for number in range(calls):
            if number % 3:
                wire.ask(*odd_call(box, chance))
                while "method" in (response := wire.receive()):
                    pass
                assert "result" in response or response["error"]["message"]
            else:
                send_odd_event(box, socket_path, chance)
    reports = [report.partition("\n20")[0] for report in box.log.split(" ERROR ")[1:]]
    return list({report.splitlines()[-1][:40]: report[-700:] for report in reports}.values())


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 30_000
    with throwaway_box() as victim:
        found = crashes(victim, count, seed=None)
    print(*found, f"{count:,} calls and events, {len(found)} kinds of crash", sep="\n\n")
    sys.exit(bool(found))
