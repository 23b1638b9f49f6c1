"""The settings and rules in force for a workspace, reloaded whenever one of their files changes."""

from functools import lru_cache

from msgspec import Struct

from ctxbox.paths import Paths
from ctxboxd.config.approvals import EVERYWHERE, Approval, fingerprint, read_approvals
from ctxboxd.config.inherited import editor_rules, read_settings_file
from ctxboxd.config.layers import Layer, combine, parse_layer, restrictions_despite_faults
from ctxboxd.config.schema import Settings
from ctxboxd.grants.presets import ALL, PRESETS
from ctxboxd.policy.decide import Policy
from ctxboxd.policy.rules import RuleList
from ctxboxd.project.caller import Caller
from ctxboxd.project.workspace import Workspace
from ctxboxd.support.errors import Refusal, collecting_refusals
from ctxboxd.support.files import ignores_case
from ctxboxd.support.real_paths import real_path

PROJECT_FILE = ".ctxbox.toml"


class Config(Struct, frozen=True):
    """The settings, rules and grants that are in force for one call."""

    settings: Settings
    policy: Policy
    grants: tuple[str, ...] = ()
    # What the project asks for and doesn't get, because it isn't trusted or that isn't its to set.
    ignored: tuple[str, ...] = ()
    # What `ctxbox grant --host` has added to each grant.
    added_hosts: dict[str, tuple[str, ...]] = {}
    # What is wrong with the files or the rules. Nothing may run while there is any.
    problems: tuple[str, ...] = ()

    @property
    def trust_notes(self) -> list[str]:
        if not self.ignored:
            return []
        return [
            f"not in force: {', '.join(self.ignored)}; the project's own settings count after `ctxbox trust`"
        ]


def _hiding_rule(path: str) -> str:
    """In `sandbox.hide`, a path means what it means to a shell, not what it means in a rule."""
    if path.startswith("/"):
        return f"Read(/{path})"
    return f"Read({path})" if path.startswith(("~", "./")) else f"Read(./{path})"


def _restrictions(file: str, layer: Layer) -> list[RuleList]:
    hidden = tuple(map(_hiding_rule, layer.get(("sandbox", "hide"), ())))
    denied = tuple(layer.get(("policy", "deny"), ()))
    return [RuleList(file, "deny", denied), RuleList(f"{file} (sandbox.hide)", "deny", hidden)]


class ConfigStore:
    """Reads the settings files on every call and parses only new content, so a change holds at once."""

    def __init__(self, paths: Paths) -> None:
        self.user_file = paths.config_file
        self.config_dir = paths.config_dir
        self._parse = lru_cache(128)(parse_layer)
        self._combine = lru_cache(128)(self._combine_uncached)
        self._policy = lru_cache(128)(Policy)

    def for_user(self) -> Settings:
        return self._combine(read_settings_file(self.user_file), b"", "", False)[0]

    def for_workspace(self, workspace: Workspace, caller: Caller, origin: str) -> Config:
        """`origin` is where the editor was started: moving to a worktree must not shed its denies."""
        config = self.despite_problems(workspace, caller, origin)
        if config.problems:
            raise Refusal(config.problems[0])
        return config

    def despite_problems(self, workspace: Workspace, caller: Caller, origin: str) -> Config:
        """One broken file takes nothing away from the others, so that hooks go on refusing what those deny."""
        problems: list[str] = []
        approvals: dict[str, Approval] = {}
        with collecting_refusals(problems):
            approvals = read_approvals(self.config_dir)
        everywhere, approval = (approvals.get(place, Approval()) for place in (EVERYWHERE, workspace.project))
        checkouts = tuple(dict.fromkeys((workspace.root, origin, workspace.project)))
        project_files = [f"{checkout}/{PROJECT_FILE}" for checkout in checkouts]
        files = {file: self._load(file, problems) for file in (self.user_file, *project_files)}
        own_file, own = project_files[0], files[project_files[0]][0]
        trusted = bool(own) and fingerprint(own) in approval.trusted
        settings, ignored = self._combine(files[self.user_file][0], own, own_file, trusted)
        sources = [source for file, (_, layer) in files.items() for source in _restrictions(file, layer)]
        may_allow = (own_file, self.user_file) if trusted else (self.user_file,)
        setters = (file for file in may_allow if ("policy", "allow") in files[file][1])
        sources.append(RuleList(next(setters, "the default policy.allow"), "allow", settings.policy.allow))
        home = real_path(caller.home)
        if settings.policy.inherit:
            is_allowlist = "*" not in settings.policy.allow
            editor = editor_rules(
                caller.env, home, checkouts, approval.trusted, is_allowlist, repository=workspace.repository
            )
            sources += editor.sources
            problems += editor.problems
            ignored += tuple(f"the allow rules of {name}" for name in editor.untrusted if is_allowlist)

        grants = tuple(dict.fromkeys((*settings.grants, *everywhere.grants, *approval.grants)))
        problems += (
            f"The grant {name!r} is not defined. Define [grant.{name}] in {self.user_file}, or remove it "
            f"from `grants` or with `ctxbox grant --revoke`. The presets are {', '.join(PRESETS)} and all."
            for name in grants
            if name != ALL and name not in settings.known_grants
        )
        added = {name: (*everywhere.hosts.get(name, ()), *approval.hosts.get(name, ())) for name in grants}
        policy = self._policy(tuple(sources), checkouts, home, ignores_case(workspace.root))
        return Config(settings, policy, grants, ignored, added, (*problems, *policy.problems))

    def _load(self, file: str, problems: list[str]) -> tuple[bytes, Layer]:
        """A broken file counts as empty, but for its denies."""
        content = b""
        with collecting_refusals(problems):
            content = read_settings_file(file)
            return content, self._parse(content, file)
        return b"", restrictions_despite_faults(content)

    def _combine_uncached(
        self, user: bytes, project: bytes, file: str, trusted: bool
    ) -> tuple[Settings, tuple[str, ...]]:
        return combine(self._parse(user, self.user_file), self._parse(project, file), trusted)
