"""A scripted model on loopback, which speaks each editor's API and keeps what it was sent."""

import json
from itertools import count, takewhile
from typing import NamedTuple

# More than any model's window, so the editor compacts its conversation.
FULL_WINDOW = 990_000
# Only a subagent's conversation holds this.
SUBTASK = "Do the side task."
SUMMARY = "<state_snapshot>The work so far.</state_snapshot>"


class Call(NamedTuple):
    name: str
    # A string is the input of a free-form tool, such as Codex's JavaScript.
    arguments: dict | str
    namespace: str = ""
    tokens: int = 100
    # Calls to make at the same time. Only the chat API sends them.
    beside: tuple = ()


class Say(NamedTuple):
    text: str = "done"
    tokens: int = 100


def _strings(value):
    """The text in a part of a conversation, whichever API's it is."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        if value.get("is_error") or "error" in value:
            yield "[error]"
        for key in ("text", "content", "parts", "functionResponse", "response", "output", "error", "encrypted_content"):
            yield from _strings(value.get(key))


def _names(tools, prefix=""):
    for tool in tools:
        if inner := tool.get("functionDeclarations") or tool.get("tools"):
            yield from _names(inner, f"{tool['name']}." if "name" in tool else "")
        elif not tool.get("defer_loading"):
            yield prefix + tool.get("function", tool).get("name", tool.get("type"))


class Request:
    def __init__(self, body):
        self.body = body
        self.turns = body.get("messages") or body.get("input") or body.get("contents") or []
        late = (tool for turn in self.turns for tool in turn.get("tools") or ())
        self.tools = list(_names([*(body.get("tools") or ()), *late]))

    @property
    def text(self):
        """The instructions and the whole conversation."""
        opening = [self.body.get(key) for key in ("system", "instructions", "systemInstruction")]
        return "\n".join(_strings([opening, self.turns]))

    @property
    def news(self):
        """All that follows the model's last turn."""

        def is_not_the_models(turn):
            return turn.get("role") not in ("assistant", "model") and not turn.get("type", "").endswith("_call")

        return "\n".join(_strings(list(takewhile(is_not_the_models, reversed(self.turns)))[::-1]))


def _stream(*events):
    names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    sent = (f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True))
    return "text/event-stream", "".join(sent)


def _anthropic(step, number, body):
    if isinstance(step, Say):
        block, stop = {"type": "text", "text": step.text}, "end_turn"
        empty, delta = {"text": ""}, {"type": "text_delta", "text": step.text}
    else:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": step.name, "input": step.arguments}
        empty, stop = {"input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(step.arguments)}
    usage = {"input_tokens": step.tokens, "output_tokens": 1}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": body["model"]}
    if not body.get("stream"):
        return "application/json", json.dumps(message | {"content": [block], "stop_reason": stop, "usage": usage})
    return _stream(
        {"type": "message_start", "message": message | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    )


def _responses(step, number, _body):
    if isinstance(step, Say):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step.text}]}
    elif isinstance(step.arguments, str):
        item = {"type": "custom_tool_call", "name": step.name, "input": step.arguments}
    else:
        item = {"type": "function_call", "name": step.name, "arguments": json.dumps(step.arguments)}
        item |= {"namespace": step.namespace} if step.namespace else {}
    usage = {"input_tokens": step.tokens, "output_tokens": 1, "total_tokens": step.tokens + 1}
    return _stream(
        {"type": "response.created", "response": {"id": f"resp_{number}"}},
        {"type": "response.output_item.done", "item": item | {"call_id": f"call_{number}"}},
        {"type": "response.completed", "response": {"id": f"resp_{number}", "usage": usage}},
    )


def _chat(step, number, body):
    if isinstance(step, Say):
        message, stop = {"role": "assistant", "content": step.text}, "stop"
    else:
        functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in (step, *step.beside)]
        calls = [
            {"index": index, "id": f"call_{number}_{index}", "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
        message, stop = {"role": "assistant", "tool_calls": calls}, "tool_calls"
    usage = {"prompt_tokens": step.tokens, "completion_tokens": 1, "total_tokens": step.tokens + 1}
    choice = {"index": 0, "delta" if body.get("stream") else "message": message, "finish_reason": stop}
    reply = {"id": f"chat_{number}", "created": 1, "model": body["model"], "choices": [choice], "usage": usage}
    if not body.get("stream"):
        return "application/json", json.dumps(reply)
    kind, events = _stream(reply | {"object": "chat.completion.chunk"})
    return kind, f"{events}data: [DONE]\n\n"


def _gemini(step, streams):
    if isinstance(step, Say):
        part = {"text": step.text}
    else:
        part = {"functionCall": {"name": step.name, "args": step.arguments}, "thoughtSignature": "eA=="}
    reply = {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": step.tokens, "totalTokenCount": step.tokens + 1},
    }
    return _stream(reply) if streams else ("application/json", json.dumps(reply))


class Model:
    """Each request for the conversation takes the next step. A step may be a function of the request."""

    def __init__(self, is_aside):
        self._is_aside = is_aside
        self._numbers = count(1)
        self.begin([])

    def begin(self, steps, subagents_steps=()):
        self._steps, self._subagents_steps = iter(steps), iter(subagents_steps)
        self.requests, self.subagents_requests = [], []
        # Requests for a title or a summary.
        self.asides = []

    def answer(self, http):
        if http.command != "POST":
            return 404, {}, ""
        request, path = Request(json.loads(http.body)), http.path
        if "count_tokens" in path or "countTokens" in path:
            tokens = len(request.text) // 4
            return json.dumps({"input_tokens": tokens, "totalTokens": tokens})
        if not request.tools or self._is_aside(request):
            self.asides.append(request)
            step = Say(SUMMARY)
        elif SUBTASK in request.text:
            self.subagents_requests.append(request)
            step = next(self._subagents_steps, Say())
        else:
            self.requests.append(request)
            step = next(self._steps, Say())
        if callable(step):
            step = step(request)
        apis = {"/messages": _anthropic, "/responses": _responses, "/chat/": _chat}
        if api := next((api for part, api in apis.items() if part in path), None):
            kind, reply = api(step, next(self._numbers), request.body)
        else:
            kind, reply = _gemini(step, "stream" in path)
        return 200, {"Content-Type": kind}, reply
