"""Checks that no user needs a compiler: on each platform, all that isn't pure Python comes as a wheel.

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


def problem_with(platform, python):
    command = [
        BIN / "uv",
        "pip",
        "compile",
        "--quiet",
        REPOSITORY / "pyproject.toml",
        "--only-binary",
        ":all:",
    ]
    command += [word for name in FROM_SOURCE for word in ("--no-binary", name)]
    command += ["--python", sys.executable, "--python-platform", platform, "--python-version", python]
    done = subprocess.run(
        command, env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "13.0"}, capture_output=True, text=True
    )
    if done.returncode:
        return done.stderr
    # uv steps back to an older release that has a wheel, where pip would take the newest and compile it.
    newest = subprocess.run([*command[:5], *command[-6:]], capture_output=True, text=True)
    behind = {line for line in newest.stdout.splitlines() if "==" in line} - set(done.stdout.splitlines())
    return newest.stderr or (f"pip would compile {', '.join(sorted(behind))}" if behind else "")


if __name__ == "__main__":
    targets = [*product(PLATFORMS, OLDEST_AND_NEWEST)]
    with ThreadPoolExecutor(4) as threads:
        problems = [*threads.map(lambda target: problem_with(*target), targets)]
    for (platform, python), problem in zip(targets, problems, strict=True):
        print(f"{platform}, Python {python}: {problem or 'wheels for all'}")
    sys.exit(any(problems))
