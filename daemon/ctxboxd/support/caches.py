"""Decides which files a tool can make again, from a path's names alone.

Each function takes a path relative to the workspace, so a project below a folder called `.cache` is no cache.
A path that isn't listed here is assumed to be the user's own work.
"""

import re

_CACHES = r"__pycache__|\.\w+_cache|\.hypothesis|\.coverage|\.DS_Store"
_PACKAGES_AND_BUILDS = (
    r"node_modules|site-packages|\.venv|\.tox|\.nox|target/(?:debug|release)"
    r"|\.cache|\.parcel-cache|\.next|\.nuxt|\.svelte-kit|\.turbo|\.gradle|\.dart_tool"
)
# These search a path with a slash on both sides. A pattern that begins with a plain character is several times quicker.
_IN_CACHE = re.compile(rf"/(?:{_CACHES})/")
_IN_REBUILDABLE = re.compile(rf"/(?:{_CACHES}|{_PACKAGES_AND_BUILDS})/")
_LOG = re.compile(r"\.(log|out|jsonl|ndjson)(\.\d+)?$|/logs?/")
_BUILD_OUTPUT = re.compile(
    r"(?:^|/)(?:_?build|dist|obj|coverage|htmlcov|[^/]+\.egg-info)/|\.(?:o|d|a|so|dylib|class|pyc|tsbuildinfo)\Z"
)


def is_cache(relative_path: str) -> bool:
    """Whether the path is, or is inside, something that a tool refills without being asked, and nobody commits."""
    return _IN_CACHE.search(f"/{relative_path}/") is not None


def is_rebuildable(relative_path: str) -> bool:
    """Whether the path is, or is inside, a cache or something that an install or a build brings back."""
    return _IN_REBUILDABLE.search(f"/{relative_path}/") is not None


def looks_like_build_output(relative_path: str) -> bool:
    """Whether a build probably wrote the file. People also keep work under such names, so it is only a guess."""
    return bool(_BUILD_OUTPUT.search(relative_path))


def is_log(path: str) -> bool:
    return bool(_LOG.search(path))
