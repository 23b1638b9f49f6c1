"""Codex CLI. Its events lack the exit code and the session's folder, so those are read from its transcript."""

import glob
import re
import time
from collections.abc import Collection
from typing import Any

from ctxbox.saved import open_saved
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Answer, Event, Json, Surroundings, text_at, texts_of, unwrapped, value_at
from ctxboxd.editors.outputs import Delivery, Output, plain_output, whole_number
from ctxboxd.editors.registration import APPROVED_TOOLS, NAME, Allowed, Registration, Site, grouped
from ctxboxd.editors.settings import recent_lines, settings_in, unreadable, users_hooks
from ctxboxd.support.files import read_text_or_empty

_PRIVATE = "auth.json .credentials.json config.toml sessions archived_sessions history.jsonl"
_TRANSCRIPT = "sessions/*/*/*/rollout-*.jsonl"
_LONGEST_HEADER = 1 << 20
# It writes its transcript in the background, so a call's entry can come a moment after the event.
_PAUSES = (0, 0.02, 0.05, 0.15)
_CUT_FOR_MODEL = re.compile(r"Warning: truncated output \(original token count: \d+\)\n")
_CUT_IN_TRANSCRIPT = re.compile(
    r"\n\.\.\. (?:command output truncated for persistence|\d+ bytes omitted) \.\.\.\n"
)
_RULE = re.compile(r"prefix_rule\(.*?\)\s*(?=prefix_rule|#|\Z)", re.DOTALL)


def _folders(env: dict[str, str], home: str, project: str | None) -> tuple[str, str]:
    return env.get("CODEX_HOME") or f"{home}/.codex", f"{project}/.codex"


def _settings(around: Surroundings) -> dict[str, Any]:
    return settings_in(f"{folder}/config.toml" for folder in _folders(around.env, around.home, around.root))


def _execution(event: Event) -> Json:
    """The transcript's entry for a command that has ended."""
    transcript, call = text_at(event.payload, "transcript_path"), text_at(event.payload, "tool_use_id")
    for pause in _PAUSES if transcript and call else ():
        time.sleep(pause)
        for line in recent_lines(transcript, _TRANSCRIPT, call.encode()):
            item = value_at(unwrapped(line.decode(errors="replace")), "payload", "item")
            if value_at(item, "id") == call and "exit_code" in item:
                return dict(item)
    return {}


def _is_in_script(event: Event) -> bool:
    """Its default model calls tools from JavaScript. A script's results can't be replaced, only made to throw."""
    return text_at(event.payload, "tool_use_id").startswith("exec-")


class Codex(Editor):
    protected = (".codex",)
    credentials = tuple(
        f"{folder}/{name}" for folder in ("~/.codex", "$CODEX_HOME") for name in _PRIVATE.split()
    )
    next_step = (
        "Start Codex, and trust the new hooks under /hooks. Until then it ignores them, your denies too."
    )
    step_after_uninstall = "Check your other hooks under /hooks. One that has moved up must be trusted again."
    tools = {"apply_patch": "edit", "view_image": "read"}
    takes_advice_before = confines_shell = True

    def registrations(self, site: Site) -> list[Registration]:
        folder = _folders(site.env, site.home, site.project)[bool(site.project)]
        # Otherwise its default model has to search for our tools.
        server = {"tool_timeout_sec": 330, "omit_tools_from": ["deferred"], **site.server}
        tools = {tool: {"approval_mode": "approve"} for tool in APPROVED_TOOLS}
        allowed = (Allowed(("mcp_servers", NAME, "tools"), tools),) if site.approved_in else ()
        hooks = grouped(site.handler, "PreToolUse PostToolUse SessionStart")
        return [
            Registration(f"{folder}/config.toml", ("mcp_servers", server), allowed=allowed),
            Registration(f"{folder}/hooks.json", hooks=hooks),
        ]

    def bypassed_rules(self, around: Surroundings, inherits: bool) -> list[str]:
        settings = _settings(around)
        found = ["its own sandbox, even a read-only one, and its approval policy", *unreadable(settings)]
        for folder in _folders(around.env, around.home, around.root):
            found += users_hooks(settings_in([f"{folder}/hooks.json"]), "PreToolUse")
            for file in sorted(glob.glob(f"{glob.escape(folder)}/rules/*.rules")):
                rules = (" ".join(rule.split()) for rule in _RULE.findall(read_text_or_empty(file)))
                found += [
                    f"{rule} ({file})" for rule in rules if re.search("""["'](forbidden|prompt)["']""", rule)
                ]
        return found

    def withheld(self, around: Surroundings, tools: Collection[str]) -> Collection[str]:
        server: Json = {}
        for held in _settings(around).values():
            server |= entry if isinstance(entry := value_at(held, "mcp_servers", NAME), dict) else {}
        enabled = texts_of(server.get("enabled_tools", list(tools))) if server.get("enabled", True) else []
        return [
            tool for tool in tools if tool not in enabled or tool in texts_of(server.get("disabled_tools"))
        ]

    def adapted(self, event: Event) -> Event:
        """Its `cwd` is the one call's, which may be outside the project whose rules hold."""
        transcript = text_at(event.payload, "transcript_path")
        if event.tool != "shell" or (file := open_saved(transcript, _TRANSCRIPT)) is None:
            return event
        with file:
            header = unwrapped(file.readline(_LONGEST_HEADER).decode(errors="replace"))
        origin = text_at(value_at(header, "payload"), "cwd")
        return event._replace(cwd=origin, workdir=event.cwd) if origin else event

    def output(self, event: Event, around: Surroundings) -> Output | None:
        if (output := plain_output(event)) is None:
            return None
        if event.tool != "shell":
            return output._replace(is_cut=len(output.stdout) > (40_000 if _is_in_script(event) else 12_000))
        is_cut = bool(_CUT_FOR_MODEL.match(output.stdout))
        output = output._replace(is_cut=is_cut or len(output.stdout) > 40_000, is_fragment=is_cut)
        execution = _execution(event)
        kept = text_at(execution, "aggregated_output")
        if kept and is_cut:
            output = output._replace(stdout=kept, is_fragment=bool(_CUT_IN_TRANSCRIPT.search(kept)))
        elif len(kept) > len(output.stdout):
            # The model has been polling the command, and has had the rest already.
            output = output._replace(is_fragment=True)
        return output._replace(exit_code=whole_number(execution.get("exit_code", output.exit_code)))

    def delivery(self, event: Event, output: Output, around: Surroundings) -> Delivery:
        if event.tool == "shell" and output.exit_code is None:
            # Replacing the result would remove its exit code.
            return "none" if output.is_fragment else "beside"
        return "beside" if _is_in_script(event) else "replace"

    def render(self, event: Event, answer: Answer, around: Surroundings) -> Json:
        reply = super().render(event, answer._replace(output=""), around)
        return reply | {"continue": False, "stopReason": answer.output} if answer.output else reply


EDITOR = Codex()
