"""Checks that no user needs a compiler: on each platform, every compiled dependency comes as a wheel.

python -m install.wheels
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from harness import BIN, REPOSITORY

PLATFORMS = ("aarch64-apple-darwin", "x86_64-apple-darwin", "aarch64-manylinux_2_28")
OLDEST_AND_NEWEST = ("3.11", "3.14")
# These are pure Python, and are published only as source.
FROM_SOURCE = ("jsonrpcserver",)


def resolve(platform, python, *options):
    """Has uv choose the dependencies' versions for another platform, without installing them."""
    command = [BIN / "uv", "pip", "compile", "--quiet", REPOSITORY / "pyproject.toml", *options]
    command += ["--python", sys.executable, "--python-platform", platform, "--python-version", python]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "13.0"}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def problem_with(platform, python):
    """Returns why installing there would need a compiler, or "" if it wouldn't."""
    exceptions = [f"--no-binary={name}" for name in FROM_SOURCE]
    wheels = resolve(platform, python, "--only-binary=:all:", *exceptions)
    if wheels.returncode:
        return wheels.stderr
    # uv steps back to an older release that has a wheel, where pip would take the newest and compile it.
    newest = resolve(platform, python)
    if newest.returncode:
        return newest.stderr
    compiled = {line for line in newest.stdout.splitlines() if "==" in line} - set(wheels.stdout.splitlines())
    return f"pip would compile {', '.join(sorted(compiled))}" if compiled else ""


if __name__ == "__main__":
    targets = [*product(PLATFORMS, OLDEST_AND_NEWEST)]
    with ThreadPoolExecutor(4) as threads:
        problems = [*threads.map(lambda target: problem_with(*target), targets)]
    for (platform, python), problem in zip(targets, problems, strict=True):
        print(f"{platform}, Python {python}: {problem or 'wheels for all'}")
    sys.exit(any(problems))
