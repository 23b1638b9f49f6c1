"""Loads the settings and rules in force for a workspace, from the user's, the project's and the editor's files."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ctxbox.paths import Paths
from ctxboxd.config.approvals import EVERYWHERE, Approval, fingerprint, read_approvals
from ctxboxd.config.claude_rules import editor_rules, read_settings_file
from ctxboxd.config.inherited_rules import rule_list
from ctxboxd.config.schema import Layer, Settings, combine, parse_layer, salvage_restrictions
from ctxboxd.git.repository import find_checkout
from ctxboxd.grants.allowance import LOOPBACK, SETTING_OF, Allowance
from ctxboxd.grants.presets import ALL, PRESETS
from ctxboxd.policy.decide import Policy
from ctxboxd.policy.rules import RuleList
from ctxboxd.project import Caller, Workspace
from ctxboxd.support.errors import Refusal, collecting_refusals
from ctxboxd.support.files import ignores_case, real_path

PROJECT_FILE = ".ctxbox.toml"


class Config(Struct, frozen=True):
    """The settings, rules and grants that are in force for one call."""

    settings: Settings
    policy: Policy
    grants: tuple[str, ...] = ()
    # The project's settings that are not in force, because it isn't trusted or only the user may set them.
    ignored: tuple[str, ...] = ()
    # What `ctxbox grant --host` has added to each grant.
    added_hosts: dict[str, tuple[str, ...]] = {}
    # What is wrong with the files or the rules. Nothing may run while there is any.
    problems: tuple[str, ...] = ()
    # The entries of `settings.sandbox` that come from the user's yes, and not from a file.
    allowed: tuple[Allowance, ...] = ()
    # As in `Approval`.
    git_settings: dict[str, dict[str, str]] = {}
    allows_loopback: bool = False

    def allowing(self, allowances: Iterable[Allowance]) -> "Config":
        """Returns the config with these added to the lists in its settings."""
        sandbox, added = self.settings.sandbox, []
        for allowance in allowances:
            if allowance.value not in (present := getattr(sandbox, setting := SETTING_OF[allowance.kind])):
                sandbox = replace(sandbox, **{setting: (*present, allowance.value)})
                added.append(allowance)
        if not added:
            return self
        return replace(self, settings=replace(self.settings, sandbox=sandbox), allowed=(*self.allowed, *added))

    @property
    def trust_notes(self) -> list[str]:
        if not self.ignored:
            return []
        return [f"not in force: {', '.join(self.ignored)}; the project's own settings count after `ctxbox trust`"]


def _hiding_rule(path: str) -> str:
    """Returns the deny rule for a path in `sandbox.hide`, which means what it would mean to a shell."""
    if path.startswith("/"):
        return f"Read(/{path})"
    return f"Read({path})" if path.startswith(("~", "./")) else f"Read(./{path})"


class _ConfigFile(NamedTuple):
    path: str
    # Empty if the file is missing or broken. A broken file's layer has only its restrictions.
    content: bytes
    layer: Layer

    def deny_lists(self) -> list[RuleList]:
        denied = tuple(self.layer.get(("policy", "deny"), ()))
        hidden = tuple(map(_hiding_rule, self.layer.get(("sandbox", "hide"), ())))
        return [RuleList(self.path, "deny", denied), RuleList(f"{self.path} (sandbox.hide)", "deny", hidden)]


class ConfigStore:
    """Reads the settings files on every call and parses only new content, so a change holds at once."""

    def __init__(self, paths: Paths) -> None:
        self.user_file = paths.config_file
        self.config_dir = paths.config_dir
        self._parse = lru_cache(128)(parse_layer)
        self._combine = lru_cache(128)(self._combine_uncached)
        self._policy = lru_cache(128)(Policy)

    def for_user(self) -> Settings:
        """Returns the user's settings, without any project's."""
        settings, _ = self._combine(read_settings_file(self.user_file), b"", "", False)
        return settings

    def for_workspace(self, workspace: Workspace, caller: Caller, origin: str) -> Config:
        """Returns the config in force, or raises Refusal if a file or a rule is broken.

        `origin` is the checkout in which the editor was started. Its denies still hold in another worktree.
        """
        config = self.load_despite_problems(workspace, caller, origin)
        if config.problems:
            raise Refusal(config.problems[0])
        return config

    def load_despite_problems(self, workspace: Workspace, caller: Caller, origin: str) -> Config:
        """Returns the config in force, with what is broken listed in its `problems`.

        A broken file takes nothing away from the others, so that hooks go on refusing what those deny.
        """
        problems: list[str] = []
        approvals: dict[str, Approval] = {}
        with collecting_refusals(problems):
            approvals = read_approvals(self.config_dir)
        everywhere = approvals.get(EVERYWHERE, Approval())
        approval = approvals.get(workspace.project, Approval())

        # Settings come from the user's file and the current checkout's. Denies come from the other checkouts' too.
        checkouts = tuple(dict.fromkeys((workspace.root, origin, workspace.project)))
        user = self._load(self.user_file, problems)
        project, *others = [self._load(f"{checkout}/{PROJECT_FILE}", problems) for checkout in checkouts]
        trusted = bool(project.content) and fingerprint(project.content) in approval.trusted
        settings, ignored = self._combine(user.content, project.content, project.path, False)
        if trusted:
            with collecting_refusals(problems):
                settings, ignored = self._combine(user.content, project.content, project.path, True)
        sources = [source for file in (user, project, *others) for source in file.deny_lists()]
        may_allow = (project, user) if trusted else (user,)
        setters = (file.path for file in may_allow if ("policy", "allow") in file.layer)
        sources.append(RuleList(next(setters, "the default policy.allow"), "allow", settings.policy.allow))

        home = real_path(caller.home)
        if settings.policy.inherit:
            is_allowlist = "*" not in settings.policy.allow
            editor = editor_rules(
                caller.env, home, checkouts, approval.trusted, is_allowlist, repository=workspace.repository
            )
            top = find_checkout(workspace.root) if workspace.git else None
            sources += [*editor.sources, *(rule_list(each, top or "") for each in caller.restrictions)]
            problems += filter(None, [caller.refusal])
            problems += editor.problems
            if is_allowlist:
                ignored += tuple(f"the allow rules of {name}" for name in editor.untrusted)

        grants = tuple(dict.fromkeys((*settings.grants, *everywhere.grants, *approval.grants)))
        problems += (
            f"The grant {name!r} is not defined. Define [grant.{name}] in {self.user_file}, or remove it "
            f"from `grants` or with `ctxbox grant --revoke`. The presets are {', '.join(PRESETS)} and all."
            for name in grants
            if name != ALL and name not in settings.known_grants
        )
        added = {name: (*everywhere.hosts.get(name, ()), *approval.hosts.get(name, ())) for name in grants}
        policy = self._policy(tuple(sources), checkouts, home, ignores_case(workspace.root))
        problems += (f"{problem} Nothing runs until it is fixed." for problem in policy.problems)
        config = Config(settings, policy, grants, ignored, added, tuple(problems), git_settings=approval.git_settings)
        allowed = (*everywhere.allowed, *approval.allowed)
        config = replace(config, allows_loopback=LOOPBACK in allowed)
        return config.allowing(each for each in allowed if each != LOOPBACK)

    def _load(self, path: str, problems: list[str]) -> _ConfigFile:
        """Reads one config file. If it is broken, the reason is added to `problems`."""
        content = b""
        with collecting_refusals(problems):
            content = read_settings_file(path)
            return _ConfigFile(path, content, self._parse(content, path))
        return _ConfigFile(path, b"", salvage_restrictions(content))

    def _combine_uncached(
        self, user: bytes, project: bytes, file: str, trusted: bool
    ) -> tuple[Settings, tuple[str, ...]]:
        return combine(self._parse(user, self.user_file), self._parse(project, file), trusted)
