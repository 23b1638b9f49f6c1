import json

import pytest

from ctxboxd.config.claude_rules import editor_rules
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
    policy = Policy([RuleList("f", "deny", tuple(f"Read({rule})" for rule in rules.split()), "/anchor")], ("/p",), "/h")
    assert [policy.decide_path("Edit", path).effect for path in (covered, spared)] == ["deny", "allow"]


def test_an_allowlist_restricts_reading_and_fetching_only_if_it_names_them():
    silent = Policy([RuleList("f", "allow", ("Bash(ls)",))], ("/p",), "/h")
    assert silent.decide_path("Read", "/p/a").effect == silent.decide_host("a.org").effect == "allow"
    naming = Policy([RuleList("f", "allow", ("Read(lib/**)", "WebFetch(domain:a.org)"))], ("/p",), "/h")
    paths = [["/p/lib/a"], ["/p/sub/lib/a"], ["/p/lib/link", "/elsewhere"]]
    assert [naming.decide_path("Read", *spellings).effect for spellings in paths] == ["allow", "deny", "deny"]
    assert [naming.decide_host(host).effect for host in ("A.org.", "b.a.org")] == ["allow", "deny"]


def test_managed_settings_can_void_the_other_scopes(tmp_path):
    (tmp_path / "managed-settings.d").mkdir()
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text('{"permissions": {"deny": ["Bash(a)"]}}')
    for only, expected in ((False, 2), (True, 1)):
        managed = {"permissions": {"deny": ["Bash(b)"]}, "allowManagedPermissionRulesOnly": only}
        (tmp_path / "managed-settings.d/1.json").write_text(json.dumps(managed))
        assert len(editor_rules({}, str(tmp_path), (), (), False, str(tmp_path)).sources) == expected
