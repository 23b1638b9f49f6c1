"""Reads git's config files. ctxbox never asks git itself, because a repository's config can run programs."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from ctxboxd.git.patterns import glob_matches
from ctxboxd.support.files import Stamp, expand_home, read_text_or_empty, real_path, stamp

_SECTION = re.compile(r'\s*\[\s*([\w.-]+)(?:\s+"((?:[^"\\]|\\.)*)")?\s*\]')
_VALUE = re.compile(r'(?:"(?:[^"\\]|\\.)*"|\\.|[^"#;\\])*')
# A line that a backslash continues. A backslash in a comment continues nothing.
_CONTINUED = re.compile(r'(?:"(?:[^"\\]|\\.)*+"|\\.|[^"#;\\])*+(?:"(?:[^"\\]|\\.)*+)?\\')
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b"}
_CONDITIONAL_INCLUDE = re.compile(r"includeif\.(gitdir|gitdir/i|onbranch|hasconfig:remote\.\*\.url):(.*)\.path")
_ANY_INCLUDE = re.compile(r"include(if\..*)?\.path", re.DOTALL)
# Where the system's git, Homebrew's and MacPorts' keep their settings.
_SYSTEM_FILES = tuple(f"{prefix}/etc/gitconfig" for prefix in ("", "/usr/local", "/opt/homebrew", "/opt/local"))
# These bound the work for files that include each other, and for a line that is continued without end.
_MAX_INCLUDES = 100
_MAX_LINE_LENGTH = 4096


def _raw_entries(lines: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yields each name, and its value with quotes and escapes as written. The value is None without a `=`."""
    section = ""
    for line in lines:
        while header := _SECTION.match(line):
            section = ".".join(filter(None, (header[1].lower(), header[2])))
            line = line[header.end() :]
        if (line := line.strip()) and line[0] not in "#;":
            name, equals, rest = line.partition("=")
            value = match[0] if (match := _VALUE.match(rest)) else rest
            yield f"{section}.{name.strip().lower()}", value.strip() if equals else None


def config_entries(text: str) -> list[tuple[str, str]]:
    """Returns (name, value) for each line of one file. A line that isn't understood keeps its text as name."""
    lines = text.removeprefix("\ufeff").split("\n")
    return [(name, (value or "").replace('"', "")) for name, value in _raw_entries(lines)]


def settings_in(text: str) -> Iterator[tuple[str, str]]:
    """Yields each name and value as git reads them, with continued lines joined and escapes undone."""
    lines = [""]
    for line in re.split("\r?\n", text.removeprefix("\ufeff").replace("\0", "")):
        if lines[-1].endswith("\\") and len(lines[-1]) < _MAX_LINE_LENGTH and _CONTINUED.fullmatch(lines[-1]):
            lines[-1] = lines[-1][:-1] + line
        else:
            lines.append(line)
    for name, value in _raw_entries(lines):
        if value is None:
            yield name, "true"
        else:
            yield name, re.sub(r'\\(.)|"', lambda match: _ESCAPES.get(match[1], match[1] or ""), value)


def _is_true(value: str) -> bool:
    return value.lower() not in ("", "0", "false", "no", "off")


def config_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the part of an environment that `GitConfig` depends on."""
    return {name: value for name, value in env.items() if name.startswith(("GIT_CONFIG_", "XDG_CONFIG_HOME"))}


def _variable_settings(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    count = env.get("GIT_CONFIG_COUNT", "")
    for number in range(min(int(count[:9]), len(env)) if count.isdecimal() else 0):
        yield env.get(f"GIT_CONFIG_KEY_{number}", "").lower(), env.get(f"GIT_CONFIG_VALUE_{number}", "")


def expand_path(value: str, home: str) -> str:
    """Returns the path that a setting's value stands for. It may still be relative."""
    return os.path.expanduser(expand_home(value.removeprefix(":(optional)"), home))


class PossibleSettings(NamedTuple):
    """All that some config files could set, on any branch and in any folder: no include's condition is tested."""

    # The files and all that they include, whether they exist or not.
    files: list[str]
    # Each name and value, overridden ones too. A name is in lower case, but for its subsection.
    entries: list[tuple[str, str]]


@lru_cache(256)
def _settings_of(file: str, version: Stamp) -> tuple[tuple[str, str], ...]:
    return tuple(settings_in(read_text_or_empty(file)))


def possible_settings(files: Iterable[str], home: str) -> PossibleSettings:
    """Reads the files and their includes. A file that hasn't changed costs one `stat`. Call this from a thread."""
    found = PossibleSettings(list(dict.fromkeys(files)), [])
    read: set[tuple[Stamp, str]] = set()
    for file in found.files:
        # Files that include each other can do so under ever longer names.
        if not (version := stamp(file)) or (key := (version, real_path(os.path.dirname(file)))) in read:
            continue
        read.add(key)
        for name, value in _settings_of(file, version):
            found.entries.append((name, value))
            if value and _ANY_INCLUDE.fullmatch(name):
                included = os.path.join(os.path.dirname(file), expand_path(value, home))
                if included not in found.files:
                    found.files.append(included)
    return found


def _user_files(home: str, env: Mapping[str, str]) -> list[str]:
    """The usual files count even if a variable replaces them, since the user's other terminals may not set it."""
    folders = (f"{home}/.config", env.get("XDG_CONFIG_HOME", ""))
    files = [*(f"{folder}/git/config" for folder in folders if folder), f"{home}/.gitconfig"]
    return [file for file in (*files, env.get("GIT_CONFIG_GLOBAL", "")) if file.startswith("/") and file != os.devnull]


def user_config_files(home: str, env: Mapping[str, str]) -> list[str]:
    """Returns the user's global config files and all that they may include, present or not, as git spells them."""
    return possible_settings(_user_files(home, env), home).files


def shared_settings(home: str, env: Mapping[str, str]) -> PossibleSettings:
    """Returns what may hold in every repository: the system's settings, the user's and the environment's."""
    variables = [*_variable_settings(env)]
    named = [expand_path(value, home) for name, value in variables if _ANY_INCLUDE.fullmatch(name)]
    files = [*_SYSTEM_FILES, env.get("GIT_CONFIG_SYSTEM", ""), *_user_files(home, env), *named]
    found = possible_settings((file for file in files if file.startswith("/")), home)
    found.entries.extend(variables)
    return found


class Setting(NamedTuple):
    name: str
    value: str
    # The file that has it, after those that include that one. There is none for a variable's setting.
    files: tuple[str, ...] = ()


class GitConfig:
    """The settings that git would use in one checkout, from every file and include. Call this from a thread."""

    def __init__(self, git_dir: str, common_dir: str, home: str, env: Mapping[str, str]) -> None:
        self._git_dir = git_dir
        self._common_dir = common_dir
        self._home = home
        self._env = env
        self.user_folder = f"{env.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git"
        # Each file that was looked for, with its stamp from just before it was read.
        self.stamps: dict[str, Stamp] = {}
        # Every setting in the order in which git reads them, overridden ones too.
        self.settings: list[Setting] = []
        self._values: dict[str, str] = {}
        self._remote_urls: set[str] = set()
        self._includes_left = _MAX_INCLUDES
        self._read_all()
        # An include can depend on a remote that a later file defines.
        if any(name.startswith("includeif.hasconfig:") for name in self._values):
            self._read_all()

    def flag(self, name: str) -> bool:
        """Returns a boolean setting. `name` is in lower case."""
        return _is_true(self._values.get(name, ""))

    def path(self, name: str, default: str) -> str:
        """Returns a setting that names a file. `name` is in lower case."""
        return expand_path(self._values.get(name, default), self._home)

    def _read_all(self) -> None:
        env = self._env
        self.settings.clear()
        if not _is_true(env.get("GIT_CONFIG_NOSYSTEM", "")):
            self._read(env.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig"))
        if "GIT_CONFIG_GLOBAL" in env:
            self._read(env["GIT_CONFIG_GLOBAL"])
        else:
            self._read(f"{self.user_folder}/config")
            self._read(f"{self._home}/.gitconfig")
        self._read(f"{self._common_dir}/config")
        if self.flag("extensions.worktreeconfig"):
            self._read(f"{self._git_dir}/config.worktree")
        self._values.update(_variable_settings(env))
        self.settings += (Setting(name, value) for name, value in _variable_settings(env))

    def _text_of(self, file: str) -> str:
        self.stamps[file] = stamp(file)
        return "" if file == os.devnull else read_text_or_empty(file)

    def _read(self, file: str, *including: str) -> None:
        for name, value in settings_in(self._text_of(file)):
            self._values[name] = value
            self.settings.append(Setting(name, value, (*including, file)))
            if name.startswith("remote.") and name.endswith(".url"):
                self._remote_urls.add(value)
            elif self._includes_left and self._is_include(name, file):
                self._includes_left -= 1
                self._read(os.path.join(os.path.dirname(file), expand_path(value, self._home)), *including, file)

    def _is_include(self, name: str, file: str) -> bool:
        """Whether a setting in `file` is an include whose condition, if it has one, holds."""
        if (include := _CONDITIONAL_INCLUDE.fullmatch(name)) is None:
            return name == "include.path"
        kind, glob = include.groups()
        if kind.startswith("hasconfig"):
            return any(glob_matches(glob, url) for url in self._remote_urls)
        if glob.endswith("/"):
            glob += "**"
        if kind == "onbranch":
            _, is_on_branch, branch = self._text_of(f"{self._git_dir}/HEAD").strip().partition("ref: refs/heads/")
            return bool(is_on_branch) and glob_matches(glob, branch)
        if glob.startswith("./"):
            glob = os.path.dirname(real_path(file)) + glob[1:]
        glob = expand_home(glob, real_path(self._home))
        if not glob.startswith("/"):
            glob = f"**/{glob}"
        spellings = (self._git_dir, real_path(self._git_dir))
        return any(glob_matches(glob, path, ignore_case=kind == "gitdir/i") for path in spellings)
