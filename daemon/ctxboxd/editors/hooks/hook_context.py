"""One hook event with all that its answer depends on."""

from dataclasses import dataclass
from functools import cached_property

from ctxboxd.config.scope import Scope
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Event, Surroundings
from ctxboxd.editors.hooks.conversations import Conversation
from ctxboxd.editors.hooks.judging import Judge
from ctxboxd.tools.all_operations import OPERATIONS

_TOOLS = frozenset(name for name, operation in OPERATIONS.items() if operation.hints is not None)


@dataclass
class Occasion:
    editor: Editor
    event: Event
    around: Surroundings
    conversation: Conversation
    scope: Scope
    # The folder in which the call runs.
    workdir: str
    judge: Judge

    @cached_property
    def offered(self) -> frozenset[str]:
        """Those of our tools that the model is offered. This reads files, so ask from a thread."""
        return _TOOLS.difference(self.editor.withheld(self.around, _TOOLS))
