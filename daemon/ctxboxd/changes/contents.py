"""What the content of a protected file would make another program do."""

import json
import os
import re
from collections.abc import Iterator

from ctxboxd.editors.claude_code import PROJECT_SETTINGS
from ctxboxd.project.git import config_entries
from ctxboxd.support.decoding import parse_toml

# Git has too many keys that run a program to list them, so these are the ones known not to.
_HARMLESS_GIT_KEY = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks"
    r"|autocrlf|eol|safecrlf|quotepath|sparsecheckout(cone)?|untrackedcache|worktree)"
    r"|(user|author|committer)\.(name|email)|(color|advice|gc|pack|index|extensions|lfs|status|log)\.\w+"
    r"|(pull|push|fetch|rebase|rerere)\.\w+|init\.defaultbranch|(commit|tag)\.gpgsign|merge\.(ff|conflictstyle)"
    r"|branch\..+\.(remote|merge|rebase|pushremote|description|vscode-merge-base|gh-merge-base)"
    r"|remote\..+\.(url|pushurl|fetch|push|mirror|tagopt|promisor|partialclonefilter|gh-resolved)"
    r"|submodule\.(.+\.)?(url|active|branch)"
)
_COMMAND_KEY = re.compile(
    r"(?i)command|hook|exec|helper|plugin|notify|^(args|env|bash|powershell|runOn)$|path$"
)
_COMMAND_TEXT = re.compile(r"(?i)command|hook|exec|helper|plugin|notify|\\u")
_PROGRAM_SUFFIXES = (".sh", ".js", ".mjs", ".cjs", ".ts", ".py")


def commands_in(path: str, content: bytes) -> set[str]:
    """What in a protected file could make a program run something. When unsure, it counts."""
    folder, name = os.path.split(path)
    text = content.decode(errors="replace")
    if name in (".ctxbox.toml", "gitdir") or name.endswith(".sample"):
        return set()  # ctxbox obeys only content that the user has trusted.
    if name == "commondir":
        return set() if text.strip() == "../.." and "/worktrees/" in folder else {text}
    if name in ("config", "config.worktree"):
        entries = config_entries(text)
        return {
            f"{key}={value}"
            for key, value in entries
            if not _HARMLESS_GIT_KEY.fullmatch(key) or "::" in value
        }
    if name.endswith((".json", ".jsonc")):
        try:
            return set(_command_values(json.loads(text)))
        except (ValueError, RecursionError):
            pass
    if name.endswith(_PROGRAM_SUFFIXES) or "." not in name[1:] or folder.endswith("/hooks"):
        return {text}
    return {text} if _COMMAND_TEXT.search(text) and not name.endswith((".md", ".mdc")) else set()


def restrictions_in(path: str, content: bytes) -> set[str]:
    """The denies in a file of rules. Losing one would widen the next run's sandbox."""
    if not path.endswith((".ctxbox.toml", *PROJECT_SETTINGS)):
        return set()
    try:
        text = content.decode("utf-8-sig")
        settings = parse_toml(text) if path.endswith(".toml") else json.loads(text)
        lists = (("policy", "deny"), ("sandbox", "hide"), ("permissions", "deny"), ("permissions", "ask"))
        return {f"{key} {rule}" for table, key in lists for rule in settings.get(table, {}).get(key, ())}
    except (ValueError, AttributeError, TypeError, RecursionError):
        return set()


def _command_values(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _command_values(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if item and _COMMAND_KEY.search(key):
                yield json.dumps([key, item], sort_keys=True)
            else:
                yield from _command_values(item)
