"""`ctxbox doctor --full`: tries each of ctxbox's protections and features for real on this machine.

The trials get a daemon, a HOME and a project of their own, so they leave nothing behind.
"""

import getpass
import json
import os
import platform
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from ctxbox import __version__
from ctxbox.connection import call, stop_daemon
from ctxbox.parser import parse
from ctxbox.paths import Paths
from ctxbox.startup import ClientError
from ctxbox.system import SIMULATED, SYSTEM
from ctxboxd.cli.terminal import exiting_on_error, this_process
from ctxboxd.config.schema import SandboxSettings
from ctxboxd.config.store import ConfigStore
from ctxboxd.editors.events import parse_if_json, value_at
from ctxboxd.editors.registration import QUICK_PROGRAM
from ctxboxd.project import Caller, find_workspace
from ctxboxd.sandbox.backends.all_backends import NATIVE
from ctxboxd.sandbox.backends.landlock_rules import usable_abi
from ctxboxd.support.checks import Check, format_checks
from ctxboxd.support.errors import UNREADABLE
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.safe_path import remove_tree

_TOTAL_SECONDS, _TRIAL_SECONDS, _WAIT_SECONDS = 22, 10, 5
_RUN_MILLISECONDS = 5000
_STANDBY_RUNS = 5
# Python itself never exits with this code.
_REFUSED_EXIT_CODE = 77
_PROJECT_SETTINGS = 'sandbox.hide = ["hidden.txt"]\npolicy.deny = ["Bash(forbidden-program *)"]\n'
_KEPT_VARIABLES = ("LANG", "PYTHONPATH", "LD_LIBRARY_PATH", "CTXBOX_SIMULATE")
# Doctor's other checks quote rules, sources and paths. This report may be pasted, so it gives only their status.
_MACHINE_CHECKS = ("limits", "simulation", "sandbox", "changes", "tools", *NATIVE)


class TrialFailed(Exception):
    """A trial found that something doesn't work on this machine."""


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
    reply = _run("shell", f"echo begun; (sleep {seconds} &); sleep {seconds}", timeout=700)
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


def index() -> str:
    def finds(word: str) -> object:
        return call("ctx_search", {"queries": [word]})["results"][0]["hits"]

    file = Path("code.py")
    file.write_text("def weigh_tamarind():\n    pass\n")
    call("ctx_index", {"path": "code.py"})
    _expect(finds("tamarind"), "an indexed function wasn't found")
    file.write_text("def weigh_quince():\n    pass\n")
    _expect(_soon(lambda: finds("quince")), "an edit wasn't noticed")
    return "a function was found, and so was an edit"


def hook() -> str:
    arguments = {"command": "forbidden-program now"}
    event = {"hook_event_name": "PreToolUse", "cwd": os.getcwd(), "tool_name": "Bash", "tool_input": arguments}
    argv = [*QUICK_PROGRAM, "hook", "claude-code"]
    done = subprocess.run(argv, input=json.dumps(event), capture_output=True, text=True, timeout=_WAIT_SECONDS)
    decision = value_at(parse_if_json(done.stdout), "hookSpecificOutput", "permissionDecision")
    _expect(decision == "deny", f"a denied command got the answer {(done.stdout + done.stderr)[:200]!r}")
    return "a denied command was refused"


# Each trial returns what it saw, or raises TrialFailed. The report gives it under its function's name.
_TRIALS = (standby, timeout, write, network, hidden, undo, index, hook)


def _machine() -> Check:
    version = platform.mac_ver()[0] or platform.release()
    with suppress(*UNREADABLE):  # macOS has no os-release file.
        version += f" ({platform.freedesktop_os_release()['PRETTY_NAME']}), Landlock {usable_abi()}"
    simulated = f", simulating {', '.join(SIMULATED)}" if SIMULATED else ""
    system = f"{SYSTEM.name} {version}, {platform.machine()}{simulated}"
    return Check("machine", "ok", f"ctxbox {__version__}, Python {platform.python_version()}, {system}")


def _doctors_checks() -> Iterator[Check]:
    """Yields plain `ctxbox doctor`'s checks of the machine, and the status of any other that isn't ok."""
    for check in msgspec.convert(call("doctor", {"runtimes": False})["checks"], list[Check]):
        if check.name in _MACHINE_CHECKS and check.status != "fail":
            yield check
        elif check.status != "ok":
            yield Check(check.name, check.status, "`ctxbox doctor` has the details")


@contextmanager
def _throwaway_user(sandbox: SandboxSettings) -> Iterator[None]:
    """Switches to a temporary HOME, data folder and project. Only the user's choice of sandbox carries over."""
    settings = {
        "sandbox.mode": sandbox.mode,
        "sandbox.backend": sandbox.backend,
        "sandbox.changes": sandbox.changes,
        "sandbox.overlayHome": sandbox.overlay_home,
        "python.interpreter": sys.executable,
    }
    # A sandbox sees less of /tmp than it does of a real project's surroundings.
    parent = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
    root = Path(tempfile.mkdtemp(prefix="ctxbox-", dir=parent)).resolve()
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    search_path = os.environ.get("PATH", os.defpath)
    os.environ.clear()
    os.environ.update(kept, PATH=search_path, HOME=f"{root}/home", CTXBOX_HOME=f"{root}/data")
    paths = Paths(os.environ)
    try:
        for name in ("home", "data", "project"):
            (root / name).mkdir(mode=0o700)
        Path(paths.config_file).write_text(
            "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items())
        )
        (root / "project/.ctxbox.toml").write_text(_PROJECT_SETTINGS)
        with chdir(root / "project"):
            yield
    finally:
        stop_daemon(paths)
        for folder in (str(root), paths.short_dir):
            remove_tree(folder)


def _give_up(*_: object) -> None:
    raise TrialFailed("it didn't answer in time")


def _run_trial(trial: Callable[[], str], deadline: float) -> Check:
    if (left := deadline - time.monotonic()) <= 0:
        return Check(trial.__name__, "fail", "not tried, as the others took too long")
    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, min(left, _TRIAL_SECONDS))
    try:
        return Check(trial.__name__, "ok", trial())
    except (TrialFailed, ClientError, OSError, subprocess.SubprocessError) as error:
        return Check(trial.__name__, "fail", str(error))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _anonymised(text: str, caller: Caller, project: str) -> str:
    """Returns the text without secrets, or the names of the project, the home folder, the user or the host."""
    text = mask(text, secret_values(caller.env))
    folders = {project: "<project>", caller.home: "~"}
    for folder in sorted(folders, key=len, reverse=True):
        if len(folder) > 1:
            text = re.sub(rf"{re.escape(folder)}(?![\w-])", folders[folder], text)
    for word, placeholder in ((getpass.getuser(), "<user>"), (platform.node(), "<host>")):
        if word:
            text = re.sub(rf"(?<=[/@]){re.escape(word)}\b", placeholder, text)
    return text


def _all_checks(caller: Caller) -> list[Check]:
    deadline = time.monotonic() + _TOTAL_SECONDS
    checks = [_machine()]
    workspace = find_workspace(caller)
    config = ConfigStore(Paths(os.environ)).load_despite_problems(workspace, caller, workspace.root)
    sandbox = config.settings.sandbox
    try:
        checks += _doctors_checks()
    except ClientError as error:
        checks.append(Check("daemon", "fail", str(error)))
    if sandbox.network == "allow":
        checks.append(Check("settings", "warn", "your settings open the network; the trials below keep it closed"))
    with _throwaway_user(sandbox):
        checks += (_run_trial(trial, deadline) for trial in _TRIALS)
    return [Check(each.name, each.status, _anonymised(each.detail, caller, workspace.root)) for each in checks]


def main() -> None:
    options = parse(sys.argv[1:])
    with exiting_on_error():
        checks = _all_checks(this_process())
    failed = any(check.status == "fail" for check in checks)
    result = {"text": format_checks(checks), "failed": failed, "checks": msgspec.to_builtins(checks)}
    print(json.dumps(result) if options.json else result["text"])
    sys.exit(failed)


if __name__ == "__main__":
    main()
