"""The commands that a script in another language hands to a shell or starts, as shell text."""

import re
import shlex
from collections.abc import Iterator
from functools import lru_cache

from ctxboxd.policy.words import unescape_c

UNKNOWN_VARIABLE = "${ctxbox_unknown}"
# No opening mark is looked for inside what an earlier, unclosed one has scanned: that would be quadratic.
_DOUBLE, _SINGLE, _BACKTICK = (rf"(?<!\\){quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "\"'`")
_ONE_LINE = "|".join(rf"(?<!\\){quote}(?:[^{quote}\\\n]|\\.)*+{quote}" for quote in "'\"")
_TRIPLE = r"""\"\"\".*?\"\"\"|'''.*?'''"""
_BLOCK = r"/\*.*?(?:\*/|(?P<unclosed>\Z))"
_HASH, _SLASHES = r"(?<!\$)#[^\n]*", rf"//[^\n]*|{_BLOCK}"
_BARE = r"(?<![\w.$>:])(?<!def )(?<!sub )(?<!function )"

# For each language: its comments, its strings, and the calls that start a process.
_SYNTAX = {
    "python": (
        _HASH,
        rf"[rbfuRBFU]{{0,2}}(?:{_TRIPLE}|{_ONE_LINE})",
        r"(?:\bos\.(?:system|popen|exec[lv]p?e?)|\bpty\.spawn|\bcreate_subprocess_(?:shell|exec)|\bPopen"
        r"|\b(?:check_output|check_call|getoutput|getstatusoutput)|\b(?:subprocess|ALIAS)\.(?:run|call)"
        r"|(?<=\))\.system|IMPORTED)\s*\(",
    ),
    "javascript": (
        _SLASHES,
        f"{_ONE_LINE}|{_BACKTICK}",
        r"(?:\b(?:execSync|execFileSync|spawnSync|execFile|execAsync|execa(?:Sync|Command)?)"
        rf"|(?:\b(?:child_process|childProcess|cp|Bun|ALIAS)\.|{_BARE})(?:exec|spawn)"
        r"""|\brequire\(['"](?:node:)?child_process['"]\)\.(?:exec|spawn))\s*\(|(?<![\w'"])\$(?=`)""",
    ),
    "ruby": (
        _HASH,
        f"{_DOUBLE}|{_SINGLE}",
        rf"(?:(?:{_BARE}|\b(?:Kernel|Process|PTY)\.)(?:system|exec|spawn)|\bIO\.popen|\bOpen3\.\w+)(?:\s*\(| +(?=\S))",
    ),
    "perl": (_HASH, f"{_DOUBLE}|{_SINGLE}", rf"{_BARE}(?:system|exec|readpipe)(?:\s*\(| +(?=\S))"),
    "php": (
        f"{_SLASHES}|{_HASH}",
        f"{_DOUBLE}|{_SINGLE}",
        rf"{_BARE}(?:system|exec|shell_exec|passthru|popen|proc_open)\s*\(",
    ),
    "r": (_HASH, f"{_DOUBLE}|{_SINGLE}", r"(?<![\w.])(?:system2?|shell|pipe)\s*\("),
    "elixir": (
        _HASH,
        f"{_TRIPLE}|(?:~[cs])?(?:{_DOUBLE}|{_SINGLE})",
        r"(?:\bSystem\.(?:cmd|shell)|:os\.cmd)\s*\(?",
    ),
    "go": (_SLASHES, f"{_ONE_LINE}|`[^`]*`", r"\bexec\.Command(?:\s*\(|Context\s*\([\w.]+(?:\(\))?,)"),
    "rust": (_SLASHES, rf'r#"(?:(?!r#").)*?"#|r?{_DOUBLE}|\'\\?"\'', r"\bCommand::new\s*\("),
    "awk": (_HASH, _DOUBLE, r"\bsystem\s*\("),
}
_SYNTAX["typescript"] = _SYNTAX["javascript"]
_QUOTE_OPERATOR = r"(?:%x|\bqx\s*+)"
_QUOTED_COMMAND = "|".join(
    [
        _BACKTICK,
        *(
            rf"{_QUOTE_OPERATOR}\{start}(?:(?!{_QUOTE_OPERATOR}\{start})[^\{end}])*+\{end}"
            for start, end in ("()", "{}", "[]", "//")
        ),
    ]
)
_INTERPOLATION = {
    "python": r"\{[^{}]*\}", "javascript": r"\$\{[^}]{0,500}\}", "typescript": r"\$\{[^}]{0,500}\}",
    "ruby": r"#\{[^}]{0,500}\}", "elixir": r"#\{[^}]{0,500}\}",
    "perl": r"(?<!\\)[$@]\{?\w+\}?", "php": r"(?<!\\)\{?\$\w+\}?",
}  # fmt: skip
_BETWEEN_ARGUMENTS = re.compile(
    r"(?:\s|[,\[&]|\bc\(|\bshlex\.split\(|\b(?:args|command|cmd)\s*[=:]|\]?\)\s*\.args?\()*+"
)
_END_OF_ARGUMENTS = re.compile(
    r"[\]);{]|$|\w+\s*[=:]|\(?\w*(?:,\s*\w+)*\)?\s*=>|function|(?:or|and|if|unless)\b|\|\|"
)


@lru_cache(64)
def _scanner(language: str, aliases: str, imported: str) -> re.Pattern[str]:
    comment, string, call = _SYNTAX[language]
    call = call.replace("ALIAS", aliases or "(?!)").replace(
        "IMPORTED", f"{_BARE}(?:{imported})" if imported else "(?!)"
    )
    quoted = _QUOTED_COMMAND if language in ("ruby", "perl", "php") else "(?!)"
    return re.compile(f"(?P<call>{call})|(?P<quoted>{quoted})|{string}|{comment}", re.DOTALL)


def _tokens(scanner: re.Pattern[str], code: str) -> Iterator[re.Match[str]]:
    for match in scanner.finditer(code):
        if match.lastgroup == "unclosed":  # So it is no comment, and nor is any /* after it.
            rest = re.compile(scanner.pattern.replace(_BLOCK, "(?!)"), re.DOTALL)
            yield from rest.finditer(code, match.start())
        else:
            yield match


def _literal(language: str, token: str) -> str:
    start = re.match(r"""([^'"`]*)(\"\"\"|'''|.)""", token)
    assert start
    prefix, quote = start[1].lower(), start[2]
    body = token[start.end() : len(token) - len(quote) - prefix.count("#")]
    interpolates = {"python": "f" in prefix, "javascript": quote == "`", "typescript": quote == "`"}
    if language in _INTERPOLATION and interpolates.get(language, quote != "'"):
        body = re.sub(_INTERPOLATION[language], UNKNOWN_VARIABLE, body)
    return body if "r" in prefix else unescape_c(body)


def _arguments(language: str, code: str, position: int, takes_a_script: bool) -> str:
    string, arguments = re.compile(_SYNTAX[language][1], re.DOTALL), list[str]()
    while True:
        between = _BETWEEN_ARGUMENTS.match(code, position)
        assert between
        if "\n" in between[0] and arguments and not between[0].strip() and language == "ruby":
            break
        if match := string.match(code, between.end()):
            glued = arguments and not between[0].strip()
            arguments.append((arguments.pop() if glued else "") + _literal(language, match[0]))
            position = match.end()
            if plus := re.compile(r"\s*(?:\+|\.|<>)\s*").match(code, position):
                position = plus.end() if string.match(code, plus.end()) else position
            continue
        rest = code[between.end() : between.end() + 60]
        if not arguments or not (_END_OF_ARGUMENTS.match(rest) or rest.startswith(".split(")):
            is_glued = arguments and not between[0].strip()
            if is_glued or not (arguments and takes_a_script):
                arguments.append((arguments.pop() if is_glued else "") + UNKNOWN_VARIABLE)
        break
    if len(arguments) == 1 or takes_a_script:
        return arguments[0]
    if language == "r":
        return " ".join(arguments)
    return " ".join(
        UNKNOWN_VARIABLE if argument == UNKNOWN_VARIABLE else shlex.quote(argument) for argument in arguments
    )


def commands_in(language: str, code: str) -> Iterator[str]:
    aliases = re.findall(
        r"import subprocess as (\w+)|\b(\w++) (?:= require\(|from )['\"](?:node:)?child_process", code
    )
    imported = re.findall(
        r"\b(?:run|call|system|popen)\b", " ".join(re.findall(r"from (?:subprocess|os) import (.*)", code))
    )
    scanner = _scanner(
        language, "|".join(sorted({a or b for a, b in aliases[:3]})), "|".join(sorted(set(imported)))
    )
    for match in _tokens(scanner, code):
        if call := match["call"]:
            takes_a_script = language == "php" and "proc_open" not in call
            yield _arguments(
                language, code, match.end(), takes_a_script or call.startswith(("os.popen", "pipe"))
            )
        elif quoted := match["quoted"]:
            body = re.sub(r"^(?:%x|qx\s*)?.", "", quoted)[:-1]
            yield re.sub(_INTERPOLATION[language], UNKNOWN_VARIABLE, body)
