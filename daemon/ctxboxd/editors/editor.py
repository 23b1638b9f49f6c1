"""The base class of editors. Its methods may read the editor's files, so call them from a thread."""

from collections.abc import Collection, Iterable

from ctxboxd.editors.events import (
    Delivery,
    EditorInstance,
    Event,
    HookAnswer,
    Json,
    Phase,
    Printed,
    ToolKind,
    ToolOutput,
    common_output,
    value_at,
    with_text,
)
from ctxboxd.editors.registration import InstallTarget, Registration
from ctxboxd.editors.restrictions import OurCall, Restriction
from ctxboxd.editors.settings import SettingsFiles
from ctxboxd.editors.shell_call import ShellCall

_USUAL_MAX_SHOWN = 40_000
# What an editor is taken to show of an output, where that hasn't been observed.
_ASSUMED_SHOWN = 30_000


class Editor:
    """One editor's files, its hook events and the form of its answers. The defaults suit most editors."""

    # The paths in a project that the editor obeys, which no job may change.
    protected: tuple[str, ...]
    # The files that no job may read: the editor's login, its transcripts, and its MCP servers' settings.
    credentials: tuple[str, ...] = ()
    # What is left for the user to do after `ctxbox install`, and after `ctxbox uninstall` if they have other hooks.
    next_step = "Restart it."
    step_after_uninstall = ""
    # Whether `ctxbox install --approve` works for this editor.
    can_approve = True
    # The environment variable in which the editor names the project's folder.
    project_variable = ""
    # Where its settings name its shell, if they can, and a variable that it sets for each command of that shell.
    shell_setting: tuple[str, ...] = ()
    shell_variable = ""
    # The key in an MCP call's `_meta` that holds the id which the call's hook events have too.
    call_id_key = ""
    # The editor's names for events and tools, in lower case. Editors run each other's hooks, so each name
    # is understood from every editor, and only one editor needs to list it.
    phases: dict[str, Phase] = {}
    tools: dict[str, ToolKind] = {}
    # Whether a hook can give the model advice before a tool call. Otherwise advice follows the call.
    takes_advice_before = False
    # Whether the editor may run its shell in a sandbox, from which `ctxbox read` can't reach the daemon.
    confines_shell = False
    # How the user turns that sandbox on. An editor for whose shell ctxbox can stand in doesn't need to say.
    own_sandbox = ""
    # Whether a resumed conversation still holds the introduction that the hook gave at its start.
    keeps_introduction = True
    # Those of ctxbox's tools that the model gets with each request, or None for all. It can load the others.
    first_tools: Collection[str] | None = None
    # Whether the editor defers the other tools by itself. Otherwise ctxbox lists them once the model asks.
    defers_tools = False
    # The `_meta` that keeps the editor from deferring a tool.
    loaded_tool_meta: Json = {}
    # How many bytes the editor adds to each tool's definition in a request.
    bytes_around_tool = 40

    @property
    def name(self) -> str:
        return self.__module__.rpartition(".")[2].replace("_", "-")

    def registrations(self, target: InstallTarget) -> list[Registration]:
        """Returns what `ctxbox install` adds to each of the editor's files."""
        raise NotImplementedError

    def shell_registrations(self, target: InstallTarget) -> list[Registration]:
        """Returns what `ctxbox install --shell` adds, which is nothing if the editor's shell can't be chosen."""
        return []

    def shell_conflict(self, instance: EditorInstance) -> str:
        """Returns why ctxbox can't stand in for the shell under the user's present settings, or ""."""
        return ""

    def settings_files(self, instance: EditorInstance) -> SettingsFiles:
        """Returns the files that can name the editor's shell, with the weakest first."""
        return {}

    def shell_named_in(self, settings: object) -> str:
        """Returns the shell that one parsed settings file names, or ""."""
        shell = value_at(settings, *self.shell_setting) if self.shell_setting else None
        return shell if isinstance(shell, str) else ""

    def shell_in_use(self, event: Event, instance: EditorInstance) -> str:
        """Returns the shell that the settings of the editor which sent an event name, or ""."""
        return ""

    def read_shell_call(self, call: ShellCall, instance: EditorInstance, output_file: str) -> ShellCall | None:
        """Returns a call of the stand-in with the editor's additions found. Returns None if it is all the editor's."""
        return call

    def approval_scope(self, project: str, is_for_project: bool) -> str:
        """Returns the project in which an approval would hold, or "" if it would hold in every project."""
        return project if is_for_project else ""

    def restrictions(self, instance: EditorInstance, call: OurCall) -> Iterable[Restriction]:
        """Returns the user's deny and ask rules in this editor, for a call of ours. It may raise Refusal instead."""
        return ()

    def bypassed_rules(self, instance: EditorInstance, inherits: bool) -> list[str]:
        """Describes the user's rules in this editor that ctxbox's scripts escape. `inherits` is policy.inherit."""
        return []

    def hidden_tools(self, instance: EditorInstance, tools: Collection[str]) -> Collection[str]:
        """Returns those of ctxbox's `tools` that the editor doesn't offer to the model."""
        return ()

    def is_sender(self, payload: Json, env: dict[str, str]) -> bool:
        """Returns whether a payload is clearly from this editor, whichever one the hook was installed for."""
        return False

    def adapted(self, event: Event) -> Event:
        """Returns the event with this editor's peculiarities put into the common form."""
        return event

    def last_compaction(self, event: Event) -> str:
        """Returns an id of the session's latest compaction, for an editor that sends no event about it."""
        return ""

    def track(self, event: Event, instance: EditorInstance, wants_output: bool) -> str:
        """Keeps up the files through which ctxbox gets a call's output, or delivers its digest.

        `wants_output` says that a call is about to run whose output may be digested. Returns any digest that
        failed to reach the model earlier.
        """
        return ""

    def output(self, event: Event, instance: EditorInstance) -> ToolOutput | None:
        """Returns what a call printed, or None if that is more than text or the call is still running."""
        output = common_output(event)
        return output._replace(is_truncated=len(output.stdout) > _USUAL_MAX_SHOWN) if output else None

    def shown_bytes(self, printed: Printed) -> int:
        """Returns how many bytes of an output the editor would give the model, if ctxbox weren't there."""
        return min(printed.size, _ASSUMED_SHOWN)

    def may_load_all_tools(self, event: Event) -> bool:
        """Returns whether the event shows a model for which the editor may be unable to defer a tool."""
        return False

    def delivery(self, event: Event, output: ToolOutput, instance: EditorInstance) -> Delivery:
        """Returns how a digest of this output can reach the model."""
        return "replace" if event.phase == "after" else "none"

    def render(self, event: Event, answer: HookAnswer, instance: EditorInstance) -> Json:
        """Returns the answer in the form that the editor reads."""
        specific: Json = {"additionalContext": answer.context} if answer.context else {}
        if answer.deny:
            specific = {"permissionDecision": "deny", "permissionDecisionReason": answer.deny}
        elif answer.output:
            specific["updatedToolOutput"] = self.replacement(event, answer.output)
        return {"hookSpecificOutput": {"hookEventName": event.name, **specific}} if specific else {}

    def replacement(self, event: Event, text: str) -> object:
        """Returns the call's result with `text` in place of its output."""
        return with_text(event.response, text)
