"""Finds what a protected file would make another program run, allow or deny. The unknown counts as risky. No I/O."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ctxboxd.config.approvals import fingerprint
from ctxboxd.config.claude_rules import parse_editor_settings
from ctxboxd.config.schema import ADDITIVE, decode_settings_text, is_stricter_switch, parse_layer
from ctxboxd.config.store import PROJECT_FILE
from ctxboxd.editors import jsonc
from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.editors.claude_code import PROJECT_SETTINGS
from ctxboxd.editors.shell_call import is_stand_in
from ctxboxd.git.config import config_entries
from ctxboxd.support.decoding import parse_toml
from ctxboxd.support.errors import Refusal

# Git has too many keys that run a program to list them, so these are the ones known not to.
_HARMLESS_GIT_KEY = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|abbrev"
    r"|autocrlf|eol|safecrlf|quotepath|sparsecheckout(cone)?|untrackedcache|whitespace|compression|longpaths"
    r"|preloadindex|commitgraph|multipackindex|commentchar|trustctime)"
    r"|(user|author|committer)\.(name|email)|(color|advice|column|pack|index|status|feature|grep)\.[\w.]+"
    r"|extensions\.(objectformat|worktreeconfig|refstorage|partialclone|relativeworktrees)|init\.defaultbranch"
    r"|gc\.(auto|autodetach|autopacklimit|writecommitgraph)|maintenance\.auto"
    r"|lfs\.(repositoryformatversion|.+\.(access|locksverify))|filter\.lfs\.required"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote|followtags)|fetch\.(prune|prunetags|parallel)"
    r"|rebase\.(autostash|autosquash|updaterefs|stat)|rerere\.(enabled|autoupdate)|(commit|tag)\.gpgsign|commit\.verbose"
    r"|merge\.(ff|conflictstyle|renames|renamelimit|log|autostash)|log\.(date|decorate|follow|abbrevcommit)"
    r"|diff\.(algorithm|renames|renamelimit|context|colormoved|noprefix|mnemonicprefix|submodule|ignoresubmodules)"
    r"|(branch|tag)\.sort|branch\.autosetup(merge|rebase)|remote\.pushdefault|checkout\.defaultremote"
    r"|branch\..+\.(remote|merge|rebase|pushremote|description|vscode-merge-base|gh-merge-base)"
    r"|remote\..+\.(url|pushurl|fetch|push|mirror|prune|tagopt|promisor|partialclonefilter|gh-resolved)"
    r"|submodule\.(recurse|(.+\.)?(url|active|branch|ignore|shallow))"
)
_HARMLESS_GIT_ENTRY = re.compile(
    r"submodule\..+\.update=(checkout|rebase|merge|none)|core\.fsmonitor=false"
    r"|filter\.lfs\.(clean|smudge|process)=git-lfs (clean|smudge|filter-process)( --skip)?( -- %f)?"
)
# Git LFS writes these hooks whenever its filter runs. Their message differs between its versions.
_LFS_HOOK = re.compile(
    r'#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 \|\| \{ (echo|printf) >&2( "([^"$`\\]|\\n)*")+; exit 2; \}\n'
    r'git lfs (pre-push|post-checkout|post-commit|post-merge) "\$@"\n?'
)
# This matches a remote helper's address, an option in place of an address, or a protocol that needs a helper.
_UNSAFE_ADDRESS = re.compile(r"::|^-|^(?!(https?|ssh|git|file)://)[\w+.-]+://")

_RISKY_KEY = re.compile(
    r"(?i)command|hook|exec|helper|plugin|notify|shell|terminal|runtime|program|script(?<!vascript)(?<!pescript)(?!ion)"
    r"|server|mcp|tool|task|launch|configurations|binary|interpreter|provider|proxy|extraenv|path|args|dir(s|ectories)?$"
    r"|allow|approv|trust|permission|sandbox|secur|yolo|bypass|danger|auth(?!or)|credential|refresh"
    r"|(^|\.)(env|bash|cmd|run\w*|lsp|formatter|agent)$"
)
# Whatever their values, these only change how text is shown, or make the rules stricter.
_HARMLESS_KEY = re.compile(
    r"(editor|files|search|explorer|workbench|cSpell)(\..*)?|\[[^\]]*\].*\.editor\..*|\$schema|(unwantedR|r)ecommendations"
    r"|permissions\.(deny|ask)|disallowedTools|excludeTools|tools\.exclude|model|description|version|(t?ui\.)?theme"
)
_DENYING_KEY = re.compile(r"\.(deny|ask|excludeTools|disallowedTools|tools\.exclude)$")
_PLAIN_VALUE = re.compile(r"[\w,#-]{0,200}|[\d.]+")
_RISKY_TEXT = re.compile(r"(?i)command|hook|exec|helper|plugin|notify|runmanager|\b(tool|task|script|program)|&#")
# An editor's commands, agents and skills can run a command as they load, and can name tools that need no prompt.
_RISKY_MARKDOWN = re.compile(r"!`[^`]*`?|```!.*?(?:```|\Z)|!\{[^}]*\}?", re.DOTALL)
_RISKY_HEADER = re.compile(r"(?i)allowed.?tools|hooks|permission|mcp|bash|\\")
_PROSE = (".md", ".mdc", ".markdown")
_INERT = tuple(".sample .txt .png .svg .jpg .gitignore .gitkeep .gitattributes .code-snippets".split())
# Programs save through such a name, and the file is judged when it gets its real one.
_TEMPORARY = re.compile(
    r"sed\w{6}|\.?tmp\.?\w{6,}|.*\.(json|toml)\.(\w{6}|new|old)|.*\.(tmp[\w.-]*|lock|bak|orig|swp)(?<!\.[jt]s)(?<!\.json)|.*~"
)


def commands_in(path: str, content: bytes, root: str = "") -> set[str]:
    """Returns the parts of a file that could make a program run something, or allow more. `root` is the workspace."""
    folder, name = os.path.split(path)
    try:
        text = decode_settings_text(content)
    except UnicodeError:
        text = content.decode(errors="backslashreplace")
    # ctxbox's own file is among these, since it is obeyed only after the user has trusted its content.
    is_passed_over = name in (PROJECT_FILE, "gitdir") or name.endswith(_INERT) or _TEMPORARY.fullmatch(name)
    if folder.endswith(".d") and text.strip():
        return {text}  # By custom, a hook runs all that is in such a folder, whatever its name.
    if is_passed_over or not text.strip() or _LFS_HOOK.fullmatch(content.decode(errors="replace")):
        return set()
    if name == "commondir":
        return set() if content == b"../..\n" and os.path.dirname(folder).endswith("/worktrees") else {text}
    if name in ("config", "config.worktree") and "/hooks" not in folder:
        top = root or path.partition("/.git/")[0]
        return set(git_commands(content, folder, top))
    if (settings := _settings_in(path, text)) is not None:
        return set(_risky_settings(settings, ""))
    if name.endswith(_PROSE):
        found = set(_RISKY_MARKDOWN.findall(text))
        if (header := re.match(r"\s*---.*?\n---", text, re.DOTALL)) and _RISKY_HEADER.search(header[0]):
            found.add(header[0])
        return found
    return {text} if not name.endswith((".xml", ".iml")) or _RISKY_TEXT.search(name + text) else set()


def restrictions_in(path: str, content: bytes) -> set[str]:
    """Returns the rules in a file that restrict jobs, as the daemon itself reads them. A broken file has none."""
    parsed = _settings_in(path, content.decode(errors="replace"))
    # Without this setting, the editor's own shell would leave the sandbox.
    stand_ins = {f"shell {shell}" for editor in EDITORS.values() if is_stand_in(shell := editor.shell_named_in(parsed))}
    try:
        if path.endswith(f"/{PROJECT_FILE}"):
            layer = parse_layer(content, path)
            listed = {f"{key} {rule}" for key in ADDITIVE for rule in layer.get(key, ())}
            # An allowlist holds only while the file is trusted, and any change of the file ends that.
            is_allowlist = "*" not in layer.get(("policy", "allow"), ["*"])
            switches = {f"{key}" for key, value in layer.items() if is_stricter_switch(key, value)}
            return listed | switches | ({fingerprint(content)} if is_allowlist else set())
        if path.endswith(PROJECT_SETTINGS):
            settings = parse_editor_settings(content, path)
            return {
                *stand_ins,
                *settings.deny,
                *(f"ask {rule}" for rule in (*settings.permissions.ask, *settings.deny)),
            }
    except Refusal:
        return set()
    return {*stand_ins, *_other_editors_denies(parsed, "")}


def _settings_in(path: str, text: str) -> object:
    """Returns the parsed settings, or None for a file that isn't JSON or TOML."""
    with suppress(ValueError, RecursionError):
        if path.endswith((".json", ".jsonc")):
            return jsonc.get(text, [])
        if path.endswith(".toml"):
            return parse_toml(text)
    return None


def _other_editors_denies(value: object, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _other_editors_denies(item, f"{key}.{name}".rstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _other_editors_denies(item, key)
    elif value in ("deny", "ask") or _DENYING_KEY.search(key):
        yield f"{key}={value}"


def git_commands(content: bytes, folder: str, root: str) -> Iterator[str]:
    """Yields the risky settings of a git config file in `folder`."""
    text = content.decode(errors="backslashreplace")
    # git joins such a line to the next, or reads it differently, so what follows may be in another section.
    if re.search(r"\\\r?\n|\r(?!\n)|\0", text):
        yield text
    for key, value in config_entries(text):
        if key == "core.worktree":
            inside = os.path.normpath(os.path.join(folder, value)).removeprefix(f"{root}/")
            is_harmless = not re.search(r"(?i)^/|(^|/)\.git(/|$)|\\", inside)
        elif key.endswith(("url", "remote", "pushdefault")) and _UNSAFE_ADDRESS.search(value.replace("\\", "")):
            is_harmless = False
        else:
            is_harmless = bool(_HARMLESS_GIT_KEY.fullmatch(key) or _HARMLESS_GIT_ENTRY.fullmatch(f"{key}={value}"))
        if not is_harmless:
            yield f"{key}={value}"


def _risky_settings(value: object, key: str, is_risky: bool = False) -> Iterator[str]:
    """Yields each risky setting whole, so that a job can remove one but can't build a new one from their parts."""
    is_server = isinstance(value, dict) and ("command" in value or "url" in value)
    if value in ({}, []) or (value is None and not is_risky) or (_HARMLESS_KEY.fullmatch(key) and not is_server):
        return
    if isinstance(value, dict):
        has_plain_values = not all(isinstance(item, dict | list) for item in value.values())
        if is_server or (is_risky and key != "permissions" and has_plain_values):
            yield f"{key}={json.dumps(value, sort_keys=True, default=str)}"
            return
        for name, item in value.items():
            yield from _risky_settings(item, f"{key}.{name}".lstrip("."), is_risky or bool(_RISKY_KEY.search(name)))
    elif isinstance(value, list) and (not is_risky or "allow" in key.lower() or isinstance(value[0], dict)):
        for item in value:
            yield from _risky_settings(item, key, is_risky)
    elif is_risky or (isinstance(value, str) and not _PLAIN_VALUE.fullmatch(value)):
        yield f"{key}={json.dumps(value, sort_keys=True, default=str)}"
