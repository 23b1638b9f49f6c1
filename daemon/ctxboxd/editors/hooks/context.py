"""Turns a hook's payload into an event, and gathers everything that the answer to it depends on."""

import os
import re
import threading
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from ctxboxd.config.scope import Scope
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import (
    EditorInstance,
    Event,
    Json,
    ToolKind,
    as_int,
    as_list,
    as_strings,
    first_text,
    parse_if_json,
)
from ctxboxd.editors.hooks.call_analysis import CallAnalysis
from ctxboxd.editors.installer import note_hook_run
from ctxboxd.editors.shell_call import is_stand_in
from ctxboxd.project import Caller
from ctxboxd.tools.callers import Callers
from ctxboxd.tools.listing import LOADING_CALL, MCP_TOOLS, Listing, listing_for
from ctxboxd.tools.operation import Services

_PHASES = {name: phase for editor in EDITORS.values() for name, phase in editor.phases.items()}
_TOOL_KINDS = {name: kind for editor in EDITORS.values() for name, kind in editor.tools.items()}
_OUR_TOOL = re.compile(r"ctxbox|(?:^|[_:])(?:ctx_\w+|run_python|run_javascript)$")
_PATCHED_FILE = re.compile(r"^\*\*\* (?:(?:Update|Add|Delete) File|Move to): (.+)$", re.MULTILINE)
_URL = re.compile(r"https?://[^\s\"'<>]+")
_MAX_CONVERSATIONS, _MAX_SEEN = 200, 1000


def _tool_kind(name: str) -> ToolKind:
    lowered = name.lower()
    if known := _TOOL_KINDS.get(lowered):
        return known
    if _OUR_TOOL.search(lowered):
        return "ours"
    return "mcp" if lowered.startswith(("mcp_", "mcp:")) else "other"


def _paths(tool: ToolKind, arguments: Json) -> list[str]:
    """Returns the files and folders that a tool's arguments name."""
    paths = [first_text(arguments, "file_path", "filePath", "absolute_path", "notebook_path", "path")]
    if tool == "search":
        paths += [first_text(arguments, "dir_path"), first_text(arguments, "paths")]
        paths += as_strings(arguments.get("paths"))
    paths += as_strings(arguments.get("files"))
    if tool == "edit":
        paths += _PATCHED_FILE.findall(first_text(arguments, "command", "input", "patchText"))
        paths += [first_text(item, "filePath") for item in as_list(arguments.get("replacements"))]
    return [path for path in paths if path]


def parse_event(payload: Json) -> Event:
    """Reads any editor's payload. Each field is looked for under every name that some editor gives it."""
    name = first_text(payload, "hook_event_name", "hookEventName")
    # Some of Cursor's events name no tool, and have their arguments at the top level.
    tool_name = first_text(payload, "tool_name", "toolName") or name
    arguments = parse_if_json(payload.get("tool_input", payload.get("toolArgs", payload)))
    if not isinstance(arguments, dict):
        arguments = {"input": arguments}
    tool = _tool_kind(tool_name)
    workdir = first_text(arguments, "dir_path", "workdir", "working_directory", "cwd")
    urls = [url for url in (first_text(arguments, "url"), *as_strings(arguments.get("urls"))) if url]
    milliseconds = as_int(payload.get("duration_ms"))
    return Event(
        phase=_PHASES.get(name.lower(), "other"),
        name=name,
        tool_name=tool_name,
        tool=tool,
        session=first_text(payload, "session_id", "sessionId", "conversation_id")[:100],
        cwd=first_text(payload, "cwd") or next(iter(as_strings(payload.get("workspace_roots"))), ""),
        workdir=workdir if tool == "shell" else "",
        is_subagent=bool(payload.get("agent_id")),
        source=first_text(payload, "source"),
        command=first_text(arguments, "command"),
        paths=_paths(tool, arguments),
        urls=urls or _URL.findall(first_text(arguments, "prompt")),
        is_partial=any(arguments.get(key) for key in ("limit", "endLine", "end_line", "pages")),
        response=payload.get("tool_response", payload.get("tool_output", payload.get("error"))),
        payload=payload,
        call_id=first_text(payload, "tool_use_id", "toolCallId")[:200],
        turn=first_text(payload, "prompt_id", "turn_id", "generation_id")[:100],
        agent=first_text(payload, "agent_id")[:100],
        seconds=None if milliseconds is None or milliseconds < 0 else milliseconds / 1000,
        is_background=any(arguments.get(key) is True for key in ("run_in_background", "is_background", "isBackground")),
        arguments=arguments if tool == "ours" else {},
    )


@dataclass
class Conversation:
    """What the hook remembers of one of an editor's sessions. It is lost with the daemon, at little cost."""

    seen: set[int] = field(default_factory=set)
    # The keys of the commands that failed when they last ran.
    failing: set[str] = field(default_factory=set)
    # The id of the last compaction, or None before the first look at the transcript.
    compaction: str | None = None
    needs_recap: bool = False
    # The editor's id for the present turn.
    turn: str = ""
    # For each event and tool, the editor whose installed hook delivered it first.
    first_hooks: dict[tuple[str, str], str] = field(default_factory=dict)
    # The size of the tool list, by whether the editor was seen to load all of it.
    tool_list_bytes: dict[bool, int] = field(default_factory=dict)

    def is_first_time(self, *key: object) -> bool:
        """Returns whether this key is new to the conversation, and remembers it."""
        if len(self.seen) > _MAX_SEEN:
            self.seen = set()
        is_new = hash(key) not in self.seen
        self.seen.add(hash(key))
        return is_new

    def note_compaction(self, latest: str) -> None:
        """Takes what `Editor.last_compaction` returned, and asks for a recap if that has changed."""
        if self.compaction is not None and latest and latest != self.compaction:
            self.needs_recap = True
        self.compaction = latest or self.compaction or ""


class Conversations:
    """The most recently used conversations."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Conversation] = {}
        self._lock = threading.Lock()

    def get(self, editor: str, session: str) -> Conversation:
        with self._lock:
            found = self._known.pop((editor, session), None) or Conversation()
            self._known[editor, session] = found
            if len(self._known) > _MAX_CONVERSATIONS:
                del self._known[next(iter(self._known))]
        return found


@dataclass
class HookContext:
    """One hook event, with everything that its answer depends on."""

    editor: Editor
    event: Event
    instance: EditorInstance
    conversation: Conversation
    scope: Scope
    # The directory in which the call runs.
    workdir: str
    call: CallAnalysis

    def note_caller(self, callers: Callers) -> None:
        """Says where the agent works, and announces a call of one of our tools."""
        event = self.event
        # A command that names a folder of its own says nothing of where the agent is.
        if self.workdir == os.path.normpath(self.scope.caller.cwd):
            tool = next(filter(event.tool_name.endswith, MCP_TOOLS), "")
            callers.note(self.editor.name, event, tool, self.scope.caller, self.scope.workspace)

    @cached_property
    def stand_in(self) -> str:
        """The path of ctxbox's stand-in, if the editor has that for its shell."""
        shell = self.editor.shell_in_use(self.event, self.instance)
        return shell if is_stand_in(shell) else ""

    @cached_property
    def hidden_tools(self) -> frozenset[str]:
        """Those of ctxbox's tools that the editor keeps from the model. This reads files, so use it from a thread."""
        return frozenset(self.editor.hidden_tools(self.instance, MCP_TOOLS))

    @cached_property
    def listing(self) -> Listing:
        return listing_for(self.editor, self.scope.settings, self.hidden_tools)

    @cached_property
    def offered_tools(self) -> frozenset[str]:
        """The tools that the model can call, or find with the editor's own search."""
        return frozenset(self.listing.listed) - self.hidden_tools

    def way_to(self, tool: str) -> str:
        """Returns a tool's name, with the call that loads it if one is needed, or "" if the model can't get at it."""
        if tool in self.listing.withheld:
            return f"{tool} ({LOADING_CALL} loads it)"
        return tool if tool in self.offered_tools else ""


def gather_context(
    services: Services, conversations: Conversations, installed_for: str, caller: Caller, payload: Json
) -> HookContext:
    """Builds an event's context, and notes that the hook ran. Call this from a thread."""
    scopes = services.scopes
    senders = (editor for editor in EDITORS.values() if editor.is_sender(payload, caller.env))
    editor = next(senders, EDITORS[installed_for])
    note_hook_run(scopes.paths.data, editor.name)
    event = editor.adapted(parse_event(payload))

    cwd = os.path.join(caller.cwd, event.cwd)
    if os.path.isdir(cwd):
        event, caller = event._replace(cwd=cwd), replace(caller, cwd=cwd)
    workdir = os.path.normpath(os.path.join(caller.cwd, event.workdir))
    scope = scopes.resolve_despite_problems(caller, workdir)

    # A long command is analysed in a worker, which has no use for the tool's output.
    bare_event = event._replace(response=None, payload={}, arguments={})
    call = services.jobs.checker.run_from_thread(
        event.command, CallAnalysis, bare_event, scope.config.policy, workdir, caller.home
    )
    instance = EditorInstance(caller.env, caller.home, scope.workspace.root, scopes.paths.data, caller.parent)
    conversation = conversations.get(editor.name, event.session)
    return HookContext(editor, event, instance, conversation, scope, workdir, call)
