"""From a lock file's text to the downloads that it names, as paths in the tool's cache."""

import base64
import re


def npm_downloads(text: str) -> list[str]:
    digests = (base64.b64decode(found).hex() for found in re.findall(r"sha512-([A-Za-z0-9+/]{86}==)", text))
    return [f"_cacache/content-v2/sha512/{digest[:2]}/{digest[2:4]}/{digest[4:]}" for digest in digests]


def go_downloads(text: str) -> list[str]:
    # In its cache, Go spells each capital as an exclamation mark and the small letter.
    spelled = re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", text)
    entries = re.findall(r"(?m)^((?:[\w!~-][\w!~.-]*/?)++) (v[\w!.+-]+)(/go\.mod)? ", spelled)
    return [
        f"mod/cache/download/{module}/@v/{version}.{kind}"
        for module, version, is_for_mod in entries
        for kind in (("mod",) if is_for_mod else ("zip", "info"))
    ]
