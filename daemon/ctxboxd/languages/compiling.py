"""The launch of a script that must be built first, with a cache of what has been built."""

import hashlib
import os
import shlex
from collections.abc import Sequence

from ctxboxd.languages.language import BOOT, SCRIPT_NAME, Launch, Script
from ctxboxd.support.files import stamp

# Stands for the built file or folder in the commands that `compiled` is given.
OUTPUT = "\0"


def compiled(
    script: Script,
    files: dict[str, str],
    build: list[str],
    depends_on: Sequence[object] | None,
    run: Sequence[str] = (OUTPUT,),
    stdin: str = os.devnull,
) -> Launch:
    """`depends_on` is what else goes into the build, beside the code and the compiler.

    It is None if that can't be listed, as for a script that uses the project's files. Such a script is
    built on every run, and so is one whose compiler a version manager picks.
    """
    runtime, kept = script.runtime, f"{script.tmp}/build/{SCRIPT_NAME}"
    if depends_on is not None and "/shims/" not in runtime.program:
        inputs = repr((runtime, stamp(runtime.program), script.code, [*script.variables], depends_on))
        kept = f"{script.cache}/programs/{hashlib.sha256(inputs.encode()).hexdigest()[:32]}"
    commands = f"{_as_shell(build)} <{shlex.quote(stdin)}", _as_shell(run)
    return Launch(["/bin/sh", f"{BOOT}/build-and-run.sh", kept, *commands], files)


def _as_shell(argv: Sequence[str]) -> str:
    return " ".join('"$output"'.join(map(shlex.quote, word.split(OUTPUT))) for word in argv)
