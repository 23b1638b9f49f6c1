"""A project's steps in order, which of them have been taken back, and which ones a request means. No I/O."""

from collections.abc import Iterator, Sequence

from ctxboxd.history.steps import Step
from ctxboxd.runs.journal import LogEntry
from ctxboxd.support.errors import Refusal


class Timeline:
    """An undo is a step that names those it took back, and a redo is an undo of an undo."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = sorted(steps, key=lambda step: (step.ended, step.number))
        self.by_number = {step.number: step for step in steps}
        # For each step that has been undone, the paths that have not been, and the undo that did it.
        self._rests: dict[int, frozenset[str]] = {}
        self.undone_by: dict[int, Step] = {}
        for undo in reversed(self.steps):
            if undo.number not in self._rests:
                for number in undo.undoes:
                    rest = frozenset(undo.rest)
                    self._rests[number] = self._rests.get(number, rest) & rest
                    self.undone_by.setdefault(number, undo)

    def rest_of(self, step: Step) -> frozenset[str] | None:
        """Returns a set that holds the step's paths which are still to be undone, or None if it was never undone."""
        return self._rests.get(step.number)

    def is_redo(self, step: Step) -> bool:
        return any(number in self.by_number and self.by_number[number].undoes for number in step.undoes)

    def standing(self, root: str) -> Iterator[Step]:
        """Yields the steps of a checkout that aren't wholly undone, undos among them, newest first."""
        for step in reversed(self.steps):
            # A damaged step doesn't say where it ran.
            if step.root in (root, "") and self.rest_of(step) != frozenset():
                yield step

    def work(self, root: str) -> Iterator[Step]:
        """Like `standing`, without the undos."""
        return (step for step in self.standing(root) if not step.undoes)

    def undos(self, root: str) -> Iterator[Step]:
        return (step for step in self.standing(root) if step.undoes and step.is_reported and not self.is_redo(step))

    def unfinished_undo(self, root: str) -> Step | None:
        return next((step for step in self.standing(root) if not step.is_finished), None)

    def since(self, first: Step) -> list[Step]:
        """Returns the work of a checkout from that step on, newest first."""
        return [step for step in self.work(first.root) if (step.ended, step.number) >= (first.ended, first.number)]

    def of_last_turn(self, root: str, events: Sequence[LogEntry]) -> list[Step]:
        """Returns the work since the user's last prompt, newest first, without that of their other conversations."""
        sessions = {step.session for step in self.steps if step.root == root}
        prompts = [each for each in turns_in(events) if each.root == root or each.session in sessions - {""}]
        if not prompts:
            raise Refusal(
                "No editor has reported a prompt in this checkout, so there is no turn. If ctxbox is in your editor, "
                "see `ctxbox doctor`. Otherwise choose a step from `ctxbox log`, and give it as `through`."
            )
        others = {each.session for each in prompts} - {prompts[-1].session, ""}
        steps = [step for step in self.work(root) if step.session not in others]
        if found := [step for step in steps if step.started >= prompts[-1].time]:
            return found
        advice = ""
        if steps:
            began = max((each.time for each in prompts if each.time <= steps[0].started), default=steps[0].started)
            first = [step for step in steps if step.started >= began][-1]
            advice = f" For the last turn that has changes, use `--through {first.id}`."
        raise Refusal(f"No change since the last prompt is still in place.{advice}")


def turns_in(events: Sequence[LogEntry]) -> list[LogEntry]:
    """Returns the entry that began each turn. A daemon that starts in mid-turn notes that turn a second time."""
    turns: dict[object, LogEntry] = {}
    for event in events:
        if event.kind == "prompt":
            turns.setdefault((event.session, event.turn or event.time), event)
    return list(turns.values())
