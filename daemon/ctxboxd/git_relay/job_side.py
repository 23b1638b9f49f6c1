"""The program that a job's git runs in place of ssh, gpg, gpgsm and ssh-keygen. It uses only the standard library.

Its arguments are the folder for calls, the program that it stands for, and then git's. It decides nothing that
matters, as a job could write its own. Some sandboxes allow no socket, so a call is a folder of FIFOs:

1. The job makes the folder, with the file REQUEST and three FIFOs, and writes its name as a line to the FIFO CALLS.
2. The daemon opens them, and writes lines of JSON to REPLY: an empty object, any `stderr`, and last `exit`.
3. Meanwhile ssh, outside the sandbox, reads INPUT and writes OUTPUT.

Bytes stand in JSON as Latin-1.
"""

import json
import os
import stat
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

CALLS, REQUEST, INPUT, OUTPUT, REPLY = "calls", "request", "input", "output", "reply"
SSH = "ssh"
# The usual program for each value of gpg.format.
SIGNERS = {"openpgp": "gpg", "x509": "gpgsm", "ssh": "ssh-keygen"}
# This stands for the key that the user's gpg.ssh.defaultKeyCommand gives, which only works outside.
DEFAULT_KEY = "ctxbox-default-key"
# This has the GNUPGHOME that the job started with, if any.
USERS_KEYRING = "CTXBOX_GNUPGHOME"
FAILED = 255
_CHUNK_BYTES = 1 << 18


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _copy(source: int, sink: int, fifo: int) -> None:
    """Copies until either side ends, and closes the one that is the FIFO, so that ssh learns of it.

    Git's side stays open until ssh has exited. Otherwise git would give up before it had ssh's reason.
    """
    with suppress(OSError):
        if sys.platform == "linux" and all(stat.S_ISFIFO(os.fstat(end).st_mode) for end in (source, sink)):
            # A Python that was built for an old glibc lacks this call.
            while hasattr(os, "splice") and os.splice(source, sink, _CHUNK_BYTES):
                pass
        while data := os.read(source, _CHUNK_BYTES):
            _write_all(sink, data)
    os.close(fifo)


def _open_fifo(path: str, flags: int) -> int:
    """Opens one end without waiting for the other."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def _call(calls: str, request: Mapping[str, object], is_streamed: bool = False) -> tuple[int, bytes]:
    """Has the daemon carry out a request. Returns the exit code, and the output unless that was streamed."""
    name = os.urandom(8).hex()
    os.mkdir(folder := f"{calls}/{name}")
    with open(f"{folder}/{REQUEST}", "w") as file:
        json.dump(request, file)
    # Both ends stay open until the daemon has its own, or a reader would see an end of file too early.
    readers, writers = {}, {}
    for fifo in (INPUT, OUTPUT, REPLY):
        os.mkfifo(path := f"{folder}/{fifo}", 0o600)
        readers[fifo], writers[fifo] = _open_fifo(path, os.O_RDONLY), _open_fifo(path, os.O_WRONLY)
    os.write(_open_fifo(f"{calls}/{CALLS}", os.O_WRONLY), f"{name}\n".encode())
    with open(readers[REPLY], "rb") as replies:
        replies.readline()
        for descriptor in (readers[INPUT], writers[OUTPUT], writers[REPLY]):
            os.close(descriptor)
        for entry in (REQUEST, INPUT, OUTPUT, REPLY):
            os.unlink(f"{folder}/{entry}")
        os.rmdir(folder)
        output = threading.Thread(target=_copy, args=(readers[OUTPUT], 1, readers[OUTPUT]), daemon=True)
        if is_streamed:
            threading.Thread(target=_copy, args=(0, writers[INPUT], writers[INPUT]), daemon=True).start()
            output.start()
        for message in map(json.loads, replies):
            _write_all(2, message.get("stderr", "").encode("latin-1"))
            if "exit" in message:
                if is_streamed:
                    os.close(0)  # Git may not read the rest while it is still trying to write.
                    output.join()
                return message["exit"], message["stdout"].encode("latin-1")
    return FAILED, b""


def _read(path: str | int) -> str:
    with open(path, "rb") as file:
        return file.read().decode("latin-1")


def _ssh_keygen(calls: str, arguments: list[str]) -> int:
    """Git runs `-Y sign -n git -f KEY [-U] FILE`, and reads FILE.sig. Verifying needs no secret, and stays inside."""
    key, key_text = arguments[5] if len(arguments) > 6 else "", ""
    with suppress(OSError):
        key_text = _read(key)
    if arguments[:5] != ["-Y", "sign", "-n", "git", "-f"] or "PRIVATE KEY" in key_text:
        os.execvp(SIGNERS["ssh"], [SIGNERS["ssh"], *arguments])
    request = {"program": SIGNERS["ssh"], "key": key, "key_text": key_text, "payload": _read(arguments[-1])}
    exit_code, signature = _call(calls, request)
    if not exit_code:
        with open(f"{arguments[-1]}.sig", "wb") as file:
            file.write(signature)
    return exit_code


def _gpg(calls: str, program: str, arguments: list[str]) -> int:
    """Git runs `--status-fd=2 -bsau KEY` or `… --verify FILE -`. A job's own keyring, as in a test, stays inside."""
    if arguments[:2] == ["--status-fd=2", "-bsau"] and len(arguments) == 3:
        request = {"key": arguments[2]}
    elif arguments[-3::2] == ["--verify", "-"]:
        request = {"signature": _read(arguments[-2])}
    else:
        request = {}
    if not request or os.environ.get("GNUPGHOME", "") != os.environ.get(USERS_KEYRING, ""):
        os.execvp(program, [program, *arguments])
    exit_code, output = _call(calls, {"program": program, "payload": _read(0), **request})
    _write_all(1, output)
    return exit_code


def main() -> None:
    calls, program, *arguments = sys.argv[1:]
    try:
        if program == SSH:
            request = {"program": SSH, "arguments": arguments, "protocol": os.environ.get("GIT_PROTOCOL", "")}
            exit_code, _ = _call(calls, request, is_streamed=True)
        elif program == SIGNERS["ssh"]:
            exit_code = _ssh_keygen(calls, arguments)
        else:
            exit_code = _gpg(calls, program, arguments)
    except OSError as error:
        print(f"ctxbox: can't run {program} for git: {error}", file=sys.stderr, flush=True)
        exit_code = FAILED
    except KeyboardInterrupt:
        exit_code = FAILED
    # A thread may still be waiting for git's input.
    os._exit(exit_code)
