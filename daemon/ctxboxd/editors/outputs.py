"""What one of an editor's own tools printed, in the same terms for every editor. No I/O."""

from typing import Any, Literal, NamedTuple

from ctxboxd.editors.events import Event, value_at

# How a digest can reach the model: in place of the output, beside it, or not at all.
Delivery = Literal["replace", "beside", "none"]


class Saved(NamedTuple):
    """A file that is said to hold the whole output. It is opened only if its real path has this ending."""

    path: str
    ending: str
    # How long it should be, where that is known.
    size: int = 0


class Output(NamedTuple):
    stdout: str
    stderr: str = ""
    # None where the editor doesn't say.
    exit_code: int | None = None
    # How it failed, where there is no exit code to say so.
    fault: str = ""
    seconds: float = 0.0
    # Whether the editor would pass only a part of it to the model.
    is_cut: bool = False
    # Whether `stdout` is no more than a part. The rest may be in `saved`.
    is_fragment: bool = False
    saved: Saved | None = None
    # What the editor said about the call. A digest must pass that on.
    remarks: str = ""

    @property
    def has_failed(self) -> bool:
        return bool(self.exit_code or self.fault)


TOOL_FAILED = "the editor's tool failed"


def text_of(content: Any) -> str | None:
    """The text of a result or of its list of parts, if it holds nothing else."""
    if isinstance(content, list) and all(isinstance(value_at(part, "text"), str) for part in content):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else None


def whole_number(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 1 << 53 else None


def plain_output(event: Event) -> Output | None:
    """Reads the forms that several editors share. None if the result is more than text."""
    details = event.response if isinstance(event.response, dict) else {"output": event.response}
    keys = ("stdout", "llmContent", "content", "output")
    stdout = text_of(next((details[key] for key in keys if key in details), None))
    if stdout is None or details.get("isImage"):
        return None
    code = whole_number(details.get("exit_code"))
    has_failed = event.moment == "failed" or details.get("isError") or details.get("error")
    return Output(
        stdout, text_of(details.get("stderr")) or "", code, TOOL_FAILED if has_failed and not code else ""
    )


def in_shape_of(response: Any, text: str) -> Any:
    """A tool's result that holds `text` in place of its own output."""
    blocks = [{"type": "text", "text": text}]
    if not isinstance(response, dict):
        return blocks if isinstance(response, list) else text
    return {key: value for key, value in response.items() if key != "structuredContent"} | {"content": blocks}
