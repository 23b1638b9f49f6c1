"""Seatbelt can't run on Linux, so these tests check its command line, and evaluate its profile with a model."""

import re
from fnmatch import fnmatchcase

import pytest
from msgspec.structs import replace

from ctxboxd.policy.home_view import HomeView
from ctxboxd.sandbox.backends.seatbelt import Seatbelt, build_profile
from ctxboxd.sandbox.plan import Hidden, Invocation, Plan, Scratch

ROOT = '/Users/a/my ") (allow default) ; 项目'
PLAN = Plan(
    writable=(ROOT, "/data/projects/p/cache"),
    protected=(f"{ROOT}/.git/hooks", f"{ROOT}/.mcp.json"),
    read_only=((f"{ROOT}/.git/hooks", 1),),
    hidden=(Hidden("/Users/a/.ssh", True),),
    private=("/data",),
)
COMMAND = Invocation(argv=["/bin/sh", "-x"], env={"A": "1"}, cwd=ROOT, scratch=Scratch("/data/tmp/1"))


def parse(profile):
    """Returns a profile's rules as nested lists of words."""
    stack = [[]]
    for token in re.findall(r'[()]|#?"[^"]*"|[^\s()]+', profile):
        if token == "(":
            stack.append([])
        elif token == ")":
            finished = stack.pop()
            stack[-1].append(finished)
        else:
            stack[-1].append(token.lstrip("#").strip('"'))
    [rules] = stack
    return rules


def evaluate(profile, parameters, operation, path, is_dir=False):
    """Returns "allow" or "deny", as Seatbelt would decide for an operation on a path.

    The last matching rule that names the operation in full decides. Only if there is none does the last matching
    rule with a `*` decide, and after that the default.
    """
    paths = {name: value for value, name in parameters.items()}

    def matches(condition):
        match condition:
            case [kind, ["param", name]]:
                return matches([kind, paths[name]])
            case ["literal", value]:
                return path == value
            case ["subpath", value]:
                return path.startswith(f"{value}/")
            case ["regex", pattern]:
                return bool(re.search(pattern, path))
            case ["vnode-type", "DIRECTORY"]:
                return is_dir
            case ["require-all", *parts]:
                return all(map(matches, parts))
            case ["require-any", *parts]:
                return any(map(matches, parts))
            case ["require-not", part]:
                return not matches(part)
            case ["extension", _] | ["remote" | "local", "ip", _]:
                return False
        raise AssertionError(f"the model doesn't know the filter {condition}")

    by_name = by_wildcard = default = None
    for action, *words in parse(profile):
        operations = [word for word in words if isinstance(word, str)]
        filters = [word for word in words if isinstance(word, list)]
        if operations == ["default"]:
            default = action
        if not any(fnmatchcase(operation, pattern) for pattern in operations):
            continue
        if filters and not any(map(matches, filters)):
            continue
        if operation in operations:
            by_name = action
        else:
            by_wildcard = action
    return by_name or by_wildcard or default


def verdict(operation, path, plan=PLAN, is_dir=False):
    return evaluate(*build_profile(plan, COMMAND, []), operation, path, is_dir)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("", "deny"),
        ("(allow file-read*)", "allow"),
        ("(allow file-read*) (deny file-read*)", "deny"),
        ("(deny file-read-data) (allow file-read-data)", "allow"),
        ("(deny file-read-data) (allow file-read*)", "deny"),
        ('(deny file-read-data (literal "/other")) (allow file-read*)', "allow"),
    ],
)
def test_the_model_puts_a_named_operation_before_a_wildcard(rules, expected):
    assert evaluate(f"(deny default) {rules}", {}, "file-read-data", "/file") == expected


def test_paths_travel_as_parameters(monkeypatch):
    monkeypatch.setattr("os.confstr", {65537: "/folders/T/", 65538: "/folders/C/"}.get)
    spec = Seatbelt().render(PLAN, COMMAND)
    assert f"-DP2=/folders/T/{spec.env['DIRHELPER_USER_DIR_SUFFIX']}" in spec.argv
    program, flag, profile, *rest = spec.argv
    assert (program, flag, rest[-3:]) == ("/usr/bin/sandbox-exec", "-p", ["--", "/bin/sh", "-x"])
    assert f"-DP0={ROOT}" in rest and "allow default" not in profile and "(deny default)" in profile
    assert profile.count("(") == profile.count(")")


@pytest.mark.parametrize(
    ("operation", "path", "expected"),
    [
        ("file-write-data", f"{ROOT}/a.txt", "allow"),
        ("file-read-data", "/Users/a/other", "allow"),
        ("file-write-data", "/Users/a/other", "deny"),
        ("file-write-create", f"{ROOT}/.git/hooks/pre-commit", "deny"),
        ("file-write-data", f"{ROOT}/.git/hooks/pre-commit", "deny"),
        ("file-write-create", f"{ROOT}/.mcp.json", "deny"),
        ("file-write-unlink", f"{ROOT}/.git", "deny"),
        ("file-write-unlink", f"{ROOT}/.git/index", "allow"),
        ("file-read-data", "/Users/a/.ssh/id", "deny"),
        ("file-read-metadata", "/Users/a/.ssh/id", "allow"),
        ("file-read-data", "/data/config.toml", "deny"),
        ("file-read-data", "/data/projects/p/cache/x", "allow"),
        ("file-write-data", "/data/projects/p/cache/x", "allow"),
        ("file-read-data", "/data/tmp/1/in/script", "allow"),
        ("file-write-data", "/data/tmp/1/in/script", "deny"),
        ("file-read-data", "/data/tmp/1/tmp/file", "allow"),
        ("network-outbound", "/data/tmp/1/tmp/s", "allow"),
        ("network-outbound", "/data/run/daemon.sock", "deny"),
        ("file-read-data", "/dev/ttys001", "deny"),
        ("file-write-data", "/dev/ttys001", "deny"),
        ("file-ioctl", "/dev/ttys001", "deny"),
        ("file-ioctl", "/dev/ptmx", "allow"),
        ("file-write-data", "/dev/tty", "allow"),
    ],
)
def test_the_profile_enforces_the_plan(operation, path, expected):
    assert verdict(operation, path) == expected


@pytest.mark.parametrize("folder", [ROOT, "/data/projects/p/cache"])
def test_a_hidden_file_in_a_writable_folder_stays_closed(folder):
    plan = replace(PLAN, hidden=(Hidden(f"{folder}/.env", False, 7),))
    assert verdict("file-read-data", f"{folder}/.env", plan) == "deny"
    assert verdict("file-write-data", f"{folder}/.env", plan) == "deny"


def test_the_network_opens_only_on_request():
    assert "remote ip" not in build_profile(PLAN, COMMAND, [])[0]
    assert '(remote ip "*:*")' in build_profile(replace(PLAN, network="allow"), COMMAND, [])[0]


def test_loopback_opens_no_other_host():
    assert "local ip" not in build_profile(PLAN, COMMAND, [])[0]
    rules = parse(build_profile(replace(PLAN, opens_loopback=True), COMMAND, [])[0])
    outbound = [part for rule in rules if "network-outbound" in rule for part in rule if part[1] == "ip"]
    assert outbound == [["remote", "ip", "localhost:*"]]
    assert ["allow", "network-inbound", ["local", "ip", "localhost:*"]] in rules


def test_a_job_has_temporary_files_and_the_users_stay_closed():
    plan = replace(PLAN, home=HomeView(closed=("/folders/T",)))
    profile = build_profile(plan, COMMAND, ["/folders/T/own"])
    for operation in ("file-read-data", "file-write-create", "network-outbound"):
        assert evaluate(*profile, operation, "/folders/T/own/file") == "allow"
        assert evaluate(*profile, operation, "/folders/T/users") == "deny"
    assert evaluate(*profile, "file-write-data", "/private/var/tmp/sh-thd-1") == "deny"


def test_what_deny_default_leaves_open_is_closed():
    profile, _ = build_profile(PLAN, COMMAND, [])
    assert profile.index("(deny process-info*)") < profile.index("(allow process-info* (target")
    assert "(deny system-fcntl (fcntl-command 80 110))" in profile


def test_a_hidden_folder_can_be_listed_only_in_the_workspace():
    plan = replace(PLAN, hidden=(*PLAN.hidden, Hidden(f"{ROOT}/keys", True, 7)))
    assert verdict("file-read-data", f"{ROOT}/keys", plan, is_dir=True) == "allow"
    assert verdict("file-read-data", f"{ROOT}/keys/id", plan) == "deny"
    assert verdict("file-read-data", "/Users/a/.ssh", plan, is_dir=True) == "deny"
