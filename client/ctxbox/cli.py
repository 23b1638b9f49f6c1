"""Runs one command of the command line."""

import json
import os
import sys
from argparse import Namespace
from typing import Any

from ctxbox import lifecycle
from ctxbox.connection import RemoteError, call
from ctxbox.parser import build_parser
from ctxbox.paths import Paths
from ctxbox.startup import ClientError
from ctxbox.terminal import complain, show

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


def _run(options: Namespace) -> int:
    params = {"code": _text_or_stdin(options.code), **_given(options, "language", "timeout", "cwd")}
    return show(call("ctx_execute", params), options.json)


def _call(options: Namespace) -> int:
    params = _json_argument(options.params)
    if not isinstance(params, dict):
        raise ClientError("""The parameters must be a JSON object, such as '{"language": "sh"}'.""")
    print(json.dumps(call(options.method, params), ensure_ascii=False))
    return 0


def _daemon(options: Namespace) -> int:
    action = {"start": lifecycle.start, "stop": lifecycle.stop, "status": lifecycle.status}[options.action]
    return show(action(Paths(os.environ)), options.json)


def _forward(options: Namespace) -> int:
    """A command whose arguments are those of one method."""
    names = vars(options).keys() - {"command", "rpc_method", "json"}
    return show(call(options.rpc_method, _given(options, *names)), options.json)


_HANDLERS = {"run": _run, "call": _call, "daemon": _daemon}


def run(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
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
