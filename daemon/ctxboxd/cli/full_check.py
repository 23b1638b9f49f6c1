"""`ctxbox doctor --full`. The trials get a daemon, a HOME and a project of their own, so they leave nothing behind."""

import getpass
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import msgspec

from ctxbox import __version__, lifecycle
from ctxbox.connection import call
from ctxbox.parser import parse
from ctxbox.paths import Paths
from ctxbox.startup import ClientError
from ctxbox.system import SIMULATED, SYSTEM
from ctxboxd.cli.self_test import PROJECT_SETTINGS, TRIALS, Broken
from ctxboxd.config.schema import SandboxSettings
from ctxboxd.config.store import ConfigStore
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import find_workspace
from ctxboxd.sandbox.backends.all_backends import NATIVE
from ctxboxd.sandbox.backends.rights import usable_abi
from ctxboxd.support.checks import Check, as_text
from ctxboxd.support.errors import Refusal
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.safe_path import remove_tree

_TRIAL_SECONDS, _ALL_SECONDS = 10, 22
# The other checks quote rules, sources and paths, so a report that may be pasted gives only their status.
_ABOUT_THE_MACHINE = ("limits", "simulation", "sandbox", "changes", "tools", *NATIVE)


def _machine() -> Check:
    version = platform.mac_ver()[0] or platform.release()
    with suppress(OSError):
        version += f" ({platform.freedesktop_os_release()['PRETTY_NAME']}), Landlock {usable_abi()}"
    simulated = f", simulating {', '.join(SIMULATED)}" if SIMULATED else ""
    python = f"Python {platform.python_version()}"
    return Check(
        "machine",
        "ok",
        f"ctxbox {__version__}, {python}, {SYSTEM.name} {version}, {platform.machine()}{simulated}",
    )


def _usual_checks() -> Iterator[Check]:
    for check in msgspec.convert(call("doctor", {"runtimes": False})["checks"], list[Check]):
        if check.name in _ABOUT_THE_MACHINE and check.status != "fail":
            yield check
        elif check.status != "ok":
            yield Check(check.name, check.status, "`ctxbox doctor` has the details")


@contextmanager
def _throwaway_user(sandbox: SandboxSettings) -> Iterator[None]:
    """Of the user's settings it takes only those that choose how the sandbox is made."""
    chosen = {
        "mode": sandbox.mode,
        "backend": sandbox.backend,
        "changes": sandbox.changes,
        "overlayHome": sandbox.overlay_home,
    }
    # In /tmp a sandbox would see less than it does of a real project.
    root = Path(
        tempfile.mkdtemp(prefix="ctxbox-", dir="/var/tmp" if os.access("/var/tmp", os.W_OK) else None)
    ).resolve()
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in ("LANG", "PYTHONPATH", "LD_LIBRARY_PATH", "CTXBOX_SIMULATE")
    }
    search_path = os.environ.get("PATH", os.defpath)
    os.environ.clear()
    os.environ.update(kept, PATH=search_path, HOME=f"{root}/home", CTXBOX_HOME=f"{root}/data")
    paths = Paths(os.environ)
    try:
        for name in ("home", "data", "project"):
            (root / name).mkdir(mode=0o700)
        settings = {f"sandbox.{key}": value for key, value in chosen.items()} | {
            "python.interpreter": sys.executable
        }
        Path(paths.config_file).write_text(
            "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items())
        )
        (root / "project/.ctxbox.toml").write_text(PROJECT_SETTINGS)
        with chdir(root / "project"):
            yield
    finally:
        lifecycle.stop(paths)
        for folder in (str(root), paths.short_dir):
            remove_tree(folder)


def _give_up(*_: object) -> None:
    raise Broken("it didn't answer in time")


def _tried(trial: Callable[[], str], deadline: float) -> Check:
    if (left := deadline - time.monotonic()) <= 0:
        return Check(trial.__name__, "fail", "not tried, as the others took too long")
    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, min(left, _TRIAL_SECONDS))
    try:
        return Check(trial.__name__, "ok", trial())
    except (Broken, ClientError, OSError, subprocess.SubprocessError) as error:
        return Check(trial.__name__, "fail", str(error))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _anonymous(text: str, caller: Caller, project: str) -> str:
    text = mask(text, secret_values(caller.env))
    for folder, name in sorted(
        {project: "<project>", caller.home: "~"}.items(), key=lambda item: -len(item[0])
    ):
        text = re.sub(rf"{re.escape(folder)}(?![\w-])", name, text) if len(folder) > 1 else text
    for word, name in ((getpass.getuser(), "<user>"), (platform.node(), "<host>")):
        text = re.sub(rf"(?<=[/@]){re.escape(word)}\b", name, text) if word else text
    return text


def _examine(caller: Caller) -> list[Check]:
    deadline, checks = time.monotonic() + _ALL_SECONDS, [_machine()]
    workspace = find_workspace(caller)
    sandbox = (
        ConfigStore(Paths(os.environ)).despite_problems(workspace, caller, workspace.root).settings.sandbox
    )
    try:
        checks += _usual_checks()
    except ClientError as error:
        checks.append(Check("daemon", "fail", str(error)))
    if sandbox.network == "allow":
        checks.append(
            Check("settings", "warn", "your settings open the network; the trials below keep it closed")
        )
    with _throwaway_user(sandbox):
        checks += (_tried(trial, deadline) for trial in TRIALS)
    return [Check(each.name, each.status, _anonymous(each.detail, caller, workspace.root)) for each in checks]


def main() -> None:
    options = parse(sys.argv[1:])
    try:
        checks = _examine(Caller(cwd=os.getcwd(), env=dict(os.environ)))
    except (Refusal, ClientError, OSError) as error:
        sys.exit(f"ctxbox: {error}")
    failed = any(check.status == "fail" for check in checks)
    result = {"text": as_text(checks), "failed": failed, "checks": msgspec.to_builtins(checks)}
    print(json.dumps(result) if options.json else result["text"])
    sys.exit(failed)


if __name__ == "__main__":
    main()
