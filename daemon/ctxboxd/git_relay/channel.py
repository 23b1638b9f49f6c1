"""The daemon's end of the FIFOs that `job_side.py` describes. A job can write their folder, so no link is followed."""

import errno
import os
import re
import stat
from contextlib import ExitStack, suppress

import msgspec
import trio

from ctxboxd.git_relay.job_side import CALLS, INPUT, OUTPUT, REPLY, REQUEST
from ctxboxd.support.errors import Refusal
from ctxboxd.support.safe_path import SafePath

_MAX_REQUEST_BYTES = 8 << 20
_NAME = re.compile(rb"[0-9a-f]{16}")
_NAME_BYTES = 16


class Request(msgspec.Struct, frozen=True):
    """What a job's git wants of one of its helper programs. None of it is trusted."""

    program: str
    # For ssh: git's arguments, and its GIT_PROTOCOL.
    arguments: tuple[str, ...] = ()
    protocol: str = ""
    # For a signer: the key that git named, with its text if it is a file, and the object.
    key: str = ""
    key_text: str = ""
    payload: str = ""
    # If this is set, it is to be verified against the object.
    signature: str | None = None


class Calls:
    """The FIFO on which a job announces its calls. Make it in a thread, before the sandbox starts."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        os.mkdir(folder, 0o700)
        os.mkfifo(path := f"{folder}/{CALLS}", 0o600)
        self._reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        # With a writer of our own, the FIFO doesn't end between two calls.
        self._writer = os.open(path, os.O_WRONLY)
        self._unread = b""

    async def receive(self) -> list[str]:
        """Waits for the job to write, and returns the names of the calls that it has announced."""
        await trio.lowlevel.wait_readable(self._reader)
        with suppress(BlockingIOError):  # The job can read the FIFO too.
            self._unread += os.read(self._reader, 4096)
        *lines, rest = self._unread.split(b"\n")
        self._unread = rest[-_NAME_BYTES:]
        return [line.decode() for line in lines if _NAME.fullmatch(line)]

    def close(self) -> None:
        os.close(self._reader)
        os.close(self._writer)


class Call:
    """One call's files. Make it in a thread; `opened` then holds them, and must be closed on the trio loop."""

    def __init__(self, folder: str, opened: ExitStack) -> None:
        self._replies = trio.lowlevel.FdStream(_open_fifo(f"{folder}/{REPLY}", os.O_WRONLY))
        opened.callback(self._replies.close)
        self._streams = opened.enter_context(ExitStack())
        self.input = self._for_program(folder, INPUT, os.O_RDONLY)
        self.output = self._for_program(folder, OUTPUT, os.O_WRONLY)
        with SafePath(f"{folder}/{REQUEST}") as entry, entry.open() as file:
            self._request = file.read(_MAX_REQUEST_BYTES + 1)

    def _for_program(self, folder: str, name: str, flags: int) -> int:
        self._streams.callback(os.close, descriptor := _open_fifo(f"{folder}/{name}", flags))
        os.set_blocking(descriptor, True)
        return descriptor

    def request(self) -> Request:
        if len(self._request) > _MAX_REQUEST_BYTES:
            raise Refusal(f"the commit or tag is over {_MAX_REQUEST_BYTES >> 20} MB; shorten its message")
        try:
            return msgspec.json.decode(self._request, type=Request)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            raise Refusal("the request is not one that git makes") from None

    def close_streams(self) -> None:
        """Closes our copies of `input` and `output`, so that git sees the end when the program's own are closed."""
        self._streams.close()

    async def send(self, **message: int | bytes) -> None:
        """Sends a line of the reply, unless the job's side has gone."""
        fields = {name: each.decode("latin-1") if isinstance(each, bytes) else each for name, each in message.items()}
        with suppress(trio.BrokenResourceError):
            await self._replies.send_all(msgspec.json.encode(fields) + b"\n")


def _open_fifo(path: str, flags: int) -> int:
    with SafePath(path) as entry:
        descriptor = os.open(entry.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=entry.folder)
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a FIFO")
    return descriptor
