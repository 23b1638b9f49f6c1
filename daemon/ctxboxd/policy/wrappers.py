"""Finds the command inside a wrapper: a program such as `sudo`, `xargs` or `sh -c` that runs another."""

import re
import shlex
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.languages.syntax import DOUBLE, Syntax
from ctxboxd.policy.words import UNKNOWN_WORD, Word, joined

SHELLS = frozenset(("sh", "bash", "dash", "zsh", "ksh", "ash", "mksh", "fish", "rbash"))
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=")
# Which of the two an allowlist must cover: the command inside, the wrapper, or both.
Needs = Literal["inner", "outer", "both"]


class Wrapped(NamedTuple):
    """What a wrapper runs: a command as words, a script, or (if neither is set) a script on stdin."""

    needs: Needs
    words: list[Word] | None = None
    script: Word | None = None
    # The syntax of the script's language, or None for the shell.
    syntax: Syntax | None = None


class _Wrapper(NamedTuple):
    needs: Needs
    # The options that take a value, and the number of operands that come before the command.
    value_options: str = ""
    operands: int = 0


_WRAPPERS = {
    **dict.fromkeys(("nohup", "builtin", "noglob", "command", "coproc", "busybox"), _Wrapper("inner")),
    **dict.fromkeys(
        ("setsid", "unbuffer", "chronic", "fakeroot", "valgrind", "eatmydata", "prlimit"), _Wrapper("both")
    ),
    **dict.fromkeys(("chrt", "taskset", "chroot"), _Wrapper("both", operands=1)),
    "exec": _Wrapper("inner", "-a"),
    "time": _Wrapper("inner", "-f -o --format --output"),
    "nice": _Wrapper("inner", "-n --adjustment"),
    "stdbuf": _Wrapper("inner", "-i -o -e --input --output --error"),
    "timeout": _Wrapper("inner", "-s -k --signal --kill-after", 1),
    "env": _Wrapper("inner", "-u -C -a --unset --chdir --argv0"),
    "xargs": _Wrapper("inner", "-I -n -P -L -d -a -s -E -J --max-args --max-procs --delimiter --arg-file"),
    "sudo": _Wrapper("both", "-u -g -h -p -C -D -R -T -U -r -t --user --group --chdir"),
    "doas": _Wrapper("both", "-u -C"),
    "runuser": _Wrapper("both", "-u -g"),
    "ionice": _Wrapper("both", "-c -n --class --classdata"),
    "flock": _Wrapper("both", "-w -E --timeout --wait --conflict-exit-code", 1),
    "unshare": _Wrapper("both", "-R -w -S -G"),
    "setpriv": _Wrapper("both", "--reuid --regid"),
    "strace": _Wrapper("both", "-o -e -p -s -u -E -P"),
    "ltrace": _Wrapper("both", "-o -e -p -s"),
    "caffeinate": _Wrapper("both", "-t -w"),
    "xvfb-run": _Wrapper("both", "-s -n -e -f"),
    "watch": _Wrapper("both", "-n --interval"),
    "parallel": _Wrapper("both", "-j -P -n -N -a --jobs"),
    **dict.fromkeys(("npx", "bunx", "pnpx", "uvx"), _Wrapper("outer", "-p --package --from --with")),
}
# Programs that wrap a command only after one of these subcommands, as in `uv run pytest`.
_SUBCOMMAND_WRAPPERS = {
    **dict.fromkeys(("uv", "poetry", "pipenv", "pdm", "hatch", "pipx", "conda", "rye"), ("run",)),
    **dict.fromkeys(("npm", "pnpm", "yarn", "bun"), ("exec", "dlx", "x")),
    **dict.fromkeys(("bundle", "pyenv", "rbenv", "asdf", "mise"), ("exec",)),
}
_PACKAGE_RUNNER = _Wrapper("outer", "-p -n -w --package --with --python --project --directory --name --filter")
# Options whose value is itself a shell script.
_SCRIPT_OPTIONS = {
    **dict.fromkeys(("flock", "su", "runuser", "script", "npx", "sg"), ("-c", "--command", "--call")),
    "git": ("--exec", "-x", "foreach"),
}
_SPLIT_OPTION = re.compile(r"^(-S|--split-string=?)")
_AWK = Syntax(r"\bsystem\s*\(", string=DOUBLE)
_INTERPRETERS = [
    (re.compile(syntax.interpreter), re.compile(syntax.code_flag), syntax)
    for syntax in dict.fromkeys(language.syntax for language in LANGUAGES)
    if syntax
]


def program_name(word: Word) -> str:
    return word.text.rpartition("/")[2]


def _after_options(arguments: list[Word], wrapper: _Wrapper) -> list[Word]:
    """Returns the arguments that follow a wrapper's own options and operands."""
    value_options = wrapper.value_options.split()
    operands = wrapper.operands
    index = 0
    while index < len(arguments):
        text = arguments[index].text
        if text.startswith("-"):
            # In a cluster such as -Eu, only the last option can take the next word as its value.
            is_cluster = re.fullmatch(r"-[A-Za-z0]+", text) and not text.startswith(tuple(value_options))
            if text in value_options or (is_cluster and f"-{text[-1]}" in value_options):
                index += 1
        elif operands:
            operands -= 1
        else:
            break
        index += 1
    return arguments[index:]


def _unwrap_shell(arguments: list[Word]) -> Iterator[Wrapped]:
    rest = _after_options(arguments, _Wrapper("inner", "-o -O --rcfile --init-file"))
    while rest and rest[0].text.startswith("+"):
        skipped = 2 if rest[0].text in ("+o", "+O") else 1
        rest = _after_options(rest[skipped:], _Wrapper("inner", "-o -O"))
    options = arguments[: len(arguments) - len(rest)]
    flags = "".join(word.text for word in options if re.fullmatch(r"-[A-Za-z]+", word.text))
    if "c" in flags:
        yield Wrapped("inner", script=rest[0] if rest else UNKNOWN_WORD)
        if len(rest) > 1 and re.search(r"\$\{?[@0-9*]", rest[0].text) and re.match(r'(exec )?"?\$', rest[0].text):
            # As in sh -c '"$@"' _ ls, the script runs its arguments, which begin at $0 or at $1.
            yield Wrapped("outer", rest[1:])
            yield Wrapped("outer", rest[2:])
    elif "--version" in (word.text for word in arguments) or "n" in flags:
        return
    elif not rest or rest[0].text == "/dev/stdin" or "s" in flags:
        yield Wrapped("inner")


def _unwrap_find(arguments: list[Word]) -> Iterator[Wrapped]:
    for index, word in enumerate(arguments):
        if word.text in ("-exec", "-execdir", "-ok", "-okdir"):
            rest = (arguments[at] for at in range(index + 1, len(arguments)))
            command = takewhile(lambda item: item.text not in (";", "+"), rest)
            yield Wrapped("both", [Word(item.text, item.exact and "{}" not in item.text) for item in command])


def _unwrap_interpreter(program: str, arguments: list[Word]) -> Iterator[Wrapped]:
    """Yields the code that an interpreter is given with a flag, as in `python -c`, or reads from stdin."""
    if program in ("awk", "gawk", "mawk"):
        yield from (Wrapped("outer", script=word, syntax=_AWK) for word in arguments if "system" in word.text)
    for name, flag, syntax in _INTERPRETERS:
        if not name.fullmatch(program):
            continue
        for word, code in pairwise(arguments):
            if flag.fullmatch(word.text):
                yield Wrapped("outer", script=code, syntax=syntax)
        names_a_file = bool(arguments) and not arguments[0].text.startswith("-")
        if not names_a_file and not any(flag.fullmatch(word.text) for word in arguments):
            yield Wrapped("outer", syntax=syntax)


def _scripts_in_options(program: str, arguments: list[Word]) -> Iterator[Wrapped]:
    if program == "git" and not any(word.text in ("rebase", "submodule") for word in arguments):
        return
    for index, word in enumerate(arguments):
        option, equals, value = word.text.partition("=")
        if option in _SCRIPT_OPTIONS[program] or (program == "script" and re.fullmatch(r"-[a-z]+c", option)):
            rest = _after_options(arguments[index + 1 :], _PACKAGE_RUNNER)
            script = Word(value, word.exact) if equals else joined(rest if option == "foreach" else rest[:1])
            yield Wrapped("both", script=script)


def unwrap(words: list[Word]) -> Iterator[Wrapped]:
    """Yields each command or script that this command runs in turn."""
    program, arguments = program_name(words[0]), words[1:]
    texts = [word.text for word in arguments]
    if program in SHELLS:
        yield from _unwrap_shell(arguments)
    elif program in ("source", ".") and texts == ["/dev/stdin"]:
        yield Wrapped("inner")
    elif program == "eval":
        yield Wrapped("inner", script=joined(arguments[1:] if texts[:1] == ["--"] else arguments))
    elif program == "trap" and len(rest := _after_options(arguments, _PACKAGE_RUNNER)) > 1:
        yield Wrapped("inner", script=rest[0])
    elif program == "alias":
        yield from (Wrapped("both", script=Word(word.text.partition("=")[2], word.exact)) for word in arguments)
    elif program == "find":
        yield from _unwrap_find(arguments)
    elif program == "command" and texts[:1] in (["-v"], ["-V"]):
        return
    elif program == "env" and (splits := [at for at, text in enumerate(texts) if _SPLIT_OPTION.match(text)]):
        given = " ".join([_SPLIT_OPTION.sub("", texts[splits[0]]), *texts[splits[0] + 1 :]])
        yield Wrapped("both", script=joined(arguments)._replace(text=given))
    else:
        yield from _unwrap_interpreter(program, arguments)
        if program in _SCRIPT_OPTIONS:
            yield from _scripts_in_options(program, arguments)
        yield from _unwrap_listed(program, arguments)


def _unwrap_listed(program: str, arguments: list[Word]) -> Iterator[Wrapped]:
    """Yields what git, or a program in one of the tables of wrappers, runs."""
    texts = [word.text for word in arguments]
    if program == "git":
        if texts[:2] == ["bisect", "run"]:
            yield Wrapped("both", arguments[2:])
        for text in texts:
            if alias := re.fullmatch(r"alias\.[\w-]+=(!?)(.*)", text, re.DOTALL):
                yield Wrapped("both", script=Word(alias[2] if alias[1] else f"git {alias[2]}"))
    elif program in _SUBCOMMAND_WRAPPERS:
        rest = _after_options(arguments, _PACKAGE_RUNNER)
        if rest and rest[0].text in _SUBCOMMAND_WRAPPERS[program]:
            yield Wrapped("outer", _after_options(rest[1:], _PACKAGE_RUNNER))
    elif (wrapper := _WRAPPERS.get(program)) and (rest := _after_options(arguments, wrapper)):
        if program in ("watch", "parallel"):
            text, exact = joined(rest)
            yield Wrapped("both", script=Word(text.removeprefix("::: ").replace(" ::: ", " "), exact))
        elif program == "xargs":
            yield Wrapped("inner" if len(rest) == len(arguments) else "both", [*rest, UNKNOWN_WORD])
        else:
            yield Wrapped(wrapper.needs, rest)


def guess_commands(text: str) -> Iterator[list[Word]]:
    """Splits text that the grammar can't parse at each separator, and yields every piece as a possible command."""
    for piece in re.split(r"[\n;&|()`]", text):
        piece = re.sub(r"^\s*\{([^\s,]*+,\S*)\}", lambda braces: braces[1].replace(",", " "), piece)
        try:
            words = shlex.split(piece[:2000], comments=True)
        except ValueError:
            words = piece.replace('"', " ").replace("'", " ").split()
        if words:
            yield [Word(word, False) for word in words]
