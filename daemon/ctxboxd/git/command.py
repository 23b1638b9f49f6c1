"""Asks git itself what can't sensibly be read from its files. Call this from a thread."""

import subprocess
from collections.abc import Iterable, Sequence

from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import trusted_program

_SECONDS = 5
# Nothing that a config file names may run, and nothing is fetched.
_OPTIONS = ("--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "protocol.allow=never")
_ENVIRONMENT = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": "/dev/null", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}


def ask_git(
    git_dir: str, arguments: Sequence[str], search_path: str, writable: Iterable[str], stdin: bytes = b""
) -> bytes | None:
    """Returns the output of a command that only reads, or None if it fails. A git in `writable` is never run."""
    if git := trusted_program(search_path, "git", writable):
        with logging_failure("asking git", expected=(subprocess.SubprocessError,)):
            argv = [git, *_OPTIONS, f"--git-dir={git_dir}", *arguments]
            return subprocess.run(
                argv, input=stdin, capture_output=True, check=True, env=_ENVIRONMENT, cwd="/", timeout=_SECONDS
            ).stdout
    return None
