"""Hints about a job that has only a stand-in for a token, and needed the real one."""

import re
from collections.abc import Iterator

from ctxboxd.grants.allowance import Allowance
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.remedies import blocked
from ctxboxd.runs.record import Note

_UNTRUSTED = re.compile(r"(?i)certificate|x509|unknown ?issuer|PKIX|\bssl\b|\btls\b")
_NOT_LOGGED_IN = re.compile(r"(?i)\b401\b|unauthori[sz]ed|bad credentials|invalid (?:api.?key|token|signature)")
_WARNING = "Scripts then hold the token itself."


def proxy_not_trusted(run: EndedRun) -> Iterator[Note]:
    if (host := run.traffic.distrusted_at) and _UNTRUSTED.search(run.output):
        cause = f"a program didn't accept the certificate with which ctxbox answers for {host}, to put in a token"
        names = _variables_for(run, host)
        yield (
            blocked(cause, Allowance("env", names[0]), _WARNING)
            if names
            else Note("sandbox", f"{cause}; use $SSL_CERT_FILE")
        )


def stand_in_was_sent(run: EndedRun) -> Iterator[Note]:
    """Explains a failed login where the proxy put in no token, as for one in a URL, a body or a signature."""
    if run.traffic.has_sent_token or not _NOT_LOGGED_IN.search(run.output):
        return
    for host, _ in sorted(run.traffic.reached):
        if names := _variables_for(run, host):
            cause = f"${names[0]} is a stand-in, which works only in an authentication header, and not from Java"
            yield blocked(cause, Allowance("env", names[0]), _WARNING)


def _variables_for(run: EndedRun, host: str) -> list[str]:
    """Returns the variables that hold the stand-in of a token for the host."""
    tokens = (token for token in run.setup.tokens.each if token.real)
    stand_ins = {token.stand_in for token in tokens if any(each.covers(host, each.port or 443) for each in token.hosts)}
    return sorted(name for name, value in run.setup.env.items() if value in stand_ins)
