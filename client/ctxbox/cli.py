"""Runs one command of the command line."""

import json
import os
import sys
from argparse import Namespace
from binascii import a2b_base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO, NoReturn

from ctxbox.connection import RemoteError, call, daemon_status, stop_daemon
from ctxbox.parser import completion_script, parse
from ctxbox.paths import IN_SANDBOX_VARIABLE, Paths
from ctxbox.shell import COULD_NOT_RUN
from ctxbox.startup import ClientError

# A shell reports these for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def _show(result: dict[str, Any], as_json: bool) -> int:
    """Prints a method's result, and returns the exit code that it stands for."""
    if as_json:
        print(json.dumps(result, ensure_ascii=False))
    elif text := result["text"]:
        print(text, end="" if text.endswith("\n") else "\n")
    return int(result.get("exitCode") or result["failed"])


def _warn(message: str) -> None:
    print(f"ctxbox: {message}", file=sys.stderr)


@contextmanager
def _progress_line() -> Iterator[Callable[[dict[str, Any]], None] | None]:
    """Yields a function that shows progress on one line, which is cleared at the end. Off a terminal, yields None."""

    def draw(text: str) -> None:
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    if not sys.stderr.isatty():
        yield None
        return
    try:
        yield lambda update: draw(f"{update['message']} ({update['progress']:.0f} s)")
    finally:
        draw("")


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    """Returns those of the named options that have a value."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _text_or_stdin(argument: str | None) -> str:
    """Returns the argument, or standard input if the argument is missing or `-`."""
    if argument is not None and argument != "-":
        raw = os.fsencode(argument)
    elif argument is None and sys.stdin.isatty():
        raise ClientError("Give the text as an argument, or `-` to read it from standard input.")
    else:
        raw = sys.stdin.buffer.read()
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ClientError(f"The input is not UTF-8 (byte {error.start}). Convert it with iconv.") from None


def _json_argument(argument: str | None) -> Any:
    try:
        return json.loads(_text_or_stdin(argument))
    except (ValueError, RecursionError) as error:
        raise ClientError(f"The argument is not valid JSON: {error}") from None


def _script_input(code: str | None) -> str:
    if code in (None, "-"):
        raise ClientError("With --stdin, standard input is the script's, so give the script as an argument.")
    try:
        return sys.stdin.buffer.read().decode()
    except UnicodeDecodeError as error:
        raise ClientError(
            f"The input is not UTF-8 (byte {error.start}). Convert it with iconv, or pass a file with --file."
        ) from None


def _run(options: Namespace) -> int:
    params = _given(options, "language", "timeout", "cwd", "path", "intent", "budget", "background")
    params |= _given(options, "session", "until", "ports", "encoding")
    if options.stdin:
        params["stdin"] = _script_input(options.code)
    method = "ctx_execute_file" if options.path else "ctx_execute"
    # Raw output is exact, so it needs no note on how to read it.
    reader = "tool" if options.raw else "command"
    params["code"] = _text_or_stdin(options.code)
    with _progress_line() if options.until else nullcontext() as on_progress:
        result = call(method, params, on_progress, reader=reader)
    if not options.raw or options.json:
        return _show_run(result, options.json)
    _print_stream(result["id"], "stdout", sys.stdout.buffer)
    _print_stream(result["id"], "stderr", sys.stderr.buffer)
    if result["timedOut"]:
        _warn("timed out")
    for note in result["notes"]:
        _warn(note)
    return int(result["exitCode"] or result["failed"])


def _show_run(result: dict[str, Any], as_json: bool) -> int:
    """Prints a run's result. After a success, the notes that the text leaves out go to standard error."""
    code = _show(result, as_json)
    if not as_json and not result["failed"]:
        for note in result["notes"]:
            if note not in result["text"]:
                _warn(note)
    return code


def _chosen_steps(options: Namespace) -> dict[str, Any]:
    """Returns the parameters that say which steps and paths a command is about."""
    params = {name: value for name in ("id", "through", "turn") if (value := getattr(options, name, None))}
    paths = [*options.paths, *(options.more or ())]
    # The first operand is a path unless it looks like an id.
    if "id" in params and not params["id"].isdecimal() and not params["id"].startswith("run:"):
        paths.insert(0, params.pop("id"))
    return params | {"paths": [os.path.abspath(path) for path in paths]}


def _undo(options: Namespace) -> int:
    params = _chosen_steps(options) | _given(options, "force", "dry_run")
    may_ask = not (options.yes or options.dry_run or options.json) and sys.stdin.isatty() and sys.stdout.isatty()
    if not may_ask or (preview := call("ctx_undo", params | {"dry_run": True}))["exact"]:
        return _show(call("ctx_undo", params), options.json)
    print(preview["text"])
    if not _says_yes("Undo these?"):
        raise ClientError("Nothing was changed.")
    # An agent may have made another step while the user was reading.
    if call("ctx_undo", params | {"dry_run": True})["steps"] != preview["steps"]:
        raise ClientError("There has been another step since that list, so nothing was changed. Try again.")
    result, said = call("ctx_undo", params), set(preview["text"].splitlines())
    news = (line for line in result["text"].splitlines() if line not in said)
    return _show(result | {"text": "\n".join(news)}, as_json=False)


def _says_yes(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _log(options: Namespace) -> int:
    if options.since and options.limit is None:
        options.limit = 1 << 30
    return _forward(options)


def _redo(options: Namespace) -> int:
    return _show(call("redo", _chosen_steps(options) | _given(options, "force", "dry_run")), options.json)


def _diff(options: Namespace) -> int:
    return _show(call("diff", _chosen_steps(options)), options.json)


def _print_stream(run_id: str, stream: str, output: BinaryIO) -> None:
    """Copies all that was kept of one of a run's streams to `output`."""
    offset = 0
    while (piece := call("runs.bytes", {"id": run_id, "stream": stream, "offset": offset}))["data"]:
        if piece["offset"] > offset:
            _warn(f"{piece['offset'] - offset:,} bytes of {stream} weren't kept (limits.outputBytes)")
        offset = piece["offset"] + output.write(a2b_base64(piece["data"]))
    output.flush()


def _batch(options: Namespace) -> int:
    commands = options.commands if options.commands not in ([], ["-"]) else _json_argument("-")
    params = commands if isinstance(commands, dict) else {"commands": commands}
    params |= _given(options, "queries", "concurrency", "timeout", "cwd", "budget")
    return _show(call("ctx_batch_execute", params), options.json)


def _call(options: Namespace) -> int:
    params = _json_argument(options.params)
    if not isinstance(params, dict):
        raise ClientError("""The parameters must be a JSON object, such as '{"language": "sh"}'.""")
    print(json.dumps(call(options.method, params, reader="tool"), ensure_ascii=False))
    return 0


def _index(options: Namespace) -> int:
    params = _given(options, "source", "chunk_size", "include", "exclude", "encoding")
    if options.path == "-":
        params["content"] = _text_or_stdin("-")
    else:
        params["path"] = os.path.abspath(options.path)
    with _progress_line() as on_progress:
        result = call("ctx_index", params, on_progress)
        if options.wait and (embedded := call("sources.wait", {}, on_progress))["text"]:
            result["text"] += f"\n{embedded['text']}"
            result["failed"] |= embedded["failed"]
    return _show(result, options.json)


def _check(options: Namespace) -> int:
    params = {"command": _text_or_stdin(options.script), **_given(options, "language")}
    return _show(call("check", params), options.json)


def _exec_module(module: str) -> NoReturn:
    """Replaces this process with one of the daemon package's commands, passing on the arguments."""
    os.execv(sys.executable, [sys.executable, "-P", "-X", "utf8", "-m", f"ctxboxd.cli.{module}", *sys.argv[1:]])


def _doctor(options: Namespace) -> int:
    if options.full:
        _exec_module("self_test")
    return _show(call("doctor", {}), options.json)


def _completion(options: Namespace) -> int:
    print(completion_script(options.shell))
    return 0


def _daemon(options: Namespace) -> int:
    if options.action == "start":
        return _show(call("daemon.status", {}), options.json)
    action = stop_daemon if options.action == "stop" else daemon_status
    return _show(action(Paths(os.environ)), options.json)


def _mcp(options: Namespace) -> int:
    from ctxbox.bridge import serve

    return serve(options.editor or "")


def _forward(options: Namespace) -> int:
    """Runs a command whose options are exactly the parameters of one method."""
    names = vars(options).keys() - {"command", "rpc_method", "json"}
    with _progress_line() as on_progress:
        result = call(options.rpc_method, _given(options, *names), on_progress)
    return _show(result, options.json)


_HANDLERS = {
    "run": _run, "batch": _batch, "undo": _undo, "call": _call, "check": _check, "completion": _completion,
    "index": _index, "doctor": _doctor, "daemon": _daemon, "redo": _redo, "diff": _diff, "log": _log,
    "mcp": _mcp,
}  # fmt: skip
# These commands must not be RPC methods. They run as the user's own process, in these modules of ctxboxd.cli.
_LOCAL_COMMANDS = {
    "install": "install", "uninstall": "install", "service": "install",
    "allow": "allow", "grant": "consent", "trust": "consent", "config": "settings",
}  # fmt: skip


def run(arguments: list[str]) -> int:
    """Runs a command line, and returns its exit code."""
    options = parse(arguments)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        # With a folder of its own, a script can run another ctxbox, as ctxbox's own tests do.
        if (
            os.environ.get(IN_SANDBOX_VARIABLE)
            and not os.environ.get("CTXBOX_HOME")
            and options.command != "completion"
        ):
            raise ClientError(
                "This is inside ctxbox's sandbox, from which the daemon can't be reached. "
                "Use ctxbox's tools, or run the command outside a script."
            )
        if options.command in _LOCAL_COMMANDS:
            _exec_module(_LOCAL_COMMANDS[options.command])
        code = _HANDLERS.get(options.command, _forward)(options)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # Otherwise the interpreter would fail again as it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return _BROKEN_PIPE
    except (ClientError, OSError) as error:
        _warn(str(error))
        if getattr(options, "json", False):
            detail = error.error if isinstance(error, RemoteError) else {"message": str(error)}
            print(json.dumps({"error": detail}))
        return COULD_NOT_RUN if options.command == "run" else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
