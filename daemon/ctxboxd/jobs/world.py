"""What a started interpreter has already taken in, beyond its setup. It blocks."""

import glob
import os
from functools import lru_cache

from ctxboxd.files import Stamp, inode_of, parents, stamp
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Setup
from ctxboxd.sandbox.landlock import Landlock

_READ_AT_START = {
    "node": ("node_modules", "package.json"),
    "tsx": ("node_modules", "package.json", "tsconfig.json"),
    # Bun also lists the directory.
    "bun": ("node_modules", "package.json", "tsconfig.json", "bunfig.toml", "."),
}


@lru_cache(64)
def _package_folders(prefixes: tuple[str, ...], _versions: tuple[Stamp, ...]) -> list[str]:
    return [
        folder
        for prefix in prefixes
        for folder in glob.glob(f"{glob.escape(prefix)}/lib/python3*/*-packages")
    ]


def _python_packages(setup: Setup) -> list[str]:
    home = setup.env.get("PYTHONUSERBASE") or f"{setup.env['HOME']}/.local"
    prefixes = (os.path.dirname(os.path.dirname(setup.runtime.program)), home, "/usr/local")
    folders = _package_folders(prefixes, tuple(stamp(f"{prefix}/lib") for prefix in prefixes))
    extra = (
        os.path.join(setup.cwd, folder) for folder in setup.env.get("PYTHONPATH", "").split(":") if folder
    )
    return [*folders, *extra]


def world_of(scope: Scope, setup: Setup, argv: list[str]) -> object:
    plan, runtime = setup.plan, setup.runtime
    watched = [runtime.program, *(f"{setup.cwd}/{name}" for name in _READ_AT_START.get(runtime.kind, ()))]
    watched += _python_packages(setup) if runtime.kind == "python" else []
    if isinstance(setup.backend, Landlock):
        # Its rules name each entry beside a closed path, so a new one would be unreadable.
        closed = (*plan.private, *(item.path for item in plan.hidden))
        watched += sorted({folder for path in closed for folder in parents(path)})
    # A folder that was deleted and made again is another folder to a process that is already in it.
    places = map(inode_of, (setup.cwd, *plan.writable, *plan.shared_tmp))
    return setup, scope.config.policy, scope.settings.limits, argv, [*places], [*map(stamp, watched)]
