"""Hands calls to a session's interpreter.

A call is a file `N.SUFFIX` among the sandbox's inputs, with `N.stdin` and `N.cwd` beside it if it has those. The
interpreter hears N on its gate, and answers with the exit code, a space, its directory, a newline and a NUL.
"""

import os
import re
import socket
from contextlib import suppress

import trio

from ctxboxd.jobs.sandbox import write_files
from ctxboxd.languages.language import Script

_ANSWER = re.compile(rb"(\d{1,3}) (/[^\0]*)?\n?\0")
_LONGEST_ANSWER = 1 << 14


class Interpreter:
    def __init__(self, gate: socket.socket) -> None:
        self._gate = trio.SocketStream(trio.socket.from_stdlib_socket(gate))
        self._calls, self._heard = 0, b""
        # Where it says that it is. None once that folder has been removed.
        self.directory: str | None = None

    def write_call(self, script: Script, suffix: str, moves: bool) -> None:
        """`moves` says whether it goes to the script's directory first. Call this from a thread."""
        with suppress(FileNotFoundError):  # Scripts stay, since tracebacks quote them.
            os.unlink(f"{script.inputs}/{self._calls}.stdin")
        self._calls += 1
        contents = {suffix: script.code, ".stdin": script.stdin, ".cwd": script.cwd if moves else None}
        name = f"{script.inputs}/{self._calls}"
        write_files({name + ending: text for ending, text in contents.items() if text is not None})

    async def begin(self) -> None:
        self._heard = b""
        with suppress(trio.BrokenResourceError):
            await self._gate.send_all(b"%d\n" % self._calls)

    async def exit_code(self) -> int:
        """If the interpreter has gone or a script has spoilt the gate, this waits until it is cancelled."""
        with suppress(trio.BrokenResourceError):
            while not (answer := _ANSWER.search(self._heard)):
                if not (more := await self._gate.receive_some(_LONGEST_ANSWER)):
                    break
                self._heard = self._heard[-_LONGEST_ANSWER:] + more
            else:
                self.directory = os.fsdecode(answer[2]).removesuffix("\n") if answer[2] else None
                return int(answer[1])
        await trio.sleep_forever()

    def close(self) -> None:
        self._gate.socket.close()
