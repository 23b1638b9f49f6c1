"""Seatbelt can't run on Linux, so these go as far as its profile and command line."""

from msgspec.structs import replace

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


def last_rule(path, operation, plan=PLAN):
    """The action of the last path rule for this operation that covers `path`."""
    profile, parameters = build_profile(plan, COMMAND, [])
    verdict = None
    for line in profile.splitlines():
        head = line.partition(" (")[0].split()
        if any(
            word == operation or (word.endswith("*") and operation.startswith(word[:-1])) for word in head
        ):
            for place, name in parameters.items():
                below = path.startswith(f"{place}/") and f'(subpath (param "{name}"))' in line
                if below or (path == place and f'(literal (param "{name}"))' in line):
                    verdict = head[0][1:]
    return verdict


def test_paths_travel_as_parameters(monkeypatch):
    monkeypatch.setattr("os.confstr", {65537: "/folders/T/", 65538: "/folders/C/"}.get)
    spec = Seatbelt().render(PLAN, COMMAND)
    assert f"-DP2=/folders/T/{spec.env['DIRHELPER_USER_DIR_SUFFIX']}" in spec.argv
    program, flag, profile, *rest = spec.argv
    assert (program, flag, rest[-3:]) == ("/usr/bin/sandbox-exec", "-p", ["--", "/bin/sh", "-x"])
    assert f"-DP0={ROOT}" in rest and "allow default" not in profile and "(deny default)" in profile
    assert profile.count("(") == profile.count(")")


def test_the_last_matching_rule_gives_the_plan():
    assert last_rule(f"{ROOT}/a.txt", "file-write-data") == "allow"
    assert last_rule("/Users/a/other", "file-write-data") is None
    assert last_rule(f"{ROOT}/.git/hooks/pre-commit", "file-write-create") == "deny"
    assert last_rule(f"{ROOT}/.mcp.json", "file-write-create") == "deny"
    assert last_rule(f"{ROOT}/.git", "file-write-unlink") == "deny"
    assert last_rule(f"{ROOT}/.git/index", "file-write-unlink") == "allow"
    assert last_rule("/Users/a/.ssh/id", "file-read-data") == "deny"
    assert last_rule("/Users/a/.ssh/id", "file-read-metadata") is None
    assert last_rule("/data/config.toml", "file-read-data") == "deny"
    assert last_rule("/data/projects/p/cache/x", "file-write-data") == "allow"
    assert last_rule("/data/tmp/1/in/script", "file-read-data") == "allow"
    assert last_rule("/data/tmp/1/in/script", "file-write-data") == "deny"
    assert last_rule("/data/tmp/1/tmp/s", "network-outbound") == "allow"
    assert last_rule("/data/run/daemon.sock", "network-outbound") is None


def test_the_network_opens_only_on_request():
    assert "remote ip" not in build_profile(PLAN, COMMAND, [])[0]
    assert '(remote ip "*:*")' in build_profile(replace(PLAN, network="allow"), COMMAND, [])[0]


def test_what_deny_default_leaves_open_is_closed_and_a_hidden_folder_can_be_listed():
    profile, names = build_profile(
        replace(PLAN, hidden=(*PLAN.hidden, Hidden(f"{ROOT}/keys", True, 7))), COMMAND, []
    )
    assert profile.index("(deny process-info*)") < profile.index("(allow process-info* (target")
    assert "(deny system-fcntl (fcntl-command 80 110))" in profile
    [listing] = (line for line in profile.splitlines() if "vnode-type DIRECTORY" in line)
    assert f'"{names[f"{ROOT}/keys"]}"' in listing and f'"{names["/Users/a/.ssh"]}"' not in listing
