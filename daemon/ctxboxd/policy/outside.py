"""Decides whether a shell line may run outside the sandbox, under `sandbox.outside`. No I/O.

The rules' own analysis guesses at what a script would run. This accepts only a line that leaves nothing to guess.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ctxboxd.policy.rules import CommandPattern, Rule

_MAX_LINE_CHARS = 10_000
# A word is made of plain characters and of quoted text in which the shell would expand nothing.
_WORD = r"""(?>(?:[\w@%+=:,./-]|'[^']*'|"[^"$`\\]*")+)"""
_TOKEN = re.compile(
    rf"[ \t]*+(?:(?P<separator>&&|\|\||[|;\n])|[012]?>&[12](?![^\s;|&])|(?P<redirection>[012]?(?:>>?|<)|&>>?)"
    rf"[ \t]*(?P<target>{_WORD})|(?P<word>{_WORD}))(?<!\d(?=[<>]))"
)
_ASSIGNMENT = re.compile(r"\w+\+?=")
# These would run other commands, or change what the later ones mean.
_SHELL_WORDS = frozenset(
    """alias builtin case cd command coproc declare do done elif else enable esac eval exec export fi for function hash
    if let local popd printf pushd read readonly select set shopt source . then time trap typeset unset until
    while""".split()
)


class Redirection(NamedTuple):
    # The operator with any descriptor's number, as in `2>>`, and the file as the line spells it.
    operator: str
    file: str
    # Where it stands in the line's text.
    span: tuple[int, int]


class PlainLine(NamedTuple):
    commands: list[list[str]]
    text: str
    # All but those to or from /dev/null.
    redirections: list[Redirection]


class NotPlain(Exception):
    """Says why a line isn't one of literal commands."""


def plain_line(code: str) -> PlainLine:
    """Returns the line's commands, or raises NotPlain."""
    text = code.strip(" \t\n")
    line, at = PlainLine([[]], text, []), 0
    if len(text) > _MAX_LINE_CHARS:
        raise NotPlain("it is too long")
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            raise NotPlain(f"the shell would work out a part of it ({text[at:].lstrip(' ').partition(' ')[0][:30]})")
        at = token.end()
        if token["separator"]:
            line.commands.append([])
        elif token["target"]:
            [file] = shlex.split(token["target"])
            if file == os.devnull:
                continue
            # The files are opened before the line starts, which would be too early for a later command.
            if len(line.commands) > 1:
                raise NotPlain("a command other than its first is redirected")
            line.redirections.append(Redirection(token["redirection"], file, (token.start("redirection"), at)))
        elif word := token["word"]:
            if not line.commands[-1] and _ASSIGNMENT.match(word):
                raise NotPlain("it sets a variable")
            line.commands[-1] += shlex.split(word)
    return line._replace(commands=[words for words in line.commands if words])


def with_descriptors(line: PlainLine, numbers: Sequence[int]) -> str:
    """Returns the line's text, with each redirection using one of these open descriptors instead of its file."""
    text = line.text
    for (operator, _, (start, end)), number in reversed([*zip(line.redirections, numbers, strict=True)]):
        copy = f">&{number} 2>&1" if operator[0] == "&" else f"{operator.replace('>>', '>')}&{number}"
        text = f"{text[:start]} {copy} {text[end:]}"
    return text


def pattern_problem(pattern: str) -> str:
    """Returns what is wrong with an entry of `sandbox.outside`, or ""."""
    program = _parsed(pattern).program
    if not program or not re.fullmatch(r"[\w@%+:,./-]+", program):
        return "it must begin with a program's name, as in 'docker compose *'"
    return f"`{program}` is a part of the shell, not a program" if program in _SHELL_WORDS else ""


def unlisted_commands(line: PlainLine, patterns: Sequence[str]) -> Iterator[str]:
    usable = [_parsed(pattern) for pattern in patterns if not pattern_problem(pattern)]
    for words in line.commands:
        text = " ".join(words)
        if not any(each.program == words[0] and each.matches(text) for each in usable):
            yield text


def mentions_listed(code: str, patterns: Sequence[str]) -> bool:
    """Whether a script seems to hold one of the listed commands, so that it may be meant to run outside."""
    starts = (pattern.partition("*")[0].rstrip(" :") for pattern in patterns if not pattern_problem(pattern))
    return any(re.search(rf"(?<![\w./-]){re.escape(start)}(?![\w-])", code) for start in starts)


def _parsed(pattern: str) -> CommandPattern:
    return CommandPattern(Rule("allow", "Bash", pattern, pattern, "sandbox.outside"))
