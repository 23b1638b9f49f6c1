"""The facts that differ between Linux and macOS. The system calls that differ stay with their callers.

Tests and benchmarks set CTXBOX_SIMULATE, a comma-separated list, to make Linux act as another system:

    macos             everything in `MacOS` below
    macos-processes   only macOS's handling of processes and sockets
    no-interception   Linux without seccomp notifications, so that a job's writes are not recorded
    landlock=N        a kernel whose Landlock ABI is N
"""

import os
import sys

SIMULATED = [word for word in os.environ.get("CTXBOX_SIMULATE", "").split(",") if word]


class System:
    """The facts for Linux. Subclasses override those that differ."""

    name = "Linux"
    # Whether /proc exists. A system that has it also lets a supervisor adopt a job's orphans.
    has_proc = True
    # Whether a supervisor can intercept a job's syscalls, which it must do to record the job's writes.
    has_seccomp = "no-interception" not in SIMULATED
    # Whether the sender may close a socket that it has passed to another process, before that has received it.
    keeps_sockets_in_flight = True
    has_keychain = False
    # Whether a job's loopback servers can only be opened together with every other service of the machine.
    shares_loopback = False
    service_manager = "systemd"
    utf8_locale = "C.UTF-8"
    # Where programs keep their files, and the environment variables that override that.
    settings, data, caches = "~/.config", "~/.local/share", "~/.cache"
    settings_variable, data_variable = "XDG_CONFIG_HOME", "XDG_DATA_HOME"
    # The folder of the Claude Code settings that an administrator manages.
    claude_managed = "/etc/claude-code"
    # Folders that lead to people's files by another path, and without a symlink.
    path_aliases: tuple[str, ...] = ()
    # What to advise after EPERM on one of the user's own files.
    if_not_permitted = ""

    def settings_folder(self, env: "dict[str, str] | os._Environ[str]", home: str) -> str:
        return env.get(self.settings_variable) or home + self.settings.removeprefix("~")

    def data_folder(self, env: "dict[str, str] | os._Environ[str]", home: str) -> str:
        return env.get(self.data_variable) or home + self.data.removeprefix("~")


class MacProcesses(System):
    """Linux's paths and sandbox, with macOS's handling of processes and sockets. It is only ever simulated."""

    has_proc = False
    keeps_sockets_in_flight = False


class MacOS(MacProcesses):
    name = "macOS"
    has_seccomp = False
    has_keychain = shares_loopback = True
    service_manager = "launchd"
    # macOS 13 has no C.UTF-8.
    utf8_locale = "en_US.UTF-8"
    settings = data = "~/Library/Application Support"
    caches = "~/Library/Caches"
    settings_variable = data_variable = ""
    claude_managed = "/Library/Application Support/ClaudeCode"
    path_aliases = (
        *("/System/Volumes/Data/Users", "/System/Volumes/Data/Volumes", "/System/Volumes/Data/private"),
        *("/.vol", "/.nofollow", "/.resolve"),
    )
    if_not_permitted = (
        "macOS keeps a LaunchAgent out of Documents, Desktop and Downloads. Move the project, or run "
        "`ctxbox service uninstall` so that your editor starts the daemon with its own rights."
    )


def _current_system() -> System:
    if sys.platform == "darwin" or "macos" in SIMULATED:
        return MacOS()
    if "macos-processes" in SIMULATED:
        return MacProcesses()
    return System()


SYSTEM = _current_system()
