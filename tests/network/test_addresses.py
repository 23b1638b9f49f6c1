"""Which hosts the proxy lets through, decided with a stub resolver and no connection."""

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.network.addresses import allowed_hosts, domain_matches, kind_of_name
from ctxboxd.network.proxy import Denied, Target, checked_addresses, target_of


def test_domain_wildcards():
    assert domain_matches("*.a.org", "x.y.a.org") and not domain_matches("*.a.org", "a.org")
    assert domain_matches("a.*", "a.org") and not domain_matches("a.*", "a.b.org")


@pytest.mark.parametrize(
    ("entry", "host", "port", "address", "reached"),
    [
        ("a.org", "a.org", 443, "93.184.216.34", True),
        ("a.org:443", "a.org", 22, "93.184.216.34", False),
        ("*.a.org", "a.org", 443, "93.184.216.34", False),
        ("a.org", "a.org", 443, "127.0.0.1", False),
        ("a.org:8080", "a.org", 8080, "127.0.0.1", True),
        ("a.org", "a.org", 443, "10.0.0.5", True),
        ("*.a.org", "x.a.org", 443, "10.0.0.5", False),
        ("a.org:80", "a.org", 80, "169.254.169.254", False),
        ("a.org:80", "a.org", 80, "::ffff:169.254.169.254", False),
        ("169.254.169.254", "169.254.169.254", 80, "169.254.169.254", False),
    ],
)
async def test_address_rules(anyio_backend, entry, host, port, address, reached):
    async def stub_resolver(*_):
        return [address]

    try:
        addresses = await checked_addresses(Target(host, port, None), allowed_hosts([entry]), stub_resolver, False)
    except Denied:
        addresses = []
    assert addresses == ([address] if reached else [])


def test_other_spellings_of_an_address():
    assert {
        kind_of_name(host) for host in ("2852039166", "0xa9.0376.43518", "[fe80::1]", "metadata.google.internal")
    } == {"forbidden"}
    assert {kind_of_name(host) for host in ("127.1", "0", "LOCALHOST.", "a.localhost")} == {"loopback"}


@given(
    st.sampled_from(["GET", "CONNECT"]),
    st.lists(st.sampled_from([*"/:@[]#?%.\\", "http://", "a", "80", "99999"]), min_size=1),
)
def test_any_proxy_request_names_a_plain_host_or_is_refused(method, pieces):
    try:
        target = target_of(h11.Request(method=method, target="".join(pieces), headers=[("Host", "b")]))
    except Denied:
        return
    assert not set(target.host) & set("/@\\#?% ") and 0 < target.port < 65536
