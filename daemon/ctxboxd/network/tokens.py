"""Tokens that jobs can use but never hold: their stand-ins, and where the real value may take their place. No I/O."""

import base64
import binascii
import hashlib
import os
import re
import string
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ctxboxd.network.addresses import AllowedHost, kind_of_name

Header = tuple[bytes, bytes]
# The user name that a job's git sends when the real one is up to the user's credential helpers.
ANY_USER = "ctxbox"
# Stand-ins are the same for as long as the daemon runs, and tell nothing of the real value to anyone without this.
_KEY = os.urandom(32)
# Tools tell the kinds of token apart by their start. A JSON Web Token is of no use without its last part.
_PUBLIC_START = re.compile(
    r"eyJ[\w-]+\.eyJ[\w-]+\.(?=[\w-]{20})"
    r"|(?:github_pat_|gl[a-z]{2,5}-|xox[a-z]-|pypi-|sk-(?:ant-\w{5}-|proj-)?|gh[pousr]_)(?=.{12})"
    r"|[a-z]{2,4}_(?:live_|test_|api_|v1_)?(?=[A-Za-z0-9]{16})"
)
# A shorter stand-in could be mistaken for another part of a header.
_MIN_LENGTH = 12
# A shorter password would turn up by chance, and masking it would damage a download.
_MIN_MASKED_LENGTH = 8
# A header that a server stores or sends back, such as Idempotency-Key or x-amz-meta-token, isn't among these.
_AUTHENTICATION_HEADER = re.compile(
    rb"(?!proxy-|.*meta|.*[cx]srf|x-(?:client|request)-token$)"
    rb"(?:[a-z0-9]+-){0,3}(?:authorization|auth|token|api-?key|(?:auth|access|application|secret|subscription)-key)"
)


class Token(NamedTuple):
    stand_in: str
    # It is "" for the stand-in of whatever login git's credential helpers have for the host.
    real: str
    # The hosts at which the real value takes the stand-in's place.
    hosts: tuple[AllowedHost, ...]

    def is_for(self, host: str, port: int, is_encrypted: bool) -> bool:
        """A token crosses a network in the clear only if the user has named a port for that."""
        entries = [entry for entry in self.hosts if entry.covers(host, port)]
        if is_encrypted or kind_of_name(host) == "loopback":
            return bool(entries)
        return any(entry.port not in (None, 443) for entry in entries)


class Tokens(NamedTuple):
    """What a job's proxy needs in order to put in real tokens."""

    each: tuple[Token, ...] = ()
    # The files of the authorities that the user's tools trust, besides those that a fetch does.
    certificate_files: tuple[str, ...] = ()
    # The command that asks git's credential helpers, outside the sandbox, and its variables.
    git_command: tuple[str, ...] = ()
    git_env: dict[str, str] = {}

    def cover(self, host: str, port: int) -> bool:
        return any(token.is_for(host, port, is_encrypted=True) for token in self.each)


def stand_in_for(real: str) -> str:
    """Returns a value of the same kind, alphabet and length, or a longer one for a short password."""
    start = match[0] if (match := _PUBLIC_START.match(real)) else ""
    rest = real[len(start) :].ljust(_MIN_LENGTH, "x")
    alphabets = (string.digits, "0123456789abcdef", "0123456789ABCDEF", string.ascii_letters + string.digits)
    is_uuid = re.fullmatch(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", rest)
    alphabet = next((each for each in alphabets if not rest.strip(each + ("-" if is_uuid else ""))), alphabets[-1])
    chosen = hashlib.shake_256(_KEY + os.fsencode(real)).digest(len(rest))
    kept = "-" if is_uuid else "_" if start == "github_pat_" else ""
    return start + "".join(
        old if old in kept else alphabet[n % len(alphabet)] for old, n in zip(rest, chosen, strict=True)
    )


def basic_login(value: bytes) -> tuple[bytes, bytes] | None:
    """Returns the user and the password, if the header's value is of the Basic scheme."""
    if basic := re.fullmatch(rb"(?i)basic +(\S+)", value):
        try:
            user, _, password = base64.b64decode(basic[1], validate=True).partition(b":")
        except binascii.Error:
            return None
        return user, password
    return None


def basic_value(user: bytes, password: bytes) -> bytes:
    return b"Basic " + base64.b64encode(user + b":" + password)


def with_real_tokens(headers: Iterable[Header], tokens: Iterable[Token]) -> Iterator[Header]:
    """Yields the headers, with a stand-in replaced where it is all of a credential in an authentication header."""
    real_of = {os.fsencode(token.stand_in): os.fsencode(token.real) for token in tokens if token.real}
    for name, value in headers:
        if not _AUTHENTICATION_HEADER.fullmatch(name.lower()):
            yield name, value
        elif (login := basic_login(value)) and real_of.keys() & {*login}:
            yield name, basic_value(*(real_of.get(part, part) for part in login))
        else:
            words = re.split(rb"""([\s=:,"]+)""", value)
            swapped = b"".join(real_of.get(word, word) for word in words)
            # A password may hold what no header can.
            yield name, value if re.search(rb"[\0\r\n]", swapped) else swapped.strip()


def echoes(real: bytes, stand_in: bytes) -> dict[bytes, bytes]:
    """Maps the ways in which a server may send a secret back to what the job gets, which is just as long."""
    if len(real) < _MIN_MASKED_LENGTH:
        return {}
    spellings = {real, real.replace(b"/", rb"\/"), re.sub(rb"[^\w.~-]", lambda odd: b"%%%02X" % odd[0][0], real)}
    # In base64 it reads in three ways, by what comes before it. The characters at both ends depend on their neighbours.
    encoded = (base64.b64encode(bytes(shift) + real) for shift in range(3))
    spellings |= {text[4:-4] for text in encoded if len(text) >= 20}
    return {text: stand_in[: len(text)].ljust(len(text), b"x") for text in spellings}
