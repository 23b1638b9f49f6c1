"""`ctxbox shell -c COMMAND`: has the daemon run a command in the sandbox, and acts as that command would.

It starts for each command of an agent's, so it imports next to nothing. It sends GREETING, a length and a marshalled
request. The daemon answers in frames of a kind, a length and data. After READY, the client attaches the command's
standard input to one byte. Each later byte is a signal's number, or CLOSED with a stream that nobody reads any more.
"""

import _signal  # type: ignore[import-not-found]
import marshal
import os
import select
import stat
import sys
import time
from _socket import SCM_RIGHTS, SOL_SOCKET, socket

from ctxbox.paths import IN_SANDBOX_VARIABLE, Paths
from ctxbox.startup import ClientError, dial_or_start

GREETING = b"\1shell"
READY, STDOUT, STDERR, EXIT, RUN_IT_YOURSELF = range(5)
HEADER_BYTES, CLOSED = 5, 0x80
# env(1) and timeout(1) use this exit code too, since scripts seldom do.
COULD_NOT_RUN = 125
# A terminal sends these to all of a command's processes. Any other goes to its shell alone.
ENDING_SIGNALS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGQUIT)
_PASSED_SIGNALS = (*ENDING_SIGNALS, _signal.SIGUSR1, _signal.SIGUSR2, _signal.SIGWINCH)
_CONNECT_SECONDS, _PARENT_CHECK_SECONDS, _UNREAD_OUTPUT_SECONDS = 20, 0.5, 2
_CHUNK_BYTES = 1 << 18
# Claude Code shows this much of a failure's output.
_SHOWN_BYTES = 10_000


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns the shell's options, and the words after them."""
    count = 0
    while count < len(arguments) and arguments[count][:1] in ("-", "+") and arguments[count] not in ("--", "-"):
        if (option := arguments[count]).startswith("--"):
            count += 2 if option in ("--rcfile", "--init-file") else 1
        else:
            count += 1 + option.lower().count("o")  # Each -o and -O takes a name.
    rest = arguments[count:]
    return arguments[:count], rest[1:] if rest[:1] in (["--"], ["-"]) else rest


class _Input:
    """The command's standard input. A pipe is handed over, and anything else is copied and so stays outside."""

    def __init__(self) -> None:
        self.pipe: int | None = None
        self.pending = b""
        status = os.fstat(0)
        self._is_file = stat.S_ISREG(status.st_mode)
        if stat.S_ISFIFO(status.st_mode):
            self.descriptor = 0
        elif os.path.samestat(status, os.stat(os.devnull)):
            self.descriptor = os.open(os.devnull, os.O_RDONLY)
        else:
            self.descriptor, self.pipe = os.pipe()
            os.set_blocking(self.pipe, False)

    @property
    def wants_more(self) -> bool:
        # To read a terminal from the background would stop this process.
        return self.pipe is not None and not self.pending and not _is_in_background()

    def copy(self) -> None:
        assert self.pipe is not None
        try:
            self.pending = self.pending or os.read(0, 1 << 16)
            if self.pending:
                self.pending = self.pending[os.write(self.pipe, self.pending) :]
                return
        except BlockingIOError:
            return
        except OSError:
            pass  # The input can't be read, which for the command is its end.
        os.close(self.pipe)
        self.pipe = None

    def give_back_unread(self) -> None:
        """Leaves a file's offset where the command stopped reading, as `while read` around this command needs."""
        if self._is_file:
            if self.pipe is not None:
                os.close(self.pipe)
            unread = len(self.pending)
            while data := os.read(self.descriptor, _CHUNK_BYTES):
                unread += len(data)
            os.lseek(0, -unread, os.SEEK_CUR)


def _is_in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False


def _connect(request: dict[str, object]) -> socket:
    """Returns a connection on which a daemon has taken the request. One that is exiting doesn't take it."""
    body = marshal.dumps(request)
    paths, deadline = Paths(os.environ), time.monotonic() + _CONNECT_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        daemon = dial_or_start(paths, left)
        try:
            # The newline makes an earlier release's daemon answer with an error, and not wait for more.
            daemon.sendall(GREETING + len(body).to_bytes(4) + body + b"\n")
            if daemon.recv(HEADER_BYTES + 1)[:1] == bytes([READY]):
                daemon.settimeout(None)
                return daemon
        except (ConnectionError, TimeoutError):
            pass
        daemon.close()
        time.sleep(0.2)
    raise ClientError("The daemon takes no commands. `ctxbox daemon stop` makes the next call start a new one.")


def _write(daemon: socket, stream: int, data: memoryview) -> str:
    """Returns why the output was lost, unless its reader has just left."""
    while data:
        try:
            data = data[os.write(stream, data) :]
        except BlockingIOError:
            select.select([], [stream], [])
        except OSError as error:
            _tell(daemon, CLOSED | stream)
            return "" if isinstance(error, ConnectionError) else str(error.strerror)
    return ""


def _say(text: str) -> None:
    try:  # noqa: SIM105
        os.write(STDERR, os.fsencode(f"ctxbox: {text}\n"))
    except OSError:
        pass  # The exit code still tells.


def _tell(daemon: socket, byte: int) -> None:
    try:  # noqa: SIM105
        daemon.send(bytes([byte]))
    except OSError:
        pass  # The command has ended, and the next frame or the connection's end says how.


def _pass_signal(daemon: socket, number: int) -> None:
    _tell(daemon, number)
    # The command's exit code comes after its output, so a caller that doesn't read would wait for ever.
    if number in ENDING_SIGNALS and not all(
        select.select([], [stream], [], _UNREAD_OUTPUT_SECONDS)[1] for stream in (STDOUT, STDERR)
    ):
        _end_by(number)
        os._exit(128 + number)


def _end_by(number: int) -> None:
    """Ends this process by that signal, unless that would dump its core."""
    if number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGKILL, _signal.SIGPIPE):
        if number != _signal.SIGKILL:
            _signal.signal(number, _signal.SIG_DFL)
        os.kill(os.getpid(), number)


def _follow(daemon: socket, given: _Input) -> tuple[int, bytes, str]:
    """Passes the command's input and output on. Returns the last frame, and why any output was lost."""
    parent, received, loss = os.getppid(), bytearray(), ""
    while os.getppid() == parent:
        reading = [daemon.fileno(), 0] if given.wants_more else [daemon.fileno()]
        writing = [given.pipe] if given.pending and given.pipe is not None else []
        readable, writable, _ = select.select(reading, writing, [], _PARENT_CHECK_SECONDS)
        if writable or 0 in readable:
            given.copy()
        if daemon.fileno() not in readable:
            continue
        if not (more := daemon.recv(_CHUNK_BYTES)):
            raise ConnectionResetError
        received += more
        while len(received) >= (end := HEADER_BYTES + int.from_bytes(received[1:HEADER_BYTES])):
            kind, data = received[0], received[HEADER_BYTES:end]
            del received[:end]
            if kind not in (STDOUT, STDERR):
                return kind, bytes(data), loss
            loss = _write(daemon, kind, memoryview(data)) or loss
    # The daemon ends the command when this process has gone.
    os._exit(128 + _signal.SIGHUP)


def _output_file() -> str:
    if not stat.S_ISREG(os.fstat(1).st_mode):
        return ""
    from ctxbox.saved import path_of

    return path_of(1)


def _become(program: str, arguments: list[str]) -> None:
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    os.execv(program, [program, *arguments])


def _run(editor: str, program: str, arguments: list[str]) -> int:
    options, words = _split(arguments)
    has_command = any(option[:1] in "-+" and option[1:2] != "-" and "c" in option for option in options)
    if editor and not has_command:
        # An editor always gives the model's commands with -c. This is the user's own terminal, or `--version`.
        _become(program, arguments)
    if not has_command or not words:
        _say("give a command, as in: ctxbox shell -c 'make test'")
        return 2
    if os.environ.get(IN_SANDBOX_VARIABLE) and not os.environ.get("CTXBOX_HOME"):
        raise ClientError("This is inside ctxbox's sandbox already, from which the daemon can't be reached.")
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        _say("nothing was run. The current directory no longer exists. Change to one that does.")
        return COULD_NOT_RUN
    umask = os.umask(0)
    os.umask(umask)
    call = {"options": options, "script": words[0], "operands": words[1:], "editor": editor, "program": program}
    caller = {"cwd": cwd, "env": dict(os.environ), "umask": umask}
    daemon = _connect({**call, **caller, "output_file": _output_file(), "is_merged": os.path.sameopenfile(1, 2)})

    given = _Input()
    daemon.sendmsg([b"."], [(SOL_SOCKET, SCM_RIGHTS, given.descriptor.to_bytes(4, sys.byteorder))])
    for number in _PASSED_SIGNALS:
        if _signal.getsignal(number) != _signal.SIG_IGN:
            _signal.signal(number, lambda number, _: _pass_signal(daemon, number))
    try:
        kind, data, loss = _follow(daemon, given)
    except ConnectionError:
        _say("the daemon stopped, and the command with it. It may have partly run; see `ctxbox log`.")
        return COULD_NOT_RUN
    given.give_back_unread()
    if kind == RUN_IT_YOURSELF:
        _become(program, arguments)
    exit_code, ending_signal = data
    if loss:
        # The command wrote to a pipe, so it doesn't know.
        _say(f"the command's output couldn't be written: {loss}")
        return 1 if ending_signal else exit_code or 1
    if exit_code and (session := os.environ.get("CLAUDE_CODE_SESSION_ID")) and os.fstat(1).st_size > _SHOWN_BYTES:
        _set_aside(session, words[0])
    _end_by(ending_signal)
    return exit_code


def _set_aside(session: str, script: str) -> None:
    from contextlib import suppress

    from ctxbox.set_aside import set_aside

    with suppress(OSError):  # The editor then shows the output in its usual way.
        set_aside(f"{Paths(os.environ).data}/awaited/{session}", script)


def run(arguments: list[str]) -> None:
    """Runs the command, and exits the process as it did. A stand-in puts `--editor NAME --program PATH` first."""
    editor = program = ""
    if arguments[:1] == ["--editor"] and arguments[2:3] == ["--program"] and len(arguments) > 3:
        _, editor, _, program, *arguments = arguments
    # A closed standard descriptor would be taken by the daemon's socket.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(descriptor, True)
    try:
        code = _run(editor, program, arguments)
    except (ClientError, OSError) as error:
        advice = "`ctxbox doctor` says what is wrong"
        if editor:
            advice += f", and `ctxbox uninstall {editor} --shell` gives the editor its own shell back"
        _say(f"nothing was run. {str(error).rstrip('.')}. In a terminal, {advice}.")
        code = COULD_NOT_RUN
    except KeyboardInterrupt:
        code = 128 + _signal.SIGINT
    os._exit(code)  # The interpreter's normal shutdown would take a tenth of the time of a short command.
