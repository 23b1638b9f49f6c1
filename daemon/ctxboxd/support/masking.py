"""Finds the values of secrets, and replaces them in text and in streams. No I/O."""

import json
import re
from collections.abc import Iterable

MASK = "[masked]"
_SECRET_NAME = re.compile(
    r"(?i)token|secret|passw|passphrase|credential|cookie|(?:^|_|api)(?:key|auth|pass|pat|dsn)(?:_|$)"
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_MIN_SECRET_LENGTH = 6


def is_secret(name: str, value: str) -> bool:
    """Whether a variable's name says that it is a secret, or its value is a URL with a password."""
    return bool(_SECRET_NAME.search(name) or _URL_PASSWORD.search(value))


def secret_values(env: dict[str, str]) -> tuple[str, ...]:
    """Returns the values of the variables that look like secrets, and the passwords in URLs."""
    candidates = (value for name, value in env.items() if _SECRET_NAME.search(name))
    # A value that is a path, as in TOKEN_FILE=/run/token, is not itself a secret.
    named = (value for value in candidates if not re.fullmatch(r"(/[\w.@ -]+){2,}", value))
    in_urls = (password for value in env.values() for password in _URL_PASSWORD.findall(value))
    return tuple(sorted({value for value in (*named, *in_urls) if len(value) >= _MIN_SECRET_LENGTH}))


def _spellings(secrets: Iterable[str]) -> list[str]:
    """Returns each secret plain and JSON-escaped, longest first, so that one inside another leaves nothing showing."""
    spellings = {spelling for secret in secrets for spelling in (secret, json.dumps(secret)[1:-1])}
    return sorted(filter(None, spellings), key=len, reverse=True)


def mask(text: str, secrets: Iterable[str]) -> str:
    for secret in _spellings(secrets):
        text = text.replace(secret, MASK)
    return text


class StreamReplacer:
    """Replaces secrets in a stream, holding back any ending that could be the start of one."""

    def __init__(self, replacements: dict[bytes, bytes]) -> None:
        # The longest comes first, so that one inside another leaves nothing showing.
        self._replacements = dict(sorted(replacements.items(), key=lambda pair: -len(pair[0])))
        self._pending = b""

    def feed(self, data: bytes) -> bytes:
        """Returns the bytes that are safe to pass on, and keeps the rest for the next call."""
        if not (secrets := self._replacements):
            return data
        data = self._pending + data
        cut = min(_start_of_partial_match(data, secret) for secret in secrets)
        while (earlier := min(_start_if_spanning(data, secret, cut) for secret in secrets)) < cut:
            cut = earlier
        self._pending = data[cut:]
        return self.replace(data[:cut])

    def flush(self) -> bytes:
        pending, self._pending = self._pending, b""
        return self.replace(pending)

    def replace(self, data: bytes) -> bytes:
        """Replaces the secrets in bytes that are complete in themselves."""
        for secret, replacement in self._replacements.items():
            data = data.replace(secret, replacement)
        return data


class StreamMask(StreamReplacer):
    def __init__(self, secrets: Iterable[str]) -> None:
        super().__init__({secret.encode(): MASK.encode() for secret in _spellings(secrets)})


def _start_of_partial_match(data: bytes, secret: bytes) -> int:
    """Returns the offset from which the end of the data could be the start of the secret, or the data's length."""
    start = max(0, len(data) - len(secret) + 1)
    while (start := data.find(secret[:1], start)) >= 0:
        if secret.startswith(data[start:]):
            return start
        start += 1
    return len(data)


def _start_if_spanning(data: bytes, secret: bytes, cut: int) -> int:
    """Returns the offset of an occurrence of the secret that `cut` would split, or else `cut`."""
    found = data.find(secret, max(0, cut - len(secret) + 1), cut + len(secret) - 1)
    # Output that repeats a secret without end must still be let through.
    return found if 0 <= found < cut and len(data) - found < 1 << 16 else cut
