"""Go. A script is built as a file of the working directory, so it can import the module's packages."""

import json
import os
import re

from ctxboxd.languages.language import OUTPUT, Language, Launch, Script, compiled_launch
from ctxboxd.languages.syntax import ONE_LINE, SLASHES, Syntax
from ctxboxd.support.files import stamp

_PACKAGE = re.compile(r"^[ \t]*+package\s+\w+", re.MULTILINE)
_STANDARD_PACKAGE = re.compile(
    r"(archive|bufio|bytes|cmp|compress|container|context|crypto|database|encoding|errors|flag|fmt|go|hash|html|image|io"
    r"|iter|log|maps|math|mime|net|os|path|reflect|regexp|runtime|slices|sort|strconv|strings|sync|syscall|text|time"
    r"|unicode|unsafe)(/|$)"
)
_READER = """func ctxboxRead(path string) string {
    content, err := ctxboxOS.ReadFile(path); if err != nil { panic(err) }; return string(content) }"""


class Go(Language):
    name = "go"
    aliases = ("golang",)
    suffix = ".go"
    programs = ("go",)
    package = "Go (golang-go)"
    package_grant = "go"
    passed_variables = "GOROOT GOTOOLCHAIN GOFLAGS CGO_ENABLED"
    offline_variables = {"GOPROXY": "off", "GOSUMDB": "off"}
    own_definition = r"(?:var|const)\s+{name}\b"
    syntax = Syntax(r"\bexec\.Command(?:\s*\(|Context\s*\([\w.]+(?:\(\))?,)", SLASHES, f"{ONE_LINE}|`[^`]*`")

    def with_variables(self, code: str, variables: dict[str, str]) -> str:
        start = package.end() if (package := _PACKAGE.search(code)) else 0
        separator = "; " if package else ""
        imported = f'{code[:start]}{separator}import ctxboxOS "os";{code[start:]}'
        definitions = (f'var {name} = ctxboxRead("{file}")' for name, file in variables.items())
        return "\n".join([imported, _READER, *definitions])

    def launch(self, script: Script) -> Launch:
        file, overlay = script.file(self.suffix), script.file(".overlay.json")
        name = os.path.basename(file)
        files = {
            file: script.code if _PACKAGE.search(script.code) else f"package main; {script.code}",
            overlay: json.dumps({"Replace": {f"{script.cwd}/{name}": file}}),
        }
        declarations = re.findall(r"\bimport\s*(?:\([^)]*\)?|[^\n;]*)", script.code)
        imports = re.findall(r'["`]([^"`]*)["`]', " ".join(declarations))
        stands_alone = not script.variables and all(map(_STANDARD_PACKAGE.match, imports))
        # go.mod chooses the language version, and may choose the toolchain.
        toolchain = stamp(f"{script.cwd}/go.mod"), script.env.get("GOTOOLCHAIN")
        build = [script.runtime.program, "build", "-overlay", overlay, "-o", OUTPUT, name]
        return compiled_launch(script, files, build, toolchain if stands_alone else None)
