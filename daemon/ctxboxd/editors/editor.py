"""What ctxbox asks of an editor, with the answers that suit most.

A module may read its editor's files to answer, so ask from a thread.
"""

from collections.abc import Collection

from ctxboxd.editors.events import Answer, Event, Json, Moment, Surroundings, Tool
from ctxboxd.editors.outputs import Delivery, Output, in_shape_of, plain_output
from ctxboxd.editors.registration import Registration, Site


class Editor:
    """One editor's files, its hook events and the form of its answers."""

    # What it obeys in a project, which no job may change, and the files that no job may read: its login,
    # its transcripts, and the settings of its MCP servers.
    protected: tuple[str, ...]
    credentials: tuple[str, ...] = ()
    # What is left for the user to do after `ctxbox install`.
    next_step = "Restart it."
    # The same after `ctxbox uninstall`, if the user has other hooks.
    step_after_uninstall = ""
    # Whether its registrations can hold an approval.
    can_approve = True
    # The variable in which it names the project's folder.
    project_variable = ""
    # Its names for events and tools, in lower case. Editors run each other's hooks, so all are understood from all.
    moments: dict[str, Moment] = {}
    tools: dict[str, Tool] = {}
    # Without this, advice can only follow the call.
    takes_advice_before = False
    # Whether it may run its shell in a sandbox, from which `ctxbox read` can't reach the daemon.
    confines_shell = False
    # Whether a resumed conversation still holds what the hook said at its start.
    keeps_opening = True

    @property
    def name(self) -> str:
        return self.__module__.rpartition(".")[2].replace("_", "-")

    def registrations(self, site: Site) -> list[Registration]:
        raise NotImplementedError

    def approval_place(self, project: str, is_for_project: bool) -> str:
        """The project in which an approval would hold, or nothing if it would hold in all."""
        return project if is_for_project else ""

    def bypassed_rules(self, around: Surroundings, inherits: bool) -> list[str]:
        """Its user's rules that a script run through ctxbox doesn't meet. `inherits` is policy.inherit."""
        return []

    def withheld(self, around: Surroundings, tools: Collection[str]) -> Collection[str]:
        """Those of our tools that it doesn't offer to the model."""
        return ()

    def sent(self, payload: Json, env: dict[str, str]) -> bool:
        """Whether a payload is plainly this editor's, whichever editor the hook was installed for."""
        return False

    def adapted(self, event: Event) -> Event:
        """The event, with whatever this editor does its own way put into the usual form."""
        return event

    def last_compaction(self, event: Event) -> str:
        """Where no event tells of a compaction, something that is new after each."""
        return ""

    def follow(self, event: Event, around: Surroundings, wants_output: bool) -> str:
        """Does what getting at a call's output takes. Returns any text that the model is still owed."""
        return ""

    def output(self, event: Event, around: Surroundings) -> Output | None:
        """What a finished call printed. None if that is more than text, or the call is still going on."""
        output = plain_output(event)
        return output and output._replace(is_cut=len(output.stdout) > 40_000)

    def delivery(self, event: Event, output: Output, around: Surroundings) -> Delivery:
        return "replace" if event.moment == "after" else "none"

    def render(self, event: Event, answer: Answer, around: Surroundings) -> Json:
        specific: Json = {"additionalContext": answer.context} if answer.context else {}
        if answer.deny:
            specific = {"permissionDecision": "deny", "permissionDecisionReason": answer.deny}
        elif answer.output:
            specific["updatedToolOutput"] = self.replaced(event, answer.output)
        return {"hookSpecificOutput": {"hookEventName": event.name, **specific}} if specific else {}

    def replaced(self, event: Event, text: str) -> object:
        return in_shape_of(event.response, text)
