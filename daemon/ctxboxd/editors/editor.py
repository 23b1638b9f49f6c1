"""The base class of editors. Its methods may read the editor's files, so call them from a thread."""

from collections.abc import Collection

from ctxboxd.editors.events import (
    Delivery,
    EditorInstance,
    Event,
    HookAnswer,
    Json,
    Phase,
    ToolKind,
    ToolOutput,
    common_output,
    with_text,
)
from ctxboxd.editors.registration import InstallTarget, Registration

_USUAL_MAX_SHOWN = 40_000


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
    # The editor's names for events and tools, in lower case. Editors run each other's hooks, so each name
    # is understood from every editor, and only one editor needs to list it.
    phases: dict[str, Phase] = {}
    tools: dict[str, ToolKind] = {}
    # Whether a hook can give the model advice before a tool call. Otherwise advice follows the call.
    takes_advice_before = False
    # Whether the editor may run its shell in a sandbox, from which `ctxbox read` can't reach the daemon.
    confines_shell = False
    # Whether a resumed conversation still holds the introduction that the hook gave at its start.
    keeps_introduction = True

    @property
    def name(self) -> str:
        return self.__module__.rpartition(".")[2].replace("_", "-")

    def registrations(self, target: InstallTarget) -> list[Registration]:
        """Returns what `ctxbox install` adds to each of the editor's files."""
        raise NotImplementedError

    def approval_scope(self, project: str, is_for_project: bool) -> str:
        """Returns the project in which an approval would hold, or "" if it would hold in every project."""
        return project if is_for_project else ""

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
