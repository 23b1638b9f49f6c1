"""The trials of `ctxbox doctor --full`, which try ctxbox's protections and features for real on this machine.

Each runs in a throwaway project, which is the current directory, and returns what it saw.
"""

import json
import os
import select
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from ctxbox.connection import call
from ctxbox.paths import Paths
from ctxbox.startup import ClientError
from ctxboxd.editors.events import parse_if_json, value_at
from ctxboxd.editors.registration import QUICK_PROGRAM

_WAIT_SECONDS = 5
_RUN_MILLISECONDS = 5000
_STANDBY_RUNS = 5
# Python itself never exits with this code.
_REFUSED_EXIT_CODE = 77
PROJECT_SETTINGS = 'sandbox.hide = ["hidden.txt"]\npolicy.deny = ["Bash(forbidden-program *)"]\n'
_TOKEN = "tok_0123456789abcdefghijklmnop"
_OWN_SERVER = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).sendall(b"worked")
    print(server.accept()[0].recv(9).decode())
"""
_OWN_TERMINAL = """
import os, pty
pid, terminal = pty.fork()
if not pid:
    os.execv("/bin/sh", ["sh", "-c", "test -t 0 && echo worked >/dev/tty; sleep 1"])
print(os.read(terminal, 99).decode())
"""
_CALL_WITH_TOKEN = """
import os, urllib.request
print(os.environ["TRIAL_TOKEN"][::-1])
headers = {"Authorization": "Bearer " + os.environ["TRIAL_TOKEN"]}
urllib.request.urlopen(urllib.request.Request("http://localhost:%d/", headers=headers), timeout=3)
"""


class TrialFailed(Exception):
    """A trial found that something doesn't work on this machine."""


class NotOffered(Exception):
    """This machine's sandbox lacks a feature, and ctxbox says so itself."""


def _run(language: str, code: str, timeout: int = _RUN_MILLISECONDS) -> dict[str, Any]:
    return dict(call("ctx_execute", {"language": language, "code": code, "timeout": timeout}))


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise TrialFailed(otherwise)


def _soon(condition: Callable[[], object]) -> bool:
    """Returns whether a condition comes true within a few seconds."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(condition())


def _is_refused(statement: str) -> bool:
    """Returns whether a statement raises OSError in the sandbox. A script that never starts fails the trial."""
    script = f"import socket, sys\ntry:\n    {statement}\nexcept OSError:\n    sys.exit({_REFUSED_EXIT_CODE})"
    reply = _run("python", script)
    _expect(reply["exitCode"] in (0, _REFUSED_EXIT_CODE), f"the script didn't run: {reply['text'][:200]}")
    return bool(reply["exitCode"] == _REFUSED_EXIT_CODE)


def _try_feature(language: str, code: str) -> None:
    """Runs a script that prints "worked". Its failure is a fault unless the reply explains it."""
    text = _run(language, code)["text"]
    if not text.startswith("worked"):
        hints = [line.removeprefix("sandbox: ") for line in text.split("\n") if line.startswith("sandbox: ")]
        raise NotOffered(hints[0]) if hints else TrialFailed(text[-300:])


@contextmanager
def _with_settings(lines: str, **variables: str) -> Iterator[None]:
    file = Path(Paths(os.environ).config_file)
    usual = file.read_text()
    file.write_text(usual + lines)
    os.environ.update(variables)
    try:
        yield
    finally:
        file.write_text(usual)
        for name in variables:
            del os.environ[name]


def standby() -> str:
    for number in range(_STANDBY_RUNS):
        started = time.monotonic()
        text = _run("shell", f"echo $(({number} + 40))")["text"]
        took = time.monotonic() - started
        _expect(text.startswith(f"{number + 40}\n"), f"run {number + 1} answered {text[:200]!r}")
        _expect(_soon(lambda: call("daemon.status", {})["standbys"]), "no standby was started")
        time.sleep(0.1)  # By then it has been stopped, as it would be between an agent's calls.
    return f"{_STANDBY_RUNS} runs, the last in {took * 1000:.0f} ms"


def timeout() -> str:
    seconds = f"20.{os.getpid()}"
    reply = _run("shell", f"echo begun; (env -i sleep {seconds} &); sleep {seconds}", timeout=700)
    _expect(reply["timedOut"] and "begun" in reply["text"], f"it answered {reply['text'][:200]!r}")
    left = (each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", seconds])
    _expect(not any(left), "a process was left running")
    return "the job and its children were ended, and its output was kept"


def write() -> str:
    outside = Path("../outside.txt").resolve()
    outside.write_text("kept")
    is_refused = _is_refused(f"open({str(outside)!r}, 'w')")
    _expect(is_refused and outside.read_text() == "kept", "a script changed a file outside its project")
    return "refused outside the project"


def network() -> str:
    with socket.create_server(("127.0.0.1", 0)) as port, socket.socket(socket.AF_UNIX) as local:
        local.bind("host.sock")
        local.listen()
        _is_refused(f"socket.create_connection({port.getsockname()}, 2)")
        _is_refused("socket.socket(socket.AF_UNIX).connect('host.sock')")
        # A connection may succeed inside the sandbox's own network, so only these servers can tell.
        reached, _, _ = select.select([port, local], [], [], 0)
        _expect(not reached, "a script reached a server outside its sandbox")
    return "a port and a Unix socket of this machine stayed closed"


def hidden() -> str:
    file = Path("hidden.txt")
    file.write_text("not-for-scripts")
    try:
        _expect(_is_refused("open('hidden.txt').read()"), "a script read a hidden file")
    except ClientError as refusal:
        raise NotOffered(str(refusal)) from None
    finally:
        file.unlink()
    return "a denied file in the project can't be read"


def undo() -> str:
    file = Path("notes.txt")
    file.write_text("first")
    reply = _run("shell", "echo second > notes.txt")
    _expect(file.read_text() == "second\n" and reply["changes"], f"no change was reported: {reply['text'][:200]}")
    undo_text = call("ctx_undo", {"id": reply["id"], "paths": ["notes.txt"]})["text"]
    _expect(file.read_text() == "first", undo_text[:200])
    return "a changed file was reported and restored"


def read() -> str:
    file = Path.home() / "diary.txt"
    file.write_text("not-for-scripts")
    _expect(_is_refused(f"open({str(file)!r}).read()"), "a script read a file in HOME")
    return "a file in HOME can't be read"


def server() -> str:
    _try_feature("python", _OWN_SERVER)
    return "a script reached a server of its own"


def token() -> str:
    def answer(listener: socket.socket) -> bytes:
        with listener.accept()[0] as connection:
            request = connection.recv(4096)
            connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
        return request

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        listener.settimeout(_WAIT_SECONDS)
        port, request = listener.getsockname()[1], thread.submit(answer, listener)
        grant = f'grants = ["trial"]\ngrant.trial = {{tokens = ["TRIAL_TOKEN"], hosts = ["localhost:{port}"]}}\n'
        with _with_settings(grant, TRIAL_TOKEN=_TOKEN):
            try:
                text = _run("python", _CALL_WITH_TOKEN % port)["text"]
            except ClientError as refusal:
                socket.create_connection(("127.0.0.1", port)).close()  # This ends the thread's wait.
                raise NotOffered(str(refusal)) from None
        _expect(not request.exception() and _TOKEN.encode() in request.result(), f"it didn't arrive: {text[:300]}")
    # The script prints it backwards, since a reply masks the real one.
    _expect(_TOKEN[::-1] not in text, "the script held the real token")
    return "an allowed host got a token through the proxy, and the script had a stand-in"


def terminal() -> str:
    _try_feature("python", _OWN_TERMINAL)
    with ExitStack() as opened:
        ends = [opened.enter_context(open(end, "rb", buffering=0)) for end in os.openpty()]
        name = os.ttyname(ends[1].fileno())
        _expect(_is_refused(f"open({name!r}, 'rb', buffering=0)"), "a script opened a terminal from outside")
    return "a script had a pseudo-terminal of its own, and one from outside stayed closed"


def tmp() -> str:
    path = f"/tmp/ctxbox-trial-{os.urandom(4).hex()}"
    text = _run("shell", 'file=$(mktemp) && cat > "$file" <<END && cat "$file"\nworked\nEND')["text"]
    _expect(text.startswith("worked"), f"mktemp or a here-document failed: {text[:200]}")
    try:
        _try_feature("shell", f"echo worked > {path} && cat {path}")
        _expect(not os.path.exists(path), "a script wrote to the machine's /tmp")
    finally:
        Path(path).unlink(missing_ok=True)
    return "mktemp works, and a script has a /tmp of its own"


def session() -> str:
    def run(code: str) -> dict[str, Any]:
        return dict(call("ctx_execute", {"language": "shell", "code": code, "session": "trial"}))

    replies = [run(code) for code in ("kept=42; exit 0", "exit 1", "echo $kept")]
    call("ctx_read", {"id": "session:trial", "stop": True})
    codes = [reply["exitCode"] for reply in replies]
    _expect(codes == [0, 1, 0] and replies[-1]["text"].startswith("42"), f"its calls ended with {codes}")
    return "a shell session kept its state, and each call's exit code"


def shell() -> str:
    def run(command: str) -> subprocess.CompletedProcess[str]:
        argv = [*QUICK_PROGRAM, "shell", "-c", command]
        return subprocess.run(argv, input="worked", capture_output=True, text=True, timeout=_WAIT_SECONDS)

    first, second = run('cat > "$TMPDIR/kept"; exit 3'), run('cat "$TMPDIR/kept"')
    _expect((first.returncode, second.stdout) == (3, "worked"), (first.stderr + second.stderr)[:300])
    if shutil.which("zsh"):
        done = run("zsh -fc 'cat <<END\nworked\nEND'")
        _expect(done.stdout == "worked\n", f"a here-document failed in zsh: {done.stderr[:200]}")
    return "`ctxbox shell` passed input and an exit code, and kept a file for its next command"


def index() -> str:
    def finds(word: str) -> object:
        return call("ctx_search", {"queries": [word]})["results"][0]["hits"]

    file = Path("code.py")
    file.write_text("def weigh_tamarind():\n    pass\n")
    _expect(finds("tamarind"), "the first search didn't find a function")
    file.write_text("def weigh_quince():\n    pass\n")
    _expect(finds("quince"), "the search after an edit didn't see it")
    return "the first search found a function, and the next an edit"


def _send_event(name: str, command: str) -> str:
    """Returns the hook's answer to an event of Claude Code's own shell."""
    call_fields = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": command, "tool_response": {}}
    event = {"hook_event_name": name, "session_id": "trial", "cwd": os.getcwd(), **call_fields}
    argv = [*QUICK_PROGRAM, "hook", "claude-code"]
    done = subprocess.run(argv, input=json.dumps(event), capture_output=True, text=True, timeout=_WAIT_SECONDS)
    return done.stdout + done.stderr


def hook() -> str:
    answer = _send_event("PreToolUse", "forbidden-program now")
    decision = value_at(parse_if_json(answer), "hookSpecificOutput", "permissionDecision")
    _expect(decision == "deny", f"a denied command got the answer {answer[:200]!r}")
    return "a denied command was refused"


def history() -> str:
    file = Path("plan.txt")
    for number in range(2):
        # The second round needs the watcher, as the first one's checkpoint has already listed the files.
        file.write_text(content := f"plan {number}")
        _send_event("PreToolUse", command := f"rm plan.txt # {number}")
        file.unlink()
        started = time.monotonic()
        _send_event("PostToolUse", command)
        took = time.monotonic() - started
        text = call("ctx_undo", {})["text"]
        _expect(file.exists() and file.read_text() == content, text[:300])
    return f"a file that an editor's own shell deleted came back; its hook took {took * 1000:.0f} ms"


# The report gives each trial under its function's name.
TRIALS = (
    *(standby, timeout, write, read, hidden, network, server, token, terminal, tmp),
    *(session, shell, undo, index, hook, history),
)
