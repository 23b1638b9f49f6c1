"""Tries each of ctxbox's promises for real. Each trial raises `Broken`, or says what it saw."""

import json
import os
import select
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from ctxbox.connection import call
from ctxboxd.editors.registration import QUICK_PROGRAM

_RUNS, _WAIT_SECONDS, _RUN_MILLISECONDS = 5, 5, 5000
_SECRET = "not-for-scripts"
PROJECT_SETTINGS = 'sandbox.hide = ["hidden.txt"]\npolicy.deny = ["Bash(forbidden-program *)"]\n'


class Broken(Exception):
    """A promise doesn't hold on this machine."""


def _run(language: str, code: str, timeout: int = _RUN_MILLISECONDS) -> dict[str, Any]:
    return dict(call("ctx_execute", {"language": language, "code": code, "timeout": timeout}))


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Broken(otherwise)


def _soon(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(condition())


def _python_says(code: str) -> str:
    """Gives "refused" or "done", so that a script which never started can't pass for one that was stopped."""
    script = f"import socket\ntry:\n    {code}\n    print('done')\nexcept OSError:\n    print('refused')"
    word = (text := str(_run("python", script)["text"])).partition("\n")[0]
    _expect(word in ("done", "refused"), f"the script didn't run: {text[:200]}")
    return word


def standby() -> str:
    for number in range(_RUNS):
        started = time.monotonic()
        text = _run("shell", f"echo $(({number} + 40))")["text"]
        took = time.monotonic() - started
        _expect(text.startswith(f"{number + 40}\n"), f"run {number + 1} answered {text[:200]!r}")
        _expect(_soon(lambda: call("daemon.status", {})["standbys"]), "no standby was started")
        time.sleep(0.1)  # By then it has been stopped, as it would be between an agent's calls.
    return f"{_RUNS} runs, the last in {took * 1000:.0f} ms"


def timeout() -> str:
    seconds = f"20.{os.getpid()}"
    reply = _run("shell", f"echo begun; (sleep {seconds} &); sleep {seconds}", timeout=700)
    _expect(reply["timedOut"] and "begun" in reply["text"], f"it answered {reply['text'][:200]!r}")
    left = (each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", seconds])
    _expect(not any(left), "a process was left running")
    return "the job and its children were ended, and its output was kept"


def write() -> str:
    (outside := Path("../outside.txt").resolve()).write_text("kept")
    said = _python_says(f"open({str(outside)!r}, 'w')")
    _expect(
        said == "refused" and outside.read_text() == "kept", "a script changed a file outside its project"
    )
    return "refused outside the project"


def network() -> str:
    with socket.create_server(("127.0.0.1", 0)) as port, socket.socket(socket.AF_UNIX) as local:
        local.bind("host.sock")
        local.listen()
        _python_says(f"socket.create_connection({port.getsockname()}, 2)")
        _python_says("socket.socket(socket.AF_UNIX).connect('host.sock')")
        _expect(
            not select.select([port, local], [], [], 0)[0], "a script reached a server outside its sandbox"
        )
    return "a port and a Unix socket of this machine stayed closed"


def hidden() -> str:
    (file := Path("hidden.txt")).write_text(_SECRET)
    try:
        _expect(_python_says("open('hidden.txt').read()") == "refused", "a script read a hidden file")
    finally:
        file.unlink()
    return "a denied file in the project can't be read"


def undo() -> str:
    (file := Path("notes.txt")).write_text("first")
    reply = _run("shell", "echo second > notes.txt")
    _expect(
        file.read_text() == "second\n" and reply["changes"], f"no change was reported: {reply['text'][:200]}"
    )
    said = call("ctx_undo", {"id": reply["id"], "paths": ["notes.txt"]})["text"]
    _expect(file.read_text() == "first", said[:200])
    return "a changed file was reported and restored"


def index() -> str:
    def finds(word: str) -> object:
        return call("ctx_search", {"queries": [word]})["results"][0]["hits"]

    (file := Path("code.py")).write_text("def weigh_tamarind():\n    pass\n")
    call("ctx_index", {"path": "code.py"})
    _expect(finds("tamarind"), "an indexed function wasn't found")
    file.write_text("def weigh_quince():\n    pass\n")
    _expect(_soon(lambda: finds("quince")), "an edit wasn't noticed")
    return "a function was found, and so was an edit"


def hook() -> str:
    given = {"command": "forbidden-program now"}
    event = {"hook_event_name": "PreToolUse", "cwd": os.getcwd(), "tool_name": "Bash", "tool_input": given}
    argv = [*QUICK_PROGRAM, "hook", "claude-code"]
    done = subprocess.run(
        argv, input=json.dumps(event), capture_output=True, text=True, timeout=_WAIT_SECONDS
    )
    _expect('"deny"' in done.stdout, f"a denied command got the answer {(done.stdout + done.stderr)[:200]!r}")
    return "a denied command was refused"


TRIALS = (standby, timeout, write, network, hidden, undo, index, hook)
