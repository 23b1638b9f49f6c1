"""What ctxbox asks of a language, with the answers that suit most."""

import os
import re
from collections.abc import Iterator
from typing import final

from msgspec import Struct
from msgspec.structs import replace

from ctxboxd.languages.search import Runtime, Search
from ctxboxd.languages.syntax import Syntax
from ctxboxd.support.files import programs_on

BOOT = os.path.join(os.path.dirname(os.path.realpath(__file__)), "boot")
SCRIPT_NAME = "ctxbox_script"
# Such a script goes on reading its own source while it runs.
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

    def file(self, suffix: str) -> str:
        return f"{self.inputs}/{SCRIPT_NAME}{suffix}"


class Launch(Struct, frozen=True):
    """The command that runs a script, and the files to write first."""

    argv: list[str]
    files: dict[str, str]
    stdin: str = os.devnull
    env: dict[str, str] = {}


class Language:
    """How one language's program is found and handed a script.

    A script behaves as if it were saved in its working directory, but nothing is written there. Nothing
    adds a line above the code, so line numbers stay the caller's own.
    """

    name: str
    aliases: tuple[str, ...] = ()
    # The first that is found wins. If none is, the user is told to install `package`.
    programs: tuple[str, ...]
    package: str
    suffix: str
    # What goes between the program and the script. After a last "-", the script comes on stdin.
    arguments: tuple[str, ...] = ()
    # How a script starts other programs. None for the shell, which the rules parse in full.
    syntax: Syntax | None
    # Files in a project that tell a version manager which version to use.
    pins: tuple[str, ...] = ()
    # Its choice for the whole user: a variable that moves its folder, the usual folder in HOME, and the file.
    user_pins: tuple[tuple[str, str, str], ...] = ()
    # Folders in a project that may hold the program.
    project_folders: tuple[str, ...] = ()
    # Whether its scripts get each language's `activation`, as a terminal in the project would have.
    activates_project = False
    # The caller's variables that every job gets, so that a shell script can use this language too.
    passed_variables = ""
    # What every sandboxed job gets so that this language's tools work: always, and without a network.
    # {before} is the variable's own earlier value.
    tool_variables: dict[str, str] = {}
    offline_variables: dict[str, str] = {}
    # The package grant that puts its tools online. Another language's doesn't.
    package_grant = ""
    # Code that defines the variable {name} from {file}, a path that is safe unquoted. It is empty where boot
    # code does that. It is left out for a script that matches `own_definition`.
    definition = ""
    own_definition = "(?!)"
    # For a script that comes on stdin itself: code that opens {file} there once it has been read.
    reopening_stdin = ""
    # Whether it has a `launch_session`, and whether that program may go on in a copy of itself.
    has_sessions = session_forks = False

    def candidates(self, search: Search) -> Iterator[tuple[str, str]]:
        """The programs to try, each with the name that it was found under."""
        names = self.programs[-1:] if search.is_plain else self.programs
        return ((name, found) for name in names for found in programs_on(search.env["PATH"], name))

    def examine(self, search: Search, kind: str, program: str) -> Runtime | None:
        """None passes on to the next candidate."""
        return Runtime(kind, program)

    def activation(self, search: Search) -> dict[str, str]:
        """The variables that put the project's own environment of this language in force."""
        return {}

    def project_tools(self, search: Search) -> list[str]:
        """The project's own folders of commands, which go last on every job's PATH."""
        return []

    def passed_options(self, caller_env: dict[str, str]) -> dict[str, str]:
        """The harmless part of the caller's variables that may hold a password too."""
        return {}

    def proxy_variables(self, env: dict[str, str]) -> dict[str, str]:
        """What the runtime needs to use a job's proxy, beyond the usual variables."""
        return {}

    def mentions(self, code: str, variable: str) -> bool:
        return bool(re.search(rf"\b{variable}\b", code))

    def with_variables(self, code: str, variables: dict[str, str]) -> str:
        definitions = (self.definition.format(name=name, file=file) for name, file in variables.items())
        return "".join(definitions) + code

    def launch(self, script: Script) -> Launch:
        file = script.file(self.suffix)
        argv, files = [script.runtime.program, *self.arguments], {file: script.code}
        if argv[-1] != "-":
            return Launch([*argv, file], files)
        if script.stdin is None:
            return Launch(argv, files, stdin=file)
        if _HAS_DATA_SECTION.search(script.code):
            return Launch([*argv[:-1], file], files)
        reopening = self.reopening_stdin.format(file=script.file(".stdin"))
        return Launch(argv, {file: reopening + script.code}, stdin=file)

    def launch_session(self, script: Script) -> Launch:
        """Starts a program that runs one call after another, as `jobs/interpreter.py` describes."""
        raise NotImplementedError

    def session_code(self, code: str) -> str:
        """What that program is given for a call."""
        return code

    def carried(self, code: str) -> dict[str, str]:
        """The statements that the rules need in order to understand a session's later calls, by what they set."""
        return {}

    def standby_variables(self, runtime: Runtime, env: dict[str, str]) -> dict[str, str] | None:
        """What the runtime needs beside CTXBOX_STANDBY to wait for its script, or None if it can't wait."""
        return None

    def read_at_start(self, runtime: Runtime, env: dict[str, str], cwd: str) -> list[str]:
        """The paths that the runtime reads as it starts. A standby is discarded when one changes."""
        return []

    @final
    def plan_launch(self, script: Script) -> Launch:
        launch, file = self._launch_with_variables(script), script.file(".stdin")
        if script.stdin is None:
            return launch
        stdin = file if launch.stdin == os.devnull else launch.stdin
        return replace(launch, files=launch.files | {file: script.stdin}, stdin=stdin)

    def _launch_with_variables(self, script: Script) -> Launch:
        if not script.variables:
            return self.launch(script)
        own = [
            name for name in script.variables if re.search(self.own_definition.format(name=name), script.code)
        ]
        variables = {name: file for name, file in script.variables.items() if name not in own}
        code = self.with_variables(script.code, variables)
        launch = self.launch(replace(script, code=code, variables=variables))
        return replace(launch, env=launch.env | {f"CTXBOX_{name}": file for name, file in variables.items()})
