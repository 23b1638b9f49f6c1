"""The settings in force for a workspace, reloaded whenever one of their files changes."""

import hashlib
import json
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct

from ctxbox.paths import Paths
from ctxboxd.config.layers import Layer, combine, parse_layer
from ctxboxd.config.schema import Settings
from ctxboxd.errors import Refusal
from ctxboxd.files import read_small
from ctxboxd.project.workspace import Workspace

PROJECT_FILE = ".ctxbox.toml"


class Config(Struct, frozen=True):
    settings: Settings
    # Keys of the project's file that don't count, because it isn't trusted or they aren't its to set.
    ignored: tuple[str, ...] = ()

    @property
    def ignored_note(self) -> str:
        keys = ", ".join(self.ignored)
        return f"{PROJECT_FILE} sets {keys}, which counts only in config.toml or after `ctxbox trust`"


def read_settings_file(path: str) -> bytes:
    try:
        return read_small(path) or b""
    except OSError as error:
        raise Refusal(f"Can't read {path}: {error.strerror}. Nothing runs until it can be read.") from None


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class ConfigStore:
    """Every call reads the files and parses only new content, so a change holds from the next call."""

    def __init__(self, paths: Paths) -> None:
        self.user_file = paths.config_file
        self.trust_file = f"{paths.data}/trusted.json"
        self._parse: Callable[[bytes, str], Layer] = lru_cache(128)(parse_layer)
        self._combine = lru_cache(128)(self._combine_uncached)

    def for_user(self) -> Settings:
        return self._combine(read_settings_file(self.user_file), b"", "", False).settings

    def for_workspace(self, workspace: Workspace) -> Config:
        file = f"{workspace.root}/{PROJECT_FILE}"
        content = read_settings_file(file)
        trusted = bool(content) and fingerprint(content) in self.trusted(workspace)
        return self._combine(read_settings_file(self.user_file), content, file, trusted)

    def trusted(self, workspace: Workspace) -> list[str]:
        """The fingerprints of the content that the user has approved for this project."""
        try:
            return list(json.loads(read_settings_file(self.trust_file) or b"{}").get(workspace.project, []))
        except (ValueError, AttributeError, TypeError):
            raise Refusal(f"{self.trust_file} is damaged. Remove it, and run `ctxbox trust` again.") from None

    def _combine_uncached(self, user: bytes, project: bytes, file: str, trusted: bool) -> Config:
        return Config(*combine(self._parse(user, self.user_file), self._parse(project, file), trusted))
