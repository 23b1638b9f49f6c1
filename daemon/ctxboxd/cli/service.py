"""Writes the systemd units or the LaunchAgent, with this installation's paths filled in."""

import os
import plistlib
import re
import shutil
import subprocess
import sys
from importlib.resources import files

from ctxbox.paths import LOCATING_VARIABLES, Paths, make_private_dir
from ctxbox.system import SYSTEM
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import write_atomically

_PYTHON_ARGUMENTS = ("-P", "-X", "utf8", "-m", "ctxboxd")


def _template(name: str) -> str:
    return files("ctxbox_units").joinpath(name).read_text()


def _quoted(word: str) -> str:
    """Quotes a word for a systemd unit file."""
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _systemd_units(python: str, socket: str, env: dict[str, str]) -> dict[str, str]:
    """Returns each unit's file name and content."""
    if not all(text.isprintable() for text in (python, socket, *env.values())):
        raise Refusal("A path holds a control character, which a unit file can't. Move ctxbox or CTXBOX_HOME.")
    values = {
        "COMMAND": " ".join([_quoted(python), *_PYTHON_ARGUMENTS]),
        "ENVIRONMENT": " ".join(_quoted(f"{name}={value}") for name, value in env.items()),
        "SOCKET": socket.replace("%", "%%"),
    }

    def filled(name: str) -> str:
        # The first line only says that the file is a template.
        _, _, template = _template(f"systemd/{name}").partition("\n")
        return re.sub(r"@(\w+)@", lambda found: values[found[1]], template)

    return {name: filled(name) for name in ("ctxbox.socket", "ctxbox.service")}


def launch_agent(python: str, socket: str, log: str, env: dict[str, str]) -> dict[str, str]:
    """Returns the LaunchAgent's file name and content."""
    agent = plistlib.loads(_template("launchd/ctxbox.plist").encode())
    agent |= {
        "ProgramArguments": [python, *_PYTHON_ARGUMENTS, "--launchd"],
        "EnvironmentVariables": env,
        "StandardErrorPath": log,
    }
    agent["Sockets"]["Listener"]["SockPathName"] = socket
    return {"ctxbox.plist": plistlib.dumps(agent).decode()}


def service_files(paths: Paths, env: dict[str, str], home: str) -> dict[str, str]:
    """Returns the path and content of each file that this system's service manager needs."""
    variables = {"HOME": home} | {name: env[name] for name in LOCATING_VARIABLES if env.get(name)}
    if "CTXBOX_HOME" in variables:
        variables["CTXBOX_HOME"] = paths.data  # The variable may hold a relative path.
    if SYSTEM.service_manager == "launchd":
        folder = f"{home}/Library/LaunchAgents"
        units = launch_agent(sys.executable, paths.socket, paths.log, variables)
    else:
        folder = f"{env.get('XDG_CONFIG_HOME') or f'{home}/.config'}/systemd/user"
        units = _systemd_units(sys.executable, paths.socket, variables)
    return {f"{folder}/{name}": content for name, content in units.items()}


def _tell_manager(units: dict[str, str], installing: bool) -> str | None:
    """Tells the service manager about the units, and returns what went wrong, if anything did."""
    systemctl = ["systemctl", "--user"]
    if SYSTEM.service_manager == "launchd":
        verbs = ("bootout", "bootstrap") if installing else ("bootout",)
        commands = [["launchctl", verb, f"gui/{os.getuid()}", *units] for verb in verbs]
    elif installing:
        commands = [[*systemctl, "daemon-reload"], [*systemctl, "enable", "--now", "ctxbox.socket"]]
    else:
        commands = [[*systemctl, "disable", "--now", "ctxbox.socket", "ctxbox.service"]]
    if not shutil.which(commands[0][0]):
        return f"{commands[0][0]} is not on PATH"
    # Only the last command must succeed: `bootout` fails if the agent wasn't loaded.
    for command in commands:
        done = subprocess.run(command, capture_output=True, text=True)
    return f"`{' '.join(commands[-1])}` failed: {done.stderr.strip()}" if done.returncode else None


def install_service(units: dict[str, str], paths: Paths) -> str | None:
    """Writes and enables the units. Returns what the service manager objected to, if anything."""
    make_private_dir(paths.data)
    make_private_dir(os.path.dirname(paths.socket))
    for path, content in units.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_atomically(path, content.encode(), 0o644)
    return _tell_manager(units, installing=True)


def uninstall_service(units: dict[str, str]) -> str | None:
    """Disables and removes units that exist. Returns what the service manager objected to, if anything."""
    problem = _tell_manager(units, installing=False)
    for path in units:
        os.unlink(path)
    return problem
