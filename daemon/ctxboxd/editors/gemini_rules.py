"""What Gemini CLI's settings, policies and flags allow. Call these from a thread."""

import glob
import os
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any

from ctxboxd.editors.events import Json, Surroundings, items_of, text_at, texts_of, value_at
from ctxboxd.editors.registration import NAME
from ctxboxd.editors.settings import flag_values, settings_in, unreadable, users_hooks
from ctxboxd.support.processes import editors_invocation

_SYSTEM_FOLDERS = ("/etc/gemini-cli", "/Library/Application Support/GeminiCli")


def users_folder(env: dict[str, str], home: str) -> str:
    return f"{env.get('GEMINI_CLI_HOME') or home}/.gemini"


def _settings(around: Surroundings) -> dict[str, Any]:
    """Its settings files and its policy files."""
    folders = (users_folder(around.env, around.home), f"{around.root}/.gemini", *_SYSTEM_FOLDERS)
    policies = (file for folder in folders for file in glob.glob(f"{glob.escape(folder)}/policies/*.toml"))
    return settings_in([*(f"{folder}/settings.json" for folder in folders), *sorted(policies)])


def _rules(settings: dict[str, Any]) -> Iterator[tuple[str, Json]]:
    """Each rule with its file. The lists of tools in its settings are given as rules too."""
    for file, held in settings.items():
        yield from ((file, rule) for rule in items_of(value_at(held, "rule")) if isinstance(rule, dict))
        for key, decision in (
            ("allowed", "allow"),
            ("exclude", "deny"),
            ("confirmationRequired", "ask_user"),
        ):
            for name in texts_of(value_at(held, "tools", key)):
                yield file, {"toolName": name, "decision": decision}


def _decisions(settings: dict[str, Any], tool: str, server: str = "") -> set[str]:
    """What the user's rules that may cover a tool decide."""
    found = set()
    for _, rule in _rules(settings):
        names = texts_of(rule.get("toolName")) or [text_at(rule, "toolName") or "*"]
        named_server = text_at(rule, "mcpName")
        full_name = f"mcp_{server}_{tool}" if server and not named_server else tool
        is_servers = not named_server or (server and fnmatchcase(server, named_server))
        if is_servers and any(fnmatchcase(full_name, name) for name in names):
            found.add(text_at(rule, "decision"))
    return found


def _flags(around: Surroundings) -> list[str] | None:
    """The editor's command line, or None if something else started the hook."""
    words, has_terminal = editors_invocation(around.parent)
    program = next((word for word in words[1:] if not word.startswith("-")), "")
    if not any(os.path.basename(word).startswith("gemini") for word in (*words[:1], program)):
        return None
    flags = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    # Without a terminal it behaves as with -p, unless another editor drives it.
    return flags if has_terminal or any(flag.endswith("-acp") for flag in flags) else [*flags, "-p"]


def may_read_files(around: Surroundings) -> bool:
    settings = _settings(around)
    lists = [value_at(held, "tools", "core") for held in settings.values()]
    is_left_out = any(listed is not None and "read_file" not in texts_of(listed) for listed in lists)
    has_more_rules = {"--policy", "--admin-policy"} & set(_flags(around) or ()) or any(
        value_at(held, key) for held in settings.values() for key in ("policyPaths", "adminPolicyPaths")
    )
    return not (is_left_out or has_more_rules or _decisions(settings, "read_file") - {"allow"})


def restrictions(around: Surroundings) -> list[str]:
    settings = _settings(around)
    found = [*unreadable(settings), *users_hooks(settings, "BeforeTool")]
    for file, rule in _rules(settings):
        if rule.get("decision") != "allow" and "mcpName" not in rule:
            keys = ("decision", "toolName", "commandPrefix", "commandRegex", "argsPattern")
            found.append(f"{' '.join(str(rule[key]) for key in keys if key in rule)} ({file})")
    for file, held in settings.items():
        if value_at(held, "tools", "sandbox") or value_at(held, "security", "toolSandboxing"):
            found.append(f"its own sandbox ({file})")
        if core := texts_of(value_at(held, "tools", "core")):
            found.append(f"tools.core, which allows only {', '.join(core)} ({file})")
    return found


def withheld(around: Surroundings, tools: Collection[str]) -> Collection[str]:
    """Where it can't ask, it hides each tool that it would have to ask about."""
    settings, words = _settings(around), _flags(around) or []
    flags, lists = set(words), [flag_values(words, "--allowed-mcp-server-names")]
    lists += [texts_of(value_at(held, "mcp", "allowed")) for held in settings.values()]
    is_excluded = any(NAME in texts_of(value_at(held, "mcp", "excluded")) for held in settings.values())
    if (
        is_excluded
        or any(names and NAME not in names for names in lists)
        or "plan" in flag_values(words, "--approval-mode")
    ):
        return tools
    servers = [value_at(held, "mcpServers", NAME) for held in settings.values()]
    is_trusted = flags & {"-y", "--yolo", "yolo"} or any(value_at(server, "trust") for server in servers)
    hides_unapproved = flags & {"-p", "--prompt"} and not is_trusted

    def is_withheld(tool: str) -> bool:
        decisions = _decisions(settings, tool, NAME)
        is_approved = "allow" in decisions or any(f"mcp_{NAME}_{tool}" in flag for flag in flags)
        return bool("deny" in decisions or (hides_unapproved and not is_approved)) or any(
            tool in texts_of(value_at(server, "excludeTools"))
            or tool not in (texts_of(value_at(server, "includeTools")) or [tool])
            for server in servers
        )

    return list(filter(is_withheld, tools))
