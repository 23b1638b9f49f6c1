"""Arranges for Claude Code's shell to set a failure's output aside, which `ctxbox/set_aside.py` does.

It does so only for a command that is listed here, so a background command keeps its output, and so does
any command that a broken hook or a dead daemon didn't see. Call this from a thread.
"""

import os
import re
import shlex
import shutil
import time
from contextlib import suppress
from pathlib import Path

from ctxbox.saved import lies_at
from ctxbox.set_aside import key_of
from ctxboxd.editors.events import Event, Surroundings, text_at, value_at
from ctxboxd.editors.registration import QUICK_PROGRAM
from ctxboxd.support.files import read_text_or_empty

_NAME = re.compile(r"[\w-]{1,100}")
_STALE_SECONDS = 2 * 86_400


def exit_handler(awaited: str) -> str:
    """Shell code for bash and zsh. It prints nothing, keeps the exit code, and yields to the user's own trap."""

    def on_exit(invocation: str) -> str:
        # zsh also runs it when a subshell exits, in the middle of the command.
        helper = f'{shlex.join([*QUICK_PROGRAM, "--set-aside", awaited])} "${{{invocation}-}}"'
        return f"{{ case $?:${{ZSH_SUBSHELL-0}} in [1-9]*:0) {helper} || : ;; esac; }} 2>/dev/null"

    for_zsh = f"__ctxbox_exit() {{ {on_exit('ZSH_EXECUTION_STRING')}; }}; zshexit_functions+=(__ctxbox_exit)"
    return (
        f'\nif [ -n "${{ZSH_VERSION-}}" ]; then eval {shlex.quote(for_zsh)}\n'
        f'elif [ -z "$(trap -p EXIT)" ]; then trap {shlex.quote(on_exit("BASH_EXECUTION_STRING"))} EXIT; fi\n'
    )


def _begin_session(awaited: str, env_file: str) -> None:
    """The editor runs this file's content before each command."""
    handler = exit_handler(awaited)
    if lies_at(env_file, "session-env/*/*.sh") and handler not in read_text_or_empty(env_file):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(env_file, flags, 0o600), "wb") as file:
            file.write(os.fsencode(handler))
    for session in os.scandir(os.path.dirname(awaited)):
        if session.stat().st_mtime < time.time() - _STALE_SECONDS:
            shutil.rmtree(session.path)


def _list(awaited: str, name: str) -> None:
    os.makedirs(awaited, mode=0o700, exist_ok=True)
    Path(awaited, name).touch()


def follow(event: Event, around: Surroundings, wants_output: bool) -> None:
    if not _NAME.fullmatch(event.session):
        return
    awaited, listed = f"{around.data}/awaited/{event.session}", f"{key_of(event.command)}.command"
    # If any of this fails, the output is left as the editor gives it.
    with suppress(OSError):
        if event.moment == "start":
            _begin_session(awaited, around.env.get("CLAUDE_ENV_FILE", ""))
        elif event.tool != "shell":
            return
        elif wants_output and not value_at(event.payload, "tool_input", "run_in_background"):
            _list(awaited, listed)
        else:
            if _NAME.fullmatch(task := text_at(event.response, "backgroundTaskId")):
                _list(awaited, f"{task}.background")
            os.unlink(f"{awaited}/{listed}")
