"""Claude Code's rules mean here what its permissions page says. Each kind of example on that page has a row."""

import json

import pytest

from ctxboxd.policy.decide import Policy
from ctxboxd.policy.rules import RuleList


def policy(effect, rules, ignores_case=False, anchor=""):
    """Returns a policy with these rules of the editor's. Allow rules join an allowlist, and others join `*`."""
    own = ("Read(./none)", "WebFetch(domain:none.test)") if effect == "allow" else ("*",)
    sources = [RuleList("editor", effect, tuple(rules), anchor, True), RuleList("own", "allow", own)]
    return Policy(sources, ("/p",), "/h", ignores_case)


def applies(rules, effect, use):
    """`use` is a path to read, `edit PATH`, `fetch HOST`, `background COMMAND` or a command."""
    verb, _, rest = use.partition(" ")
    if use.startswith("/"):
        return rules.decide_path("Read", use).effect == effect
    if verb in ("edit", "fetch"):
        return (rules.decide_path("Edit", rest) if verb == "edit" else rules.decide_host(rest)).effect == effect
    is_background = verb == "background"
    return rules.decide_script("shell", rest if is_background else use, "/p", is_background).effect == effect


# Effects ¦ rules ¦ what they apply to ¦ what they leave alone. Several are joined by ` · `.
TABLE = r"""
deny allow ¦ Bash ¦ make · ls -l ¦
deny allow ¦ Bash(*) ¦ make ¦
deny allow ¦ WebFetch ¦ fetch a.org ¦
deny allow ¦ Read ¦ /p/a · /etc/hosts ¦
deny allow ¦ Bash(cargo build) ¦ cargo build · cargo  build ¦ cargo build --release
deny allow ¦ Bash(yarn run *) ¦ yarn run lint · yarn run lint --fix · yarn run ¦ yarn add
deny allow ¦ Bash(hg log * tip) ¦ hg log -v tip · hg log -l 5 tip ¦ hg log tip · hg push tip
deny allow ¦ Bash(hg * tip) ¦ hg merge tip · hg --config a=b diff tip ¦ hg log
deny allow ¦ Bash(* --usage) ¦ tar --usage ¦ tar -u
deny allow ¦ Bash(du *) ¦ du -s · du ¦ dumpcap
deny allow ¦ Bash(du*) ¦ du -s · dumpcap ¦
deny allow ¦ Bash(* --usage *) ¦ tar --usage x ¦ tar --usage
deny allow ¦ Bash(du:*) ¦ du -s · du ¦ dumpcap
deny allow ¦ Bash(hg:* push) ¦ ¦ hg push · hg -v push
deny ask ¦ Bash(run_in_background:true) ¦ background make ¦ make
deny ask ¦ Bash(run_in_background : true) ¦ background make ¦ make
deny ask ¦ Bash(run_in_background: true) ¦ background make ¦ make
deny ask ¦ Bash(run_in_background:*) ¦ background make ¦ make
deny ¦ Bash(run_in_background:false) ¦ ¦ background make · make
allow ¦ Bash(run_in_background:true) ¦ ¦ background make
deny ¦ Bash(command:make *) · Read(file_path:/p/a) · WebFetch(url:https://a.org) ¦ ¦ make all · /p/a · fetch a.org
deny ask ¦ * ¦ make · /p/a · edit /p/a · fetch a.org ¦
deny ask ¦ B* ¦ make ¦ /p/a · fetch a.org
deny ask ¦ Web* ¦ fetch a.org ¦ make · /p/a
allow ¦ * · B* · mcp__* ¦ ¦ make · /p/a · fetch a.org
deny ¦ mcp__* · mcp__s · mcp__s__* · mcp__s__t · Stop Task · Edit file · R*(./b) · Agent(Plan) · Agent(model:*) ¦ ¦ make · /p/a
deny ¦ PowerShell(make *) · Cd(~/code/*) · WebFetch(prompt:*key*) ¦ ¦ make all · /h/code/a · fetch a.org
deny ¦ Write(a) · MultiEdit(a) · NotebookEdit(a) · Glob(a) ¦ ¦ edit /p/a · /p/a
allow ¦ Bash(make *) ¦ make a && make b · cd sub && make ¦ make && cc · make || cc · make; cc · make | cc · make |& cc · make & cc
deny ask ¦ Bash(cc *) ¦ make && cc a · (cc a) · echo "$(cc a)" · for x in 1; do cc a; done · A=b cc a ¦ command -v cc
deny allow ¦ Bash(make *) ¦ timeout 9 make · time make · nice make · nohup make · stdbuf -oL make · command make ¦
deny allow ¦ Bash(make *) ¦ builtin make · noglob make · NODE_ENV=test make · xargs make ¦
allow ¦ Bash(make *) ¦ ¦ CC=x make · xargs -n1 make · npx make · nocorrect make · direnv exec . make · docker exec c make
allow ¦ Bash(devbox run *) ¦ devbox run make clean ¦ make clean
allow ¦ Bash(watch *) · Bash(setsid *) · Bash(ionice *) · Bash(flock *) ¦ ¦ watch cc · setsid cc · ionice cc · flock f cc
allow ¦ Bash(find *) ¦ find . -name a ¦ find . -name a -delete · find . -exec cc {} +
allow ¦ Bash(find . -name a -delete) ¦ find . -name a -delete ¦ find . -name b -delete
allow ¦ Bash(curl http://a.org/ *) ¦ curl http://a.org/ -s ¦ curl -s http://a.org/ · curl https://a.org/
deny allow ¦ Read(//srv/keys/**) ¦ /srv/keys/a/b ¦ /p/srv/keys/a
deny allow ¦ Read(~/papers/*.pdf) ¦ /h/papers/a.pdf ¦ /h/papers/old/a.pdf
deny allow ¦ Read(/lib/**/*.go) ¦ /p/lib/a.go · /p/lib/b/a.go ¦ /lib/a.go · /p/.claude/lib/a.go
deny allow ¦ Read(./.token) ¦ /p/.token ¦ /p/sub/.token
deny allow ¦ Read(.token) ¦ /p/.token · /p/sub/.token ¦ /.token · /q/.token
deny allow ¦ Read(**/.token) ¦ /p/.token · /p/sub/.token ¦ /.token
deny allow ¦ Read(//**/.token) ¦ /.token · /q/.token ¦
deny ask ¦ Read(lib/**) ¦ /p/lib/a · /p/third/lib/a ¦
allow ¦ Read(lib/**) ¦ /p/lib/a ¦ /p/third/lib/a
deny allow ¦ Read(/lib/**) · Read(app/lib/**) ¦ /p/lib/a · /p/app/lib/a ¦ /p/third/lib/a · /p/third/app/lib/a
deny allow ¦ Read(**/lib/**) ¦ /p/lib/a · /p/third/lib/a ¦
deny ¦ Read(./a) ¦ edit /p/a ¦
deny ¦ Edit(//srv/a) ¦ edit /srv/a ¦ /srv/a
deny allow ¦ Read(./Taxes (old)/**) ¦ /p/Taxes (old)/a ¦
deny allow ¦ Read(./\[9-1\] x\*/**) ¦ /p/[9-1] x*/a ¦ /p/[9-1] xy/a
deny ¦ Read(./[9-1] x/a) · Read(./b[) · Read(app/[id]/*) ¦ /p/[9-1] x/a · /p/b[ · /p/app/[id]/a ¦ /p/9 x/a
allow ¦ Read(./[9-1] x/a) ¦ ¦ /p/[9-1] x/a · /p/9 x/a
deny allow ¦ Read(a[^b]) · Read(c[!d]) · Read(e[[:digit:]]) ¦ /p/ax · /p/cx · /p/e1 ¦ /p/ab · /p/cd · /p/ex
deny ask ¦ Read(*.key) · Read(!demo.key) ¦ /p/a.key · /p/sub/a.key ¦ /p/demo.key · /p/sub/demo.key
deny ¦ Read(!demo.key) · Read(*.key) ¦ /p/demo.key ¦
deny ¦ Read(~/memo/**) · Read(/memo/**) · Read(!~/memo/open/**) · Read(!/memo/open/**) ¦ /h/memo/open/a · /p/memo/open/a ¦
deny ¦ Read(vault/**) · Read(!vault/open/**) · Read(!*.md) ¦ /p/vault/open/a · /p/vault/a.md ¦
deny ¦ Read(./vault) · Read(!*.md) ¦ /p/vault/a.md ¦
deny ¦ Read(vault/*) · Read(!*.md) ¦ /p/vault/a · /p/vault/sub/a.md ¦ /p/vault/a.md
deny ¦ Read(*) · Read(!*/) · Read(!*.md) ¦ /p/a · /p/sub/a ¦ /p/a.md · /p/sub/a.md
deny ¦ Read(*.key) · Read(!demo/**) ¦ /p/a.key ¦ /p/demo/a.key
deny allow ¦ WebFetch(domain:a.org) ¦ fetch a.org · fetch A.ORG. ¦ fetch b.a.org
deny allow ¦ WebFetch(domain:*.a.org) ¦ fetch b.a.org · fetch c.b.a.org ¦ fetch a.org
deny allow ¦ WebFetch(domain:a.*) ¦ fetch a.net ¦ fetch a.b.net
deny allow ¦ WebFetch(domain:*) ¦ fetch a.b.net ¦
"""


@pytest.mark.parametrize("row", TABLE.strip().splitlines(), ids=lambda row: row.split(" ¦")[1].strip())
def test_a_rule_means_what_the_page_says(row):
    [effects], rules, covered, spared = ([*filter(None, part.strip().split(" · "))] for part in row.split("¦"))
    for effect in effects.split():
        judge = policy(effect, rules)
        assert not judge.problems
        assert [use for use in (*covered, *spared) if applies(judge, effect, use)] == covered, effect


def test_lists_and_files_combine():
    def combined(*lists):
        return Policy([RuleList(str(at), *each, from_editor=True) for at, each in enumerate(lists)], ("/p",), "/h")

    narrow = ("allow", ("Bash(gsutil ls)",))
    for effect in ("deny", "ask"):
        assert applies(combined(narrow, (effect, ("Bash(gsutil *)",))), effect, "gsutil ls")
    assert applies(combined(("deny", ("Read(.token)",)), ("deny", ("Read(!.token)",))), "deny", "/p/.token")
    users = policy("deny", ["Read(/vault/**)"], anchor="/h/.claude")
    assert applies(users, "deny", "/h/.claude/vault/a") and not applies(users, "deny", "/p/vault/a")
    linked = combined(("allow", ("Read(./app/**)",)), ("deny", ("Read(~/.ssh/**)",)))
    assert linked.decide_path("Read", "/p/app/key", "/h/.ssh/id").rule.text == "Read(~/.ssh/**)"


def test_case_counts_only_where_the_disk_tells_it_apart():
    rules = ["Read(./.env)", "Read(café/*.PEM)", "Bash(git push *)"]
    for use in ("/p/.ENV", "/P/.env", "/p/CAFE\u0301/a.pem", "GIT push"):
        assert applies(policy("deny", rules, ignores_case=True), "deny", use)
        assert not applies(policy("deny", rules), "deny", use)


def settings(box, file, **permissions):
    box.write(file, json.dumps({"permissions": permissions}))


def hook_denies(box, tool, **given):
    event = {"hook_event_name": "PreToolUse", "cwd": str(box.project), "tool_name": tool, "tool_input": given}
    return '"deny"' in box.cli("hook", "claude-code", input=json.dumps(event)).stdout


def test_a_broken_file_takes_no_other_files_denies_from_the_hook(box):
    box.configure({"policy.deny": ["Bash(shipit *)"]})
    settings(box, box.home / ".claude/settings.json", deny=["Bash(broken", "Read(.token)"])
    box.write(".claude/settings.json", "{")
    for typo in ("[sandbox", 'policy.deny = ["Bash(sink *)"]\nsandbx.mode = 1'):
        box.write(".ctxbox.toml", typo)
        assert hook_denies(box, "Bash", command="shipit now") and hook_denies(box, "Bash", command="wc <.token")
        assert ".ctxbox.toml" in box.refused("shell", "true")
    assert hook_denies(box, "Bash", command="sink it") and not hook_denies(box, "Bash", command="ls")


def test_personal_settings_hold_in_every_folder_of_the_repository(box):
    box.git_repository()
    box.sh("git worktree add -q ../tree && mkdir -p app ../tree/app")
    settings(box, ".claude/settings.local.json", deny=["Bash(shipit *)", "Read(./.token)"])
    settings(box, ".claude/settings.json", deny=["Bash(true)"])
    for folder in (box.project / "app", box.root / "tree/app"):
        there = {"cwd": folder, "env": {"CLAUDE_PROJECT_DIR": str(folder)}}
        assert "settings.local.json" in box.refused("shell", "shipit now", **there)
        assert box.ok("shell", "true; echo ran", **there) == "ran"
        for token in (box.write(folder / ".token", "x"), box.write(".token", "x")):
            assert "Read(./.token)" in box.call_error("ctx_index", {"path": str(token)}, **there)


def test_a_rule_that_the_editor_passes_over_is_named_and_stops_nothing(box):
    skipped = ["WebFetch(prompt:*key*)", "WebFetch(url:https://a.test/*)", "Stop Task", "Write(docs/**)"]
    settings(box, box.home / ".claude/settings.json", deny=skipped, allow=["*"])
    assert box.ok("shell", "echo ran") == "ran"
    [check] = (each for each in box.call("doctor", {"runtimes": False})["checks"] if each["name"] == "config")
    assert check["status"] == "warn" and all(f"{rule} in " in check["detail"] for rule in [*skipped, "*"])
    assert box.cli("log", "--refused").stdout == "Nothing has been refused here.\n"
    box.configure({"policy.allow": ["Bash(echo *)"]})
    assert "no rule allows it" in box.refused("shell", "ls")
