"""MCP: the revisions that open with `initialize`, and 2026-07-28, which has no handshake."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import cache, partial
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import trio
from jsonrpcserver import JsonRpcError
from msgspec import Struct, field
from msgspec.structs import replace

from ctxbox import __version__
from ctxboxd.config.schema import Settings
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import EditorInstance, as_dict, as_list, first_text, value_at
from ctxboxd.editors.processes import editor_pid
from ctxboxd.jobs.asking import Asker, Conversation, Dialog, Spawn
from ctxboxd.project import Caller
from ctxboxd.rpc.elicitation import RequestedDialogs, ResumableCalls, shows_forms
from ctxboxd.rpc.framing import Message
from ctxboxd.rpc.responses import Json, Method, Sender, explain, validated
from ctxboxd.runs.usage import TOOL_LIST, Tally
from ctxboxd.support.errors import BadArguments, Refusal
from ctxboxd.tools.all_operations import OPERATIONS
from ctxboxd.tools.callers import McpCall
from ctxboxd.tools.listing import LOADING_ID, LOADING_TOOL, MCP_TOOLS, Listing, bytes_in_request, describe, listing_for
from ctxboxd.tools.operation import Call, Operation, Progress, Reply, Services

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSIONS = ("2026-07-28",)
_META = "io.modelcontextprotocol/"
_UNSUPPORTED_VERSION = -32022
_SERVER_INFO = {"name": "ctxbox", "version": __version__}
_NO_CACHING = {"ttlMs": 0, "cacheScope": "private"}
_ROOTS_ID = "ctxbox-roots"
_ROOTS_SECONDS = 3
# How long an editor gets to ask for a changed list of tools, and then to put it in its next request.
_RELIST_SECONDS, _SETTLE_SECONDS = 3, 0.3


class Initialize(Struct, rename="camel"):
    protocol_version: str
    capabilities: Json = {}


class BridgeHello(Struct):
    """What a bridge says when it connects. After a restart, that includes the editor's handshake."""

    caller: Caller
    initialize: Json | None = None
    # The editor that `ctxbox mcp --editor` names.
    editor: str = ""


class ToolCall(Struct, rename="camel"):
    name: str
    arguments: Json | None = None
    input_responses: Json = {}
    request_state: str | None = None
    meta: Json = field(default_factory=dict, name="_meta")


def _editor_named(client: str) -> Editor | None:
    return next((editor for name, editor in EDITORS.items() if name in client.lower()), None)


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

    def __init__(self, services: Services, sender: Sender, hello: BridgeHello, spawn: Spawn) -> None:
        self._services = services
        self._sender = sender
        self._caller = hello.caller
        self._editor = EDITORS.get(hello.editor)
        self._editor_pid = cache(partial(editor_pid, hello.caller.parent))
        handshake = hello.initialize or {}
        self._shook_hands = hello.initialize is not None
        self._version = handshake.get("protocolVersion")
        self._client_info = handshake.get("clientInfo")
        self._offers_roots = "roots" in as_dict(handshake.get("capabilities"))
        self._shows_forms = shows_forms(handshake.get("capabilities"))
        self._conversations = defaultdict[str, Conversation](partial(Conversation, spawn))
        self._dialogs, self._resumable = RequestedDialogs(sender), ResumableCalls(spawn)
        self._roots: list[str] | None = None
        self._roots_answered: trio.Event | None = None
        # The tools that the editor was last told of.
        self._listed: Listing | None = None
        self._has_listed = trio.Event()
        self._wants_all_tools = False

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
        """Takes the editor's response to a request of ours."""
        self._dialogs.take_response(message)
        if message.id == _ROOTS_ID and self._roots_answered is not None:
            self._roots = root_paths(message.result)
            self._roots_answered.set()

    async def settings_changed(self) -> None:
        """Tells the editor if the list of tools has changed."""
        if self._shook_hands and self._listed is not None and self._listed != await self._listing():
            self._listed = None
            await self._sender.notify("notifications/tools/list_changed")

    async def _nothing(self, _params: Json) -> Json:
        return {}

    async def _forget_roots(self, _params: Json) -> None:
        self._roots = self._roots_answered = None

    async def _initialize(self, params: Json) -> Json:
        request = validated(params, Initialize, "initialize request")
        self._shook_hands = True
        self._client_info = params.get("clientInfo")
        self._offers_roots = "roots" in request.capabilities
        self._shows_forms = shows_forms(request.capabilities)
        known = request.protocol_version in HANDSHAKE_VERSIONS
        self._version = request.protocol_version if known else HANDSHAKE_VERSIONS[-1]
        capabilities = {"tools": {"listChanged": True}}
        return {"protocolVersion": self._version, "capabilities": capabilities, "serverInfo": _SERVER_INFO}

    async def _discover(self, _params: Json) -> Json:
        return {"supportedVersions": STATELESS_VERSIONS, "capabilities": {"tools": {}}}

    async def _listing(self) -> Listing:
        caller, hidden = self._rooted_caller(), frozenset[str]()
        try:
            scope = await Call(self._services, caller).scope()
        except (Refusal, OSError):
            settings = Settings()  # A call will report what is wrong; an empty list would hide it.
        else:
            settings, data = scope.settings, self._services.scopes.paths.data
            if self._editor:
                instance = EditorInstance(caller.env, caller.home, scope.workspace.root, data, caller.parent)
                hidden = frozenset(await trio.to_thread.run_sync(self._editor.hidden_tools, instance, MCP_TOOLS))
        listing = listing_for(self._editor, settings, hidden)
        return listing.with_all_loaded() if self._wants_all_tools and listing.withheld else listing

    async def _count_plain_listing(self, listing: Listing, client: str) -> None:
        """An editor's hooks count the list for each conversation. Any other client has none, so it counts here."""
        usage = self._services.usage
        if _editor_named(client):
            usage.note_plain_client(await trio.to_thread.run_sync(self._editor_pid))
        else:
            usage.count(TOOL_LIST, Tally(returned=bytes_in_request(listing, None)))

    async def _list_tools(self, params: Json) -> Json:
        self._listed = listing = await self._listing()
        if not self._editor and not self._has_listed.is_set():
            await self._count_plain_listing(listing, self._client_name(params.get("_meta")))
        self._has_listed.set()
        return {"tools": describe(listing, self._editor)}

    async def _list_withheld_tools(self) -> Reply:
        """Has the editor list the tools again, and replies once the model's next request will have them all."""
        withheld = (await self._listing()).withheld
        self._wants_all_tools = True
        if withheld:
            self._has_listed = has_listed = trio.Event()
            await self._sender.notify("notifications/tools/list_changed")
            with trio.move_on_after(_RELIST_SECONDS) as waiting:
                await has_listed.wait()
            if waiting.cancelled_caught:
                remedy = "The user can run `ctxbox config listAllTools true`, and restart it."
                return Reply(text=f"The editor has not asked for the other tools. {remedy}", failed=True)
            await trio.sleep(_SETTLE_SECONDS)
        return Reply(text=f"These tools can now be called: {', '.join((await self._listing()).listed)}.")

    async def _call_tool(self, params: Json) -> Json:
        request = validated(params, ToolCall, "tools/call request")
        operation = OPERATIONS.get(request.name)
        if operation is None or operation.hints is None:
            raise BadArguments(f"Unknown tool {request.name[:80]!r}. tools/list names the tools.")
        if request.name == LOADING_TOOL and first_text(request.arguments, "id") == LOADING_ID:
            return _tool_result(await self._list_withheld_tools())
        try:
            call = self._resumable.repeated_by(request.request_state, request.input_responses)
        except Refusal as refusal:
            return _tool_result(Reply(text=str(refusal), failed=True))
        if call is None:
            if question := await self._learn_roots(request):
                return question
            work = partial(self._invoke, operation, request)
            is_stateless = request.meta.get(f"{_META}protocolVersion") in STATELESS_VERSIONS
            if not (is_stateless and shows_forms(request.meta.get(f"{_META}clientCapabilities"))):
                async with self._sender.reporting_progress(request.meta) as progress:
                    return await work(self._dialogs.show if self._shows_forms and not is_stateless else None, progress)
            call = self._resumable.start(work)
        async with self._sender.reporting_progress(request.meta, call.progress):
            return await self._resumable.next_result(call, request.input_responses)

    async def _invoke(self, operation: Operation, request: ToolCall, dialog: Dialog | None, progress: Progress) -> Json:
        caller, arguments = self._rooted_caller(), request.arguments or {}
        client = self._client_name(request.meta)
        takes_cwd = "cwd" in operation.params.__struct_fields__
        made = McpCall(operation.name, arguments, request.meta, takes_cwd, client, self._editor_pid)
        if not made.takes_cwd and first_text(arguments, "cwd").startswith("/"):
            arguments = {name: value for name, value in arguments.items() if name != "cwd"}
        # This waits until the tool asks for its scope, since a session's calls must first queue in their order.
        identify = cache(partial(self._services.callers.identify, caller, made))
        editor = self._editor or _editor_named(client)
        with closing(Asker(self._conversations, dialog)) as asker:
            call = Call(self._services, caller, progress, asker, identify, editor, made.id)
            try:
                return _tool_result(await operation.invoke(call, operation.parse(arguments)))
            except Exception as error:
                call.count(operation.name, reply := Reply(text=explain(error), failed=True))
                return _tool_result(reply)

    def _client_name(self, meta: Any) -> str:
        return first_text(value_at(meta, f"{_META}clientInfo") or self._client_info, "name")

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


def _tool_result(reply: Reply) -> Json:
    content: list[Json] = [{"type": "text", "text": reply.text or "(no output)"}]
    content += [{"type": "image", **msgspec.to_builtins(picture)} for picture in reply.pictures()]
    return {"content": content, "isError": reply.failed}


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
