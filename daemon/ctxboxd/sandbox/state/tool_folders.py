"""The tools whose folders are moved into the project's cache where no overlay covers them, a row each."""

import base64
import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ctxbox.system import SYSTEM
from ctxboxd.support.files import read_text_or_empty

_MOST_LOCK_BYTES = 16 << 20


def npm_downloads(path: str, _home: str) -> list[str]:
    text = read_text_or_empty(path, _MOST_LOCK_BYTES)
    found = re.findall(r"\b(sha512(?=-\S{86}==)|sha1(?=-\S{27}=))-([A-Za-z0-9+/]+=+)", text)
    digests = ((kind, base64.b64decode(f"{digest}==").hex()) for kind, digest in found if len(digest) in (28, 88))
    return [f"_cacache/content-v2/{kind}/{name[:2]}/{name[2:4]}/{name[4:]}" for kind, name in digests]


def npx_listings(drafts: str, home: str) -> Iterator[str]:
    """Before npx runs a tool that it has installed, it reads the registry's listing of that tool's versions."""
    cache, settings = os.path.dirname(os.path.dirname(drafts)), read_text_or_empty(f"{home}/.npmrc")
    chosen = re.findall(r"""(?m)^\S*registry\s*=\s*["']?([^\s"']+?)/?["']?\s*$""", settings)
    for folder in glob.glob(f"{glob.escape(cache)}/_npx/*"):
        locked = read_text_or_empty(f"{folder}/package-lock.json")
        for name in re.findall(r'(?m)^    "([^"]+)": "', read_text_or_empty(f"{folder}/package.json")):
            for registry in {*chosen, *re.findall(rf'"(http[^"]+)/{re.escape(name)}/-/', locked)}:
                key = f"make-fetch-happen:request-cache:{registry}/{name.replace('/', '%2f')}"
                digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
                yield (entry := f"_cacache/index-v5/{digest[:2]}/{digest[2:4]}/{digest[4:]}")
                yield from npm_downloads(f"{cache}/{entry}", home)


def go_downloads(path: str, _home: str) -> list[str]:
    # In its cache, Go spells each capital as an exclamation mark and the small letter.
    spelled = re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", read_text_or_empty(path, _MOST_LOCK_BYTES))
    entries = re.findall(r"(?m)^((?:[\w!~-][\w!~.-]*+/?)++) (v[\w!.+-]+)(/go\.mod)? ", spelled)
    return [
        f"mod/cache/download/{module}/@v/{version}.{kind}"
        for module, version, is_for_mod in entries
        for kind in (("mod",) if is_for_mod else ("zip", "info"))
    ]


class Tool(NamedTuple):
    # It names the tool's folder in the project's cache too.
    name: str
    # Where the user's folder is: the first entry whose variable is set. Jobs get those variables.
    places: tuple[str, ...]
    # What points the tool at {own} in place of {users}. {before} is the variable's own earlier value.
    variables: dict[str, str] = {}
    # Globs of what the tool must still find in the user's folder. It is linked, or copied if the tool rewrites it.
    linked: str = ""
    copied: str = ""
    # A file, and what lists the downloads that it calls for. Those are linked one by one, so others can join them.
    needed: dict[str, Callable[[str, str], Iterable[str]]] = {}
    # With a grant's name, the folder is moved only for jobs that can download. Others read the user's in place,
    # or else go by the row in `offline`.
    grant: str = ""
    offline: "Tool | None" = None
    # The tool writes its folder's path into the project, so its own is mounted at that path, or not used.
    keeps_its_path: bool = False
    # A settings file, and a pattern that finds the user's folder in it.
    setting: tuple[tuple[str, ...], str] = ((), "")
    # Whether the row suits the project with this root.
    suits: Callable[[str], bool] = lambda _: True


def _in_cache(name: str, *first: str) -> tuple[str, ...]:
    return *first, f"$XDG_CACHE_HOME/{name}", f"{SYSTEM.caches}/{name}"


def _in_data(name: str, *first: str) -> tuple[str, ...]:
    return *first, f"$XDG_DATA_HOME/{name}", f"~/.local/share/{name}"


def _cache(name: str, variable: str, folder: str = "") -> Tool:
    """The usual kind: a cache that one variable moves, and that is filled again as needed."""
    return Tool(name, _in_cache(folder or name, f"${variable}"), {variable: "{own}"})


def _is_on_first_yarn(root: str) -> bool:
    """Later Yarns take the same variable for the packages that a project runs from."""
    manifest = read_text_or_empty(f"{root}/package.json")
    return not os.path.exists(f"{root}/.yarnrc.yml") and not re.search(r'"yarn@(?!1\.)', manifest)


_POETRY_SETTINGS = (
    *("$POETRY_CONFIG_DIR/config.toml", "$XDG_CONFIG_HOME/pypoetry/config.toml"),
    *("~/.config/pypoetry/config.toml", "~/Library/Application Support/pypoetry/config.toml"),
)
_PNPM_FOLDERS = ("$XDG_CONFIG_HOME/pnpm", "~/.config/pnpm", "~/Library/Preferences/pnpm")
_PNPM_SETTINGS = (*(f"{folder}/{name}" for folder in _PNPM_FOLDERS for name in ("config.yaml", "rc")), "~/.npmrc")
_NPM = Tool(
    "npm",
    ("$npm_config_cache", "$NPM_CONFIG_CACHE", "~/.npm"),
    {"npm_config_cache": "{own}"},
    needed={"{root}/package-lock.json": npm_downloads},
)

TOOLS = (
    _cache("pip", "PIP_CACHE_DIR"),
    Tool("uv", ("$UV_CACHE_DIR", "$XDG_CACHE_HOME/uv", "~/.cache/uv"), {"UV_CACHE_DIR": "{own}"}),
    Tool(
        "uv-tools",
        _in_data("uv/tools", "$UV_TOOL_DIR"),
        {"UV_TOOL_DIR": "{own}", "UV_TOOL_BIN_DIR": "{own}-bin"},
        linked="*",
    ),
    _cache("pypoetry", "POETRY_CACHE_DIR")._replace(
        linked="virtualenvs/*/",
        copied="virtualenvs/envs.toml",
        setting=(_POETRY_SETTINGS, r"""(?m)^cache-dir\s*=\s*["'](.+?)["']"""),
    ),
    _cache("pipenv", "PIPENV_CACHE_DIR"),
    _cache("pdm", "PDM_CACHE_DIR")._replace(variables={"PDM_CACHE_DIR": "{own}", "PDM_LOG_DIR": "{own}/logs"}),
    _cache("hatch", "HATCH_CACHE_DIR"),
    _cache("virtualenv", "VIRTUALENV_OVERRIDE_APP_DATA"),
    # Its database holds the full path of each hook that the user has installed.
    _cache("pre-commit", "PRE_COMMIT_HOME")._replace(copied="db.db"),
    _NPM._replace(
        grant="npm",
        offline=_NPM._replace(
            name="npm-offline",
            linked="_npx/*/node_modules _npx/*/package*.json",
            # This folder changes whenever the user's npm downloads anything.
            needed=_NPM.needed | {"{users}/_cacache/tmp": npx_listings},
        ),
    ),
    Tool(
        "pnpm-store",
        _in_data("pnpm/store", "$pnpm_config_store_dir", "$npm_config_store_dir", "$PNPM_HOME/store"),
        grant="npm",
        keeps_its_path=True,
        setting=(_PNPM_SETTINGS, r"""(?m)^(?:store-dir\s*=|storeDir:)\s*["']?([~/].*?)["']?\s*$"""),
    ),
    _cache("yarn", "YARN_CACHE_FOLDER")._replace(suits=_is_on_first_yarn),
    Tool(
        "bun",
        ("$BUN_INSTALL_CACHE_DIR", "$BUN_INSTALL/install/cache", "~/.bun/install/cache"),
        {"BUN_INSTALL_CACHE_DIR": "{own}"},
    ),
    _cache("go-build", "GOCACHE"),
    Tool("go-modules", ("$GOMODCACHE",)),
    Tool(
        "go",
        ("$GOPATH/pkg", "~/go/pkg"),
        {"GOPATH": "{own}", "GOMODCACHE": "{own}/mod"},
        grant="go",
        needed={"{root}/go.sum": go_downloads},
    ),
    Tool("go-programs", ("$GOBIN", "$GOPATH/bin", "~/go/bin")),
    _cache("golangci-lint", "GOLANGCI_LINT_CACHE"),
    _cache("staticcheck", "STATICCHECK_CACHE"),
    Tool(
        "cargo",
        ("$CARGO_HOME", "~/.cargo"),
        {"CARGO_HOME": "{own}"},
        linked="bin config config.toml credentials credentials.toml",
        grant="cargo",
    ),
    _cache("sccache", "SCCACHE_DIR"),
    _cache("ccache", "CCACHE_DIR")._replace(variables={"CCACHE_DIR": "{own}", "CCACHE_TEMPDIR": "{own}/tmp"}),
    _cache("zig", "ZIG_GLOBAL_CACHE_DIR")._replace(linked="p/*"),
    Tool(
        "maven",
        ("~/.m2/repository",),
        {"MAVEN_OPTS": "{before} -Dmaven.repo.local={own} -Dmaven.repo.local.tail={users}"},
        grant="maven",
    ),
    Tool(
        "gradle",
        ("$GRADLE_USER_HOME", "~/.gradle"),
        {"GRADLE_USER_HOME": "{own}", "GRADLE_RO_DEP_CACHE": "{users}/caches"},
        linked="gradle.properties init.gradle* init.d jdks/*/ wrapper/dists/*/*/*/ wrapper/dists/*/*/*.ok",
    ),
    Tool("bundler", ("$BUNDLE_USER_CACHE", "~/.bundle/cache"), {"BUNDLE_USER_CACHE": "{own}"}),
    # A path that ends in a colon has Ruby's usual folders added to it.
    Tool(
        "gems",
        _in_data("gem", "$GEM_HOME"),
        {"GEM_HOME": "{own}", "GEM_PATH": "{users}:{before}:", "GEM_SPEC_CACHE": "{own}/specs"},
        grant="bundler",
    ),
    _cache("composer", "COMPOSER_CACHE_DIR")._replace(
        grant="composer", offline=Tool("composer", (), {"COMPOSER_CACHE_READ_ONLY": "1"})
    ),
)
# Folders that hold the state of tools which have no row.
SHARED_PLACES = ("$XDG_CACHE_HOME", "$XDG_DATA_HOME", "$XDG_STATE_HOME", "~/.cache", "~/.local")
_PLACES = (*SHARED_PLACES, *(place for tool in TOOLS for place in tool.places))
LOCATING_VARIABLES = frozenset(place[1:].partition("/")[0] for place in _PLACES if place.startswith("$"))
