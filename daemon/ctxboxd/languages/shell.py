"""Shell scripts, on bash or else sh."""

import re

from msgspec.structs import replace

from ctxboxd.languages.language import BOOT, SCRIPT_NAME, Language, Launch, Script
from ctxboxd.languages.runtime import Runtime
from ctxboxd.support.errors import Refusal

_USES_OWN_PATH = re.compile(r"dirname[^\n]{0,40}(\$\{?0|BASH_SOURCE)|\{(0|BASH_SOURCE\S{0,3})%/")
_MAX_ARGUMENT_BYTES = 100_000
_PLAIN_ASSIGNMENT = re.compile(
    r"""(?m)(?:^|[;&])[ \t]*+(?:(?:export|readonly|declare|typeset)(?: -\w+)? +)?"""
    r"""((\w++)=(?:'[^'\n]*+'|"[^"`(\\\n]*+"|[\w$~./:@+-])*+)(?=[ \t]*+(?:$|[;&#]))"""
)


def with_unix_line_ends(code: str) -> str:
    return code.replace("\r\n", "\n") if code.count("\r\n") == code.count("\n") else code


class Shell(Language):
    name = "shell"
    aliases = ("bash", "sh")
    suffix = ".sh"
    programs = ("bash", "sh")
    package = "bash"
    syntax = None
    activates_project = True
    has_sessions = True
    session_forks = True
    definition = "{name}=$(cat {file}; echo .); {name}=${{{name}%.}}; "

    def with_variables(self, code: str, variables: dict[str, str]) -> str:
        """Defines FILE_CONTENT only. FILE and FILE_PATH are short, so they are in the environment already."""
        file = variables.get("FILE_CONTENT")
        return super().with_variables(code, {"FILE_CONTENT": file} if file else {})

    def launch(self, script: Script) -> Launch:
        code = with_unix_line_ends(script.code)
        if _USES_OWN_PATH.search(code) and len(code.encode()) < _MAX_ARGUMENT_BYTES and "\0" not in code:
            # With -c, the script's $0 can be a path in the working directory, where no file has to exist.
            here = f"{script.cwd}/{SCRIPT_NAME}{self.suffix}"
            return Launch([script.runtime.program, "-c", "--", code, here], {}, env={"BASH_SOURCE": here})
        return super().launch(replace(script, code=code))

    def launch_session(self, script: Script) -> Launch:
        if script.runtime.kind == "sh":
            raise Refusal("A shell session needs bash. Install it, or leave out `session`.")
        here = f"{script.cwd}/{SCRIPT_NAME}{self.suffix}"
        argv = [script.runtime.program, "-c", 'eval "$(<"$1")"', here, f"{BOOT}/session.bash", script.inputs]
        return Launch(argv, {}, env={"BASH_SOURCE": here})

    def session_code(self, code: str) -> str:
        return with_unix_line_ends(code)

    def statements_to_remember(self, code: str) -> dict[str, str]:
        return {name: statement for statement, name in _PLAIN_ASSIGNMENT.findall(code)}

    def standby_variables(self, runtime: Runtime, env: dict[str, str]) -> dict[str, str] | None:
        return {"BASH_ENV": f"{BOOT}/gate.bash"} if runtime.kind == "bash" and "BASH_ENV" not in env else None
