"""How each runtime is handed a script, so that it behaves as if saved in its working directory.

Nothing is written into the project, and nothing adds a line: line numbers stay the caller's own.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from ctxboxd.runtimes.detect import Runtime
from ctxboxd.runtimes.variables import with_variables

BOOT = os.path.join(os.path.dirname(os.path.realpath(__file__)), "boot")
_NAME = "ctxbox_script"
_GO_STANDARD = re.compile(
    r"(archive|bufio|bytes|cmp|compress|container|context|crypto|database|encoding|errors|flag|fmt|go|hash|html|image|io"
    r"|iter|log|maps|math|mime|net|os|path|reflect|regexp|runtime|slices|sort|strconv|strings|sync|syscall|text|time"
    r"|unicode|unsafe)(/|$)"
)
_LONGEST_ARGUMENT = 100_000


class Script(Struct, frozen=True, kw_only=True):
    language: str
    code: str
    cwd: str
    # Where the files of the launch go, and where the job may write.
    inputs: str
    tmp: str
    # The project's lasting cache, and what tells one version of the compiler from another.
    cache: str
    toolchain: str
    # JavaScript that must be an ES module.
    as_module: bool = False
    # Variables to define, each with the file that holds its text.
    variables: dict[str, str] = {}

    def file(self, suffix: str) -> str:
        return f"{self.inputs}/{_NAME}{suffix}"


class Launch(Struct, frozen=True):
    argv: list[str]
    files: dict[str, str]
    stdin: str = os.devnull
    env: dict[str, str] = {}


def _python(runtime: Runtime, script: Script) -> Launch:
    file = script.file(".py")
    return Launch([runtime.program, f"{BOOT}/python_main.py", file], {file: script.code})


def _javascript(runtime: Runtime, script: Script) -> Launch:
    typed = script.language == "typescript"
    file = script.file(".mts" if typed else ".mjs")
    code = script.code
    if runtime.kind == "bun":
        # Bun would otherwise download what a script imports, and read .env into its variables.
        argv = [runtime.program, "--no-install", "--env-file=/dev/null", f"{BOOT}/bun.cjs", file]
        return Launch(argv, {file: code})
    if "import.meta" in code:
        here = f"{script.cwd}/{os.path.basename(file)}"
        meta = {"url": f"file://{quote(here)}", "filename": here, "dirname": script.cwd, "main": True}
        code = f"Object.assign(import.meta,{json.dumps(meta)});{re.sub('^#!', '//', code)}"
    if runtime.kind == "tsx":
        code += "\nexport {};"  # Else a mention of `module` makes esbuild wrap it as CommonJS.
    flags = []
    if runtime.kind == "tsx":
        flags = ["--import", f"file://{quote(runtime.loader)}/dist/loader.mjs"]
    elif runtime.kind == "ts-node":
        flags = ["--enable-source-maps"]
    elif runtime.kind == "node" and typed:
        transforms = (22, 7) <= runtime.version < (26,)
        flags = [f"--experimental-{'transform' if transforms else 'strip'}-types"]
        flags.append("--disable-warning=ExperimentalWarning")
    style = runtime.loader if runtime.kind == "ts-node" else "module" if typed or script.as_module else "any"
    if runtime.kind == "tsx" and "import.meta" not in code:
        style = "tsx"
    return Launch([runtime.program, *flags, f"{BOOT}/node.cjs", file, style], {file: code})


def _shell(runtime: Runtime, script: Script) -> Launch:
    code = script.code
    if code.count("\r\n") == code.count("\n"):
        code = code.replace("\r\n", "\n")
    asks_where_it_is = re.search(r"dirname[^\n]{0,40}(\$\{?0|BASH_SOURCE)|\{(0|BASH_SOURCE\S{0,3})%/", code)
    if asks_where_it_is and len(code.encode()) < _LONGEST_ARGUMENT and "\0" not in code:
        here = f"{script.cwd}/{_NAME}.sh"
        return Launch([runtime.program, "-c", "--", code, here], {}, env={"BASH_SOURCE": here})
    file = script.file(".sh")
    return Launch([runtime.program, file], {file: code})


def _from_stdin(suffix: str, *flags: str) -> Callable[[Runtime, Script], Launch]:
    """Ruby and Perl take the working directory as the folder of a script that comes on stdin."""

    def launch(runtime: Runtime, script: Script) -> Launch:
        file = script.file(suffix)
        return Launch([runtime.program, *flags, "-"], {file: script.code}, stdin=file)

    return launch


def _from_file(suffix: str) -> Callable[[Runtime, Script], Launch]:
    def launch(runtime: Runtime, script: Script) -> Launch:
        return Launch([runtime.program, script.file(suffix)], {script.file(suffix): script.code})

    return launch


def _php(runtime: Runtime, script: Script) -> Launch:
    code = re.sub(r"\A(#![^\n]*)?(\s*)<\?php\b", r"\2", script.code)
    starts_as_text = re.match(r"\s*<|[^;'\"$]*<\?php\s", code)
    if starts_as_text:
        code = "?>" + code
    file = script.file(".php")
    # Evaluated code has the working directory as its __DIR__.
    boot = "".join(
        f"${name} = file_get_contents('{held}'); define('{name}', ${name}); "
        for name, held in script.variables.items()
    )
    boot += "$argc = 1; eval(file_get_contents(array_pop($argv)));"
    errors = ["-d", "display_errors=stderr", "-d", "log_errors=0"]
    return Launch([runtime.program, *errors, "-r", boot, file], {file: code})


def _compiled(
    script: Script, build: list[str], files: dict[str, str], source: str, stands_alone: bool
) -> Launch:
    """In `build`, {} stands for the output path. A script is cached only if nothing else goes into it."""
    program = f"{script.tmp}/build/{_NAME}"
    if stands_alone and not script.variables and "/shims/" not in build[0]:
        key = hashlib.sha256(f"{script.toolchain}\0{script.code}".encode(errors="replace")).hexdigest()
        program = f"{script.cache}/programs/{key[:32]}"
    return Launch(["/bin/sh", f"{BOOT}/build-and-run.sh", program, source, *build], files)


def _go(runtime: Runtime, script: Script) -> Launch:
    file, overlay = script.file(".go"), script.file(".overlay.json")
    has_package = re.search(r"^[ \t]*+package\s+\w", script.code, re.MULTILINE)
    files = {
        file: script.code if has_package else f"package main; {script.code}",
        overlay: json.dumps({"Replace": {f"{script.cwd}/{_NAME}.go": file}}),
    }
    declarations = re.findall(r"\bimport\s*(?:\([^)]*\)?|[^\n;]*)", script.code)
    imports = re.findall(r'["`]([^"`]*)["`]', " ".join(declarations))
    build = [runtime.program, "build", "-overlay", overlay, "-o", "{}", f"{_NAME}.go"]
    return _compiled(script, build, files, os.devnull, all(map(_GO_STANDARD.match, imports)))


def _rust(runtime: Runtime, script: Script) -> Launch:
    file = script.file(".rs")
    build = [runtime.program, "--edition=2021", "--crate-name=script", "-Awarnings", "-o", "{}", "-"]
    reads_more = re.search(r"\bmod\s+\w+\s*;|\b(include\w*|(option_)?env)!|#\[link", script.code)
    return _compiled(script, build, {file: script.code}, file, not reads_more)


_LAUNCHES: dict[str, Callable[[Runtime, Script], Launch]] = {
    "python": _python,
    "javascript": _javascript,
    "typescript": _javascript,
    "shell": _shell,
    "ruby": _from_stdin(".rb", "-I.", f"-r{BOOT}/unbuffered.rb"),
    "perl": _from_stdin(".pl", "-I.", f"-I{BOOT}", "-MCtxboxUnbuffered"),
    "php": _php,
    "r": _from_file(".R"),
    "elixir": _from_file(".exs"),
    "go": _go,
    "rust": _rust,
}


def plan_launch(runtime: Runtime, script: Script) -> Launch:
    if not script.variables:
        return _LAUNCHES[script.language](runtime, script)
    code = with_variables(script.language, script.code, script.variables)
    launch = _LAUNCHES[script.language](runtime, replace(script, code=code))
    return replace(
        launch, env=launch.env | {f"CTXBOX_{name}": file for name, file in script.variables.items()}
    )


def standby_variables(runtime: Runtime) -> dict[str, str] | None:
    """What makes this runtime wait for its script; None if it can't."""
    if runtime.kind == "bash":
        return {"BASH_ENV": f"{BOOT}/gate.bash"}
    return {"CTXBOX_STANDBY": "1"} if runtime.kind in ("python", "node", "bun", "tsx") else None
