"""PHP, with or without its opening tag."""

import re

from ctxboxd.languages.language import Language, Launch, Script
from ctxboxd.languages.syntax import BARE, HASH, SLASHES, Syntax


class Php(Language):
    name = "php"
    suffix = ".php"
    programs = ("php",)
    package = "PHP (php-cli)"
    passed_variables = "PHP_INI_SCAN_DIR COMPOSER_HOME"
    syntax = Syntax(
        call=rf"{BARE}(?:system|exec|shell_exec|passthru|popen|proc_open)\s*\(",
        comment=f"{SLASHES}|{HASH}",
        interpolation=r"(?<!\\)\{?\$\w+\}?",
        script_call="(?!proc_open)",
        interpreter="php",
        code_flag="-r",
        backticks_run=True,
    )

    def launch(self, script: Script) -> Launch:
        file = script.file(self.suffix)
        code = re.sub(r"\A(#![^\n]*)?(\s*)<\?php\b", r"\2", script.code)
        starts_as_text = re.match(r"\s*<|[^;'\"$]*<\?php\s", code)
        boot = "".join(
            f"${name} = file_get_contents('{path}'); define('{name}', ${name}); "
            for name, path in script.variables.items()
        )
        # Evaluated code has the working directory as its __DIR__.
        boot += "$argc = 1; eval(file_get_contents(array_pop($argv)));"
        argv = [script.runtime.program, "-d", "display_errors=stderr", "-d", "log_errors=0", "-r", boot, file]
        return Launch(argv, {file: f"?>{code}" if starts_as_text else code})
