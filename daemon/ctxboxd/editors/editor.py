"""What ctxbox asks of an editor, with the answers that suit most."""

from ctxboxd.editors.events import Answer, Event, Json, Moment, Tool, in_shape_of
from ctxboxd.editors.registration import Registration, Site


class Editor:
    """One editor's files, its hook events and the form of its answers."""

    # What it obeys in a project, which no job may change, and the files that no job may read: its login,
    # its transcripts, and the settings of its MCP servers.
    protected: tuple[str, ...]
    credentials: tuple[str, ...] = ()
    # What to tell the user after `ctxbox install`.
    next_step = "Restart it."
    # The variable in which it names the project's folder.
    project_variable = ""
    # Its names for events and tools, in lower case. Editors run each other's hooks, so all are understood from all.
    moments: dict[str, Moment] = {}
    tools: dict[str, Tool] = {}
    # Without this, advice can only follow the call.
    takes_advice_before = False

    @property
    def name(self) -> str:
        return self.__module__.rpartition(".")[2].replace("_", "-")

    def registrations(self, site: Site) -> list[Registration]:
        raise NotImplementedError

    def sent(self, payload: Json) -> bool:
        """Whether a payload is plainly this editor's, whichever editor the hook was installed for."""
        return False

    def adapted(self, event: Event) -> Event:
        """The event, with whatever this editor does its own way put into the usual form."""
        return event

    def replaces_output(self, event: Event) -> bool:
        return True

    def would_show_whole(self, event: Event, text: str) -> bool:
        """Whether the editor, with its default settings, passes this much of a tool's output to the model."""
        return len(text) <= 40_000

    def render(self, event: Event, answer: Answer) -> Json:
        specific: Json = {"additionalContext": answer.context} if answer.context else {}
        if answer.deny:
            specific = {"permissionDecision": "deny", "permissionDecisionReason": answer.deny}
        elif answer.output:
            specific["updatedToolOutput"] = in_shape_of(event.response, answer.output)
        return {"hookSpecificOutput": {"hookEventName": event.name, **specific}} if specific else {}
