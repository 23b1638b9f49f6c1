"""Every config key, with its type and default, and how a project's file is merged into the user's.

docs/configuration.md says what each key does.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, defstruct

from ctxboxd.grants.grant import Grant
from ctxboxd.grants.presets import PRESETS
from ctxboxd.grants.ssh import parse_destination
from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.network.addresses import HOST_PATTERN
from ctxboxd.sandbox.backends.all_backends import BACKENDS
from ctxboxd.sandbox.backends.unconfined import Unconfined
from ctxboxd.support.decoding import parse_toml
from ctxboxd.support.errors import Refusal

Positive = Annotated[int, Meta(ge=1, le=2**53)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Text = Annotated[str, Meta(pattern=r"^[^\x00]+$")]
Host = Annotated[str, Meta(pattern=HOST_PATTERN)]
Port = Annotated[int, Meta(ge=1024, le=65535)]
MIB = 1 << 20
MIN_BUDGET = 256


class Section(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    """A table of a config file. Its keys are in camelCase, and an unknown one is an error."""


class LanguageSettings(Section, frozen=True):
    enabled: bool = True
    interpreter: Text | None = None


if TYPE_CHECKING:
    BackendName = str
    LanguageSections = Section
else:
    # These types are built from the lists of backends and languages, which a type checker can't follow.
    BackendName = Literal["auto", *BACKENDS]
    _SECTIONS = [(language.name, LanguageSettings, LanguageSettings()) for language in LANGUAGES]
    LanguageSections = defstruct("LanguageSections", _SECTIONS, bases=(Section,))


class SandboxSettings(Section, frozen=True):
    mode: Literal["auto", "none"] = "auto"
    backend: BackendName = "auto"
    network: Literal["deny", "allow"] = "deny"
    env: tuple[Text, ...] = ()
    read: tuple[Text, ...] = ()
    write: tuple[Text, ...] = ()
    sockets: tuple[Text, ...] = ()
    devices: tuple[Literal["gpu"], ...] = ()
    outside: tuple[Text, ...] = ()
    hide: tuple[Text, ...] = ()
    hide_home: bool = True
    overlay_home: bool = True
    allow_hosts: tuple[Host, ...] = ()
    publish_ports: tuple[Port, ...] = ()
    # "record" intercepts a job's writes where it can, and "compare" never does. "off" drops only reports and undo.
    changes: Literal["record", "compare", "off"] = "record"

    @property
    def wanted_backend(self) -> str:
        return Unconfined.name if self.mode == "none" else self.backend


class PolicySettings(Section, frozen=True):
    allow: tuple[str, ...] = ("*",)
    deny: tuple[str, ...] = ()
    inherit: bool = True


class HookSettings(Section, frozen=True):
    routing: Literal["advise", "enforce", "off"] = "advise"
    history: bool = True


class SearchSettings(Section, frozen=True):
    model: Text | None = None


class _Absent(tuple[str, ...]):
    """An empty list that can be told from one that the user wrote."""


_ABSENT = _Absent()


class CustomGrant(Section, frozen=True):
    """A `[grant.NAME]` section."""

    env: tuple[Text, ...] = _ABSENT
    files: tuple[Annotated[str, Meta(pattern=r"^(~/|/|\$\w)[^\x00]*$")], ...] = _ABSENT
    # `Settings` checks these, because what a host may look like depends on the grant.
    hosts: tuple[str, ...] = ()
    tokens: tuple[Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")], ...] = ()

    def as_grant(self, name: str) -> Grant:
        """A section with `env` or `files` replaces the preset of its name. Any other adds to it."""
        if (preset := PRESETS.get(name)) and self.env is _ABSENT and self.files is _ABSENT:
            return preset._replace(hosts=(*preset.hosts, *self.hosts), tokens=(*preset.tokens, *self.tokens))
        return Grant(name, self.env, self.files, self.hosts, tokens=self.tokens)


class Limits(Section, frozen=True):
    request_bytes: Annotated[int, Meta(ge=1024)] = 16 * MIB
    json_depth: Annotated[int, Meta(ge=8, le=500)] = 100
    script_bytes: Positive = MIB
    running_jobs: Positive = 32
    queued_jobs: Count = 256
    job_memory_bytes: Positive = 4096 * MIB
    job_processes: Positive = 1024
    standbys: Annotated[int, Meta(ge=0, le=64)] = 16
    batch_commands: Positive = 100
    background_lifetime: Positive = 3_600_000
    sessions: Annotated[int, Meta(ge=1, le=256)] = 32
    session_idle: Positive = 1_800_000
    question_timeout: Positive = 50_000
    image_bytes: Positive = 3_750_000
    output_bytes: Annotated[int, Meta(ge=4096)] = 256 * MIB
    indexed_file_bytes: Positive = 100 * MIB
    fetched_body_bytes: Positive = 20 * MIB
    redirects: Count = 10
    run_days: Positive = 14
    run_bytes: Positive = 2048 * MIB
    cache_days: Positive = 60
    cache_bytes: Positive = 20_480 * MIB
    tmp_bytes: Count = 1024 * MIB
    undo_bytes: Count = 512 * MIB


class Settings(LanguageSections, frozen=True):
    """A whole config file, or several merged."""

    default_timeout: Positive = 60_000
    max_timeout: Positive = 300_000
    max_output_size: Annotated[int, Meta(ge=1)] = 131_072
    reply_budget: Annotated[int, Meta(ge=MIN_BUDGET)] = 8192
    list_all_tools: bool = False
    working_directory: Text = "workspace:/"
    sandbox: SandboxSettings = SandboxSettings()
    policy: PolicySettings = PolicySettings()
    hooks: HookSettings = HookSettings()
    search: SearchSettings = SearchSettings()
    grants: tuple[Text, ...] = ()
    grant: dict[str, CustomGrant] = {}
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        for name, section in self.grant.items():
            is_relayed = section.as_grant(name).is_relayed
            if is_relayed and section.tokens:
                raise ValueError(f"grant.{name} takes no `tokens`; put them in a grant of your own")
            for host in section.hosts:
                if not (parse_destination(host) if is_relayed else re.search(HOST_PATTERN, host)):
                    form = "[USER@]HOST[:PORT]" if is_relayed else "HOST[:PORT]"
                    raise ValueError(f"{host!r} in `grant.{name}.hosts` is not a host; write {form}")

    @property
    def known_grants(self) -> dict[str, Grant]:
        """The preset grants and the custom ones."""
        return PRESETS | {name: section.as_grant(name) for name, section in self.grant.items()}

    def budget(self, asked: int | None = None) -> int:
        """Returns a reply's budget in bytes: what the caller asked for or the default, within the limits."""
        return min(max(asked or self.reply_budget, MIN_BUDGET), self.max_output_size)

    def language(self, name: str) -> LanguageSettings:
        settings: LanguageSettings = getattr(self, name)
        return settings


# The values that one file sets, by their dotted key, such as ("sandbox", "network").
Layer = dict[tuple[str, ...], Any]

# An entry in these lists can only restrict, so every file adds to them, trusted or not.
ADDITIVE = {("policy", "deny"), ("sandbox", "hide")}
# An untrusted project may lower these.
_LOWERABLE = {"defaultTimeout", "maxTimeout", "maxOutputSize", "replyBudget", "limits"}
# These govern the whole daemon or delete stored work, so no project has a say in them.
USER_ONLY = {
    ("limits", name)
    for name in """requestBytes jsonDepth runningJobs queuedJobs standbys sessions runDays runBytes cacheDays cacheBytes
    undoBytes tmpBytes""".split()
}


def decode_settings_text(content: bytes) -> str:
    """Decodes UTF-8, or what Windows editors and shells write with a byte-order mark."""
    return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


class BadConfigFile(Refusal):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Nothing runs until the file is fixed.")
        self.problem = problem


def parse_layer(content: bytes, file: str) -> Layer:
    """Parses and validates a config file. Raises BadConfigFile, with the name `file`, if it is wrong."""
    try:
        table = parse_toml(decode_settings_text(content))
        msgspec.convert(table, Settings)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        detail = str(error).replace("Object contains unknown field", "unknown key").replace("$.", "")
        raise BadConfigFile(f"{file}: {detail}.") from None
    return dict(leaves(table))


def salvage_restrictions(content: bytes) -> Layer:
    """Returns the denies and hidden paths of a file that is valid TOML, though some other key in it is wrong."""
    try:
        found = leaves(parse_toml(decode_settings_text(content)))
        return {key: msgspec.convert(value, list[str]) for key, value in found if key in ADDITIVE}
    except (ValueError, msgspec.ValidationError, RecursionError):
        return {}


def leaves(table: dict[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each value of a nested table, with the names that lead to it."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def to_settings(layer: Layer) -> Settings:
    table: dict[str, Any] = {}
    for (*sections, name), value in layer.items():
        target = table
        for section in sections:
            target = target.setdefault(section, {})
        target[name] = value
    return msgspec.convert(table, Settings)


def combine(user: Layer, project: Layer, trusted: bool) -> tuple[Settings, tuple[str, ...]]:
    """Returns the settings in force, and the project's keys that were ignored."""
    current = dict(leaves(msgspec.to_builtins(to_settings(user))))
    merged, ignored = dict(user), []
    for key, value in project.items():
        if key in ADDITIVE:
            merged[key] = [*user.get(key, ()), *value]
        elif key not in USER_ONLY and (trusted or _tightens(key, value, current.get(key))):
            merged[key] = value
        elif (tuple(value) if isinstance(value, list) else value) != current.get(key):
            ignored.append(".".join(key))
    try:
        return to_settings(merged), tuple(ignored)
    except msgspec.ValidationError as error:  # Each file may be right alone, while one replaces a grant of the other.
        raise BadConfigFile(f"The user's and the project's settings don't fit together: {error}.") from None


def _tightens(key: tuple[str, ...], value: Any, current: Any) -> bool:
    return value <= current if key[0] in _LOWERABLE else is_stricter_switch(key, value)


def is_stricter_switch(key: tuple[str, ...], value: Any) -> bool:
    """Returns whether a setting disables a language or hides HOME."""
    return (key[1:] == ("enabled",) and value is False) or (key == ("sandbox", "hideHome") and value is True)
