"""Lists the credential files that are hidden from jobs unless a grant opens them."""

import os
import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from ctxboxd.editors.all_editors import EDITORS
from ctxboxd.grants.grant import Grant, Redact, StandIn
from ctxboxd.grants.presets import PRESETS
from ctxboxd.grants.settings import git_config_copies, redacted_settings
from ctxboxd.project import Caller, Workspace
from ctxboxd.support import disk
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.files import Stamp, is_within, read_small, real_path, stamp, within_any
from ctxboxd.support.variables import expand_paths

# These paths are relative to HOME, and * stands for a space.
_LOGINS = """.ssh .gnupg .azure .oci .docker/config.json .config/containers/auth.json .password-store
    .local/share/keyrings .local/share/kwalletd Library/Keychains .pgpass .my.cnf .mylogin.cnf .vault-token .s3cfg
    .boto .env .terraform.d/credentials.tfrc.json .terraformrc .pulumi/credentials.json
    .ivy2/.credentials .sbt/.credentials .nuget/NuGet/NuGet.Config
    .hex/hex.config .config/dart/pub-credentials.json
    .cache/huggingface/token .cache/huggingface/stored_tokens .huggingface/token .kaggle .databrickscfg
    .snowflake .dbt/profiles.yml .config/op .op .config/rclone .config/hub .config/glab-cli .config/sops .config/age
    .config/doctl .config/hcloud .fly/config.yml .config/netlify .local/share/com.vercel.cli .config/.wrangler
    .wrangler/config .config/configstore .config/stripe .config/ngrok .sentryclirc .supabase/access-token .doppler
    .config/argocd .config/helm/repositories.yaml .config/helm/registry .subversion/auth .config/Bitwarden*CLI
    .config/1Password .authinfo .msmtprc .mbsyncrc"""
_HISTORIES = """.bash_history .zsh_history .zhistory .histfile .sh_history .zsh_sessions .bash_sessions
    .local/share/fish/fish_history .local/share/atuin .python_history .node_repl_history .irb_history .psql_history
    .mysql_history .sqlite_history .rediscli_history .Rhistory .ipython/profile_default/history.sqlite"""
_BROWSERS_AND_MAIL = """.mozilla .config/mozilla .librewolf .zen .thunderbird .config/google-chrome .config/chromium
    .config/microsoft-edge .config/BraveSoftware .config/vivaldi .config/opera .local/share/evolution .config/Slack
    .config/Signal .config/discord snap/firefox snap/chromium snap/thunderbird snap/brave snap/opera .var/app
    Library/Cookies Library/Safari Library/Mail Library/Messages Library/Thunderbird
    Library/Containers/com.apple.Safari Library/Containers/com.apple.mail"""
_MAC_APPLICATIONS = "Google/Chrome Chromium Firefox BraveSoftware Microsoft*Edge Arc Vivaldi Slack Signal Claude"
# Agents that ctxbox doesn't install into keep transcripts and MCP servers' keys too.
_OTHER_AGENTS = ".config/Claude .codeium/windsurf .continue .aider.conf.yml .config/goose"
# Every path that is hidden by default. Each begins with ~ or a variable.
_USUAL = (
    *(path for preset in PRESETS.values() for path in preset.files),
    *(path for editor in EDITORS.values() for path in editor.credentials),
    *(f"~/{name}".replace("*", " ") for name in f"{_LOGINS} {_HISTORIES} {_BROWSERS_AND_MAIL} {_OTHER_AGENTS}".split()),
    *(f"~/Library/Application Support/{name}".replace("*", " ") for name in _MAC_APPLICATIONS.split()),
    "$HISTFILE",
)
_MAX_SIBLINGS = 200
_ENV_FILE = re.compile(r"\.env(?!.*\.(?:example|sample|template|dist|defaults)$)(?:\..+)?")


def credential_paths(known: Iterable[Grant], caller: Caller, workspace: Workspace, opened: Iterable[str]) -> list[str]:
    """Returns the real paths of the credential files that exist.

    They are the usual ones, those of the `known` grants, settings that hold a secret, and the .env files of the
    repositories beside the workspace and of the `opened` folders.
    """
    custom = [path for grant in known if grant is not PRESETS.get(grant.name) for path in grant.files]
    entries = (*_USUAL, *custom)
    in_home = [entry.removeprefix("~/") for entry in entries if entry.startswith("~/")]
    # One listing rules most of them out. Without it, every path is tried.
    with logging_failure(f"listing {caller.home}", expected=UNREADABLE):
        present = set(disk.names_in(caller.home))
        in_home = [name for name in in_home if name.partition("/")[0] in present]
    located = [f"{caller.home}/{name}" for name in in_home]
    located += expand_paths((entry for entry in entries if not entry.startswith("~/")), caller.env, caller.home)
    located += redacted_settings(caller)
    # Several projects often share one by a link. A script can make such a link, so it doesn't open a closed HOME.
    used = [real_path(f"{workspace.root}/{name}") for name in (".env", ".env.local")]
    located += (
        path for path in _env_files(_sibling_repositories(caller.home, workspace), workspace) if path not in used
    )
    located += _env_files(opened, workspace)
    real = {real_path(path) for path in located if disk.exists(path)}
    # A variable that points at HOME or the project doesn't make all of it a credential.
    return sorted(path for path in real if not is_within(caller.home, path) and not is_within(workspace.root, path))


def usual_credential_paths(caller: Caller) -> list[str]:
    """Returns the paths of the usual credential files, whether they exist or not."""
    return expand_paths(_USUAL, caller.env, caller.home)


def stand_ins(hidden: Collection[str], caller: Caller) -> dict[str, StandIn]:
    """Returns the redacted copy of each hidden file that has one, by the file's real path."""
    found = {path: StandIn(text) for path, text in redacted_settings(caller).items() if within_any(path, hidden)}
    for entry, redact in (pair for preset in PRESETS.values() for pair in preset.stand_ins.items()):
        for path in map(real_path, filter(disk.is_file, expand_paths([entry], caller.env, caller.home))):
            if within_any(path, hidden) and (stand_in := _redacted(redact, path)):
                found[path] = stand_in
    return found


def stand_in_variables(copies: dict[str, str], caller: Caller, is_mounted: bool) -> dict[str, str]:
    """Returns the redacted copies that tools must be pointed at, by the variable that does so.

    `copies` has each copy's text by the real file's path. One that `is_mounted` over that file needs a variable
    only if the caller had set it.
    """
    if not copies:
        return {}
    found = {}
    for preset in PRESETS.values():
        for variable, entries in preset.stand_in_variables.items():
            files = filter(disk.is_file, expand_paths(entries, caller.env, caller.home))
            path = next(map(real_path, files), None)
            if path in copies and (variable in caller.env or not is_mounted):
                found[variable] = copies[path]
    return found if is_mounted else found | git_config_copies(copies, caller)


def _redacted(redact: Redact, path: str) -> StandIn | None:
    with logging_failure(f"reading {path}", expected=UNREADABLE):
        return redact(os.fsdecode(read_small(path) or b""))
    return None


def _sibling_repositories(home: str, workspace: Workspace) -> list[str]:
    folder = os.path.dirname(workspace.project)
    if is_within(folder, real_path(home)):
        with logging_failure(f"listing {folder}", expected=UNREADABLE):
            others = (f"{folder}/{name}" for name in sorted(disk.names_in(folder))[:_MAX_SIBLINGS])
            return [other for other in others if disk.exists(f"{other}/.git/HEAD")]
    return []


def is_env_file(path: str) -> bool:
    return bool(_ENV_FILE.fullmatch(os.path.basename(path)))


def _env_files(folders: Iterable[str], workspace: Workspace) -> list[str]:
    """Returns the .env files at the top of other folders than the project's."""
    others = (folder for folder in folders if not within_any(folder, (workspace.root, workspace.project)))
    return [path for folder in others for path in _env_files_in(folder, stamp(folder))]


# Each read and search asks for this, and to list every neighbouring repository would double their check.
@lru_cache(512)
def _env_files_in(folder: str, _version: Stamp) -> list[str]:
    with logging_failure(f"listing {folder}", expected=UNREADABLE):
        named = (each for each in disk.entries(folder) if is_env_file(each.name))
        return [each.path for each in named if each.is_file(follow_symlinks=False)]
    return []
