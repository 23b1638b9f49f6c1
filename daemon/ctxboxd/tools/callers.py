"""Tells which of an editor's agents made an MCP call, and so its checkout and its rules. Call this from a thread.

Subagents and conversations share their editor's MCP server, and a call doesn't say where it comes from. The hook
event before it does. That event is the call's announcement, and is found by the call's id, or else by its arguments.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.events import EditorInstance, Event, Json, first_text
from ctxboxd.editors.processes import editor_pid, start_time
from ctxboxd.editors.restrictions import OurCall, Restriction
from ctxboxd.git.repository import find_checkout
from ctxboxd.project import Caller, Workspace, find_workspace, reaches, worktree_containing
from ctxboxd.support.errors import Refusal, logging_failure
from ctxboxd.support.files import is_within, real_path

_MAX_REMEMBERED = 1000
# An announcement that has waited this long may be that of a call which the user turned down.
_FRESH_SECONDS = 120
_GIVE_CWD = (
    "Nothing was done. Repeat it with the argument `cwd`, which every tool takes: the absolute path of your checkout."
)


class McpCall(NamedTuple):
    tool: str
    arguments: Json
    meta: Json
    # Whether the tool has a working directory. For any other, `cwd` only names the checkout.
    takes_cwd: bool
    # The name that the MCP client gives itself.
    client: str
    # Returns the pid of the editor that made it. Call it from a thread.
    editor_pid: Callable[[], int]

    @property
    def id(self) -> str:
        """The editor's id for the call, if it passes one."""
        return first_text(self.meta, *(editor.call_id_key for editor in EDITORS.values() if editor.call_id_key))


class _Agent(NamedTuple):
    # The pid of its editor.
    process: int
    session: str
    # Empty unless it is a subagent.
    name: str


class _Rules(NamedTuple):
    """Whose rules an agent is under."""

    editor: str
    # The agent's own rules, if its editor sends them.
    permissions: Any = None


@dataclass(eq=False)
class _Announcement:
    agent: _Agent
    call_id: str
    # A hash of the tool's name and arguments.
    key: int
    checkout: str
    rules: _Rules
    time: float
    has_arrived: bool = False


def _comparable(value: Any) -> Any:
    """Returns JSON without the differences that come from an editor's writing it twice."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _key(tool: str, arguments: Json) -> int:
    return hash((tool, json.dumps(_comparable(arguments), sort_keys=True)))


def _checkout_of(event: Event, folder: str, workspace: Workspace, last: str | None) -> str:
    """Returns the checkout of an agent whose directory is `folder`. `workspace` is the one that its hook ran in."""
    exists = os.path.isdir(folder)
    if exists and is_within(folder, workspace.root) and (workspace.git or not last):
        return workspace.root
    if last:
        return last  # The agent has only changed directory, or deleted the one that it was in.
    is_isolated = event.agent and (not exists or find_checkout(folder)) and not is_within(workspace.root, folder)
    return folder if is_isolated else workspace.root


def _matching(waiting: list[_Announcement], process: int, call: McpCall) -> list[_Announcement]:
    """Returns the announcements that may be this call's."""
    key, call_id = _key(call.tool, call.arguments), call.id
    own = [each for each in waiting if each.agent.process == process]
    if call_id:
        # Another hook may have changed the arguments, and a wrapper may stand between the editor and its server.
        same_id = [each for each in own if each.call_id == call_id]
        same_id = same_id or [each for each in waiting if (each.call_id, each.key) == (call_id, key)]
        if same_id:
            return [each for each in same_id if each.key == key] or same_id
    return [each for each in own if each.key == key and not (call_id and each.call_id)]


class Callers:
    """Remembers where each agent of each editor works, and the calls that they have announced."""

    def __init__(self, data: str) -> None:
        # It has a file for each editor whose agents have left its checkout, so that the next daemon knows that.
        self._marks = Path(data, "spread")
        self._lock = threading.Lock()
        # Each agent's checkout, with the agent that was heard from last at the end.
        self._checkouts: dict[_Agent, str] = {}
        self._announced: list[_Announcement] = []
        self._data = data

    def note(self, editor: str, event: Event, tool: str, caller: Caller, workspace: Workspace) -> None:
        """Takes a hook's event. `tool` is the one of ours that it is about, if any."""
        agent = _Agent(editor_pid(caller.parent), event.session, event.agent)
        folder = real_path(os.path.join(caller.cwd, event.cwd))
        key = _key(tool, event.arguments) if tool else 0
        checkout = _checkout_of(event, folder, workspace, last := self._checkouts.get(agent))
        with self._lock:
            self._checkouts.pop(agent, None)
            self._checkouts[agent] = checkout
            if len(self._checkouts) > _MAX_REMEMBERED:
                del self._checkouts[next(iter(self._checkouts))]
            if event.phase == "prompt":
                # The last turn's denied calls will never come, but a prompt can also be typed in the middle of a turn.
                fresh = time.monotonic() - _FRESH_SECONDS
                self._announced = [each for each in self._announced if each.agent != agent or each.time > fresh]
            elif tool and event.phase == "before":
                rules = _Rules(editor, event.payload.get("permissions"))
                announcement = _Announcement(agent, event.call_id, key, checkout, rules, time.monotonic())
                self._announced = [*self._announced, announcement][-_MAX_REMEMBERED:]
            elif tool:
                self._forget(agent, event.call_id, key)
            places = {place for each, place in self._checkouts.items() if each.process == agent.process}
        if checkout != last and (len(places) > 1 or checkout != find_workspace(caller).root):
            self._mark(agent.process)

    def _forget(self, agent: _Agent, call_id: str, key: int) -> None:
        """Removes the announcement of a call that has ended."""
        same = [each for each in self._announced if (each.agent, each.call_id, each.key) == (agent, call_id, key)]
        if same:
            self._announced.remove(max(same, key=lambda each: each.has_arrived))

    def _mark(self, process: int) -> None:
        with logging_failure("noting that an editor works in several checkouts"):
            self._marks.mkdir(0o700, exist_ok=True)
            for mark in self._marks.iterdir():
                if mark.name.isdecimal() and start_time(int(mark.name)) is None:
                    mark.unlink(missing_ok=True)
            (self._marks / str(process)).touch(0o600)

    def _is_marked(self, process: int) -> bool:
        mark = self._marks / str(process)
        return mark.exists() and mark.stat().st_mtime > (start_time(process) or 0)

    def identify(self, caller: Caller, call: McpCall) -> Caller:
        """Returns the caller with its agent's checkout and rules. Raises Refusal if the checkout is in doubt."""
        process, workspace = call.editor_pid(), find_workspace(caller)
        with self._lock:
            found = _matching([each for each in self._announced if not each.has_arrived], process, call)
            # Identical calls from different checkouts all stay, or the second would be taken for the wrong one.
            if len({each.checkout for each in found}) == 1:
                found[-1].has_arrived = True
            known = {agent: place for agent, place in self._checkouts.items() if agent.process == process}
        checkout = self._checkout_for(call, found, known, workspace, caller.home, process)
        # Without an announcement, the agent that was heard from last is the likeliest.
        agents = [each.agent for each in found] or [*known]
        caller = replace(caller, checkout=checkout, conversation=agents[-1].session if agents else "")
        named = [_Rules(name) for name in EDITORS if name in call.client.lower()]
        instance = EditorInstance(caller.env, caller.home, workspace.root, self._data, process)
        restrictions: list[Restriction] = []
        try:
            for editor, permissions in [each.rules for each in found] or named:
                restrictions += EDITORS[editor].restrictions(instance, OurCall(call.tool, call.arguments, permissions))
        except Refusal as refusal:
            return replace(caller, refusal=str(refusal))
        return replace(caller, restrictions=tuple(dict.fromkeys(restrictions)))

    def _checkout_for(
        self,
        call: McpCall,
        found: list[_Announcement],
        known: dict[_Agent, str],
        workspace: Workspace,
        home: str,
        process: int,
    ) -> str:
        """`known` has the checkout of each agent of the editor `process`."""
        if (cwd := first_text(call.arguments, "cwd")).startswith("/"):
            if not call.takes_cwd and real_path(cwd) != worktree_containing(cwd, workspace, home).root:
                raise Refusal(f"For {call.tool}, `cwd` must be {workspace.root} or one of its git worktrees.")
            return cwd
        places = {each.checkout for each in found}
        fresh = time.monotonic() - _FRESH_SECONDS
        if not any(each.time > fresh or (call.id and each.call_id) for each in found):
            places |= {place for place in known.values() if os.path.isdir(place) and reaches(workspace, place)}
            if not found and all(agent.name for agent in known):
                if not known and self._is_marked(process):
                    raise Refusal(
                        f"ctxbox has restarted, and doesn't know which checkout this call is for. {_GIVE_CWD}"
                    )
                places.add(workspace.root)
        return _only_checkout(places, workspace, home)


def _only_checkout(places: set[str], workspace: Workspace, home: str) -> str:
    """Returns the one checkout that all the places stand for, or raises Refusal."""
    if places == {workspace.root}:
        return workspace.root
    roots = {
        worktree_containing(place, workspace, home).root
        if os.path.isdir(place) and reaches(workspace, place)
        else place
        for place in places
    }
    if len(roots) > 1:
        where = ", ".join(sorted(roots)[:5])
        raise Refusal(f"This editor's agents work in {where}, and the call could be from any of them. {_GIVE_CWD}")
    root = next(iter(roots), workspace.root)
    if not os.path.isdir(root):
        raise Refusal(f"Your checkout {root} no longer exists. {_GIVE_CWD}")
    if not reaches(workspace, root):
        raise Refusal(
            f"You work in {root}, but ctxbox was started for {workspace.root} and its git worktrees. Nothing was "
            "done. Use the editor's own tools, or if you do mean that project, give its absolute path as `cwd`."
        )
    return root
