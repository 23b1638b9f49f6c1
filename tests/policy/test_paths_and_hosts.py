import json

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.config.inherited import editor_rules
from ctxboxd.network.addresses import allowed_hosts, domain_matches, kind_of_name
from ctxboxd.network.proxy import Denied, Target, checked_addresses, target_of
from ctxboxd.policy.decide import Policy
from ctxboxd.policy.rules import RuleList


@pytest.mark.parametrize(
    ("rules", "covered", "spared"),
    [
        ("//etc/keys", "/etc/keys/a", "/p/etc/keys"),
        ("~/notes/*.md", "/h/notes/a.md", "/h/notes/sub/a.md"),
        ("/keys/**", "/anchor/keys/a/b", "/keys/a"),
        ("./.env", "/p/.env", "/p/sub/.env"),
        (".env", "/p/sub/.env", "/p/.envrc"),
        ("lib/**", "/p/sub/lib/a", "/p/library/a"),
        ("src/**/gen?.py", "/p/src/a/b/gen1.py", "/p/other/src/gen1.py"),
        (".env* !.env.example", "/p/.env.local", "/p/.env.example"),
        ("../beside", "/beside/a", "/p/beside"),
    ],
)
def test_path_anchors(rules, covered, spared):
    policy = Policy(
        [RuleList("f", "deny", tuple(f"Read({rule})" for rule in rules.split()), "/anchor")], ("/p",), "/h"
    )
    assert [policy.on_path("Edit", path).effect for path in (covered, spared)] == ["deny", "allow"]


def test_an_allowlist_restricts_reading_and_fetching_only_if_it_names_them():
    silent = Policy([RuleList("f", "allow", ("Bash(ls)",))], ("/p",), "/h")
    assert silent.on_path("Read", "/p/a").effect == silent.on_host("a.org").effect == "allow"
    naming = Policy([RuleList("f", "allow", ("Read(lib/**)", "WebFetch(domain:a.org)"))], ("/p",), "/h")
    paths = [["/p/lib/a"], ["/p/sub/lib/a"], ["/p/lib/link", "/elsewhere"]]
    assert [naming.on_path("Read", *spellings).effect for spellings in paths] == ["allow", "deny", "deny"]
    assert [naming.on_host(host).effect for host in ("A.org.", "b.a.org")] == ["allow", "deny"]


def test_domain_wildcards():
    assert domain_matches("*.a.org", "x.y.a.org") and not domain_matches("*.a.org", "a.org")
    assert domain_matches("a.*", "a.org") and not domain_matches("a.*", "a.b.org")


def test_managed_settings_can_void_the_other_scopes(tmp_path):
    (tmp_path / "managed-settings.d").mkdir()
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text('{"permissions": {"deny": ["Bash(a)"]}}')
    for only, expected in ((False, 2), (True, 1)):
        managed = {"permissions": {"deny": ["Bash(b)"]}, "allowManagedPermissionRulesOnly": only}
        (tmp_path / "managed-settings.d/1.json").write_text(json.dumps(managed))
        assert len(editor_rules({}, str(tmp_path), (), (), False, str(tmp_path)).sources) == expected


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
        addresses = await checked_addresses(
            Target(host, port, None), allowed_hosts([entry]), stub_resolver, False
        )
    except Denied:
        addresses = []
    assert addresses == ([address] if reached else [])


def test_other_spellings_of_an_address():
    assert {
        kind_of_name(host)
        for host in ("2852039166", "0xa9.0376.43518", "[fe80::1]", "metadata.google.internal")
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
