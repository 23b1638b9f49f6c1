"""Which servers' certificates are trusted, and the authority that jobs trust. Call these from a thread."""

import glob
import hashlib
import ipaddress
import os
import re
import ssl
import tempfile
import threading
import time
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from ctxbox.system import SYSTEM
from ctxboxd.network.addresses import LOOPBACK_NAMES, literal_address
from ctxboxd.support import disk
from ctxboxd.support.errors import logging_failure
from ctxboxd.support.files import Stamp, read_text_or_empty, stamp

if TYPE_CHECKING:
    from Crypto.PublicKey.ECC import EccKey

_DAY = 86_400
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")
_lock = threading.Lock()


def client_context(env: dict[str, str], more_files: tuple[str, ...] = ()) -> ssl.SSLContext:
    """Returns the context that checks a server's certificate for a caller."""
    file, folder = env.get("SSL_CERT_FILE"), env.get("SSL_CERT_DIR")
    return _client_context(file, folder, more_files, tuple(map(stamp, (file or "", *more_files))))


@lru_cache(4)
def _client_context(
    file: str | None, folder: str | None, more_files: tuple[str, ...], _versions: tuple[Stamp, ...]
) -> ssl.SSLContext:
    context: ssl.SSLContext
    if SYSTEM.has_keychain and not (file or folder):
        import truststore

        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    else:
        context = ssl.create_default_context(cafile=file, capath=folder)
        # A portable build of Python may look where this system keeps no certificates.
        usual = ssl.get_default_verify_paths().capath
        if not (file or folder or context.cert_store_stats()["x509_ca"] or (usual and glob.glob(f"{usual}/*.0"))):
            context.load_verify_locations(_bundled_roots())
    for path in more_files:
        with logging_failure(f"reading the certificates in {path}"):
            context.load_verify_locations(path)
    return context


def _bundled_roots() -> str:
    import certifi

    return certifi.where()


def bundle_for_jobs(users_files: list[str], has_usual: bool = True) -> str:
    """Returns our authority with the usual ones and the user's own, since most clients take one file for them all."""
    usual = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
    files = list(users_files)
    if has_usual:
        files.append(next(filter(disk.is_file, usual), None) or _bundled_roots())
    # Only certificates are taken, because such a file may hold a key too.
    found = (each for path in files for each in _CERTIFICATE.findall(read_text_or_empty(path)))
    return "\n".join([authority().certificate, *dict.fromkeys(found), ""])


def authority() -> "Authority":
    with _lock:
        return _authority()


@cache
def _authority() -> "Authority":
    return Authority()


def server_context(host: str) -> ssl.SSLContext:
    """Returns the context with which the proxy answers a job as that host."""
    return _server_context(host, int(time.time() // _DAY))


@lru_cache(64)
def _server_context(host: str, _day: int) -> ssl.SSLContext:
    certificate, key = authority().issue(LOOPBACK_NAMES if host in LOOPBACK_NAMES else (host,))
    context, password = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), os.urandom(24).hex()
    locked = key.export_key(format="PEM", passphrase=password, protection="PBKDF2WithHMAC-SHA1AndAES128-CBC")
    # The ssl module loads a key only from a file. The password that opens this one is never written.
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(f"{certificate}\n{locked}")
        file.flush()
        context.load_cert_chain(file.name, password=password)
    context.set_alpn_protocols(["http/1.1"])
    return context


# Certificates, as in RFC 5280

INTEGER, BIT_STRING, OCTET_STRING, UTF8_STRING, UTC_TIME = 2, 3, 4, 12, 23
SEQUENCE, SET = 0x30, 0x31
_TRUE = b"\x01\x01\xff"


def _der(tag: int, *parts: bytes) -> bytes:
    from Crypto.Util.asn1 import DerObject

    return bytes([tag]) + DerObject(OCTET_STRING, b"".join(parts)).encode()[1:]


def _oid(dotted: str) -> bytes:
    from Crypto.Util.asn1 import DerObjectId

    return DerObjectId(dotted).encode()


def _name(common_name: str) -> bytes:
    return _der(SEQUENCE, _der(SET, _der(SEQUENCE, _oid("2.5.4.3"), _der(UTF8_STRING, common_name.encode()))))


def _extension(oid: str, value: bytes, is_critical: bool = False) -> bytes:
    return _der(SEQUENCE, _oid(oid), _TRUE if is_critical else b"", _der(OCTET_STRING, value))


def _public_part(key: "EccKey") -> bytes:
    return key.public_key().export_key(format="DER")


class Authority:
    """A certificate authority that exists only in this process's memory. Nothing but jobs is told to trust it."""

    def __init__(self) -> None:
        from Crypto.PublicKey import ECC

        self._key, self._hosts_key = ECC.generate(curve="P-256"), ECC.generate(curve="P-256")
        self._identifier = hashlib.sha256(_public_part(self._key)).digest()[:20]
        self._name = _name(f"ctxbox {self._identifier[:4].hex()}")
        basic_constraints = _extension("2.5.29.19", _der(SEQUENCE, _TRUE, _der(INTEGER, b"\0")), is_critical=True)
        signs_certificates = _extension("2.5.29.15", _der(BIT_STRING, b"\x01\x06"), is_critical=True)
        key_identifier = _extension("2.5.29.14", _der(OCTET_STRING, self._identifier))
        self.certificate = self._sign(
            self._name, self._key, 3650, basic_constraints, signs_certificates, key_identifier
        )

    def issue(self, hosts: tuple[str, ...]) -> tuple[str, "EccKey"]:
        """Returns a server's certificate for these names or addresses, and its key."""
        names = (
            _der(0x87, ipaddress.ip_address(address).packed)
            if (address := literal_address(host))
            else _der(0x82, host.encode())
            for host in hosts
        )
        alternative_names = _extension("2.5.29.17", _der(SEQUENCE, *names))
        for_servers = _extension("2.5.29.37", _der(SEQUENCE, _oid("1.3.6.1.5.5.7.3.1")))
        # Python 3.13 and later reject a certificate that lacks this.
        issuers_key = _extension("2.5.29.35", _der(SEQUENCE, _der(0x80, self._identifier)))
        subject, key = _name(hosts[0][:64]), self._hosts_key
        return self._sign(subject, key, 30, alternative_names, for_servers, issuers_key), key

    def _sign(self, subject: bytes, key: "EccKey", days: int, *extensions: bytes) -> str:
        from Crypto.Hash import SHA256
        from Crypto.Signature import DSS

        ecdsa_with_sha256 = _der(SEQUENCE, _oid("1.2.840.10045.4.3.2"))
        moments = (time.gmtime(time.time() + each * _DAY) for each in (-1, days))
        validity = _der(SEQUENCE, *(_der(UTC_TIME, time.strftime("%y%m%d%H%M%SZ", at).encode()) for at in moments))
        version_3, serial = _der(0xA0, _der(INTEGER, b"\x02")), _der(INTEGER, b"\x01" + os.urandom(15))
        fields = (version_3, serial, ecdsa_with_sha256, self._name, validity, subject, _public_part(key))
        signed = _der(SEQUENCE, *fields, _der(0xA3, _der(SEQUENCE, *extensions)))
        signature = DSS.new(self._key, "deterministic-rfc6979", "der").sign(SHA256.new(signed))
        whole = _der(SEQUENCE, signed, ecdsa_with_sha256, _der(BIT_STRING, b"\0", signature))
        return ssl.DER_cert_to_PEM_cert(whole).strip()
