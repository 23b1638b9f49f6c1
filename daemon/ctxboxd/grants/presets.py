"""Lists every preset grant, and defines the short ones. A longer one has a module of its own.

A package manager's registries aren't written here. They are read from the user's settings, or asked of the tool.
"""

import glob
import os
import re
import tempfile
from pathlib import Path

from ctxboxd.grants import aws, gh, git, maven, npm, pip, signing, ssh
from ctxboxd.grants.grant import NOTICE, URL_HOST, Grant, Login, StandIn, UserTools, hosts_in_settings, line_redactor
from ctxboxd.support import disk
from ctxboxd.support.variables import matching_variables

# The name of the grant that opens everything.
ALL = "all"


# Google Cloud

_GCLOUD_FILES = ("credentials.db", "access_tokens.db", "active_config", "configurations/config_*", "gce", "*.json")


def _gcloud_login(user: UserTools) -> Login:
    """Returns a copy of gcloud's folder, which gcloud must write in order to log in.

    A token in the environment won't do, because it would override any account that a script picks.
    """
    folder = user.env.get("CLOUDSDK_CONFIG") or f"{user.home}/.config/gcloud"
    names = (name for pattern in _GCLOUD_FILES for name in disk.glob(pattern, root_dir=folder))
    contents = {name: user.read(f"{folder}/{name}") for name in names}
    # A folder that jobs can write reads as empty here, and needs no copy.
    return Login(folders={"CLOUDSDK_CONFIG": contents} if any(contents.values()) else {})


_GCLOUD = Grant(
    "gcloud",
    env=("CLOUDSDK_*", "GOOGLE_*", "GCLOUD_*"),
    files=("~/.config/gcloud", "$CLOUDSDK_CONFIG", "$GOOGLE_APPLICATION_CREDENTIALS"),
    hosts=("*.googleapis.com", "accounts.google.com"),
    login=_gcloud_login,
    is_required=True,
)


# Kubernetes


def _kubectl_hosts(user: UserTools) -> list[str]:
    return re.findall(rf"""server"?:\s*['"]?{URL_HOST}""", user.read("~/.kube/config", "$KUBECONFIG"))


_KUBECTL = Grant(
    "kubectl", env=("KUBECONFIG",), files=("~/.kube", "$KUBECONFIG"), discover_hosts=_kubectl_hosts, is_required=True
)


# Cargo


def _cargo_hosts(user: UserTools) -> list[str]:
    """Returns the hosts of the registries that the user has set up or used."""
    folder = user.env.get("CARGO_HOME", f"{user.home}/.cargo")
    indexes = disk.glob(f"{glob.escape(folder)}/registry/index/*-*/config.json")
    used = [os.path.basename(os.path.dirname(index)).rpartition("-")[0] for index in indexes]
    variables = user._replace(env=matching_variables(user.env, ["CARGO_REGISTRIES_*"])).env_text
    settings = f"{user.read(f'{folder}/config.toml', f'{folder}/config')}\n{variables}"
    named = hosts_in_settings(settings, r"(?i)(index|registry)\s*=")
    return [*used, *re.findall(URL_HOST, user.read(*indexes)), *named]


_CARGO = Grant(
    "cargo",
    env=("CARGO_REGISTRY_*", "CARGO_REGISTRIES_*"),
    files=("~/.cargo/credentials.toml", "~/.cargo/credentials", "$CARGO_HOME/credentials.toml"),
    discover_hosts=_cargo_hosts,
    settings=tuple(f"{folder}/{name}" for folder in ("~/.cargo", "$CARGO_HOME") for name in ("config.toml", "config")),
    downloaders=r"cargo",
    failed_download=r"you're using offline mode|offline mode \(via `--offline|but --offline was specified"
    r"|failed to update registry `|failed to (?:get|download) (?:from )?`",
)


# Go

_GO_SETTINGS = ("~/.config/go/env", "$XDG_CONFIG_HOME/go/env", "~/Library/Application Support/go/env", "$GOENV")


def _go_hosts(user: UserTools) -> list[str]:
    """Returns the hosts of the module proxies, the checksum database and the private modules."""
    answers = user.ask("go", "env", "GOPROXY", "GOSUMDB", "GOPRIVATE", GOTOOLCHAIN="local")
    # Each answer is a list of URLs or of bare paths. The database may be followed by its key.
    entries = (entry for entry in re.split(r"[\s,|]+", answers) if not entry.startswith("file:"))
    named = (re.match(URL_HOST, entry if "://" in entry else f"https://{entry}") for entry in entries)
    return [found[1] for found in named if found and re.search(r"[.:]\w+$", found[1])]


_GO = Grant(
    "go",
    env=tuple("GOPROXY GOSUMDB GOPRIVATE GONOPROXY GONOSUMDB GOINSECURE GOENV".split()),
    discover_hosts=_go_hosts,
    settings=_GO_SETTINGS,
    downloaders=r"go",
    failed_download=r"module lookup disabled by GOPROXY=off|(?m:^go: .*(?:Get \"http|reading http))",
)


# Gradle

_GRADLE_PROPERTIES = ("~/.gradle/gradle.properties", "$GRADLE_USER_HOME/gradle.properties")
_GRADLE_REDACT = line_redactor("gradle", r"(?:org\.gradle\.(?!project\.)|android\.|kotlin\.)\S+")


def _gradle_hosts(user: UserTools) -> list[str]:
    """Returns the hosts that the user's Gradle adds to every build. A project's own are added with --host."""
    folder = glob.escape(user.env.get("GRADLE_USER_HOME", f"{user.home}/.gradle"))
    scripts = user.read(*disk.glob(f"{folder}/init.gradle*"), *disk.glob(f"{folder}/init.d/*"))
    # This removes comments. One counts only after a space, so that the // of a URL starts none.
    code = re.sub(r"(?ms)(?:^|\s)(?://[^\n]*|/\*.*?\*/)", " ", scripts)
    properties = user.read(*_GRADLE_PROPERTIES)
    named = hosts_in_settings(properties, r"(?i)^[^=]*(repo|mirror|maven|artifactory|nexus)")
    return [*re.findall(URL_HOST, code), *named]


_GRADLE = Grant(
    "gradle",
    env=("GRADLE_*", "ORG_GRADLE_PROJECT_*"),
    files=_GRADLE_PROPERTIES,
    discover_hosts=_gradle_hosts,
    settings=tuple(
        f"{folder}/{name}"
        for folder in ("~/.gradle", "$GRADLE_USER_HOME")
        for name in ("init.gradle", "init.gradle.kts", "init.d/*")
    ),
    failed_download=r"Could not (?:GET|HEAD|get resource) 'http|org\.gradle\.wrapper\.Download"
    r"|No cached version of .* available for offline|Plugin \[id: .*\] was not found",
    stand_ins=dict.fromkeys(_GRADLE_PROPERTIES, _GRADLE_REDACT),
)


# RubyGems and Bundler

_BUNDLER_CONFIG = ("$BUNDLE_USER_CONFIG", "$BUNDLE_USER_HOME/config", "~/.bundle/config")
_BUNDLER_REDACT = line_redactor("bundler", r"BUNDLE_(?:PATH|BIN|JOBS|RETRY|WITH|WITHOUT|(?:BUILD|MIRROR|GEM)__\S+)")


def _bundler_hosts(user: UserTools) -> list[str]:
    settings = f"{user.read(*_BUNDLER_CONFIG)}\n{user.env_text}"
    # A login's key is its host, with two underscores for a dot and three for a dash.
    logins = re.findall(r"""(?m)^BUNDLE_([A-Z0-9_]+__[A-Z]{2,})(?:: |=)["']?[^\s:/]+:[^/\s]""", settings)
    return [
        *re.findall(URL_HOST, user.ask("gem", "sources", "--list")),
        *hosts_in_settings(settings, r"^BUNDLE_MIRROR__"),
        *(key.replace("___", "-").replace("__", ".").lower() for key in logins),
    ]


_BUNDLER = Grant(
    "bundler",
    env=("BUNDLE_*", "GEM_HOST_API_KEY"),
    files=(*_BUNDLER_CONFIG, "~/.gem/credentials", "~/.local/share/gem/credentials"),
    discover_hosts=_bundler_hosts,
    settings=("~/.gemrc", "~/.config/gem/gemrc", "/etc/gemrc"),
    stand_in_variables={"BUNDLE_USER_CONFIG": _BUNDLER_CONFIG},
    downloaders=r"gem|bundler? (?:add|install|lock|update)",
    failed_download=r"Could not (?:fetch specs from|reach host|download gem)|Bundler::HTTPError"
    r"|Gem::RemoteFetcher::\w+Error|Unable to download data from|rubygems/search\?q=Failed\+to\+open\+TCP",
    stand_ins=dict.fromkeys(_BUNDLER_CONFIG, _BUNDLER_REDACT),
)


# Composer

_COMPOSER_FOLDERS = ("~/.composer", "~/.config/composer", "$XDG_CONFIG_HOME/composer", "$COMPOSER_HOME")
_COMPOSER_LOGINS = tuple(f"{folder}/auth.json" for folder in _COMPOSER_FOLDERS)


def _composer_hosts(user: UserTools) -> list[str]:
    """Returns the hosts of Composer's repositories. It writes to its folder when asked, so it is given a copy."""
    configs = (user.read(f"{folder}/config.json") for folder in reversed(_COMPOSER_FOLDERS))
    config = next(filter(None, configs), "{}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_bytes(os.fsencode(config))
        variables = {"COMPOSER_HOME": folder, "COMPOSER_DISABLE_NETWORK": "1", "COMPOSER_CACHE_DIR": "/dev/null"}
        listing = user.ask("composer", "config", "--global", "--list", "--no-plugins", "--no-interaction", **variables)
    return hosts_in_settings(listing, r"^\[repositories\..*\.url\]")


def _composer_without_logins(text: str) -> StandIn | None:
    return StandIn(f'{{"_comment": "{NOTICE.format("composer")}"}}\n') if "{" in text[:10] else None


_COMPOSER = Grant(
    "composer",
    env=("COMPOSER_*",),
    files=_COMPOSER_LOGINS,
    discover_hosts=_composer_hosts,
    settings=tuple(f"{folder}/config.json" for folder in _COMPOSER_FOLDERS),
    failed_read=r"json_decode\(\): Argument #1 .* bool given in \S+/Composer/",
    downloaders=r"composer",
    failed_download=r"curl error \d+ while downloading|Network disabled, request canceled|In CurlDownloader\.php"
    r"""|The "http\S+" file could not be downloaded""",
    stand_ins=dict.fromkeys(_COMPOSER_LOGINS, _composer_without_logins),
)


_GRANTS = (
    *(gh.GRANT, aws.GRANT, _GCLOUD, _KUBECTL, git.GRANT, ssh.GRANT, signing.GRANT),
    *(npm.GRANT, pip.GRANT, _CARGO, _GO, maven.GRANT, _GRADLE, _BUNDLER, _COMPOSER),
)
PRESETS = {grant.name: grant for grant in _GRANTS}
