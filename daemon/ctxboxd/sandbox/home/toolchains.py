"""Lists the toolchains and caches in HOME that jobs can read.

Each entry is as narrow as its tool allows, since tools keep logins and logs beside what they install.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from ctxboxd.project import Workspace
from ctxboxd.sandbox.home.links import entries_in
from ctxboxd.sandbox.home.tool_folders import TOOLS, in_cache, in_data, spelled_folders
from ctxboxd.support import disk
from ctxboxd.support.files import is_within, read_text_or_empty
from ctxboxd.support.variables import expand_paths

# Each row has the places of a tool's folder, and the names in it that are shown.
_TOOLCHAINS: dict[tuple[str, ...], str] = {
    ("$PYENV_ROOT", "~/.pyenv", "$RBENV_ROOT", "~/.rbenv", "$NODENV_ROOT", "~/.nodenv", "~/.goenv", "~/.jenv"): ".",
    ("$ASDF_DIR", "$ASDF_DATA_DIR", "~/.asdf", *in_data("mise", "$MISE_DATA_DIR"), "~/.local/state/mise"): ".",
    ("$RUSTUP_HOME", "~/.rustup", "$VOLTA_HOME", "~/.volta", *in_data("fnm", "$FNM_DIR"), "~/.fnm"): ".",
    ("~/Library/Application Support/fnm",): ".",
    ("$NVM_DIR", "~/.nvm", "~/.config/nvm"): "versions alias nvm.sh nvm-exec",
    ("$BUN_INSTALL", "~/.bun"): "bin install/global",
    (*in_data("pnpm", "$PNPM_HOME"), "~/Library/pnpm"): "global .tools nodejs package-manager-store",
    ("~/.pnpm-store",): ".",
    ("~/.yarn",): "berry/cache berry/index berry/metadata",
    ("~/.config/yarn",): "global",
    in_data("uv"): "python",
    (*in_data("pipx"), "~/.local/pipx", "~/Library/Application Support/pipx"): "venvs shared",
    (*in_data("pypoetry"), "~/Library/Application Support/pypoetry"): "venv",
    (*in_data("hatch"), "~/Library/Application Support/hatch"): "env pythons",
    (*in_data("pdm"), "~/Library/Application Support/pdm"): "venvs python",
    in_data("virtualenvs"): ".",
    ("$PYTHONUSERBASE", "~/.local"): "lib",
    ("~/.conda", "~/micromamba", *in_data("mamba")): "envs",
    ("~/miniconda3", "~/miniforge3", "~/anaconda3"): ".",
    ("~/.sdkman",): "candidates bin src etc libexec var contrib ext",
    ("~/.rvm",): "rubies gems scripts bin lib environments wrappers config",
    ("~/.gem",): "ruby",
    ("~/.m2",): "wrapper/dists",
    ("~/.dotnet",): "host sdk sdk-manifests shared packs templates tools dotnet",
    ("$MIX_HOME", "~/.mix"): "archives elixir escripts",
    ("~/.hex",): "packages cache.ets",
    ("~/.pub-cache",): "hosted hosted-hashes git global_packages",
    ("~/.ghcup", "~/.opam", "~/.elan", "~/.jdks", "~/.rubies", "~/perl5", "~/.nix-profile", "~/Android/Sdk"): ".",
    ("~/Library",): "Python R Java Fonts Android/sdk Developer/Toolchains Preferences/.GlobalPreferences.plist",
    ("~",): ".CFUserTextEncoding .fonts .local/share/fonts .terminfo",
}
# These caches hold downloaded programs, which their tools only read.
DOWNLOADED_PROGRAMS = ("node/corepack", "ms-playwright", "puppeteer", "Cypress", "node-gyp", "selenium")
_PLACES = (place for places in _TOOLCHAINS for place in places)
TOOLCHAIN_VARIABLES = frozenset(place[1:].partition("/")[0] for place in _PLACES if place.startswith("$"))


def toolchain_paths(env: dict[str, str], home: str, workspace: Workspace) -> Iterator[str]:
    for places, names in _TOOLCHAINS.items():
        yield from (f"{folder}/{name}" for folder in expand_paths(places, env, home) for name in names.split())
    # Some of these use ~/.cache on a Mac too.
    caches = {place: None for name in DOWNLOADED_PROGRAMS for place in (*in_cache(name), f"~/.cache/{name}")}
    yield from expand_paths(caches, env, home)

    folders = spelled_folders(env, home)
    for folder, name in (
        (folders[tool.name], name) for tool in TOOLS if tool.name in folders for name in tool.shown.split()
    ):
        if "*" in name:
            yield from (entry.path for entry in entries_in(folder) if fnmatchcase(entry.name, name))
        else:
            yield f"{folder}/{name}"

    # pre-commit keeps other projects' changes beside its environments. Those can be many, and each takes a mount.
    hook = [f"{workspace.git.common_dir}/hooks/pre-commit"] if workspace.git else []
    if any(map(disk.exists, [f"{workspace.root}/.pre-commit-config.yaml", *hook])):
        yield from (entry.path for entry in entries_in(folders["pre-commit"]) if entry.name.startswith("repo"))
    # R's folder may hold the user's own work beside its libraries.
    yield from (entry.path for entry in entries_in(f"{home}/R") if entry.name.endswith("-library"))
    # People put a project's secrets in the hooks of its environment, so other projects' environments stay closed.
    for folder in expand_paths(["$WORKON_HOME", "~/.virtualenvs"], env, home):
        for entry in entries_in(folder):
            if is_within(read_text_or_empty(f"{entry.path}/.project").strip(), workspace.project):
                yield entry.path
