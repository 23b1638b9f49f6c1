"""Every config key, with its type and default, and how a project's file is merged into the user's.

docs/configuration.md says what each key does.
"""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct, defstruct

from ctxboxd.grants.grant import Grant
from ctxboxd.grants.presets import PRESETS
from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.network.addresses import HOST_PATTERN
from ctxboxd.sandbox.backends.all_backends import BACKENDS
from ctxboxd.sandbox.backends.unconfined import Unconfined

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
    write: tuple[Text, ...] = ()
    hide: tuple[Text, ...] = ()
    hide_home: bool = False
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


class SearchSettings(Section, frozen=True):
    model: Text | None = None


class CustomGrant(Section, frozen=True):
    """A `[grant.NAME]` section."""

    env: tuple[Text, ...] = ()
    files: tuple[Annotated[str, Meta(pattern=r"^(~/|/|\$\w)[^\x00]*$")], ...] = ()
    hosts: tuple[Host, ...] = ()


class Limits(Section, frozen=True):
    request_bytes: Annotated[int, Meta(ge=1024)] = 16 * MIB
    json_depth: Annotated[int, Meta(ge=8, le=500)] = 100
    script_bytes: Positive = MIB
    running_jobs: Positive = 32
    queued_jobs: Count = 256
    job_memory_bytes: Positive = 4096 * MIB
    job_processes: Positive = 1024
    standbys: Annotated[int, Meta(ge=0, le=64)] = 4
    batch_commands: Positive = 100
    background_lifetime: Positive = 3_600_000
    sessions: Annotated[int, Meta(ge=1, le=256)] = 8
    session_idle: Positive = 1_800_000
    image_bytes: Positive = 3_750_000
    output_bytes: Annotated[int, Meta(ge=4096)] = 256 * MIB
    indexed_file_bytes: Positive = 100 * MIB
    fetched_body_bytes: Positive = 20 * MIB
    redirects: Count = 10
    run_days: Positive = 14
    run_bytes: Positive = 2048 * MIB
    cache_days: Positive = 60
    cache_bytes: Positive = 20_480 * MIB
    undo_bytes: Count = 512 * MIB


class Settings(LanguageSections, frozen=True):
    """A whole config file, or several merged."""

    default_timeout: Positive = 60_000
    max_timeout: Positive = 300_000
    max_output_size: Annotated[int, Meta(ge=1)] = 131_072
    reply_budget: Annotated[int, Meta(ge=MIN_BUDGET)] = 8192
    working_directory: Text = "workspace:/"
    sandbox: SandboxSettings = SandboxSettings()
    policy: PolicySettings = PolicySettings()
    hooks: HookSettings = HookSettings()
    search: SearchSettings = SearchSettings()
    grants: tuple[Text, ...] = ()
    grant: dict[str, CustomGrant] = {}
    limits: Limits = Limits()

    @property
    def known_grants(self) -> dict[str, Grant]:
        """The preset grants and the custom ones. A custom grant replaces a preset of the same name."""
        custom = {name: Grant(name, each.env, each.files, each.hosts) for name, each in self.grant.items()}
        return PRESETS | custom

    def budget(self, asked: int | None = None) -> int:
        """Returns a reply's budget in bytes: what the caller asked for or the default, within the limits."""
        return min(max(asked or self.reply_budget, MIN_BUDGET), self.max_output_size)

    def language(self, name: str) -> LanguageSettings:
        settings: LanguageSettings = getattr(self, name)
        return settings
