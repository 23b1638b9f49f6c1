"""Runs one command of the command line."""

import json
import os
import sys
from argparse import Namespace
from binascii import a2b_base64
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, BinaryIO

from ctxbox import lifecycle
from ctxbox.completion import completion_script
from ctxbox.connection import RemoteError, call
from ctxbox.parser import build_parser, parse
from ctxbox.paths import Paths
from ctxbox.startup import ClientError
from ctxbox.terminal import complain, progress_line, show

# As env(1) and timeout(1) do, so that it stands apart from the codes that scripts commonly use.
COULD_NOT_RUN = 125


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _text_or_stdin(argument: str | None) -> str:
    if argument not in (None, "-"):
        raw = os.fsencode(argument or "")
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


def _passed_input(code: str | None) -> str:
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
        params["stdin"] = _passed_input(options.code)
    method = "ctx_execute_file" if options.path else "ctx_execute"
    # Raw output is exact, so it needs no note on how to read it.
    reader = "tool" if options.raw else "command"
    params["code"] = _text_or_stdin(options.code)
    with progress_line() if options.until else nullcontext() as on_progress:
        result = call(method, params, on_progress, reader=reader)
    if not options.raw or options.json:
        return _show_run(result, options.json)
    _print_whole(result["id"], "stdout", sys.stdout.buffer)
    _print_whole(result["id"], "stderr", sys.stderr.buffer)
    for note in [*(["timed out"] if result["timedOut"] else []), *result["notes"]]:
        complain(note)
    return int(result["exitCode"] or result["failed"])


def _show_run(result: dict[str, Any], as_json: bool) -> int:
    code = show(result, as_json)
    for note in result["notes"] if not as_json and not result["failed"] else ():
        if note not in result["text"]:
            complain(note)
    return code


def _undo(options: Namespace) -> int:
    paths = [*options.paths, *(options.more or ())]
    return _show_run(call("ctx_undo", {"paths": paths, **_given(options, "id", "force")}), options.json)


def _print_whole(run_id: str, stream: str, output: BinaryIO) -> None:
    offset = 0
    while (piece := call("runs.bytes", {"id": run_id, "stream": stream, "offset": offset}))["data"]:
        if piece["offset"] > offset:
            complain(f"{piece['offset'] - offset:,} bytes of {stream} weren't kept (limits.outputBytes)")
        offset = piece["offset"] + output.write(a2b_base64(piece["data"]))
    output.flush()


def _batch(options: Namespace) -> int:
    commands = options.commands if options.commands not in ([], ["-"]) else _json_argument("-")
    params = commands if isinstance(commands, dict) else {"commands": commands}
    params |= _given(options, "queries", "concurrency", "timeout", "cwd", "budget")
    return show(call("ctx_batch_execute", params), options.json)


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
    with progress_line() as on_progress:
        result = call("ctx_index", params, on_progress)
        if options.wait and (embedded := call("sources.wait", {}, on_progress))["text"]:
            result["text"] += f"\n{embedded['text']}"
            result["failed"] |= embedded["failed"]
    return show(result, options.json)


def _check(options: Namespace) -> int:
    params = {"command": _text_or_stdin(options.script), **_given(options, "language")}
    return show(call("check", params), options.json)


def _hand_to(module: str) -> Callable[[Namespace], int]:
    """For commands that must not be RPC methods: they run as the user's own process, on their terminal."""

    def become(_options: Namespace) -> int:
        os.execv(sys.executable, [sys.executable, "-P", "-X", "utf8", "-m", module, *sys.argv[1:]])

    return become


def _doctor(options: Namespace) -> int:
    if options.full:
        return _hand_to("ctxboxd.cli.full_check")(options)
    return show(call("doctor", {}), options.json)


def _completion(options: Namespace) -> int:
    print(completion_script(build_parser(), options.shell))
    return 0


def _daemon(options: Namespace) -> int:
    action = {"start": lifecycle.start, "stop": lifecycle.stop, "status": lifecycle.status}[options.action]
    return show(action(Paths(os.environ)), options.json)


def _forward(options: Namespace) -> int:
    """A command whose arguments are those of one method."""
    names = vars(options).keys() - {"command", "rpc_method", "json"}
    with progress_line() as on_progress:
        result = call(options.rpc_method, _given(options, *names), on_progress)
    return show(result, options.json)


_HANDLERS = {
    "run": _run,
    "batch": _batch,
    "undo": _undo,
    "call": _call,
    "check": _check,
    "completion": _completion,
    **dict.fromkeys(("install", "uninstall", "service"), _hand_to("ctxboxd.cli.install")),
    "index": _index,
    "grant": _hand_to("ctxboxd.cli.consent"),
    "trust": _hand_to("ctxboxd.cli.consent"),
    "config": _hand_to("ctxboxd.cli.settings"),
    "doctor": _doctor,
    "daemon": _daemon,
}


def run(arguments: list[str]) -> int:
    options = parse(arguments)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        code = _HANDLERS.get(options.command, _forward)(options)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except (ClientError, OSError) as error:
        complain(str(error))
        if getattr(options, "json", False):
            detail = error.error if isinstance(error, RemoteError) else {"message": str(error)}
            print(json.dumps({"error": detail}))
        return COULD_NOT_RUN if options.command == "run" else 1
    except KeyboardInterrupt:
        return 130
