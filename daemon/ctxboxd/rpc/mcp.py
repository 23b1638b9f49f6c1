"""The MCP dialect: the revisions that open with `initialize`, and 2026-07-28, which has no handshake."""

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
from ctxboxd.project.caller import Caller
from ctxboxd.rpc.dispatch import Json, Method, explain, typed
from ctxboxd.rpc.framing import Message
from ctxboxd.rpc.link import Link
from ctxboxd.rpc.schemas import describe_tool
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.tools.all_operations import OPERATIONS
from ctxboxd.tools.operation import Call, Operation, Reply, Services

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSIONS = ("2026-07-28",)
_META = "io.modelcontextprotocol/"
_UNSUPPORTED_VERSION = -32022
_SERVER = {"name": "ctxbox", "version": __version__}
_FRESH = {"ttlMs": 0, "cacheScope": "private"}
_ROOTS_ID = "ctxbox-roots"
_ROOTS_SECONDS = 3


class Initialize(Struct, rename="camel"):
    protocol_version: str
    capabilities: Json = {}


class Attachment(Struct):
    """What a bridge says when it connects. After a restart, that includes the editor's handshake."""

    caller: Caller
    initialize: Json | None = None


class ToolCall(Struct, rename="camel"):
    name: str
    arguments: Json | None = None
    input_responses: Json = {}
    meta: Json = field(default_factory=dict, name="_meta")


def root_paths(answer: Any) -> list[str]:
    """Returns the local folders in a `roots/list` result."""
    roots = answer.get("roots") if isinstance(answer, dict) else None
    paths = []
    for root in roots if isinstance(roots, list) else ():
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

    def __init__(self, services: Services, link: Link, attachment: Attachment) -> None:
        self._services = services
        self._link = link
        self._caller = attachment.caller
        capabilities = (attachment.initialize or {}).get("capabilities")
        self._shook_hands = attachment.initialize is not None
        self._version = (attachment.initialize or {}).get("protocolVersion")
        self._offers_roots = isinstance(capabilities, dict) and "roots" in capabilities
        self._roots: list[str] | None = None
        self._roots_answered: trio.Event | None = None
        self._listed: list[Operation] | None = None

    def methods(self) -> dict[str, Method]:
        return {
            "initialize": self._initialize,
            "ping": self._nothing,
            "server/discover": _version_checked(self._discover, _FRESH),
            "tools/list": _version_checked(self._list_tools, _FRESH),
            "tools/call": _version_checked(self._call_tool, {}),
            "notifications/initialized": self._nothing,
            "notifications/roots/list_changed": self._forget_roots,
        }

    def in_its_revision(self, response: Json) -> Json:
        """Where a request's id can't be told, JSON-RPC has null. From 2025-11-25, MCP leaves the id out instead."""
        keeps_null = self._version in HANDSHAKE_VERSIONS[:-1]
        return {key: value for key, value in response.items() if keeps_null or (key, value) != ("id", None)}

    def take_answer(self, message: Message) -> None:
        if message.id == _ROOTS_ID and self._roots_answered is not None:
            self._roots = root_paths(message.result)
            self._roots_answered.set()

    async def settings_changed(self) -> None:
        if self._shook_hands and self._listed is not None and self._listed != await self._offered():
            self._listed = None
            await self._link.notify("notifications/tools/list_changed")

    async def _nothing(self, _params: Json) -> Json:
        return {}

    async def _forget_roots(self, _params: Json) -> None:
        self._roots = self._roots_answered = None

    async def _initialize(self, params: Json) -> Json:
        asked = typed(params, Initialize, "initialize request")
        self._shook_hands, self._offers_roots = True, "roots" in asked.capabilities
        known = asked.protocol_version in HANDSHAKE_VERSIONS
        self._version = asked.protocol_version if known else HANDSHAKE_VERSIONS[-1]
        return {
            "protocolVersion": self._version,
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": _SERVER,
        }

    async def _discover(self, _params: Json) -> Json:
        return {"supportedVersions": STATELESS_VERSIONS, "capabilities": {"tools": {}}}

    async def _offered(self) -> list[Operation]:
        try:
            settings = (await Call(self._services, self._rooted_caller()).scope()).settings
        except (Refusal, OSError):
            settings = Settings()  # A call will report what is wrong; an empty list would hide it.
        tools = (operation for operation in OPERATIONS.values() if operation.hints is not None)
        return [tool for tool in tools if tool.language is None or settings.language(tool.language).enabled]

    async def _list_tools(self, _params: Json) -> Json:
        self._listed = await self._offered()
        return {"tools": [describe_tool(operation) for operation in self._listed]}

    async def _call_tool(self, params: Json) -> Json:
        asked = typed(params, ToolCall, "tools/call request")
        operation = OPERATIONS.get(asked.name)
        if operation is None or operation.hints is None:
            raise BadArguments(f"Unknown tool {asked.name[:80]!r}. tools/list names the tools.")
        if question := await self._learn_roots(asked):
            return question
        try:
            arguments = operation.parse(asked.arguments or {})
            async with self._link.reporting(asked.meta) as progress:
                call = Call(self._services, self._rooted_caller(), progress)
                reply = await operation.invoke(call, arguments)
        except Exception as error:
            reply = Reply(text=explain(error), failed=True)
        content: list[Json] = [{"type": "text", "text": reply.text or "(no output)"}]
        content += [{"type": "image", **msgspec.to_builtins(picture)} for picture in reply.pictures()]
        return {"content": content, "isError": reply.failed}

    def _rooted_caller(self) -> Caller:
        return replace(self._caller, roots=self._roots) if self._roots else self._caller

    async def _learn_roots(self, asked: ToolCall) -> Json | None:
        """In 2026-07-28 a server can't send requests, so the question is returned as the result."""
        if self._caller.named_project:
            return None
        capabilities = asked.meta.get(f"{_META}clientCapabilities")
        if _ROOTS_ID in asked.input_responses:
            self._roots = root_paths(asked.input_responses[_ROOTS_ID])
        elif isinstance(capabilities, dict) and "roots" in capabilities:
            return {"resultType": "input_required", "inputRequests": {_ROOTS_ID: {"method": "roots/list"}}}
        elif self._offers_roots and self._roots is None:
            if (answered := self._roots_answered) is None:
                answered = self._roots_answered = trio.Event()
                await self._link.send({"jsonrpc": "2.0", "id": _ROOTS_ID, "method": "roots/list"})
            with trio.move_on_after(_ROOTS_SECONDS):
                await answered.wait()
            self._roots = self._roots or []
        return None


def _version_checked(handler: Callable[[Json], Awaitable[Json]], caching: Json) -> Method:
    """Refuses an unknown protocol version, and adds the result fields that 2026-07-28 requires."""

    async def method(params: Json) -> Json:
        meta = typed(params.get("_meta") or {}, dict, "_meta")
        version = meta.get(f"{_META}protocolVersion")
        if version is None or version in HANDSHAKE_VERSIONS:
            return await handler(params)
        if version not in STATELESS_VERSIONS:
            versions = {"supported": STATELESS_VERSIONS, "requested": version}
            raise JsonRpcError(_UNSUPPORTED_VERSION, "Unsupported protocol version", versions)
        if not isinstance(meta.get(f"{_META}clientCapabilities"), dict):
            raise BadArguments(f"In {version}, `_meta` needs {_META}clientCapabilities. It may be {{}}.")
        envelope = {"resultType": "complete", **caching, "_meta": {f"{_META}serverInfo": _SERVER}}
        return envelope | await handler(params)

    return method
