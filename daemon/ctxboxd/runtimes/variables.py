"""Defines FILE, FILE_PATH and FILE_CONTENT for a script, without moving any of its lines.

Python, JavaScript and PHP get them from their boot code. Each value is read from a file whose path
is safe unquoted, so no user text is ever spliced into code.
"""

import re

_BEFORE = {
    "shell": "{name}=$(cat {file}; echo .); {name}=${{{name}%.}}; ",
    "ruby": "{name} = File.read('{file}', encoding: 'UTF-8'); ",
    "perl": "use vars '${name}'; BEGIN {{ open my $held, '<', '{file}' or die $!; local $/; ${name} = <$held> }} ",
    "r": "{name} <- rawToChar(readBin('{file}', 'raw', file.size('{file}'))); Encoding({name}) <- 'UTF-8'; ",
    "elixir": '{lower} = File.read!("{file}"); _ = {lower}; ',
}
_DECLARED = {
    "go": r"(?:var|const)\s+{name}\b",
    "rust": r"(?:let|const|static)\s+(?:mut\s+)?{name}\b",
    "ruby": r"{name}\s*=[^=~]",
}


def named_in(language: str, code: str, name: str) -> bool:
    return bool(re.search(rf"\b{name}\b", code, re.IGNORECASE if language == "elixir" else 0))


def with_variables(language: str, code: str, variables: dict[str, str]) -> str:
    declared = _DECLARED.get(language, "(?!)")
    variables = {
        name: file for name, file in variables.items() if not re.search(declared.format(name=name), code)
    }
    if language == "rust":
        constants = (f'const {name}: &str = include_str!("{file}");' for name, file in variables.items())
        return "\n".join([code, *constants])
    if language == "go":
        package = re.search(r"^[ \t]*+package\s+\w+", code, re.MULTILINE)
        start = package.end() if package else 0
        reader = (
            "func ctxboxRead(p string) string { b, e := ctxboxOS.ReadFile(p); "
            "if e != nil { panic(e) }; return string(b) }"
        )
        declarations = (f'var {name} = ctxboxRead("{file}")' for name, file in variables.items())
        imported = f'{code[:start]}{"; " * bool(package)}import ctxboxOS "os";{code[start:]}'
        return "\n".join([imported, reader, *declarations])
    if language == "elixir":
        # A capitalised name can't be a variable there.
        code = re.sub(r"""(?<!["'\w$])FILE_(?:PATH|CONTENT)\b""", lambda name: name[0].lower(), code)
        variables.pop("FILE", None)
    if language == "shell":
        variables = {name: file for name, file in variables.items() if name == "FILE_CONTENT"}
    template = _BEFORE.get(language, "")
    return (
        "".join(template.format(name=name, lower=name.lower(), file=file) for name, file in variables.items())
        + code
    )
