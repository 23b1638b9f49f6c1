"""Decides which tools an MCP client is told of, and in which words. Each request to a model carries those words."""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import msgspec

from ctxboxd.config.schema import Settings
from ctxboxd.editors.editor import Editor
from ctxboxd.editors.events import Json
from ctxboxd.tools.all_operations import OPERATIONS

MCP_TOOLS = tuple(name for name, operation in OPERATIONS.items() if operation.hints is not None)
# A read of this id lists the withheld tools. A tool of its own would cost more, and need an approval of its own.
LOADING_TOOL, LOADING_ID = "ctx_read", "tools:all"
LOADING_CALL = f'{LOADING_TOOL}(id="{LOADING_ID}")'
_SCHEMA_KEYS = ("type", "description", "enum", "properties", "items", "required")


class Listing(NamedTuple):
    """The names of the tools that one client can get at."""

    listed: tuple[str, ...]
    # Those of them whose definitions go with each request. The editor defers the others.
    loaded: tuple[str, ...]
    # The tools that are listed only once the model has asked for them.
    withheld: tuple[str, ...] = ()

    def with_all_loaded(self) -> "Listing":
        tools = (*self.listed, *self.withheld)
        return Listing(tools, tools)


def listing_for(editor: Editor | None, settings: Settings, hidden: Collection[str] = ()) -> Listing:
    """Returns an editor's listing, or without one a plain client's. The user has kept `hidden` from the model."""
    languages = {name: OPERATIONS[name].language for name in MCP_TOOLS}
    tools = tuple(name for name, language in languages.items() if not language or settings.language(language).enabled)
    if editor is None or settings.list_all_tools:
        return Listing(tools, tools)
    # A tool for one language does nothing that ctx_execute can't.
    tools = tuple(name for name in tools if not languages[name] or "ctx_execute" in hidden)
    first = tuple(name for name in tools if editor.first_tools is None or name in editor.first_tools)
    if editor.defers_tools:
        return Listing(tools, first)
    if LOADING_TOOL in hidden:
        return Listing(tools, tools)
    return Listing(first, first, tuple(name for name in tools if name not in first and name not in hidden))


def describe(listing: Listing, editor: Editor | None) -> list[Json]:
    """Returns the entries for tools/list."""
    entries = []
    for name in listing.listed:
        entry = {**_definition(name, listing), "annotations": OPERATIONS[name].hints}
        if editor and editor.loaded_tool_meta and name in listing.loaded:
            entry["_meta"] = editor.loaded_tool_meta
        entries.append(entry)
    return entries


def bytes_in_request(listing: Listing, editor: Editor | None, hidden: Collection[str] = ()) -> int:
    """Returns about how many bytes the tools add to each request."""
    loaded = [_definition(name, listing) for name in listing.loaded if name not in hidden]
    return sum(len(msgspec.json.encode(tool)) + (editor or Editor).bytes_around_tool for tool in loaded)


def _definition(name: str, listing: Listing) -> Json:
    description = OPERATIONS[name].description
    if name == LOADING_TOOL and listing.withheld:
        description += f' The id "{LOADING_ID}" loads {", ".join(listing.withheld)}.'
    return {"name": name, "description": description, "inputSchema": _input_schema(name)}


@cache
def _input_schema(name: str) -> Json:
    """A tool's schema comes from the type that checks its arguments."""
    schema = msgspec.json.schema(OPERATIONS[name].params)
    return _compact(schema, schema["$defs"])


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
