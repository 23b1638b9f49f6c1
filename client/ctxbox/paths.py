"""Where ctxbox keeps its files. The client and the daemon must agree, so both use this module."""

import os

from ctxbox.system import SYSTEM

# sun_path holds 104 bytes on macOS and 108 on Linux.
_MAX_SOCKET_PATH = 100
# A job's temporary folder must leave room for the job's own socket names.
_MAX_SCRATCH_ROOT = 52
_SHELL_SAFE = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-")

# The environment variables that move ctxbox's folders.
LOCATING_VARIABLES = ("CTXBOX_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME")
# This is set in every sandboxed job.
IN_SANDBOX_VARIABLE = "CTXBOX_IN_SANDBOX"


class Paths:
    """The folders and files of one user's ctxbox."""

    def __init__(self, env: "dict[str, str] | os._Environ[str]") -> None:
        home = env.get("HOME") or os.path.expanduser("~")
        if env.get("CTXBOX_HOME"):
            config = data = env["CTXBOX_HOME"]
        else:
            config = f"{SYSTEM.settings_folder(env, home)}/ctxbox"
            data = f"{SYSTEM.data_folder(env, home)}/ctxbox"
        self.config_dir = os.path.realpath(config)
        self.data = os.path.realpath(data)
        self.config_file = f"{self.config_dir}/config.toml"
        self.projects = f"{self.data}/projects"
        self.log = f"{self.data}/daemon.log"
        self.lock = f"{self.data}/daemon.lock"

    @property
    def short_dir(self) -> str:
        """The folder for the socket and scratch folders, if the data folder's path is too long or needs quoting."""
        from zlib import crc32

        return f"{os.path.realpath('/tmp')}/ctxbox-{os.getuid()}-{crc32(os.fsencode(self.data)):08x}"

    @property
    def socket(self) -> str:
        path = f"{self.data}/run/daemon.sock"
        return path if len(os.fsencode(path)) <= _MAX_SOCKET_PATH else f"{self.short_dir}/daemon.sock"

    @property
    def scratch_root(self) -> str:
        """The folder that holds each job's temporary folder."""
        path = f"{self.data}/tmp"
        fits = len(path) <= _MAX_SCRATCH_ROOT and _SHELL_SAFE.issuperset(path)
        return path if fits else f"{self.short_dir}/tmp"

    @property
    def private_folders(self) -> tuple[str, ...]:
        """ctxbox's own folders, which no job may read."""
        folders = {self.config_dir, self.data}
        if self.socket.startswith(self.short_dir) or self.scratch_root.startswith(self.short_dir):
            folders.add(self.short_dir)
        return tuple(sorted(folders))


def make_private_dir(path: str) -> None:
    """Creates a folder that only this user can enter, and refuses one that someone else put there."""
    os.makedirs(path, mode=0o700, exist_ok=True)
    status = os.lstat(path)
    if status.st_uid != os.getuid() or os.path.islink(path):
        raise PermissionError(f"{path} is a link or belongs to another user; remove it")
    if status.st_mode & 0o077:
        os.chmod(path, status.st_mode & 0o700)
