"""Finds tools' settings files, which jobs may read, and any secrets in them. Call these from a thread.

What is found in a file is cached, since each read and search asks for it again.
"""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache, partial

from ctxboxd.git.config import expand_path, possible_settings, user_config_files
from ctxboxd.grants.presets import PRESETS
from ctxboxd.project import Caller, Workspace
from ctxboxd.support import disk
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import Stamp, expand_home, read_text_or_empty, real_path, stamp
from ctxboxd.support.safe_path import UNREACHABLE
from ctxboxd.support.variables import expand_paths

# These belong to tools that have no grant. A grant lists its own in `settings`.
_OTHER_SETTINGS = """~/.condarc ~/miniconda3/.condarc ~/miniforge3/.condarc ~/anaconda3/.condarc
    ~/.config/mise/config.toml $XDG_CONFIG_HOME/mise/config.toml $MISE_CONFIG_DIR/config.toml
    ~/.asdfrc ~/.config/ccache/ccache.conf ~/.config/ruff/ruff.toml ~/.config/ruff/pyproject.toml ~/.bazelrc
    ~/.config/fontconfig/fonts.conf ~/.conan2/global.conf $CONAN_HOME/global.conf""".split()
_SETTINGS = (*(path for preset in PRESETS.values() for path in preset.settings), *_OTHER_SETTINGS)
# These are always taken for logins, and have redactors of their own.
_WITH_STAND_INS = tuple(path for preset in PRESETS.values() for path in preset.stand_ins)
# The keys of git's config that name a file or folder which git reads.
_GIT_PATH_KEYS = """core.excludesfile core.attributesfile core.hookspath commit.template init.templatedir mailmap.file
    http.sslcainfo gpg.ssh.allowedsignersfile blame.ignorerevsfile diff.orderfile""".split()

_LEFT_OUT = "left-out-by-ctxbox"
_SECRET_KEY = (
    r"(?:token|secret|passw(?:or)?d|passphrase|smtppass|extraheader|authorization|apikey|_auth"
    r"|(?<![a-z])(?:key(?!::)|(?:pass|pwd|pat|dsn)(?![a-z])))"
)
# A value that is a flag, a variable or a call is no secret.
_SECRET_SETTING = re.compile(
    rf"""(?i)({_SECRET_KEY}[\w-]{{0,40}}["']?(?:[ \t]*[=:][ \t]*["']?|[ \t]+["']))"""
    r"""(?!true\b|false\b|[\w.]+\(|[$\[{\s])(?:(?<=")[^"\n]+|(?<=')[^'\n]+|[^"';\n]+)"""
)
_LOGIN_IN_URL = re.compile(r"(?<=://)(?:[^/\s:@]*:[^/\s@$][^/\s@]*|[\w-]{20,})@")
# Conda puts a token in a channel's address, after /t/.
_TOKEN = re.compile(
    r"\b(?:gh[pousr]_|github_pat_|glpat-|xox[abp]-|sk-|npm_(?!config)|pypi-|hf_)[\w-]{20,}|(?<=/t/)[\w-]+"
)
_CERTIFICATE_SETTING = re.compile(
    r"""(?im)^\s*(?:cafile|cert|(?:ssl)?cainfo|ssl_verify|:?ssl_ca_cert)\s*[=:]\s*["']?([~/][^"'\r\n]*?)["']?\s*$"""
)
_INCLUDED_PATH = re.compile(r"""(?im)^([ \t]*(?:\[include[^\n]*\][ \t]*)?path[ \t]*=[ \t]*)"?([^"#;\n]+)"?""")


def settings_files(caller: Caller, entries: tuple[str, ...] = (*_SETTINGS, *_WITH_STAND_INS)) -> list[str]:
    """Returns the user's settings files that exist, as their tools spell them."""
    located = dict.fromkeys(expand_paths(entries, caller.env, caller.home))
    return [*filter(disk.is_file, (*with_wildcards(located), *user_config_files(caller.home, caller.env)))]


def with_wildcards(paths: Iterable[str]) -> Iterator[str]:
    """Yields the paths, with each that ends in `/*` replaced by its folder's entries."""
    for path in paths:
        yield from disk.glob(f"{glob.escape(path[:-1])}*") if path.endswith("/*") else [path]


def files_read_by_git(caller: Caller, workspace: Workspace) -> list[str]:
    """Returns what git's settings and hooks refer to. Git passes over a missing one without a word.

    The repository's own settings and hooks count, because they are protected from jobs.
    """
    home, git = caller.home, workspace.git
    own = [f"{git.common_dir}/config", f"{git.git_dir}/config.worktree"] if git else []
    settings = possible_settings([*user_config_files(home, caller.env), *own], home)
    named = [(key, expand_path(value, home)) for key, value in settings.entries if key in _GIT_PATH_KEYS]
    hooks = [path for key, path in named if key == "core.hookspath"] + ([f"{git.common_dir}/hooks"] if git else [])
    linked = (target for folder in hooks if folder[:1] == "/" for target in _links_in(folder))
    usual = (
        f"{folder}/git/{name}" for folder in ("~/.config", "$XDG_CONFIG_HOME") for name in ("ignore", "attributes")
    )
    paths = [
        *usual,
        *settings.files,
        *(path for _, path in named),
        *(each for each in linked if disk.is_executable(each)),
    ]
    return expand_paths(paths, caller.env, home)


def _links_in(folder: str) -> list[str]:
    """Returns the target of each link in the folder, one step away."""
    with logging_failure(f"listing {folder}", errnos=UNREACHABLE):
        return [os.path.join(folder, disk.read_link(each.path)) for each in disk.entries(folder) if each.is_symlink()]
    return []


def certificate_files(caller: Caller) -> list[str]:
    """Returns the files of authorities that the user's tools are set up to trust."""
    named = (name for path in settings_files(caller) for name in _certificates_named_in(path, stamp(path)))
    return expand_paths(named, {}, caller.home)


@lru_cache(128)
def _certificates_named_in(path: str, _version: Stamp) -> list[str]:
    return _CERTIFICATE_SETTING.findall(read_text_or_empty(path))


def without_secrets(text: str, stand_ins: Collection[str] = ()) -> str:
    """Returns a settings file's text without its secrets. A value that holds one of `stand_ins` is none."""
    for pattern, replacement in ((_LOGIN_IN_URL, ""), (_SECRET_SETTING, rf"\1{_LEFT_OUT}"), (_TOKEN, _LEFT_OUT)):
        text = pattern.sub(partial(_replaced, replacement, stand_ins), text)
    return text


def _replaced(replacement: str, stand_ins: Collection[str], found: re.Match[str]) -> str:
    return found[0] if any(each in found[0] for each in stand_ins) else found.expand(replacement)


def redacted_settings(caller: Caller) -> dict[str, str]:
    """Returns a copy without secrets of each settings file that holds one, by its real path."""
    copies = ((path, _redacted(path, stamp(path))) for path in settings_files(caller, _SETTINGS))
    return {real_path(path): copy for path, copy in copies if copy is not None}


@lru_cache(128)
def _redacted(path: str, _version: Stamp) -> str | None:
    text = read_text_or_empty(path)
    return None if (copy := without_secrets(text)) == text else copy


def git_config_copies(copies: dict[str, str], caller: Caller) -> dict[str, str]:
    """Returns git's settings as files for a job that can't read the real ones, by the variable that names each.

    `copies` has the text that stands in for each hidden file. Git won't start if it can't read a file that another
    includes. A job's files lie side by side, named after their variables, so each copy includes the others by name.
    """
    files = [path for path in user_config_files(caller.home, caller.env) if disk.is_file(path)]
    if not any(real_path(path) in copies for path in files):
        return {}
    variables = {real_path(path): f"CTXBOX_GIT_CONFIG_{number}" for number, path in enumerate(files)}

    def copy_of(path: str) -> str:
        def renamed(line: re.Match[str]) -> str:
            included = real_path(os.path.join(os.path.dirname(path), expand_home(line[2].strip(), caller.home)))
            return line[1] + variables[included].lower() if included in variables else line[0]

        return _INCLUDED_PATH.sub(renamed, copies.get(real_path(path)) or read_text_or_empty(path))

    folder = caller.env.get("XDG_CONFIG_HOME") or f"{caller.home}/.config"
    tops = (real_path(path) for path in (f"{folder}/git/config", f"{caller.home}/.gitconfig"))
    including = "".join(f"[include]\npath = {variables[path].lower()}\n" for path in tops if path in variables)
    return {"GIT_CONFIG_GLOBAL": including} | {variables[real_path(path)]: copy_of(path) for path in files}
