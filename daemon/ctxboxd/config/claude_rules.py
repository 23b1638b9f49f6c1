"""Reads the permission rules in Claude Code's settings files, which count while `policy.inherit` is on."""

import errno
import os
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from ctxbox.system import SYSTEM
from ctxboxd.config.approvals import fingerprint
from ctxboxd.config.schema import decode_settings_text
from ctxboxd.editors.claude_code import MANAGED_DIR, PROJECT_SETTINGS, user_files
from ctxboxd.policy.rules import RuleList
from ctxboxd.support.errors import Refusal, collecting_refusals
from ctxboxd.support.files import Stamp, read_small, stamp


class _Permissions(msgspec.Struct, frozen=True):
    allow: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()


class EditorSettings(msgspec.Struct, frozen=True, rename="camel"):
    """The part of one settings file that holds rules."""

    permissions: _Permissions = _Permissions()
    allowed_tools: tuple[str, ...] = ()
    disallowed_tools: tuple[str, ...] = ()
    allow_managed_permission_rules_only: bool = False

    @property
    def deny(self) -> tuple[str, ...]:
        return self.permissions.deny + self.disallowed_tools

    @property
    def allow(self) -> tuple[str, ...]:
        return self.permissions.allow + self.allowed_tools

    @property
    def allow_fingerprint(self) -> str:
        """A hash of the allow rules alone, because the editor rewrites the rest of the file all the time."""
        return fingerprint(msgspec.json.encode(sorted(self.allow)))


class EditorRules(NamedTuple):
    sources: list[RuleList]
    # Files whose allow rules wait for `ctxbox trust`.
    untrusted: list[str]
    # What is wrong with each file that can't be read.
    problems: list[str]


def read_settings_file(path: str) -> bytes:
    """Returns a file's content, which is empty if it is missing. Raises Refusal if it can't be read."""
    try:
        return read_small(path) or b""
    except OSError as error:
        advice = "Nothing runs until it can be read."
        if error.errno == errno.EPERM and SYSTEM.if_not_permitted:
            advice = SYSTEM.if_not_permitted
        raise Refusal(f"Can't read {path}: {error.strerror}. {advice}") from None


@lru_cache(128)
def parse_editor_settings(content: bytes, file: str) -> EditorSettings:
    try:
        return msgspec.json.decode(decode_settings_text(content).strip() or "{}", type=EditorSettings)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Refusal(f"{file}: {error}. Its rules can't be read, so nothing runs until it is fixed.") from None


def _rule_lists(
    file: str, settings: EditorSettings, anchor: str = "", with_allow: bool = True, extra_root: str = ""
) -> list[RuleList]:
    sources = [
        RuleList(file, "deny", settings.deny, anchor, from_editor=True, extra_root=extra_root),
        RuleList(file, "ask", settings.permissions.ask, anchor, from_editor=True, extra_root=extra_root),
        RuleList(file, "allow", settings.allow if with_allow else (), anchor, from_editor=True),
    ]
    return [source for source in sources if source.texts]


def load_editor_settings(file: str) -> EditorSettings:
    return parse_editor_settings(read_settings_file(file), file)


@lru_cache(16)
def _legacy_allowed(file: str, _version: Stamp, project: str) -> tuple[str, ...]:
    """Reads a project's allow rules from ~/.claude.json, which can be megabytes long. `_version` keys the cache."""
    try:
        state: Any = msgspec.json.decode(read_small(file, 1 << 28) or b"{}")
        allowed = state.get("projects", {}).get(project, {}).get("allowedTools", ())
        return msgspec.convert(allowed, tuple[str, ...])
    except (msgspec.MsgspecError, OSError, AttributeError) as error:
        advice = "Fix it, or set policy.inherit = false."
        raise Refusal(f"{file}: can't read its allowedTools ({error}). {advice}") from None


def _managed_files(folder: str) -> list[str]:
    """Returns the settings files that an administrator may have installed."""
    if not os.path.isdir(folder):
        return []
    drop_ins = f"{folder}/managed-settings.d"
    names = sorted(os.listdir(drop_ins)) if os.path.isdir(drop_ins) else []
    files = [f"{drop_ins}/{name}" for name in names if name.endswith(".json")]
    return [f"{folder}/managed-settings.json", *files]


def project_settings(checkouts: tuple[str, ...], repository: str | None) -> dict[str, str]:
    """Returns the paths of a project's settings files, each with the folder that it belongs to."""
    files = {f"{checkout}/{name}": checkout for checkout in checkouts for name in PROJECT_SETTINGS}
    if repository:
        # The personal settings at the top of a repository hold in all its subfolders.
        files[f"{repository}/{PROJECT_SETTINGS[1]}"] = repository
    return files


def editor_rules(
    env: dict[str, str],
    home: str,
    checkouts: tuple[str, ...],
    trusted: tuple[str, ...],
    with_legacy: bool,
    managed_dir: str = MANAGED_DIR,
    repository: str | None = None,
) -> EditorRules:
    """Returns the rules of the managed, the user's and the project's settings files.

    A project's allow rules count only if their fingerprint is in `trusted`. `with_legacy` adds the allow rules that
    older versions of the editor kept in ~/.claude.json.
    """
    found = EditorRules([], [], [])

    def load(file: str) -> EditorSettings:
        with collecting_refusals(found.problems):
            return load_editor_settings(file)
        return EditorSettings()

    managed_only = False
    for file in _managed_files(managed_dir):
        settings = load(file)
        managed_only |= settings.allow_managed_permission_rules_only
        found.sources.extend(_rule_lists(file, settings))
    if managed_only:
        return found
    user_file, state_file = user_files(env, home)
    found.sources.extend(_rule_lists(user_file, load(user_file), anchor=os.path.dirname(user_file)))
    for file, folder in project_settings(checkouts, repository).items():
        if file != user_file:
            settings = load(file)
            is_trusted = not settings.allow or settings.allow_fingerprint in trusted
            extra_root = "" if folder in checkouts else folder
            found.sources.extend(_rule_lists(file, settings, with_allow=is_trusted, extra_root=extra_root))
            if not is_trusted:
                found.untrusted.append(file)
    if with_legacy:
        with collecting_refusals(found.problems):
            allowed = tuple(rule for each in checkouts for rule in _legacy_allowed(state_file, stamp(state_file), each))
            found.sources.append(RuleList(state_file, "allow", allowed, from_editor=True))
    return found
