"""Lists the downloads in a user's cache that a project may need. Call these from a thread.

Each function takes the file that calls for them or the folder that holds them, the user's cache and HOME.
It returns paths relative to the cache.
"""

import base64
import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator

from ctxboxd.support.files import read_text_or_empty, real_path

Lister = Callable[[str, str, str], Iterable[str]]
_MOST_LOCK_BYTES = 16 << 20
# It captures a name and a version, in Cargo's or uv's lock file.
_LOCKED_PACKAGE = re.compile(r'(?m)^name = "([\w-]+)"\r?\nversion = "([\w.+-]+)"')
# A lock file leaves out what builds the project itself.
_BUILD_BACKENDS = """setuptools setuptools-scm wheel hatchling hatch-vcs editables pathspec pluggy packaging tomli
    trove-classifiers flit-core poetry-core pdm-backend uv-build maturin""".split()


def npm_downloads(path: str, _users: str, _home: str) -> list[str]:
    text = read_text_or_empty(path, _MOST_LOCK_BYTES)
    found = re.findall(r"\b(sha512(?=-\S{86}==)|sha1(?=-\S{27}=))-([A-Za-z0-9+/]+=+)", text)
    digests = ((kind, base64.b64decode(f"{digest}==").hex()) for kind, digest in found if len(digest) in (28, 88))
    return [f"_cacache/content-v2/{kind}/{name[:2]}/{name[2:4]}/{name[4:]}" for kind, name in digests]


def npx_listings(_drafts: str, cache: str, home: str) -> Iterator[str]:
    """Before npx runs a tool that it has installed, it reads the registry's listing of that tool's versions."""
    settings = read_text_or_empty(f"{home}/.npmrc")
    chosen = re.findall(r"""(?m)^\S*registry\s*=\s*["']?([^\s"']+?)/?["']?\s*$""", settings)
    for folder in glob.glob(f"{glob.escape(cache)}/_npx/*"):
        locked = read_text_or_empty(f"{folder}/package-lock.json")
        for name in re.findall(r'(?m)^    "([^"]+)": "', read_text_or_empty(f"{folder}/package.json")):
            for registry in {*chosen, *re.findall(rf'"(http[^"]+)/{re.escape(name)}/-/', locked)}:
                key = f"make-fetch-happen:request-cache:{registry}/{name.replace('/', '%2f')}"
                digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
                yield (entry := f"_cacache/index-v5/{digest[:2]}/{digest[2:4]}/{digest[4:]}")
                yield from npm_downloads(f"{cache}/{entry}", cache, home)


def go_downloads(path: str, _users: str, _home: str) -> list[str]:
    # In its cache, Go spells each capital as an exclamation mark and the small letter.
    spelled = re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", read_text_or_empty(path, _MOST_LOCK_BYTES))
    entries = re.findall(r"(?m)^((?>(?:[\w!~-][\w!~.-]*+/?)+)) (v[\w!.+-]+)(/go\.mod)? ", spelled)
    return [
        f"mod/cache/download/{module}/@v/{version}.{kind}"
        for module, version, is_for_mod in entries
        for kind in (("mod",) if is_for_mod else ("zip", "info"))
    ]


def cargo_downloads(path: str, users: str, _home: str) -> list[str]:
    locked = _LOCKED_PACKAGE.findall(read_text_or_empty(path, _MOST_LOCK_BYTES))
    wanted = {f"{name}-{version}.crate" for name, version in locked}
    return [name for name in glob.glob("registry/cache/*/*.crate", root_dir=users) if name.split("/")[-1] in wanted]


def all_inside(patterns: str) -> Lister:
    """Returns a lister of what matches these globs in a folder of a cache, where no lock file tells what is needed."""

    def list_inside(folder: str, users: str, _home: str) -> Iterator[str]:
        found = (name for pattern in patterns.split() for name in glob.glob(pattern, root_dir=folder))
        return (os.path.relpath(f"{folder}/{name}", users) for name in found)

    return list_inside


def uv_downloads(path: str, users: str, _home: str) -> Iterator[str]:
    """uv unpacks each wheel into a folder of its own, and takes a link to a file there, but not one to the folder."""
    locked = _LOCKED_PACKAGE.findall(read_text_or_empty(path, _MOST_LOCK_BYTES))
    indexes = [*glob.glob("*-v*/pypi", root_dir=users), *glob.glob("*-v*/index/*", root_dir=users)]
    for name, version in (*locked, *((name, "*") for name in _BUILD_BACKENDS)):
        patterns = (f"{index}/{name}{ending}" for index in indexes for ending in (".rkyv", f"/{version}-*"))
        for entry in (entry for pattern in patterns for entry in glob.glob(pattern, root_dir=users)):
            if not entry.endswith(".lock"):
                yield entry
            if os.path.islink(f"{users}/{entry}"):
                files = (f"{top}/{file}" for top, _, names in os.walk(real_path(f"{users}/{entry}")) for file in names)
                yield from (file.removeprefix(f"{users}/") for file in files if file.startswith(f"{users}/archive-v"))
