"""`ctxbox doctor --full`: runs the trials in cli/trials.py, and makes a report that is safe to paste.

The trials get a daemon, a HOME and a project of their own, so they leave nothing behind.
"""

import json
import os
import platform
import pwd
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

from ctxbox import __version__
from ctxbox.connection import call, stop_daemon
from ctxbox.parser import parse
from ctxbox.paths import Paths
from ctxbox.startup import ClientError
from ctxbox.system import SIMULATED, SYSTEM
from ctxboxd.cli.terminal import exiting_on_error, this_process
from ctxboxd.cli.trials import PROJECT_SETTINGS, TRIALS, NotOffered, TrialFailed
from ctxboxd.config.schema import SandboxSettings
from ctxboxd.config.store import ConfigStore
from ctxboxd.project import Caller, find_workspace
from ctxboxd.sandbox.backends.all_backends import NATIVE
from ctxboxd.sandbox.backends.landlock_rules import usable_abi
from ctxboxd.support.checks import Check, format_checks
from ctxboxd.support.errors import UNREADABLE
from ctxboxd.support.masking import mask, secret_values
from ctxboxd.support.safe_path import remove_tree

_TOTAL_SECONDS, _TRIAL_SECONDS = 50, 10
_KEPT_VARIABLES = ("LANG", "PYTHONPATH", "LD_LIBRARY_PATH", "CTXBOX_SIMULATE")
# Doctor's other checks quote rules, sources and paths. This report may be pasted, so it gives only their status.
_MACHINE_CHECKS = ("limits", "simulation", "sandbox", "changes", *NATIVE)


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
        (root / "project/.ctxbox.toml").write_text(PROJECT_SETTINGS)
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
    except NotOffered as lack:
        return Check(trial.__name__, "warn", str(lack))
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
    user = caller.env.get("USER", "")
    with suppress(KeyError):  # In a container, a user may have no account.
        user = pwd.getpwuid(os.getuid()).pw_name
    for word, placeholder in ((user, "<user>"), (platform.node(), "<host>")):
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
        checks += (_run_trial(trial, deadline) for trial in TRIALS)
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
