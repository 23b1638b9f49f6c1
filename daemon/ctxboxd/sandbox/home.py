"""What `sandbox.hideHome` hides: all of HOME but the workspace and the toolchains. Call this from a thread."""

import os
import sys

from ctxboxd.project.workspace import Workspace
from ctxboxd.support.files import all_but

_TOOLCHAINS = """.gitconfig .config/git .tool-versions .asdf .config/mise .local/bin .local/lib .local/pipx
    .pyenv .conda miniconda3 miniforge3 anaconda3 micromamba .cache/pypoetry .nvm .volta .nodenv .fnm .bun .npm
    .npm-global .deno .rustup .cargo go .rbenv .rvm .gem .sdkman .m2/repository .dotnet .nuget/packages .mix .hex
    R perl5 .nix-profile .local/share/mise .local/share/uv .local/share/pipx .local/share/pnpm .local/share/fnm
    .local/share/virtualenvs""".split()


def rest_of_home(home: str, needed: list[str], workspace: Workspace, env: dict[str, str]) -> list[str]:
    """Returns the paths to hide. `needed`, and what the variables of `env` name, are spared too."""
    home = os.path.realpath(home)
    located = (path for value in env.values() for path in value.split(":") if path.startswith("/"))
    # A program in `bin` needs what is installed beside that folder.
    prefixes = (os.path.dirname(path) for path in env["PATH"].split(":") if path.endswith("/bin"))
    spared = [
        workspace.root,
        sys.prefix,
        sys.base_prefix,
        *needed,
        *(f"{home}/{name}" for name in _TOOLCHAINS),
    ]
    shared = (home, *(f"{home}/{name}" for name in (".local", ".config", ".local/share", ".cache")))
    spared += [path for path in map(os.path.realpath, (*located, *prefixes)) if path not in shared]
    real = {os.path.realpath(path) for path in spared if os.path.exists(path)}
    entries = [entry.path for entry in os.scandir(home) if not entry.is_symlink()]
    return all_but(entries, [path for path in real if path.startswith(f"{home}/")])
