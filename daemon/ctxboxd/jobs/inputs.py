"""The file that ctx_execute_file hands to its script. Call this from a thread."""

import os
import re
import shutil
from typing import NamedTuple

from ctxboxd.config.scope import Scopes
from ctxboxd.jobs.prepare import Request
from ctxboxd.sandbox.plan import Scratch
from ctxboxd.support.decoding import decode
from ctxboxd.support.errors import Refusal

_LARGEST_VARIABLE = 100_000
_LARGEST_DECODED = 100 << 20


class Provided(NamedTuple):
    env: dict[str, str]
    # Each variable that the script names, with the file that holds its text.
    variables: dict[str, str]
    notes: list[str]


def provide_file(scopes: Scopes, request: Request, scratch: Scratch) -> Provided:
    path = request.scope.absolute_path(request.path or "", request.cwd)
    gate = scopes.read_gate(request.scope)
    extension = re.search(r"(\.[A-Za-z0-9_+-]{1,12}){0,2}$", os.path.basename(path))
    copy = f"{scratch.inputs}/input{extension[0] if extension else ''}"
    with gate.open(path) as source, open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o400), "wb") as target:
        shutil.copyfileobj(source, target, 1 << 20)
    notes: list[str] = []
    values = {"FILE": copy, "FILE_PATH": path}
    if request.language.mentions(request.code, "FILE_CONTENT"):
        if os.path.getsize(copy) > _LARGEST_DECODED:
            raise Refusal(
                f"{path} is over 100 MB, too large for FILE_CONTENT. Read $FILE as a stream instead."
            )
        with open(copy, "rb") as file:
            values["FILE_CONTENT"], encoding, _ = decode(file.read(), request.encoding)
        if encoding and not request.encoding:
            notes.append(f"note: FILE_CONTENT was read as {encoding}; `encoding` overrides that")
    variables = {}
    for name, value in values.items():
        if request.language.mentions(request.code, name):
            variables[name] = f"{scratch.inputs}/{name}.txt"
            with open(variables[name], "wb") as held:
                held.write(value.encode(errors="replace"))
    short = {name: value for name, value in values.items() if len(value) * 4 < _LARGEST_VARIABLE}
    fits = {name: value for name, value in short.items() if "\0" not in value}
    return Provided(fits, variables, notes)
