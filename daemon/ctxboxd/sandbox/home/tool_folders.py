"""The tools whose folders are moved into the project's cache, a row each, and where the user has them."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from ctxbox.system import SYSTEM, MacOS
from ctxboxd.sandbox.home.downloads import (
    Lister,
    all_inside,
    cargo_downloads,
    go_downloads,
    npm_downloads,
    npx_listings,
    uv_downloads,
)
from ctxboxd.support import disk
from ctxboxd.support.files import expand_home, read_text_or_empty, real_path
from ctxboxd.support.variables import expand_paths

_IS_MAC = isinstance(SYSTEM, MacOS)


class Tool(NamedTuple):
    # It names the tool's folder in the project's cache too.
    name: str
    # Where the user's folder is: the first entry whose variable is set. Jobs get those variables.
    places: tuple[str, ...]
    # What points the tool at {own} in place of {users}. {before} is the variable's own earlier value, and
    # {opened} is as in `Borrower`.
    variables: dict[str, str] = {}
    # The names in the user's folder that jobs can read, as globs. A dot is all of it.
    shown: str = ""
    # Globs of what the tool must still find in the user's folder. It is linked, or copied if the tool rewrites it.
    linked: str = ""
    copied: str = ""
    # A file, and what lists the downloads that it calls for. Those are linked one by one, so others can join them.
    needed: dict[str, Lister] = {}
    # Nothing is linked or copied until the project has a file of one of these names, or a script has the word.
    signs: str = ""
    # With a grant's name, the folder is moved only for jobs that can download. Others read the user's in place,
    # or else go by the row in `offline`.
    grant: str = ""
    offline: "Tool | None" = None
    # The tool writes its folder's path into the project, so its own is mounted at that path, or not used.
    keeps_its_path: bool = False
    # A settings file, and a pattern that finds the user's folder in it.
    setting: tuple[tuple[str, ...], str] = ((), "")
    # Whether the row holds only if the user has its folder.
    is_optional: bool = False
    # Whether the tool keeps other state next to its folder, for which it then needs the private HOME.
    writes_beside: bool = False
    # Whether the row suits the project with this root.
    suits: Callable[[str], bool] = lambda _: True


def in_cache(name: str, *first: str) -> tuple[str, ...]:
    return *first, f"$XDG_CACHE_HOME/{name}", f"{SYSTEM.caches}/{name}"


def in_data(name: str, *first: str) -> tuple[str, ...]:
    return *first, f"$XDG_DATA_HOME/{name}", f"~/.local/share/{name}"


def _cache(name: str, variable: str, folder: str = "") -> Tool:
    """The usual kind: a cache that one variable moves, and that is filled again as needed."""
    return Tool(name, in_cache(folder or name, f"${variable}"), {variable: "{own}"})


def _xdg_cache(name: str, variable: str) -> Tool:
    """The same, for a tool that uses ~/.cache on a Mac too."""
    return Tool(name, (f"${variable}", f"$XDG_CACHE_HOME/{name}", f"~/.cache/{name}"), {variable: "{own}"})


def _is_on_first_yarn(root: str) -> bool:
    """Later Yarns take the same variable for the packages that a project runs from."""
    manifest = read_text_or_empty(f"{root}/package.json")
    return not disk.exists(f"{root}/.yarnrc.yml") and not re.search(r'"yarn@(?!1\.)', manifest)


_POETRY_SETTINGS = (
    *("$POETRY_CONFIG_DIR/config.toml", "$XDG_CONFIG_HOME/pypoetry/config.toml"),
    *("~/.config/pypoetry/config.toml", "~/Library/Application Support/pypoetry/config.toml"),
)
_PNPM_FOLDERS = ("$XDG_CONFIG_HOME/pnpm", "~/.config/pnpm", "~/Library/Preferences/pnpm")
_PNPM_SETTINGS = (*(f"{folder}/{name}" for folder in _PNPM_FOLDERS for name in ("config.yaml", "rc")), "~/.npmrc")
_PNPM_STORES = ("$XDG_DATA_HOME/pnpm/store", "~/Library/pnpm/store" if _IS_MAC else "~/.local/share/pnpm/store")
_NPM = Tool(
    "npm",
    ("$npm_config_cache", "$NPM_CONFIG_CACHE", "~/.npm"),
    {"npm_config_cache": "{own}"},
    shown="_cacache _npx",
    needed={"{root}/package-lock.json": npm_downloads},
)
_COMPOSER = _cache("composer", "COMPOSER_CACHE_DIR")._replace(
    shown="files repo", needed={"{users}/files/*": all_inside("*/*")}, signs="composer.json"
)

TOOLS = (
    _cache("pip", "PIP_CACHE_DIR"),
    _xdg_cache("uv", "UV_CACHE_DIR")._replace(
        shown="archive-v* simple-v* wheels-v*", needed={"{root}/uv.lock": uv_downloads}, signs="uv"
    ),
    Tool(
        "uv-tools",
        in_data("uv/tools", "$UV_TOOL_DIR"),
        {"UV_TOOL_DIR": "{own}", "UV_TOOL_BIN_DIR": "{own}-bin"},
        shown=".",
        linked="*",
    ),
    _cache("pypoetry", "POETRY_CACHE_DIR")._replace(
        shown="virtualenvs",
        linked="virtualenvs/*/",
        copied="virtualenvs/envs.toml",
        setting=(_POETRY_SETTINGS, r"""(?m)^cache-dir\s*=\s*["'](.+?)["']"""),
    ),
    _cache("pipenv", "PIPENV_CACHE_DIR"),
    _cache("pdm", "PDM_CACHE_DIR")._replace(variables={"PDM_CACHE_DIR": "{own}", "PDM_LOG_DIR": "{own}/logs"}),
    _cache("hatch", "HATCH_CACHE_DIR"),
    _cache("virtualenv", "VIRTUALENV_OVERRIDE_APP_DATA"),
    # Its database holds the full path of each hook that the user has installed.
    _xdg_cache("pre-commit", "PRE_COMMIT_HOME")._replace(shown="db.db", copied="db.db"),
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
        ("$pnpm_config_store_dir", "$npm_config_store_dir", "$PNPM_HOME/store", *_PNPM_STORES),
        grant="npm",
        shown=".",
        keeps_its_path=True,
        setting=(_PNPM_SETTINGS, r"""(?m)^(?:store-dir\s*=|storeDir:)\s*["']?([~/].*?)["']?\s*$"""),
    ),
    Tool(
        "pnpm",
        in_cache("pnpm", "$pnpm_config_cache_dir"),
        {"pnpm_config_cache_dir": "{own}"},
        shown="v* metadata*",
        needed={"{users}/v*/metadata*/*": all_inside("*.json* @*/*.json*")},
        signs="pnpm-lock.yaml pnpm",
    ),
    _cache("yarn", "YARN_CACHE_FOLDER", "Yarn" if _IS_MAC else "yarn")._replace(
        shown=".", needed={"{users}/v6": all_inside("*")}, signs="yarn.lock yarn", suits=_is_on_first_yarn
    ),
    Tool(
        "bun",
        ("$BUN_INSTALL_CACHE_DIR", "$BUN_INSTALL/install/cache", "~/.bun/install/cache"),
        {"BUN_INSTALL_CACHE_DIR": "{own}", "BUN_RUNTIME_TRANSPILER_CACHE_PATH": "{own}/@t@"},
        shown=".",
        needed={"{users}": all_inside("*.npm [!@]*@@@* @*/*@@@*")},
        signs="bun.lock bun.lockb bun",
    ),
    # Go remembers that it couldn't read a file, until the file changes.
    _cache("go-build", "GOCACHE")._replace(variables={"GOCACHE": "{own}{opened}"}),
    Tool("go-modules", ("$GOMODCACHE",), shown="."),
    Tool(
        "go",
        ("$GOPATH/pkg", "~/go/pkg"),
        {"GOPATH": "{own}", "GOMODCACHE": "{own}/mod"},
        shown="mod sumdb",
        grant="go",
        needed={"{root}/go.sum": go_downloads},
    ),
    Tool("go-programs", ("$GOBIN", "$GOPATH/bin", "~/go/bin"), shown="."),
    _cache("golangci-lint", "GOLANGCI_LINT_CACHE"),
    _cache("staticcheck", "STATICCHECK_CACHE"),
    Tool(
        "cargo",
        ("$CARGO_HOME", "~/.cargo"),
        {"CARGO_HOME": "{own}"},
        shown="bin registry git env .global-cache .package-cache",
        linked="bin config config.toml credentials credentials.toml",
        needed={"{root}/Cargo.lock": cargo_downloads},
        grant="cargo",
    ),
    _cache("sccache", "SCCACHE_DIR"),
    _cache("ccache", "CCACHE_DIR")._replace(variables={"CCACHE_DIR": "{own}", "CCACHE_TEMPDIR": "{own}/tmp"}),
    _xdg_cache("zig", "ZIG_GLOBAL_CACHE_DIR")._replace(shown="p", linked="p/*"),
    Tool(
        "maven",
        ("~/.m2/repository",),
        {"MAVEN_OPTS": "{before} -Dmaven.repo.local={own} -Dmaven.repo.local.tail={users}"},
        shown=".",
        signs="pom.xml mvn mvnw",
        grant="maven",
    ),
    Tool(
        "gradle",
        ("$GRADLE_USER_HOME", "~/.gradle"),
        {"GRADLE_USER_HOME": "{own}", "GRADLE_RO_DEP_CACHE": "{users}/caches"},
        shown="caches/modules-2 jdks wrapper/dists",
        linked="gradle.properties init.gradle* init.d jdks/*/ wrapper/dists/*/*/*/ wrapper/dists/*/*/*.ok",
    ),
    Tool("bundler", ("$BUNDLE_USER_CACHE", "~/.bundle/cache"), {"BUNDLE_USER_CACHE": "{own}"}),
    # A path that ends in a colon has Ruby's usual folders added to it.
    Tool(
        "gems",
        in_data("gem", "$GEM_HOME"),
        {"GEM_HOME": "{own}", "GEM_PATH": "{users}:{before}:", "GEM_SPEC_CACHE": "{own}/specs"},
        shown="ruby gems specifications extensions bin cache bundler plugins",
        grant="bundler",
    ),
    _COMPOSER,
    _COMPOSER._replace(name="composer-1", places=("$COMPOSER_CACHE_DIR", "~/.composer/cache"), is_optional=True),
    Tool(
        "nuget",
        ("$NUGET_PACKAGES", "~/.nuget/packages"),
        {"NUGET_PACKAGES": "{own}", "NUGET_FALLBACK_PACKAGES": "{users}"},
        shown=".",
        is_optional=True,
        writes_beside=True,
    ),
    Tool(
        "conan",
        ("$CONAN_HOME", "~/.conan2"),
        {"CONAN_HOME": "{own}"},
        shown="p profiles",
        linked="global.conf profiles/* p/??*/* p/b/*/*",
        copied="p/cache.sqlite3 remotes.json settings_user.yml",
        signs="conanfile.py conanfile.txt conan",
    ),
)
_PLACES = ("$XDG_STATE_HOME", *(place for tool in TOOLS for place in tool.places))
LOCATING_VARIABLES = frozenset(place[1:].partition("/")[0] for place in _PLACES if place.startswith("$"))


def spelled_folders(env: dict[str, str], home: str) -> dict[str, str]:
    """Returns the path of each row's folder as its tool spells it, whether it exists or not."""
    return {tool.name: found[0] for tool in TOOLS if (found := _candidate_folders(tool, env, home))}


def users_folders(env: dict[str, str], home: str) -> dict[str, str]:
    """Returns the real path of each row's folder. Call this from a thread."""
    real_tops: dict[str, str] = {}

    def real(path: str) -> str:
        # Most rows share a few folders at the top of HOME, and it is those that people make links of.
        if not path.startswith(f"{home}/."):
            return real_path(path)
        top, slash, rest = os.path.normpath(path)[len(home) + 1 :].partition("/")
        real_tops[top] = real_tops.get(top) or real_path(f"{home}/{top}")
        return real_tops[top] + slash + rest

    return {name: real(path) for name, path in spelled_folders(env, home).items()}


def _candidate_folders(tool: Tool, env: dict[str, str], home: str) -> list[str]:
    files, pattern = tool.setting
    texts = map(read_text_or_empty, expand_paths(files, env, home))
    chosen = [expand_home(path, home) for text in texts for path in re.findall(pattern, text)]
    return expand_paths([tool.places[0], *chosen, *tool.places[1:]], env, home)
