"""Files that the daemon opens for a caller. It blocks."""

import os
import re
import shutil
import sys
from typing import BinaryIO

from msgspec import Struct

from ctxboxd.decoding import decode
from ctxboxd.errors import Refusal
from ctxboxd.files import expand_home, open_regular, within_any
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Request
from ctxboxd.runtimes.variables import named_in
from ctxboxd.sandbox.plan import Plan, Scratch

_LARGEST_VARIABLE = 100_000
_LARGEST_DECODED = 100 << 20


class Provided(Struct, frozen=True):
    env: dict[str, str] = {}
    # Each variable that the script names, with the file that holds its text.
    variables: dict[str, str] = {}


def absolute_path(scope: Scope, path: str, cwd: str | None = None) -> str:
    if "\0" in path or not path:
        raise Refusal("The path is empty or holds a NUL character.")
    directory = scope.directory(cwd)
    base = os.path.join(scope.workspace.root, directory.relative if directory.place == "workspace" else "")
    return os.path.normpath(os.path.join(base, expand_home(path, scope.caller.home)))


def _open(plan: Plan, path: str) -> BinaryIO:
    try:
        file = open_regular(path)
    except OSError as error:
        raise Refusal(f"Can't read {path}: {error.strerror}. Check the path.") from None
    real = (
        os.readlink(f"/proc/self/fd/{file.fileno()}") if sys.platform == "linux" else os.path.realpath(path)
    )
    if within_any(real, [*plan.private, "/proc"]):
        file.close()
        raise Refusal(f"{path} is closed to scripts.")
    return file


def provide_file(scope: Scope, plan: Plan, request: Request, scratch: Scratch) -> Provided:
    path = absolute_path(scope, request.path or "", request.cwd)
    extension = re.search(r"(\.[A-Za-z0-9_+-]{1,12}){0,2}$", os.path.basename(path))
    copy = f"{scratch.inputs}/input{extension[0] if extension else ''}"
    with _open(plan, path) as source, open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o400), "wb") as target:
        shutil.copyfileobj(source, target, 1 << 20)
    values = {"FILE": copy, "FILE_PATH": path}
    if named_in(request.language.name, request.code, "FILE_CONTENT"):
        if os.path.getsize(copy) > _LARGEST_DECODED:
            raise Refusal(
                f"{path} is over 100 MB, too large for FILE_CONTENT. Read $FILE as a stream instead."
            )
        with open(copy, "rb") as file:
            values["FILE_CONTENT"] = decode(file.read())
    variables = {}
    for name, value in values.items():
        if named_in(request.language.name, request.code, name):
            variables[name] = f"{scratch.inputs}/{name}.txt"
            with open(variables[name], "wb") as held:
                held.write(value.encode(errors="replace"))
    fits = {
        name: value
        for name, value in values.items()
        if len(value) * 4 < _LARGEST_VARIABLE and "\0" not in value
    }
    return Provided(fits, variables)
