"""Reads the scripts that Claude Code hands to its shell. Call this from a thread.

A command of the model's comes as `PREAMBLE && eval QUOTED && pwd -P >| FILE`. The model writes only QUOTED, so whatever
is taken from the script as the editor's word is taken from before that, or from the very end.
"""

import os
import re
import shlex

from ctxbox.saved import matches_tail, open_saved
from ctxboxd.editors.shell_call import ShellCall, SourcedFile

_WORD = r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s'"\\;&|<>()$`])+"""
_ENDING = re.compile(r""" && pwd -P >\| ('[^']*'|[^\s'"]+)\Z""")
_NO_INPUT = re.compile(r" \\?< /dev/null\Z")
_EVAL = re.compile(r"(?:^| && )eval (?=['\"\w])")
_SOURCE = re.compile(rf"(?:^|(?<= ))source ({_WORD})")
_SNAPSHOT = "shell-snapshots/snapshot-*.sh"
_SNAPSHOTS_PATH = re.compile(r"^export PATH=(.+)$", re.MULTILINE)
# The editor's own two calls. One prints the variables, and the other saves the user's aliases and functions.
_PROBE = re.compile(rf"(?:\{{ 'eval' {_WORD} 2>/dev/null \|\| :; \}} && )?env")
_SNAPSHOT_MAKER = re.compile(r"\s*(?:\\builtin echo '--- claude-code-snapshot-started ---'\s+)?SNAPSHOT_FILE=")
SESSION_VARIABLE, _NOTES_VARIABLE = "CLAUDE_CODE_SESSION_ID", "CLAUDE_CODE_CHILD_NOTES_DIR"
# In the editor's folder: its guard around `rm`, and the scripts of skills and plugins.
_NEEDED = ("rm-guard", "skills", "plugins/cache")


def is_editors_own(call: ShellCall, env: dict[str, str], output_file: str) -> bool:
    """Whether the editor wrote all of the script. Three things must say so, and the model controls none of them."""
    has_its_form = _PROBE.fullmatch(call.script) or _SNAPSHOT_MAKER.match(call.script)
    is_for_a_tool = SESSION_VARIABLE in env and env.get(_NOTES_VARIABLE) != os.devnull
    return bool(has_its_form) and not is_for_a_tool and not output_file and not _ENDING.search(call.script)


def _unquoted(word: str) -> str | None:
    try:
        words = shlex.split(word)
    except ValueError:
        return None
    return words[0] if len(words) == 1 else None


def _models_command(script: str) -> tuple[int, str] | None:
    """Returns where the editor's preamble ends, and the command."""
    for found in _EVAL.finditer(script):
        quoted = _NO_INPUT.sub("", script[found.end() :])
        # shlex would take seconds for a long here-document.
        pieces = quoted[1:-1].split("'\"'\"'")
        if quoted.startswith("'") and quoted.endswith("'") and not any("'" in piece for piece in pieces):
            return found.start(), "'".join(pieces)
        if len(quoted) < 10_000 and (command := _unquoted(quoted)) is not None:
            return found.start(), command
    return None


def _with_snapshot(call: ShellCall, preamble: str) -> ShellCall:
    found = _SOURCE.search(preamble)
    if not found or not (file := open_saved(path := _unquoted(found[1]) or "", _SNAPSHOT)):
        return call
    with file:
        text = os.fsdecode(file.read())
    paths = _SNAPSHOTS_PATH.findall(text)
    return call._replace(
        script=call.script[: found.start(1)] + call.script[found.end(1) :],
        sourced=SourcedFile(os.path.basename(path), text, found.start(1)),
        search_path=(_unquoted(paths[-1]) if paths else "") or "",
    )


def read_call(call: ShellCall, env: dict[str, str], output_file: str, folder: str) -> ShellCall | None:
    """Returns the call with its parts found, or None if it has another form. `folder` is the editor's own."""
    if not (ending := _ENDING.search(call.script, max(0, len(call.script) - 5000))):
        return None
    script, directory_file = call.script[: ending.start()], _unquoted(ending[1]) or ""
    if not matches_tail(directory_file, "claude-*-cwd") or not (found := _models_command(script)):
        return None
    readable = [env.get("CLAUDE_CODE_EXECPATH", ""), *(f"{folder}/{name}" for name in _NEEDED)]
    writable = []
    # The model is told to read background commands' output there, and to keep its own files in the scratchpad.
    if matches_tail(output_file, "claude*/*/*/tasks/*.output"):
        readable.append(session := output_file.rsplit("/", 2)[0])
        writable.append(f"{session}/scratchpad")
    call = call._replace(
        command=found[1],
        script=script,
        directory_file=directory_file,
        readable=tuple(filter(os.path.exists, readable)),
        writable=tuple(filter(os.path.isdir, writable)),
    )
    return _with_snapshot(call, script[: found[0]])
