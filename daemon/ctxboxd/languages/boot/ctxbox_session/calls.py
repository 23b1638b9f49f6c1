"""Runs one call after another in the same __main__.

The daemon sends each call's name on descriptor 3, and gets back the exit code and the working directory.
"""

import builtins
import fcntl
import importlib
import io
import os
import signal
import sys
from contextlib import suppress

from .compiling import BEFORE_IMPORT, Call
from .event_loop import EventLoop
from .libraries import set_up_on_import
from .modules import Modules
from .pictures import close_figures, show_open_figures
from .values import LastValue

# Scripts seldom close or reuse descriptors this high.
CONTROL, STDOUT, STDERR = (fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 200) for number in (3, 1, 2))
INPUTS, ENCODING, PID = sys.argv.pop(), sys.stdout.encoding, os.getpid()
main = type(sys)("__main__")
streams = {"stdout": sys.stdout, "stderr": sys.stderr}
# Keeps alive the streams that scripts put in place of ours. If one were collected, it would close ours.
replaced = {None, sys.stdout}
loop = EventLoop()
modules = Modules(main.__dict__, loop.waiting_frames)
last_value = LastValue(main.__dict__)


def is_open(stream: object) -> bool:
    try:
        return not getattr(stream, "closed", True)
    except ValueError:  # Its buffer has been detached.
        return False


def restore_output() -> None:
    """Undoes whatever the last call did to stdout and stderr."""
    for name, number, saved in (("stdout", 1, STDOUT), ("stderr", 2, STDERR)):
        os.dup2(saved, number)
        replaced.add(getattr(sys, name, None))
        if not is_open(streams[name]):
            raw = io.FileIO(number, "w", closefd=False)
            streams[name] = io.TextIOWrapper(raw, ENCODING, "backslashreplace", write_through=True)
        setattr(sys, name, streams[name])


def flush_output() -> None:
    """Flushes the standard streams and the files that the script left open, as its exit would."""
    own = [value for value in main.__dict__.copy().values() if issubclass(type(value), io.IOBase)]
    for stream in filter(is_open, (*own, sys.stdout, sys.stderr, *streams.values())):
        with suppress(Exception):
            stream.flush()


def open_input(path: str) -> None:
    descriptor = os.open(path if os.path.exists(path) else os.devnull, os.O_RDONLY)
    if descriptor:
        os.dup2(descriptor, 0)
        os.close(descriptor)
    os.set_inheritable(0, True)
    sys.stdin = open(0, encoding=ENCODING, errors="surrogateescape", closefd=False)  # noqa: SIM115


def execute(call: str) -> None:
    with open(call + ".py", "rb") as script:
        source = script.read()
    compiled = Call(source, call + ".py")
    if os.path.exists(call + ".cwd"):
        with open(call + ".cwd", "rb") as cwd_file:
            os.chdir(cwd_file.read())
    if b"__file__" in source:  # Only then, since a process pool would try to run that file.
        main.__file__ = os.path.join(os.getcwd(), "ctxbox_script.py")
    importlib.invalidate_caches()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        loop.make_current()
        modules.refresh()
        modules.remember(compiled.imports)
        value = None
        if compiled.needs_loop:
            value = loop.run(compiled.parts, main.__dict__)
        else:
            for code in compiled.parts:
                value = eval(code, main.__dict__)
        if os.getpid() == PID:
            flush_output()
            restore_output()
            last_value.show(value)
    except KeyboardInterrupt:
        close_figures()  # There is no time left to draw them.
        raise
    finally:
        try:
            if os.getpid() == PID:
                modules.end_call()
                show_open_figures()
        finally:
            signal.signal(signal.SIGINT, lambda *_: None)


def hide_own_frames(error: BaseException) -> None:
    """Takes this package's frames out of the tracebacks of an error and of those that led to it."""
    queue = [error]
    for each in queue:
        kept = []
        entry = each.__traceback__
        while entry:
            if entry.tb_frame.f_globals.get("__package__") != __package__:
                kept.append(entry)
            entry = entry.tb_next
        with suppress(AttributeError):  # Before Python 3.7, a traceback can only lose its start.
            for entry, following in zip(kept, [*kept[1:], None]):
                entry.tb_next = following
        each.with_traceback(kept[0] if kept else None)
        for cause in (each.__cause__, each.__context__):
            if cause is not None and id(cause) not in map(id, queue):
                queue.append(cause)


def run_call(call: str) -> int:
    """Runs a call, and returns its exit code."""
    try:
        execute(call)
    except SystemExit as exit_request:
        if exit_request.code is None or isinstance(exit_request.code, int):
            return (exit_request.code or 0) % 256
        os.write(STDERR, str(exit_request.code).encode(errors="replace") + b"\n")
        return 1
    except BaseException as error:
        flush_output()
        restore_output()
        hide_own_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except OSError:
        return b""


def serve() -> None:
    os.close(3)
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.argv[0] = sys.path[0] = ""
    sys.modules["__ctxbox_boot__"], sys.modules["__main__"] = sys.modules["__main__"], main
    setattr(builtins, BEFORE_IMPORT, modules.before_import)
    set_up_on_import()
    for name in iter(lambda: os.read(CONTROL, 100).decode().strip(), ""):
        restore_output()
        open_input(os.path.join(INPUTS, name + ".stdin"))
        status = run_call(os.path.join(INPUTS, name))
        flush_output()
        if os.getpid() != PID:  # A forked child has reached the script's end.
            os._exit(status)
        os.write(CONTROL, b"%d %s\n\0" % (status, working_directory()))
