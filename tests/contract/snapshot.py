"""Describes the public contract as data, and records it in contract.json.

Run this after adding to the contract. It refuses to record a change that would break a caller.

python -m contract.snapshot
"""

import json
import sys
from pathlib import Path

import msgspec

from bench.common import throwaway_box
from ctxbox.parser import build_parser, subcommands
from ctxboxd.config.schema import Settings
from ctxboxd.grants.presets import PRESETS
from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.rpc.mcp import HANDSHAKE_VERSIONS, STATELESS_VERSIONS
from ctxboxd.tools.all_operations import OPERATIONS
from harness import http_server

FILE = Path(__file__).with_name("contract.json")
# The JSON Schema keywords that restrict input. Each function says whether a new value is no stricter than the old.
RESTRICTIONS = {
    **dict.fromkeys(("minimum", "minLength", "minItems"), lambda old, new: new <= old),
    **dict.fromkeys(("maximum", "maxLength", "maxItems"), lambda old, new: new >= old),
    "required": lambda old, new: set(new) <= set(old),
    "enum": lambda old, new: set(new) >= set(old),
    "pattern": lambda old, new: new == old,
}


def plain_schema(schema, definitions):
    """Returns a JSON Schema with its references resolved, and without descriptions, which may change freely."""
    if "$ref" in schema:
        return plain_schema(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        options = [plain_schema(option, definitions) for option in schema["anyOf"] if option.get("type") != "null"]
        types = [kind for option in options for kind in option.get("type", ())]
        return options[0] | {"type": types} if types else options[0]
    plain = {key: schema[key] for key in (*RESTRICTIONS, "default") if schema.get(key) is not None}
    if "type" in schema:
        plain["type"] = [schema["type"]]
    for key in ("items", "additionalProperties"):
        if schema.get(key):
            plain[key] = plain_schema(schema[key], definitions)
    if properties := schema.get("properties"):
        plain["properties"] = {name: plain_schema(item, definitions) for name, item in properties.items()}
    return plain


def schema_of(kind):
    schema = json.loads(json.dumps(msgspec.json.schema(kind)))
    return plain_schema(schema, schema["$defs"])


def describe_argument(action):
    if action.nargs == 0:
        facts = {"takes": "nothing"}
    elif action.type is int:
        facts = {"takes": "a number"}
    else:
        facts = {"takes": "text"}
    if action.choices:
        facts["enum"] = list(action.choices)
    if action.nargs in ("*", "+") or "Append" in type(action).__name__:
        facts["repeats"] = True
    return facts


def describe_command(parser):
    """Returns a command's flags, its operands by position, and which of those are required."""
    flags, operands, required = {}, {}, []
    for action in parser._actions:
        if action.dest == "help":
            continue
        if action.option_strings:
            name = action.option_strings[0]
            flags |= dict.fromkeys(action.option_strings, describe_argument(action))
        else:
            name = str(len(operands) + 1)
            operands[name] = describe_argument(action)
        if action.required and action.nargs != "*":
            required.append(name)
    return {"flags": flags, "operands": operands, "required": required}


def shape_of(value):
    """Returns a JSON value with each leaf replaced by the name of its type. An unknown type is {}."""
    if isinstance(value, dict):
        return {key: shape_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return {"each": shape_of(value[0])} if value else {}
    return {str: "string", bool: "boolean", int: "number", float: "number"}.get(type(value), {})


def real_results(box):
    """Calls every method, and returns the results by name. Some calls use aliases, which must keep working too."""
    box.which("node")
    box.write("a.md", "tamarind")
    with http_server(lambda _: "quince") as server, box.wire() as wire:
        calls = {
            "ctx_execute": {"lang": "sh", "code": "echo a | tee made"},
            "ctx_execute_file": {"language": "sh", "code": "touch b", "path": "a.md"},
            "ctx_batch_execute": {"commands": "touch c", "query": "a"},
            "ctx_read": {"id": "run:1"},
            "ctx_index": {"path": "a.md", "include": "*.md"},
            "ctx_search": {"search": "tamarind"},
            "ctx_fetch_and_index": {"url": server.url, "queries": "quince"},
            "run_python": {"code": "open('d', 'w')"},
            "run_javascript": {"code": "1"},
            "runs.bytes": {"id": "run:1"},
            "jobs": {"all": True},
            "check": {"command": "ls"},
            "doctor": {"runtimes": False},
            "daemon.hello": {"version": "0.1.0"},
        }
        names = [name for name in OPERATIONS if name != "purge"]
        results = {}
        for name in (*names, "purge", "daemon.hello", "daemon.status", "daemon.stop"):
            params = {"all": True} if name == "purge" else calls.get(name, {})
            results[name] = wire.request(name, {"caller": box.caller, **params})["result"]
    for table in ("byDay", "byTool"):
        results["stats"][table] = list(results["stats"][table].values())
    return results


def current(box):
    """Returns the contract of the installed ctxbox."""
    tools = box.bridge().request("tools/list")["result"]["tools"]
    methods = {name: {"result": shape_of(result)} for name, result in real_results(box).items()}
    for name, operation in OPERATIONS.items():
        methods[name]["params"] = schema_of(operation.params)
    return {
        "commands": {name: describe_command(parser) for name, parser in subcommands(build_parser()).items()},
        "methods": methods,
        "tools": {tool["name"]: plain_schema(tool["inputSchema"], {}) for tool in tools},
        "config": schema_of(Settings),
        "languages": {language.name: list(language.aliases) for language in LANGUAGES},
        "grants": list(PRESETS),
        "mcpVersions": [*HANDSHAKE_VERSIONS, *STATELESS_VERSIONS],
    }


def breaks(old, new, path=()):
    """Yields each change from contract `old` to `new` that could break a program written against `old`."""
    where = " ".join(path)
    if isinstance(old, dict) and isinstance(new, dict):
        # Among an object's properties or a result's fields, a key such as "pattern" is a name, not a keyword.
        restrictions = {} if path[-1:] == ("properties",) or "result" in path else RESTRICTIONS
        for key in restrictions.keys() & new.keys():
            is_no_stricter = restrictions[key](old[key], new[key]) if key in old else new[key] == []
            if not is_no_stricter:
                yield f"{where}: {key} is stricter"
        for key in old.keys() - restrictions.keys():
            if key in new:
                yield from breaks(old[key], new[key], (*path, key))
            else:
                yield f"{where}: {key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and path[-1] != "default":
        yield from (f"{where}: {item} is gone" for item in old if item not in new)
    elif old not in (new, {}):
        yield f"{where}: {old} became {new}"


def recorded():
    """Returns the contract in contract.json."""
    return json.loads(FILE.read_text())


def main():
    with throwaway_box() as box:
        contract = current(box)
    if broken := list(breaks(recorded(), contract)):
        sys.exit("\n".join(broken))
    FILE.write_text(json.dumps(contract, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
