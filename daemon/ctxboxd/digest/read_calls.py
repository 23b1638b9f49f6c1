"""Tells a caller how to read more, in the form that this caller can use."""

import json
import shlex
from typing import Literal

# Who reads a reply: an agent that calls tools, or a person or an agent that types commands in a shell.
Reader = Literal["tool", "command"]


def read_name(reader: Reader) -> str:
    """Returns what this reader calls the operation that reads stored output."""
    return "ctx_read" if reader == "tool" else "ctxbox read"


def read_call(reader: Reader, id: str, **arguments: str | int) -> str:
    """Returns a call of ctx_read, or the same as a command. Empty arguments are left out."""
    given = {name: value for name, value in arguments.items() if value}
    if reader == "tool":
        pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in {"id": id, **given}.items())
        return f"ctx_read({', '.join(pairs)})"
    flags = [f"--{name} {shlex.quote(str(value))}" for name, value in given.items()]
    # A source whose name starts with a dash would be taken for a flag.
    words = [*flags, "--", shlex.quote(id)] if id.startswith("-") else [shlex.quote(id), *flags]
    return " ".join(["ctxbox read", *words])


def stop_call(reader: Reader, id: str) -> str:
    """Returns the call or the command that stops a background job."""
    return f'ctx_read(id="{id}", stop=true)' if reader == "tool" else f"`ctxbox read {id} --stop`"
