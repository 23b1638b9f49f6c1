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
from ctxboxd.editors.events import EditorInstance, Event, Json, ToolKind, as_list, as_strings, first_text, parse_if_json
from ctxboxd.editors.hooks.call_analysis import CallAnalysis
from ctxboxd.editors.installer import note_hook_run
from ctxboxd.project import Caller
from ctxboxd.tools.all_operations import OPERATIONS
from ctxboxd.tools.operation import Services

_PHASES = {name: phase for editor in EDITORS.values() for name, phase in editor.phases.items()}
_TOOL_KINDS = {name: kind for editor in EDITORS.values() for name, kind in editor.tools.items()}
_MCP_TOOLS = frozenset(name for name, operation in OPERATIONS.items() if operation.hints is not None)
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
    # For each event and tool, the editor whose installed hook delivered it first.
    first_hooks: dict[tuple[str, str], str] = field(default_factory=dict)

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

    @cached_property
    def offered_tools(self) -> frozenset[str]:
        """Those of ctxbox's tools that the editor offers to the model. This reads files, so use it from a thread."""
        return _MCP_TOOLS.difference(self.editor.hidden_tools(self.instance, _MCP_TOOLS))


def gather_context(
    services: Services, conversations: Conversations, installed_for: str, caller: Caller, payload: Json
) -> HookContext:
    """Builds an event's context, and notes that the hook ran and in which worktree. Call this from a thread."""
    scopes = services.scopes
    senders = (editor for editor in EDITORS.values() if editor.is_sender(payload, caller.env))
    editor = next(senders, EDITORS[installed_for])
    note_hook_run(scopes.paths.data, editor.name)
    event = editor.adapted(parse_event(payload))

    parent = caller.parent
    cwd = os.path.join(caller.cwd, event.cwd)
    # Without a parent, the scope follows this event's directory and not the worktree that was last reported.
    caller = replace(caller, cwd=cwd if os.path.isdir(cwd) else caller.cwd, parent=0)
    workdir = os.path.normpath(os.path.join(caller.cwd, event.workdir))
    scope = scopes.resolve_despite_problems(caller, workdir)
    if not event.is_subagent and workdir == os.path.normpath(caller.cwd):
        scopes.worktrees.report(parent, scope.workspace)

    # A long command is analysed in a worker, which has no use for the tool's output.
    bare_event = event._replace(response=None, payload={})
    call = services.jobs.checker.run_from_thread(
        event.command, CallAnalysis, bare_event, scope.config.policy, workdir, caller.home
    )
    instance = EditorInstance(caller.env, caller.home, scope.workspace.root, scopes.paths.data, parent)
    conversation = conversations.get(editor.name, event.session)
    return HookContext(editor, event, instance, conversation, scope, workdir, call)
