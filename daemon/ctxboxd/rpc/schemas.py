"""JSON Schemas for MCP, from the same types that check the arguments."""

from typing import Any

import msgspec

from ctxboxd.tools.operation import Operation

_KEPT = ("type", "description", "enum", "properties", "items", "required")


def describe_tool(operation: Operation) -> dict[str, Any]:
    schema = msgspec.json.schema(operation.params)
    tool = {
        "name": operation.name,
        "description": operation.description,
        "inputSchema": _compact(schema, schema["$defs"]),
    }
    return tool | {"annotations": operation.hints} if operation.hints else tool


def _compact(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Every byte costs context, and some models reject references and unions."""
    if "$ref" in schema:
        return _compact({**definitions[schema["$ref"].rpartition("/")[2]], "description": None}, definitions)
    if "anyOf" in schema:
        first = next(option for option in schema["anyOf"] if option.get("type") != "null")
        return _compact({"description": schema.get("description"), **first}, definitions)
    compact = {key: schema[key] for key in _KEPT if schema.get(key)}
    if "enum" in compact:
        compact["type"] = "string"
    if "items" in compact:
        compact["items"] = _compact(compact["items"], definitions)
    if "properties" in compact:
        compact["properties"] = {
            name: _compact(item, definitions) for name, item in schema["properties"].items()
        }
    return compact
