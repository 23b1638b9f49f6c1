"""MCP: the revisions that open with `initialize`, and 2026-07-28, which has no handshake."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import trio
from jsonrpcserver import JsonRpcError
from msgspec import Struct, field
from msgspec.structs import replace

from ctxbox import __version__
from ctxboxd.config.schema import Settings
from ctxboxd.editors.events import as_dict, as_list, value_at
from ctxboxd.project import Caller
from ctxboxd.rpc.framing import Message
from ctxboxd.rpc.responses import Json, Method, Sender, explain, validated
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.tools.all_operations import OPERATIONS
from ctxboxd.tools.operation import Call, Operation, Reply, Services

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSIONS = ("2026-07-28",)
_META = "io.modelcontextprotocol/"
_UNSUPPORTED_VERSION = -32022
_SERVER_INFO = {"name": "ctxbox", "version": __version__}
_NO_CACHING = {"ttlMs": 0, "cacheScope": "private"}
_ROOTS_ID = "ctxbox-roots"
_ROOTS_SECONDS = 3
_SCHEMA_KEYS = ("type", "description", "enum", "properties", "items", "required")


class Initialize(Struct, rename="camel"):
    protocol_version: str
    capabilities: Json = {}


class BridgeHello(Struct):
    """What a bridge says when it connects. After a restart, that includes the editor's handshake."""

    caller: Caller
    initialize: Json | None = None


class ToolCall(Struct, rename="camel"):
    name: str
    arguments: Json | None = None
    input_responses: Json = {}
    meta: Json = field(default_factory=dict, name="_meta")


def _describe_tool(operation: Operation) -> Json:
    """Returns a tool's entry for tools/list. Its schema comes from the type that checks its arguments."""
    schema = msgspec.json.schema(operation.params)
    arguments = _compact(schema, schema["$defs"])
    tool = {"name": operation.name, "description": operation.description, "inputSchema": arguments}
    return tool | {"annotations": operation.hints} if operation.hints else tool


def _compact(schema: Json, definitions: Json) -> Json:
    """Returns a minimal schema, since every byte costs context and some models reject references and unions."""
    if "$ref" in schema:
        return _compact({**definitions[schema["$ref"].rpartition("/")[2]], "description": None}, definitions)
    if "anyOf" in schema:
        first = next(option for option in schema["anyOf"] if option.get("type") != "null")
        return _compact({"description": schema.get("description"), **first}, definitions)
    compact = {key: schema[key] for key in _SCHEMA_KEYS if schema.get(key)}
    if "enum" in compact:
        compact["type"] = "string"
    if "items" in compact:
        compact["items"] = _compact(compact["items"], definitions)
    if "properties" in compact:
        compact["properties"] = {name: _compact(item, definitions) for name, item in schema["properties"].items()}
    return compact


def root_paths(answer: Any) -> list[str]:
    """Returns the local folders in a `roots/list` result."""
    paths = []
    for root in as_list(value_at(answer, "roots")):
        try:
            uri = urlsplit(root["uri"])
            path = unquote(uri.path)
        except (TypeError, KeyError, ValueError, AttributeError):
            continue
        is_local = uri.scheme == "file" and uri.netloc in ("", "localhost")
        if is_local and path.startswith("/") and "\0" not in path:
            paths.append(path)
    return paths


class McpSession:
    """Answers one editor's MCP requests, and remembers its handshake and its roots."""

    def __init__(self, services: Services, sender: Sender, hello: BridgeHello) -> None:
        self._services = services
        self._sender = sender
        self._caller = hello.caller
        handshake = hello.initialize or {}
        self._shook_hands = hello.initialize is not None
        self._version = handshake.get("protocolVersion")
        self._offers_roots = "roots" in as_dict(handshake.get("capabilities"))
        self._roots: list[str] | None = None
        self._roots_answered: trio.Event | None = None
        # The tools that the editor was last told of.
        self._listed: list[Operation] | None = None

    def methods(self) -> dict[str, Method]:
        return {
            "initialize": self._initialize,
            "ping": self._nothing,
            "server/discover": _version_checked(self._discover, _NO_CACHING),
            "tools/list": _version_checked(self._list_tools, _NO_CACHING),
            "tools/call": _version_checked(self._call_tool, {}),
            "notifications/initialized": self._nothing,
            "notifications/roots/list_changed": self._forget_roots,
        }

    def for_revision(self, response: Json) -> Json:
        """Removes a null id, which JSON-RPC gives for an unknown one, unless the revision is before 2025-11-25."""
        if response["id"] is not None or self._version in HANDSHAKE_VERSIONS[:-1]:
            return response
        return {key: value for key, value in response.items() if key != "id"}

    def take_response(self, message: Message) -> None:
        """Takes the editor's response to our roots/list request."""
        if message.id == _ROOTS_ID and self._roots_answered is not None:
            self._roots = root_paths(message.result)
            self._roots_answered.set()

    async def settings_changed(self) -> None:
        """Tells the editor if the list of tools has changed."""
        if self._shook_hands and self._listed is not None and self._listed != await self._offered_tools():
            self._listed = None
            await self._sender.notify("notifications/tools/list_changed")

    async def _nothing(self, _params: Json) -> Json:
        return {}

    async def _forget_roots(self, _params: Json) -> None:
        self._roots = self._roots_answered = None

    async def _initialize(self, params: Json) -> Json:
        request = validated(params, Initialize, "initialize request")
        self._shook_hands = True
        self._offers_roots = "roots" in request.capabilities
        known = request.protocol_version in HANDSHAKE_VERSIONS
        self._version = request.protocol_version if known else HANDSHAKE_VERSIONS[-1]
        capabilities = {"tools": {"listChanged": True}}
        return {"protocolVersion": self._version, "capabilities": capabilities, "serverInfo": _SERVER_INFO}

    async def _discover(self, _params: Json) -> Json:
        return {"supportedVersions": STATELESS_VERSIONS, "capabilities": {"tools": {}}}

    async def _offered_tools(self) -> list[Operation]:
        try:
            settings = (await Call(self._services, self._rooted_caller()).scope()).settings
        except (Refusal, OSError):
            settings = Settings()  # A call will report what is wrong; an empty list would hide it.
        tools = (operation for operation in OPERATIONS.values() if operation.hints is not None)
        return [tool for tool in tools if tool.language is None or settings.language(tool.language).enabled]

    async def _list_tools(self, _params: Json) -> Json:
        self._listed = await self._offered_tools()
        return {"tools": [_describe_tool(operation) for operation in self._listed]}

    async def _call_tool(self, params: Json) -> Json:
        request = validated(params, ToolCall, "tools/call request")
        operation = OPERATIONS.get(request.name)
        if operation is None or operation.hints is None:
            raise BadArguments(f"Unknown tool {request.name[:80]!r}. tools/list names the tools.")
        if question := await self._learn_roots(request):
            return question
        try:
            arguments = operation.parse(request.arguments or {})
            async with self._sender.reporting_progress(request.meta) as progress:
                call = Call(self._services, self._rooted_caller(), progress)
                reply = await operation.invoke(call, arguments)
        except Exception as error:
            reply = Reply(text=explain(error), failed=True)
        content: list[Json] = [{"type": "text", "text": reply.text or "(no output)"}]
        content += [{"type": "image", **msgspec.to_builtins(picture)} for picture in reply.pictures()]
        return {"content": content, "isError": reply.failed}

    def _rooted_caller(self) -> Caller:
        return replace(self._caller, roots=self._roots) if self._roots else self._caller

    async def _learn_roots(self, request: ToolCall) -> Json | None:
        """Asks the editor for its open folders. In 2026-07-28 that question is returned, as the call's result."""
        if self._caller.named_project:
            return None
        if _ROOTS_ID in request.input_responses:
            self._roots = root_paths(request.input_responses[_ROOTS_ID])
        elif "roots" in as_dict(request.meta.get(f"{_META}clientCapabilities")):
            return {"resultType": "input_required", "inputRequests": {_ROOTS_ID: {"method": "roots/list"}}}
        elif self._offers_roots and self._roots is None:
            if (answered := self._roots_answered) is None:
                answered = self._roots_answered = trio.Event()
                await self._sender.send({"jsonrpc": "2.0", "id": _ROOTS_ID, "method": "roots/list"})
            with trio.move_on_after(_ROOTS_SECONDS):
                await answered.wait()
            self._roots = self._roots or []
        return None


def _version_checked(handler: Callable[[Json], Awaitable[Json]], caching: Json) -> Method:
    """Refuses an unknown protocol version, and adds the result fields that 2026-07-28 requires."""

    async def method(params: Json) -> Json:
        meta = validated(params.get("_meta") or {}, dict, "_meta")
        version = meta.get(f"{_META}protocolVersion")
        if version is None or version in HANDSHAKE_VERSIONS:
            return await handler(params)
        if version not in STATELESS_VERSIONS:
            versions = {"supported": STATELESS_VERSIONS, "requested": version}
            raise JsonRpcError(_UNSUPPORTED_VERSION, "Unsupported protocol version", versions)
        if not isinstance(meta.get(f"{_META}clientCapabilities"), dict):
            raise BadArguments(f"In {version}, `_meta` needs {_META}clientCapabilities. It may be {{}}.")
        envelope = {"resultType": "complete", **caching, "_meta": {f"{_META}serverInfo": _SERVER_INFO}}
        return envelope | await handler(params)

    return method
