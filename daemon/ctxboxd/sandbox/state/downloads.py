"""Which downloads a project needs, as paths in a tool's cache. Each function takes the file that says so, and HOME."""

import base64
import glob
import hashlib
import os
import re
from collections.abc import Iterator

from ctxboxd.support.files import read_text_or_empty

_MOST_LOCK_BYTES = 16 << 20


def npm_downloads(path: str, _home: str) -> list[str]:
    text = read_text_or_empty(path, _MOST_LOCK_BYTES)
    found = re.findall(r"\b(sha512(?=-\S{86}==)|sha1(?=-\S{27}=))-([A-Za-z0-9+/]+=+)", text)
    digests = (
        (kind, base64.b64decode(f"{digest}==").hex()) for kind, digest in found if len(digest) in (28, 88)
    )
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
    spelled = re.sub(
        "[A-Z]", lambda capital: f"!{capital[0].lower()}", read_text_or_empty(path, _MOST_LOCK_BYTES)
    )
    entries = re.findall(r"(?m)^((?:[\w!~-][\w!~.-]*+/?)++) (v[\w!.+-]+)(/go\.mod)? ", spelled)
    return [
        f"mod/cache/download/{module}/@v/{version}.{kind}"
        for module, version, is_for_mod in entries
        for kind in (("mod",) if is_for_mod else ("zip", "info"))
    ]
