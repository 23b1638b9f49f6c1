"""Analyses a call of one of the editor's own tools. It looks at files, so use it from a thread."""

import glob
import math
import os
import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple
from urllib.parse import urlsplit

from ctxboxd.editors.events import Event
from ctxboxd.languages.all_languages import SHELL
from ctxboxd.policy.built_in_rules import SELF_WIDENING, operands, paths_written_by, widens_sandbox
from ctxboxd.policy.decide import Decision, Policy
from ctxboxd.policy.shell import Analysis
from ctxboxd.policy.words import UNKNOWN
from ctxboxd.policy.wrappers import program_name
from ctxboxd.support.caches import is_log
from ctxboxd.support.files import expand_home, is_within
from ctxboxd.support.text import fold_case

_LARGE_FILE_BYTES = 64 << 10
_PATH_MAX = 4096
_MAX_GLOB_MATCHES = 200
_PRINTS_FILES = frozenset(("cat", "head", "tail", "sed", "nl", "bat", "less", "more"))
_READ_ONLY = _PRINTS_FILES | set("ls stat grep rg wc file diff echo cd test [ realpath".split())
_WRITES_NOTHING = _READ_ONLY - {"sed"} | {"sleep", "pwd", "which"}
_SETTINGS_BY_VARIABLE = re.compile(r"CTXBOX_HOME\W*/(config|approvals)")
_LOG_COMMAND = re.compile(r"(?:docker|podman|kubectl)\b.* logs\b|journalctl\b|git log\b.* (?:-p|--patch|--stat)\b")
_LOG_LIMIT_FLAG = re.compile(r" (?:-n|-\d|--tail|--since|--max-count|--lines)")
# With one of these flags, curl doesn't print the body.
_CURL_QUIET_FLAG = re.compile(r" (?:-\w*[oOI]|--output|--head|--remote-name)")
_FILE_READING_TOOL = re.compile(r"(?i)(read|get|view|open)_?\w*file")


class Flood(NamedTuple):
    """Something that is likely to fill the model's context, and which of ctxbox's tools to use instead."""

    cause: str
    tool: str
    usage: str


_DOWNLOAD = Flood("a download", "ctx_fetch_and_index", "with queries")
_LARGE_FILE = Flood("a large file", "ctx_execute_file", "to pull out what you need, or read just a range of lines")
_LONG_LOG = Flood("a long log", "ctx_execute", "with an intent")


class CallAnalysis:
    """One tool call, analysed once so that several questions can be asked about it."""

    def __init__(self, event: Event, policy: Policy, cwd: str, home: str) -> None:
        self._event = event
        self._policy = policy
        self._home = home
        self.paths = [os.path.normpath(os.path.join(cwd, expand_home(path, home))) for path in event.paths]
        self._script = policy.analyse(SHELL, event.command, cwd) if event.tool == "shell" else Analysis()
        commands = self._script.commands
        self._written = [*self._script.written, *(path for item in commands for path in paths_written_by(item))]
        printing = (item for item in commands if program_name(item.words[0]) in _PRINTS_FILES)
        self._printed = [path for item in printing for path in operands(item)]

    @property
    def only_reads(self) -> bool:
        """Whether the call is a command whose text shows no way to write a file."""
        script = self._script
        programs = (program_name(command.words[0]) for command in script.commands)
        return (
            bool(script.commands)
            and not self._written
            and not script.unresolved
            and _WRITES_NOTHING.issuperset(programs)
        )

    def widening(self, config_dir: str) -> str | None:
        """Returns a refusal if the call would widen the sandbox, which only the user may do."""
        if any(map(widens_sandbox, self._script.commands)):
            return f"Refused: {SELF_WIDENING}. Ask the user to run it."
        if self._may_change_settings(config_dir):
            return "Refused: only the user may change ctxbox's own settings. Tell them what you need."
        return None

    def _may_change_settings(self, config_dir: str) -> bool:
        event = self._event
        writers = [each for each in self._script.commands if program_name(each.words[0]) not in _READ_ONLY]
        folders = (config_dir, config_dir.replace(self._home, "~", 1), "CTXBOX_HOME")
        files = (f"{folder}/{file}" for folder in folders for file in ("config.toml", "approvals.json"))
        if writers and any(file in event.command for file in files):
            return True
        touched = self._edited_paths() + [path for command in writers for path in operands(command)]
        if not all(map(_is_known, touched)) and _SETTINGS_BY_VARIABLE.search(event.command):
            return True
        comparable = fold_case if self._policy.ignores_case else str
        real_paths = (comparable(os.path.realpath(path)) for path in filter(_is_known, touched))
        return any(is_within(path, comparable(config_dir)) for path in real_paths)

    def _edited_paths(self) -> list[str]:
        return self._written + self.paths if self._event.tool == "edit" else self._written

    def _read_paths(self) -> list[str]:
        paths = [*self._printed, *self._script.read]
        if self._event.tool in ("read", "search"):
            paths += self.paths
        if self._event.tool == "search":
            # Searching a folder may read any file in it, so a made-up name stands for those.
            paths += [f"{path}/_" for path in self.paths if os.path.isdir(path)]
        return paths

    def denial(self) -> Decision | None:
        """Returns the decision of a deny rule that the call breaks. Ask and allow rules are left to the editor."""
        policy = self._policy
        decisions = [policy.decide_commands("deny", self._script)]
        if policy.paths:
            for tool, paths in (("Read", self._read_paths()), ("Edit", self._edited_paths())):
                known = filter(_is_known, paths)
                decisions += [policy.decide_path(tool, path, os.path.realpath(path)) for path in known]
        if self._event.tool == "fetch":
            for url in self._event.urls:
                with suppress(ValueError):  # The editor can't fetch a malformed URL either.
                    decisions.append(policy.decide_host(urlsplit(url).hostname or ""))
        return next((item for item in decisions if item and item.effect == "deny" and item.rule), None)

    def flood(self) -> Flood | None:
        """Returns what about the call is likely to fill the model's context, if anything is."""
        event = self._event
        if event.tool == "fetch":
            return _DOWNLOAD
        if event.tool == "read":
            return _LARGE_FILE if not event.is_partial and any(map(_is_large_text, self.paths)) else None
        if self._script.pipelines or self._script.written:
            return None
        for command in self._script.commands:
            program = program_name(command.words[0])
            text = " ".join([program, *(word.text for word in command.words[1:])])
            if program == "curl" and not _CURL_QUIET_FLAG.search(text):
                return _DOWNLOAD
            if program == "wget" and re.search(r"O ?-( |$)", text):
                return _DOWNLOAD
            if program == "cat" and any(map(_is_large_text, operands(command))):
                return _LARGE_FILE
            if _LOG_COMMAND.match(text) and not _LOG_LIMIT_FLAG.search(text):
                return _LONG_LOG
        return None

    def printed_file_bytes(self) -> float:
        """Returns the size of the files that the call may print, or infinity. The agent may need them whole to edit."""
        if self._event.tool == "mcp":
            return math.inf if _FILE_READING_TOOL.search(self._event.tool_name) else 0
        # `sed -i` prints nothing, and nobody edits a log.
        paths = [path for path in self._printed if path not in self._written and not is_log(path)]
        if not all(map(_is_known, paths)):
            return math.inf
        files = (file for path in paths for file in {path, *islice(glob.iglob(path), _MAX_GLOB_MATCHES)})
        return sum(os.path.getsize(file) for file in files if os.path.isfile(file))


def _is_known(path: str) -> bool:
    """Returns whether the script spells the path out, and it is short enough to name a file."""
    return UNKNOWN not in path and len(path) <= _PATH_MAX


def _is_large_text(path: str) -> bool:
    is_media = path.lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf"))
    return not is_media and _is_known(path) and os.path.isfile(path) and os.path.getsize(path) > _LARGE_FILE_BYTES
