"""Gemini CLI. Its events tell of neither a subagent nor a real compaction, so those are read from its transcript."""

import glob
import json
import os
import re
from collections.abc import Collection

from ctxboxd.editors import gemini_handover, gemini_rules
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import (
    Answer,
    Event,
    Json,
    Surroundings,
    items_of,
    text_at,
    unwrapped,
    value_at,
)
from ctxboxd.editors.outputs import Delivery, Output, text_of
from ctxboxd.editors.registration import APPROVED_TOOLS, HOOK_SECONDS, NAME, Registration, Site, grouped
from ctxboxd.editors.settings import recent_lines
from ctxboxd.support.files import stamp
from ctxboxd.support.text import printable, shorten

_OPENING_MARK = re.compile(r"<untrusted_context[^>\n]{,100}>")
_ENDING = re.compile(
    r"(?:\nExit Code: (?P<code>-?\d{1,10}))?(?P<signal>\nSignal: \w+)?"
    r"(?P<background>\nBackground PIDs: [\d, ]+)?\nProcess Group PGID: \d+\Z"
)
# Plan mode is left out, so that it stays read-only. The lowest priority lets any rule of the user's win.
_POLICY = f"""# Written by `ctxbox install gemini --approve`. `ctxbox uninstall gemini` removes it.
[[rule]]
mcpName = "{NAME}"
toolName = {json.dumps(APPROVED_TOOLS)}
decision = "allow"
priority = 1
modes = ["default", "autoEdit"]
"""


def _is_subagent_at_work(event: Event) -> bool:
    """A subagent has a transcript of its own, and meanwhile its parent's stands still."""
    transcript = text_at(event.payload, "transcript_path")
    if not (parents := stamp(transcript)):
        return False
    others = glob.glob(glob.escape(f"{os.path.dirname(transcript)}/{event.session}") + "/*.jsonl")
    return any(found and found[2] > parents[2] for found in map(stamp, others))


def _unmarked(text: str) -> str:
    """Each part of a result is wrapped in a tag, which the editor escapes within."""
    *parts, rest = text.split("\n</untrusted_context>")
    return "".join([*(re.sub(rf"\A(\n?){_OPENING_MARK.pattern}\n", r"\1", part) for part in parts), rest])


def _shell_output(output: Output, displayed: str) -> Output | None:
    """`displayed` is what the user sees, which tells the command's last lines from the editor's."""
    text = output.stdout
    printed = len(f"Output: {displayed}") if text.startswith(f"Output: {displayed}\n") else 0
    if not text.startswith("Output: ") or not (
        ending := _ENDING.search(text, max(printed, len(text) - 2000))
    ):
        # A command that timed out or went to the background is told of in other words.
        return None if text.startswith("Command ") else output
    # A last line that begins with "Error: " is far more often the command's than the editor's.
    stdout = text[len("Output: ") : ending.start()]
    signal = (ending["signal"] or "").strip()
    return output._replace(
        stdout="" if stdout == "(empty)" else stdout,
        exit_code=int(ending["code"]) if ending["code"] else None if signal else 0,
        fault="ended by a signal" if signal and not ending["code"] else "",
        remarks=f"{signal}{ending['background'] or ''}".strip(),
    )


def _servers_error(text: str) -> str:
    """It reports an MCP error as one line of JSON."""
    parts = items_of(unwrapped(text.partition(" with response: ")[2]))
    return text_of(value_at(parts[0], "functionResponse", "response", "content")) or text if parts else text


class Gemini(Editor):
    protected = (".gemini",)
    credentials = tuple(
        f"~/.gemini/{name}"
        for name in "oauth_creds.json mcp-oauth-tokens.json .env settings.json tmp history".split()
    )
    next_step = "Restart it, in a folder that you have trusted there. `gemini -p` offers only approved tools."
    keeps_opening = False
    moments = {
        "beforeagent": "prompt", "beforetool": "before", "aftertool": "after", "precompress": "compact",
    }  # fmt: skip
    tools = {
        "run_shell_command": "shell", "read_file": "read", "write_file": "edit", "replace": "edit",
        "web_fetch": "fetch", "grep_search": "search",
    }  # fmt: skip

    def registrations(self, site: Site) -> list[Registration]:
        handler = site.handler | {"name": NAME, "timeout": HOOK_SECONDS * 1000}
        hooks = grouped(handler, "BeforeTool AfterTool SessionStart BeforeAgent PreCompress")
        users = gemini_rules.users_folder(site.env, site.home)
        folder = f"{site.project}/.gemini" if site.project else users
        policy = Registration(f"{users}/policies/{NAME}.toml", script=_POLICY, is_approval=True)
        settings = Registration(f"{folder}/settings.json", ("mcpServers", site.server), hooks)
        return [settings, policy] if site.approved_in else [settings]

    def approval_place(self, project: str, is_for_project: bool) -> str:
        """It ignores a project's policy files."""
        return ""

    def bypassed_rules(self, around: Surroundings, inherits: bool) -> list[str]:
        return gemini_rules.restrictions(around)

    def withheld(self, around: Surroundings, tools: Collection[str]) -> Collection[str]:
        return gemini_rules.withheld(around, tools)

    def adapted(self, event: Event) -> Event:
        if event.moment == "compact" and event.payload.get("trigger") == "auto":
            return event._replace(moment="other")  # It says so before every request.
        if gemini_handover.is_ours(event):
            return event._replace(moment="other")
        return event._replace(is_subagent=_is_subagent_at_work(event)) if event.tool != "other" else event

    def last_compaction(self, event: Event) -> str:
        transcript = text_at(event.payload, "transcript_path")
        for line in recent_lines(transcript, gemini_handover.TRANSCRIPT, b"<state_snapshot>"):
            entry = unwrapped(line.decode(errors="replace"))
            if value_at(entry, "type") == "user" and "<state_snapshot>" in (
                text_of(entry.get("content")) or ""
            ):
                return text_at(entry, "id")
        return ""

    def follow(self, event: Event, around: Surroundings, wants_output: bool) -> str:
        return gemini_handover.follow(event)

    def output(self, event: Event, around: Surroundings) -> Output | None:
        if (output := super().output(event, around)) is None:
            return None
        output = output._replace(stdout=_unmarked(output.stdout))
        if event.tool == "shell":
            return _shell_output(output, text_at(event.response, "returnDisplay"))
        return output._replace(stdout=_servers_error(output.stdout)) if output.fault else output

    def delivery(self, event: Event, output: Output, around: Surroundings) -> Delivery:
        is_success = output.exit_code == 0 or (event.tool == "mcp" and not output.fault)
        if not is_success or self._can_hand_over(event, around):
            return "replace"
        return "beside" if output.is_cut else "none"

    def _can_hand_over(self, event: Event, around: Surroundings) -> bool:
        """A subagent may have no tool that reads files."""
        is_open = gemini_handover.is_possible(event) and not event.is_subagent
        return is_open and not value_at(event.response, "error") and gemini_rules.may_read_files(around)

    def render(self, event: Event, answer: Answer, around: Surroundings) -> Json:
        if not answer.output:
            denial = {"decision": "deny", "reason": answer.deny}
            return denial if answer.deny else super().render(event, answer, around)
        # The editor marks what a tool printed as untrusted, and a digest of that is no more trustworthy.
        escaped = answer.output.replace("</untrusted_context>", "&lt;/untrusted_context&gt;")
        found = _OPENING_MARK.match(text_of(value_at(event.response, "llmContent")) or "")
        mark = found[0] if found else "<untrusted_context>"
        text = f"{mark}\n{escaped}\n</untrusted_context>\n{answer.context}".strip()
        if self._can_hand_over(event, around):
            # The reading takes the call's place on the screen, and comes last among parallel calls' results.
            called = shorten(" ".join((event.command or event.tool_name).split()), 200)
            call = gemini_handover.reading_call(event, f"The result of {called}\n{text}")
            headline = shorten(answer.output.partition("\n")[0], 100)
            return {
                "hookSpecificOutput": {"hookEventName": event.name, "tailToolCallRequest": call},
                "systemMessage": printable(f"ctxbox digested the output of {called}: {headline}"),
            }
        return {"decision": "deny", "reason": text}  # The model gets the reason as an error.


EDITOR = Gemini()
