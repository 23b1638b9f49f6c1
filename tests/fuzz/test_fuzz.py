"""A short, seeded round of each fuzzer, and the inputs that longer rounds have found."""

import random

import pytest

from ctxboxd.config.schema import parse_layer
from ctxboxd.editors.hooks.call_analysis import CallAnalysis
from ctxboxd.editors.hooks.context import parse_event
from ctxboxd.support.errors import Refusal
from fuzz import growth, live
from fuzz.targets import DENYING, PROJECT, TARGETS, Target, policy
from harness import http_server


@pytest.mark.parametrize("name", TARGETS)
def test_made_up_input(name):
    chance = random.Random(name)
    for _ in range(400):
        TARGETS[name].check(TARGETS[name].made_up(chance))


@pytest.mark.slow
def test_odd_calls_and_events_never_crash_the_daemon(box):
    assert live.crashes(box, 900, seed=1) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "repeated", "end"),
    [
        ("scripts", b"", b"ab", b""),
        ("scripts", b"", b"\n", b"fork"),
        ("scripts", b'"', b'\\"', b""),
        ("scripts", b"", b'r#"%x(qx{/*', b""),
        ("scripts", b"", b'R"(@"#include char *', b""),
        ("chunking", b"", b'\\"/* ', b""),
        ("shell", b"", b"\\ab{", b"$x,"),
        ("proxy", b"", b" ", b"\0"),
        ("hooks", b"", b"/a", b""),
        ("settings", b"", b"a.", b"a=1"),
        ("settings", b"", b"true", b"a=-"),
    ],
)
def test_input_that_invites_quadratic_work(name, start, repeated, end):
    assert growth.problem_with(TARGETS[name], (start, repeated, end, b""), sizes=(25_000, 250_000)) is None


@pytest.mark.slow
def test_the_bound_on_growth_catches_quadratic_work():
    quadratic = Target(lambda data: [data.count(b"a") for _ in data[::20]], [])
    assert growth.problem_with(quadratic, (b"", b"a", b"", b""), sizes=(25_000, 250_000))


@pytest.mark.slow
def test_a_script_that_would_take_too_long_to_judge_is_refused():
    doubling = "".join(f"x{level}='{f'eval $x{level + 1}; ' * 100}'\n" for level in range(9)) + "eval $x0"
    for code in ("|" * 50_000, doubling, f"x={'a' * 4000}; echo {'$x' * 100_000}"):
        decision = DENYING.decide_script("shell", code, PROJECT)
        assert decision.effect == "deny" and "can't be checked" in decision.explanation


def test_a_hook_still_sees_the_plain_commands_of_a_tangled_script():
    command = "|" * 50_000 + "\nshipit now; if A=1 ctxbox trust; then :; fi"
    judge = CallAnalysis(parse_event({"tool_name": "Bash", "tool_input": {"command": command}}), DENYING, PROJECT, "/")
    assert judge.denial().subject == "shipit now" and "only the user" in judge.widening("/nowhere/config")


@pytest.mark.parametrize(
    ("language", "code", "effect"),
    [
        ("javascript", "/* don't touch src/*.js */ execSync('shipit a')", "deny"),
        ("javascript", "/[/*]/.test(a); execSync('shipit a')", "deny"),
        ("javascript", "/* old:\nexecSync('shipit a')\nfor src/*.js */ 1", "allow"),
        ("shell", "{,shipit,a}", "deny"),
        ("shell", "cat > a <<E\n" + "x $(date\n) y\n" * 300 + "E", "allow"),
        ("shell", "cat > a <<E\nx $(date\nshipit a) y\nE", "deny"),
    ],
)
def test_bounding_the_work_changes_no_decision(language, code, effect):
    assert DENYING.decide_script(language, code, PROJECT).effect == effect


def test_patterns_in_a_projects_own_files_are_bounded():
    assert policy([f"WebFetch(domain:{'*a' * 30}b)"]).decide_host("a" * 60).effect == "allow"
    assert "characters long" in policy(deny=[f"Read({'[a' * 5000})"]).problems[0]
    with pytest.raises(Refusal, match="dotted parts"):
        parse_layer(b"a." * 100 + b"a = 1", "file")


def test_a_long_script_is_judged_like_a_short_one(box):
    box.configure({"policy.deny": ["Bash(shipit *)"]})
    padding = "true\n" * 5000
    assert box.ok("shell", f"{padding}echo ok") == "ok"
    assert "Bash(shipit *)" in box.refused("shell", f"{padding}shipit now")
    assert box.call("check", {"command": f"{padding}shipit now"})["decision"] == "deny"


def test_the_proxy_refuses_a_header_of_blanks(bubblewrapped):
    with http_server(lambda _: "hello") as server:
        bubblewrapped.configure({"sandbox.allowHosts": [f"localhost:{server.port}"]})
        script = f"""
import os, socket
link = socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2])))
link.sendall(b"GET http://localhost:{server.port}/ HTTP/1.1\\r\\nHost: a\\r\\nA:" + b" " * 5000 + b"\\r\\n\\r\\n")
print(link.recv(200))
"""
        assert "too many blanks" in bubblewrapped.ok("python", script) and not server.requests
