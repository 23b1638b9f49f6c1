"""What differs between Linux and macOS, short of the system calls themselves.

For tests, CTXBOX_SIMULATE may list `macos` or only `macos-processes`, and `landlock=N` for an older kernel.
"""

import os
import sys

SIMULATED = [word for word in os.environ.get("CTXBOX_SIMULATE", "").split(",") if word]


class System:
    """Linux's answers."""

    name = "Linux"
    # With /proc comes the adoption of orphans, and with seccomp the record of writes.
    has_proc = has_seccomp = True
    # Whether a socket may be closed while it is on its way to another process.
    keeps_sockets_in_flight = True
    has_keychain = False
    service_manager = "systemd"
    utf8_locale = "C.UTF-8"
    # Where programs keep things, and the variable that moves each.
    settings, data, caches = "~/.config", "~/.local/share", "~/.cache"
    settings_variable, data_variable = "XDG_CONFIG_HOME", "XDG_DATA_HOME"
    claude_managed = "/etc/claude-code"
    # The next step after EPERM on one of the user's own files.
    if_not_permitted = ""

    def settings_folder(self, env: "dict[str, str] | os._Environ[str]", home: str) -> str:
        return env.get(self.settings_variable) or home + self.settings[1:]

    def data_folder(self, env: "dict[str, str] | os._Environ[str]", home: str) -> str:
        return env.get(self.data_variable) or home + self.data[1:]


class MacProcesses(System):
    has_proc = keeps_sockets_in_flight = False


class MacOS(MacProcesses):
    name = "macOS"
    has_seccomp = False
    has_keychain = True
    service_manager = "launchd"
    # macOS 13 has no C.UTF-8.
    utf8_locale = "en_US.UTF-8"
    settings = data = "~/Library/Application Support"
    caches = "~/Library/Caches"
    settings_variable = data_variable = ""
    claude_managed = "/Library/Application Support/ClaudeCode"
    if_not_permitted = (
        "macOS keeps a LaunchAgent out of Documents, Desktop and Downloads. Move the project, or run "
        "`ctxbox service uninstall` so that your editor starts the daemon with its own rights."
    )


_IS_MAC = sys.platform == "darwin" or "macos" in SIMULATED
SYSTEM = MacOS() if _IS_MAC else MacProcesses() if "macos-processes" in SIMULATED else System()
