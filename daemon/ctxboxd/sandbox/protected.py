"""The files in a project that programs outside the sandbox obey."""

import json
import os
import re
from collections.abc import Iterator

from ctxboxd.decoding import parse_toml
from ctxboxd.files import expand_home, read_text_or_empty
from ctxboxd.project.git import GitLayout, config_entries, configured_worktree

EDITOR_SETTINGS = (
    *(".ctxbox.toml", ".mcp.json", ".claude", ".vscode", ".cursor", ".gemini", ".codex", ".idea", ".zed"),
    *(".opencode", "opencode.json", "opencode.jsonc", ".github/hooks"),
)
GIT_CONTROLS = ("hooks", "config", "config.worktree", "commondir")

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


def protected_paths(root: str, git: GitLayout | None, home: str) -> list[str]:
    """What must not change under `root`, present or not. Covers submodules and repositories one level down."""
    paths = [f"{root}/{name}" for name in EDITOR_SETTINGS]
    checkouts = [root, *(folder for folder in _subfolders(root) if os.path.lexists(f"{folder}/.git"))]
    for checkout in checkouts:
        if os.path.isdir(f"{checkout}/.git") and not os.path.islink(f"{checkout}/.git"):
            paths += _git_controls(f"{checkout}/.git", checkout, home)
        else:
            paths.append(f"{checkout}/.git")
    if git and git.common_dir != f"{root}/.git":
        paths += _git_controls(git.common_dir, root, home)
    return list(dict.fromkeys(paths))


def _subfolders(folder: str) -> list[str]:
    try:
        return sorted(entry.path for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False))
    except OSError:
        return []


def _git_controls(git_dir: str, checkout: str, home: str) -> Iterator[str]:
    yield from (f"{git_dir}/{name}" for name in GIT_CONTROLS)
    for name, value in config_entries(read_text_or_empty(f"{git_dir}/config")):
        base = checkout if name == "core.hookspath" else git_dir
        if value and "\0" not in value and re.fullmatch(r"core\.hookspath|include(if\..*)?\.path", name):
            path = os.path.normpath(os.path.join(base, expand_home(value, home)))
            yield path.removesuffix("/_")  # husky's hooks in .husky/_ run the scripts one level up.
    for worktree in _subfolders(f"{git_dir}/worktrees"):
        yield from (f"{worktree}/{name}" for name in ("commondir", "gitdir", "config.worktree"))
    waiting = _subfolders(f"{git_dir}/modules")
    while waiting:
        module = waiting.pop()
        if not os.path.exists(f"{module}/HEAD"):
            waiting += _subfolders(module)
        else:
            worktree_root = configured_worktree(module)
            yield from _git_controls(module, worktree_root or module, home)
            yield from [f"{worktree_root}/.git"] if worktree_root else []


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
    if not path.endswith((".ctxbox.toml", ".claude/settings.json", ".claude/settings.local.json")):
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
