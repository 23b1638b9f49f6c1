"""What a hook makes of one of the editor's own tool calls. It looks at files, so use it from a thread."""

import glob
import math
import os
import re
from contextlib import suppress
from itertools import islice
from urllib.parse import urlsplit

from ctxboxd.editors.events import Event
from ctxboxd.languages.all_languages import SHELL
from ctxboxd.policy.dangers import SELF_WIDENING, operands, widens_sandbox, written_by
from ctxboxd.policy.decide import Decision, Policy
from ctxboxd.policy.shell import Analysis
from ctxboxd.policy.words import UNKNOWN
from ctxboxd.policy.wrappers import program_name
from ctxboxd.support.files import expand_home, is_within
from ctxboxd.support.text import folded

_LARGE_FILE = 64 << 10
_PRINTS_FILES = frozenset(("cat", "head", "tail", "sed", "nl", "bat", "less", "more"))
_ONLY_LOOKS = _PRINTS_FILES | set("ls stat grep rg wc file diff echo cd test [ realpath".split())
_LONGEST_PATH, _MOST_GLOBBED = 4096, 200
_LOG = re.compile(r"\.(log|out|jsonl|ndjson)(\.\d+)?$|/logs?/")
_LONG_LOG = re.compile(
    r"(?:docker|podman|kubectl)\b.* logs\b|journalctl\b|git log\b.* (?:-p|--patch|--stat)\b"
)
_SETTINGS_BY_VARIABLE = re.compile(r"CTXBOX_HOME\W*/(config|approvals)")
_LIMITED = re.compile(r" (?:-n|-\d|--tail|--since|--max-count|--lines)")
_SAVES = re.compile(r" (?:-\w*[oOI]|--output|--head|--remote-name)")


class Judge:
    """One tool call, analysed once so that several questions can be asked about it."""

    def __init__(self, event: Event, policy: Policy, cwd: str, home: str) -> None:
        self._event = event
        self._policy = policy
        self._home = home
        self.paths = [os.path.normpath(os.path.join(cwd, expand_home(path, home))) for path in event.paths]
        self._script = policy.analyse(SHELL, event.command, cwd) if event.tool == "shell" else Analysis()
        commands = self._script.commands
        self._written = [*self._script.written, *(path for item in commands for path in written_by(item))]
        printing = (item for item in commands if program_name(item.words[0]) in _PRINTS_FILES)
        self._printed = [path for item in printing for path in operands(item)]

    def widening(self, config_dir: str) -> str | None:
        """The agent may not do with its own tools what only the user may do."""
        event, commands = self._event, self._script.commands
        if any(map(widens_sandbox, commands)):
            return f"Refused: {SELF_WIDENING}. Ask the user to run it."
        touched = [*self._written, *(self.paths if event.tool == "edit" else ())]
        acts = [command for command in commands if program_name(command.words[0]) not in _ONLY_LOOKS]
        touched += [path for command in acts for path in operands(command)]
        folders = (config_dir, config_dir.replace(self._home, "~", 1), "CTXBOX_HOME")
        files = (f"{folder}/{file}" for folder in folders for file in ("config.toml", "approvals.json"))
        is_named = bool(acts) and any(file in event.command for file in files)
        is_computed = not all(map(_is_known, touched)) and _SETTINGS_BY_VARIABLE.search(event.command)
        spelled = folded if self._policy.ignores_case else str
        real = (spelled(os.path.realpath(path)) for path in filter(_is_known, touched))
        is_touched = any(is_within(path, spelled(config_dir)) for path in real)
        if is_named or is_computed or is_touched:
            return "Refused: only the user may change ctxbox's own settings. Tell them what you need."
        return None

    def denial(self) -> Decision | None:
        """Only an explicit deny: `ask` and the allowlist are the editor's business."""
        event, policy = self._event, self._policy
        decisions = [policy.on_commands("deny", self._script)]
        reads = [
            *self._printed,
            *self._script.read,
            *(self.paths if event.tool in ("read", "search") else ()),
        ]
        # To search a folder is to read any file in it.
        reads += [f"{path}/_" for path in self.paths if event.tool == "search" and os.path.isdir(path)]
        edits = self._written + (self.paths if event.tool == "edit" else [])
        for tool, paths in (("Read", reads), ("Edit", edits)) if policy.paths else ():
            known = filter(_is_known, paths)
            decisions += [policy.on_path(tool, path, os.path.realpath(path)) for path in known]
        for url in event.urls if event.tool == "fetch" else ():
            with suppress(ValueError):
                decisions.append(policy.on_host(urlsplit(url).hostname or ""))
        return next((item for item in decisions if item and item.effect == "deny" and item.rule), None)

    def flood(self) -> tuple[str, str] | None:
        """What about the call is likely to fill the context, and what to use instead."""
        event = self._event
        download = "a download", "ctx_fetch_and_index with queries"
        large = "a large file", "ctx_execute_file to pull out what you need, or read just a range of lines"
        if event.tool == "fetch":
            return download
        if event.tool == "read":
            return large if not event.is_partial and any(map(_is_large_text, self.paths)) else None
        if self._script.pipelines or self._script.written:
            return None
        for command in self._script.commands:
            program = program_name(command.words[0])
            text = " ".join([program, *(word.text for word in command.words[1:])])
            if _prints_a_download(program, text):
                return download
            if program == "cat" and any(map(_is_large_text, operands(command))):
                return large
            if _LONG_LOG.match(text) and not _LIMITED.search(text):
                return "a long log", "ctx_execute with an intent"
        return None

    def bytes_read_to_edit(self) -> float:
        """How much of files the call may print. The agent can only edit what it has seen whole."""
        if self._event.tool == "mcp":
            return math.inf if re.search(r"(?i)(read|get|view|open)_?\w*file", self._event.tool_name) else 0
        # `sed -i` prints nothing, and nobody edits a log.
        paths = [path for path in self._printed if path not in self._written and not _LOG.search(path)]
        if not all(map(_is_known, paths)):
            return math.inf
        files = (file for path in paths for file in {path, *islice(glob.iglob(path), _MOST_GLOBBED)})
        return sum(os.path.getsize(file) for file in files if os.path.isfile(file))


def _prints_a_download(program: str, command: str) -> bool:
    if program == "wget":
        return bool(re.search(r"O ?-( |$)", command))
    return program == "curl" and not _SAVES.search(command)


def _is_known(path: str) -> bool:
    """Whether the script spells it out, and a file could have it."""
    return UNKNOWN not in path and len(path) <= _LONGEST_PATH


def _is_large_text(path: str) -> bool:
    is_media = path.lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf"))
    return not is_media and _is_known(path) and os.path.isfile(path) and os.path.getsize(path) > _LARGE_FILE
