"""Finds the programs and the local repositories that git's settings name. No I/O."""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache
from urllib.parse import unquote

# Aliases aren't among these. Like a Makefile's targets, they run only when the user asks for them by name.
_COMMAND_KEY = re.compile(
    r"core\.(fsmonitor|editor|pager|askpass|gitproxy)|sequence\.editor|interactive\.difffilter|pager\..+|imap\.tunnel"
    r"|(diff|filter|merge|remote|credential|gpg|lfs)\.(.+\.)?"
    r"(external|textconv|clean|smudge|process|driver|uploadpack|receivepack|helper|program|path)"
    r"|(difftool|mergetool|browser|man)\..+\.path|sendemail\.(.+\.)?smtpserver|submodule\..+\.update"
    r"|(?!alias\.).+(command|cmd|hook)",
    re.DOTALL,
)
_CHECKOUT = re.compile(r"\$\(git rev-parse --show-toplevel\)|`git rev-parse --show-toplevel`|\$\(pwd\)|\$\{?PWD\b\}?")
_INTERPRETER = re.compile(r"(ba|da|z|k)?sh|python[\d.]*|node|deno|bun|ruby|perl|php|pwsh|source|\.")
_SCRIPT = re.compile(r".+\.(sh|bash|py|[cm]?[jt]s|rb|pl|php|awk|sed|jar)")
_BEFORE_PROGRAM = re.compile(r"\w+=.*|env|exec|command|nice|if|then|else|do|[{!]", re.DOTALL)


@lru_cache(1024)
def files_run_by(name: str, value: str) -> tuple[str, ...]:
    """Returns the programs and scripts that a setting runs, as it spells them. Those found on PATH are left out."""
    if not _COMMAND_KEY.fullmatch(name):
        return ()
    # Some of these settings are a path, in which a space separates nothing.
    whole = [value] if value.startswith(("/", "./", "~/")) else []
    return *whole, *_files_in_line(re.sub(r"\$\{?HOME\b\}?", "~", _CHECKOUT.sub(".", value.removeprefix("!"))))


def _files_in_line(line: str) -> Iterator[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars="();|&")
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # A quote isn't closed.
        words = line.split()
    expected = "program"
    for before, word in zip(["", *words], words, strict=False):
        if not word.strip("();|&"):
            expected = "program"
        elif word.startswith("-") or (expected == "program" and _BEFORE_PROGRAM.fullmatch(word)):
            continue
        elif expected == "script" and before == "-c":
            yield from _files_in_line(word)
            expected = ""
        elif expected == "script" and before == "-m":
            # Python looks for a module in the current folder first.
            yield from (word.replace(".", "/") + ending for ending in (".py", "/__init__.py", "/__main__.py"))
            expected = ""
        else:
            if expected == "script" or (expected == "program" and "/" in word) or _SCRIPT.fullmatch(word):
                yield word
            is_interpreter = _INTERPRETER.fullmatch(word.rpartition("/")[2]) and (expected or word != ".")
            expected = "script" if is_interpreter else ""


def local_remotes(entries: Sequence[tuple[str, str]]) -> Iterator[tuple[tuple[str, str], str]]:
    """Yields each setting that makes git push to a folder of this machine, with the folder as it is spelled."""
    # Where git expects a remote's name, it takes an unknown one for an address.
    names = {name[len("remote.") : -len(".url")] for name, _ in entries if re.fullmatch(r"remote\..+\.url", name)}
    for name, value in entries:
        is_name = re.fullmatch(r"branch\..+\.(push)?remote|remote\.pushdefault", name)
        if not re.fullmatch(r"remote\..+\.(push)?url", name) and (not is_name or value in (*names, ".")):
            continue
        if url := re.fullmatch(r"file://[^/]*(/.*)", value, re.DOTALL):
            yield (name, value), unquote(url[1]).replace("\0", "")
        elif value and ":" not in value.partition("/")[0]:
            yield (name, value), value
