"""The base class of languages, with what they share: launching a compiled script, and finding a runtime."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple, final

from msgspec import Struct
from msgspec.structs import replace

from ctxboxd.languages.runtime import Runtime, RuntimeSearch, first_bytes
from ctxboxd.languages.syntax import Syntax
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import Stamp, expand_home, programs_on, stamp
from ctxboxd.support.job_code import JOB_CODE

# The folder of the small programs that start a script or serve a session.
BOOT = f"{JOB_CODE.folder}/ctxboxd/languages/boot"
SCRIPT_NAME = "ctxbox_script"
# A Perl or Ruby script with a data section goes on reading its own source while it runs.
_HAS_DATA_SECTION = re.compile(r"(?m)^__(?:END|DATA)__")


class Script(Struct, frozen=True, kw_only=True):
    """A caller's code, and where it is about to run."""

    code: str
    runtime: Runtime
    env: dict[str, str]
    cwd: str
    # The job can read `inputs` and write `tmp`. It can write `cache` too, which outlasts it.
    inputs: str
    tmp: str
    cache: str
    # True for run_python and run_javascript.
    is_plain: bool = False
    # Which of FILE, FILE_PATH and FILE_CONTENT to define, each with the file that holds its text.
    variables: dict[str, str] = {}
    stdin: str | None = None

    @property
    def outbox(self) -> str:
        """The folder in which a session's program leaves a call's notes and pictures."""
        return f"{self.tmp}/.ctxbox-outbox"

    def file(self, suffix: str) -> str:
        return f"{self.inputs}/{SCRIPT_NAME}{suffix}"


class Launch(Struct, frozen=True):
    """The command that runs a script, and the files to write first."""

    argv: list[str]
    files: dict[str, str]
    stdin: str = os.devnull
    env: dict[str, str] = {}


class UserPin(NamedTuple):
    """The file in which a version manager keeps the user's default version."""

    # The variable that moves the manager's folder, and the folder's usual path in HOME.
    variable: str
    default_folder: str
    file: str


class Language:
    """Says how one language's program is found and handed a script. The defaults suit most languages.

    A script behaves as if it were saved in its working directory, but nothing is written there. Nothing adds a line
    above the code, so line numbers stay the caller's own.
    """

    name: str
    aliases: tuple[str, ...] = ()
    # The programs to look for, best first. If none is found, the user is told to install `package`.
    programs: tuple[str, ...]
    package: str
    suffix: str
    # The arguments between the program and the script. If the last is "-", the script is sent on stdin.
    arguments: tuple[str, ...] = ()
    # How a script starts other programs. None for the shell, which the rules parse in full.
    syntax: Syntax | None
    # Files in a project that tell a version manager which version to use.
    pins: tuple[str, ...] = ()
    user_pins: tuple[UserPin, ...] = ()
    # Folders in a project that may hold the program.
    project_folders: tuple[str, ...] = ()
    # Whether its scripts get each language's `activation`, as a terminal in the project would have.
    activates_project = False
    # The caller's variables that every job gets, so that a shell script can use this language too.
    passed_variables = ""
    # The variables that this language's tools need in every sandboxed job. {before} stands for the earlier value.
    tool_variables: dict[str, str] = {}
    # The same, for a job that has no network.
    offline_variables: dict[str, str] = {}
    # The same, for a job on macOS that may reach ports of the machine.
    loopback_variables: dict[str, str] = {}
    # The options, by variable, with which this language's programs print at once, whoever starts them.
    unbuffering_options: dict[str, str] = {}
    # The grant that lets this language's tools download, and so lifts `offline_variables`.
    package_grant = ""
    # Code that sets {name} to the text of {file}, a path that needs no quoting. It is empty if boot code does that.
    definition = ""
    # A pattern for a script's own definition of {name}. Such a script doesn't get ours.
    own_definition = "(?!)"
    # Code that reopens stdin from {file}, for a script that is itself sent on stdin and also has input.
    reopening_stdin = ""
    has_sessions = False
    # Whether a session may continue in a forked child, as bash's does after `exit`.
    session_forks = False

    def candidates(self, search: RuntimeSearch) -> Iterator[tuple[str, str]]:
        """Yields the programs to try, each as the name that was looked for and the path that was found."""
        names = self.programs[-1:] if search.is_plain else self.programs
        return ((name, found) for name in names for found in programs_on(search.env["PATH"], name))

    def examine(self, search: RuntimeSearch, kind: str, program: str) -> Runtime | None:
        """Returns the runtime for a candidate, or None to go on to the next."""
        return Runtime(kind, program)

    def activation(self, search: RuntimeSearch) -> dict[str, str]:
        """Returns the variables that activate the project's own environment, such as a Python venv."""
        return {}

    def project_tools(self, search: RuntimeSearch) -> list[str]:
        """Returns the project's own folders of commands, which go last on every job's PATH."""
        return []

    def passed_options(self, caller_env: dict[str, str]) -> dict[str, str]:
        """Returns the harmless options in those of the caller's variables that could also hold a password."""
        return {}

    def proxy_variables(self, env: dict[str, str]) -> dict[str, str]:
        """Returns the variables that the runtime needs to use a job's proxy, beyond the usual ones."""
        return {}

    def mentions(self, code: str, variable: str) -> bool:
        """Returns whether the code uses a variable such as FILE_CONTENT, so that it has to be defined."""
        return bool(re.search(rf"\b{variable}\b", code))

    def with_variables(self, code: str, variables: dict[str, str]) -> str:
        """Returns the code with a definition of each variable. `variables` has the file that holds each one's text."""
        definitions = (self.definition.format(name=name, file=file) for name, file in variables.items())
        return "".join(definitions) + code

    def launch(self, script: Script) -> Launch:
        """Returns the command that runs a script. Callers use `plan_launch`, which adds variables and stdin."""
        file = script.file(self.suffix)
        argv = [script.runtime.program, *self.arguments]
        files = {file: script.code}
        if argv[-1] != "-":
            return Launch([*argv, file], files)
        if script.stdin is None:
            return Launch(argv, files, stdin=file)
        if _HAS_DATA_SECTION.search(script.code):
            return Launch([*argv[:-1], file], files)
        reopening = self.reopening_stdin.format(file=script.file(".stdin"))
        return Launch(argv, {file: reopening + script.code}, stdin=file)

    def launch_session(self, script: Script) -> Launch:
        """Returns the command for a session: a program in boot/ that runs one call after another."""
        raise NotImplementedError

    def session_code(self, code: str) -> str:
        """Returns a call's code in the form that the session's program takes."""
        return code

    def statements_to_remember(self, code: str) -> dict[str, str]:
        """Returns the statements that the rules need in order to judge a session's later calls.

        An example is `import subprocess as sp`. Each is keyed by what it sets, so that a later one replaces it.
        """
        return {}

    def lost_picture(self, code: str) -> str:
        """Returns the call with which a script shows a picture that only a session could return, or ""."""
        return ""

    def standby_variables(self, runtime: Runtime, env: dict[str, str]) -> dict[str, str] | None:
        """Returns the variables beside CTXBOX_STANDBY that make the runtime wait for a script. None if it can't."""
        return None

    def read_at_start(self, runtime: Runtime, env: dict[str, str], cwd: str) -> list[str]:
        """Returns the paths that the runtime reads as it starts. A standby is discarded when one changes."""
        return []

    @final
    def plan_launch(self, script: Script) -> Launch:
        """Returns the command that runs a script, with its variables defined and its stdin connected."""
        launch = self._launch_with_variables(script)
        if script.stdin is None:
            return launch
        file = script.file(".stdin")
        stdin = file if launch.stdin == os.devnull else launch.stdin
        return replace(launch, files=launch.files | {file: script.stdin}, stdin=stdin)

    def _launch_with_variables(self, script: Script) -> Launch:
        if not script.variables:
            return self.launch(script)
        variables = {
            name: file
            for name, file in script.variables.items()
            if not re.search(self.own_definition.format(name=name), script.code)
        }
        code = self.with_variables(script.code, variables)
        launch = self.launch(replace(script, code=code, variables=variables))
        return replace(launch, env=launch.env | {f"CTXBOX_{name}": file for name, file in variables.items()})


# Stands for the built file or folder in the commands that `compiled_launch` is given.
OUTPUT = "\0"


def compiled_launch(
    script: Script,
    files: dict[str, str],
    build: list[str],
    depends_on: Sequence[object] | None,
    run: Sequence[str] = (OUTPUT,),
    stdin: str = os.devnull,
) -> Launch:
    """Returns a launch that runs `build`, unless its result is cached, and then `run`.

    `depends_on` is whatever else affects the build, beside the code and the compiler. It is None if that can't be
    listed, as for a script that uses the project's files. Such a script is built on every run, and so is one whose
    compiler a version manager picks. `stdin` is the build's input.
    """
    runtime = script.runtime
    destination = f"{script.tmp}/build/{SCRIPT_NAME}"
    if depends_on is not None and "/shims/" not in runtime.program:
        inputs = repr((runtime, stamp(runtime.program), script.code, [*script.variables], depends_on))
        destination = f"{script.cache}/programs/{hashlib.sha256(inputs.encode()).hexdigest()[:32]}"
    commands = f"{_as_shell(build)} <{shlex.quote(stdin)}", _as_shell(run)
    return Launch(["/bin/sh", f"{BOOT}/build-and-run.sh", destination, *commands], files)


def _as_shell(argv: Sequence[str]) -> str:
    """Quotes a command for build-and-run.sh, with its variable $output in place of OUTPUT."""
    return " ".join('"$output"'.join(map(shlex.quote, word.split(OUTPUT))) for word in argv)


_SHARED_PINS = (".tool-versions", "mise.toml", ".mise.toml")
_MISE_PIN = UserPin("MISE_CONFIG_DIR", ".config/mise", "config.toml")
_MAX_CACHED = 256


class _CachedRuntime(NamedTuple):
    runtime: Runtime
    program_stamp: Stamp
    deciding_stamps: list[Stamp]


class RuntimeCache:
    """The runtimes found so far. Each holds until a program is installed, removed or selected."""

    def __init__(self) -> None:
        self._found: dict[str, _CachedRuntime] = {}

    def find(self, language: Language, configured: str | None, search: RuntimeSearch) -> Runtime:
        """Returns a language's runtime, or raises Refusal. `configured` is its `interpreter` setting.

        A miss is never cached, so a runtime works as soon as it is installed. This reads the disk: use a thread.
        """
        key = repr((language.name, configured, search.root, search.cwd, search.env, search.is_plain))
        stamps = [stamp(path) for path in _deciding_paths(language, search)]
        cached = self._found.get(key)
        if cached and cached.deciding_stamps == stamps and cached.program_stamp == stamp(cached.runtime.program):
            return cached.runtime
        runtime = _first_usable(language, configured, search)
        runtime = replace(runtime, is_binary=not first_bytes(runtime.program).startswith(b"#!"))
        if len(self._found) >= _MAX_CACHED:
            self.forget()
        self._found[key] = _CachedRuntime(runtime, stamp(runtime.program), stamps)
        return runtime

    def forget(self) -> None:
        self._found.clear()


def _deciding_paths(language: Language, search: RuntimeSearch) -> list[str]:
    """Returns the folders and files in which a change could select another runtime."""
    home = search.env["HOME"]
    paths = [*search.env["PATH"].split(":"), *search.anywhere_above(*language.pins, *_SHARED_PINS)]
    paths += [f"{home}/.tool-versions", *search.upwards(*language.project_folders)]
    for pin in (_MISE_PIN, *language.user_pins):
        folder = search.env.get(pin.variable, f"{home}/{pin.default_folder}")
        paths.append(f"{folder}/{pin.file}")
    return paths


def _first_usable(language: Language, configured: str | None, search: RuntimeSearch) -> Runtime:
    programs = language.programs[-1:] if search.is_plain else language.programs
    candidates = language.candidates(search)
    if configured:
        named = expand_home(configured, search.env["HOME"])
        folder, name = os.path.split(os.path.join(search.root, named))
        found = programs_on(folder if "/" in named else search.env["PATH"], name)
        candidates = ((name if name in programs else programs[-1], program) for program in found)
    for kind, program in candidates:
        if runtime := language.examine(search, kind, program):
            return runtime
    why = "".join(f" {reason}." for reason in search.rejected[:3])
    if configured:
        raise Refusal(f"{language.name}.interpreter is {configured!r}, which can't be run.{why} Correct it.")
    raise Refusal(
        f"No {language.name} runtime was found: looked for {', '.join(programs)} on PATH.{why} "
        f"Install {language.package}, or set {language.name}.interpreter."
    )
