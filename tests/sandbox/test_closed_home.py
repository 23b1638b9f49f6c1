"""HOME is closed: what jobs and tools can still read there, and what a reply says of the rest."""

import json
import os
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxbox.system import SYSTEM
from ctxboxd.grants.settings import without_secrets
from ctxboxd.project import workspace_at
from ctxboxd.sandbox.backends.seatbelt import build_profile
from ctxboxd.sandbox.home.view import Needs, home_view
from ctxboxd.sandbox.plan import Invocation, Plan, Scratch
from sandbox.test_seatbelt import evaluate

SECRET = "made-up-tamarind"
FOLDERS = """. Downloads Documents Desktop code code/other code/other/backend .config .config/unheard-of .cache/tool .local
    .local/share/app .local/state/app .cargo .npm/_logs .m2 .gradle/daemon/9 .gem .bun .nvm .conda go/src/client .dotnet
    .cache/pypoetry .cache/uv .cache/pip .local/share/uv .config/git .config/mise .virtualenvs/other/bin R/analysis
    .fly tools Library/Application*Support/sops Library/Preferences/helm .nuget .hex .yarn .conan2 .local/share/pnpm"""
NAMES = ".env.production token.json prod.pem keys.csv .toolrc notes.txt terraform.tfstate auth.yaml".split()
# These are in view, beside the secrets.
TOOLS = f""".cargo/registry/a .npm/_cacache/a .m2/repository/a .gradle/caches/modules-2/a .gem/ruby/a .nvm/versions/a
    go/pkg/mod/a {SYSTEM.caches[2:]}/pypoetry/virtualenvs/a .local/share/uv/python/a .config/git/ignore
    R/x86_64-library/a .fly/bin/a tools/bin/a tools/lib/a""".split()


@pytest.fixture(params=["bubblewrap", pytest.param("landlock", marks=pytest.mark.slow)])
def box(make_box, request):
    if sys.platform != "linux":
        return make_box(None, "ordinary", all_in_home=True)
    return make_box(request.param, "ordinary", all_in_home=True)


def plant_secrets(box):
    """Returns the paths of 100 secrets. Every folder gets one."""
    folders, chance = FOLDERS.split(), random.Random(31)
    places = {f"{folder}/{chance.choice(NAMES)}" for folder in folders}
    while len(places) < 100:
        places.add(f"{chance.choice(folders)}/{chance.choice(NAMES)}")
    for name in TOOLS:
        box.write(box.home / name, "quince\n")
    box.env["PATH"] += f":{box.home}/.fly/bin:{box.home}/tools/bin:{box.home}"
    return [str(box.write(box.home / place.replace("*", " "), SECRET).resolve()) for place in sorted(places)]


def suggestion(box, script, language="shell"):
    reply = box.run(language, script).stdout
    assert "`ctxbox allow " in reply, reply
    return reply.rpartition("`ctxbox allow ")[2].partition("`")[0].replace(str(box.home), "~")


def test_no_job_reads_a_secret_wherever_it_is(box):
    secrets = plant_secrets(box)
    box.write("list", "\n".join(secrets))
    script = f"""xargs -d '\\n' cat <list; grep -rhs {SECRET[:9]} ~ --exclude-dir=ctxbox; cd; cat {" ".join(TOOLS)}"""
    output = box.run("shell", f"exec 2>/dev/null; {script}").stdout
    assert SECRET not in output and output.count("quince") == len(TOOLS)


@pytest.mark.slow
def test_no_tool_reads_a_secret_either(make_box):
    box = make_box(None, "ordinary", all_in_home=True)
    secrets, wire = plant_secrets(box), box.bridge()
    (box.project / "file-link").symlink_to(secrets[-1])
    (box.project / "folder-link").symlink_to(box.home / "Documents")
    replies = [wire.tool("ctx_index", path=path) for path in (".", "~", "..", "folder-link", str(box.root))]
    for path in (*secrets, "file-link"):
        replies += [wire.tool("ctx_read", id=path), wire.tool("ctx_index", path=path)]
        replies.append(wire.tool("ctx_execute_file", path=path, language="shell", code='cat "$FILE"'))
        assert all("closed to scripts" in reply for reply in replies[-3:]), replies[-3:]
    replies.append(wire.tool("ctx_search", queries=["tamarind", "made up"]))
    assert not [reply for reply in replies if SECRET in reply]
    assert "quince" in wire.tool("ctx_read", id="~/.cargo/registry/a")
    assert "def " in wire.tool("ctx_read", id=json.__file__, grep="def dumps")


def test_the_seatbelt_profile_closes_the_same(make_box):
    box = make_box(all_in_home=True)
    secrets, home, root = plant_secrets(box), str(box.home), str(box.project)
    view = home_view(Needs(home, workspace_at(root, home), tuple(box.env.items()), (), (), (root,)))
    profile = build_profile(Plan(writable=(root,), home=view), Invocation([], {}, root, Scratch("/scratch")), [])
    for operation in ("file-read-data", "file-read-xattr", "file-clone"):
        assert {evaluate(*profile, operation, path) for path in secrets} == {"deny"}
    readable = [f"{root}/a", "/usr/lib/a", *(f"{home}/{name}" for name in TOOLS if "git" not in name)]
    assert {evaluate(*profile, "file-read-data", path) for path in readable} == {"allow"}


@pytest.mark.slow
def test_programs_on_path_get_what_they_need(box):
    box.sh(f"{sys.executable} -m venv --without-pip ~/opt/venv")
    [packages] = box.home.glob("opt/venv/lib/*/site-packages")
    box.write(packages / "greeting.py", "print('from a venv')")
    box.write(box.home / "opt/app/bin/linked", f"#!{box.home}/opt/venv/bin/python\nimport greeting", 0o755)
    box.write(box.home / "opt/app/.env", SECRET)
    box.write(box.home / "sdk/bin/plain", f"#!/bin/sh\ncat {box.home}/sdk/share/text", 0o755)
    box.write(box.home / "sdk/share/text", "from beside it\n")
    box.sh("mkdir -p ~/.local/bin; cd; ln -s opt/app current; ln -s ../../current/bin/linked .local/bin; ln -s sdk now")
    box.env["PATH"] += f":{box.home}/.local/bin:{box.home}/now/bin"
    box.write(box.home / "tool/main.py", "#!/usr/bin/env python3\nimport helper", 0o755)
    box.write(box.home / "tool/helper.py", "print('from a module')")
    box.sh("ln -s ~/tool/main.py ~/.local/bin/imports")
    assert box.ok("shell", "linked; plain; imports") == "from a venv\nfrom beside it\nfrom a module"
    assert SECRET not in box.run("shell", "cat ~/opt/app/.env").stdout


@pytest.mark.slow
def test_secrets_in_what_is_shown_stay_hidden(box):
    for name, text in {
        "pylib/.env": "A={}",
        ".cache/pre-commit/patch1-2": "{}",
        "miniconda3/envs/other/etc/conda/activate.d/env_vars.sh": "export DB_PASS={}",
        ".nvm/versions/node/v22/etc/npmrc": "//a.test/:_authToken={}",
        ".condarc": "channels: [https://a.test/t/{}/main]",
        "code/.cargo/config.toml": 'mode = "quince"\ntoken = "{}"',
    }.items():
        box.write(box.home / name, text.format(SECRET))
    box.write(".pre-commit-config.yaml")
    (box.project / ".env").symlink_to(box.home / "pylib/.env")
    box.env["PYTHONPATH"] = f"{box.home}/pylib"
    output = box.run("shell", f"grep -rhs -e {SECRET[:9]} -e quince ~ --exclude-dir=ctxbox").stdout
    assert SECRET not in output and ("quince" in output or box.backend != "bubblewrap")
    assert SECRET not in box.cli("read", "~/pylib/.env").stdout


@pytest.mark.slow
def test_a_repositorys_hooks_and_included_settings_hold(box):
    box.git_repository()
    hook = box.write(box.home / "company/pre-commit", "#!/bin/sh\necho checked; exit 1", 0o755)
    box.write(box.home / "work-config", "[user]\nname = Worker")
    box.sh(f"git config include.path ~/work-config; ln -s {hook} .git/hooks")
    done = box.run("shell", "git config user.name; git commit --allow-empty -m one 2>&1")
    assert done.returncode and "Worker\nchecked" in done.stdout


@pytest.mark.slow
def test_the_projects_own_files_open_nothing(box):
    box.git_repository()
    box.write(box.home / "code/other/bin/tool", SECRET, 0o755)
    box.write(box.home / "code/other/file", SECRET)
    box.env |= {"PATH": f"{box.project}/bin:{box.env['PATH']}", "PYTHONPATH": f"{box.project}/src"}
    planting = """ln -s ../other/bin bin; ln -s ../other src; ln -s ~/code/other .venv
        mkdir -p .git/worktrees/x; echo ~/code/other/.git >.git/worktrees/x/gitdir"""
    box.run("shell", planting)
    assert SECRET not in box.run("shell", "cat ../other/file ../other/bin/tool").stdout


@pytest.mark.slow
def test_worktrees_and_the_rest_of_the_checkout_are_in_view(box):
    box.write("sub/file", "below")
    box.write("top", "above\n")
    box.sh("git init -q; git add .; git commit -qm one; git worktree add -q ~/elsewhere")
    box.write(box.home / "code/.tool-versions", "pinned\n")
    script = "cat ../top ~/elsewhere/top ../../.tool-versions; git status --short"
    assert box.ok("shell", script, env={"CLAUDE_PROJECT_DIR": f"{box.project}/sub"}) == "above\nabove\npinned"
    assert box.ok("shell", "cat ~/code/app/top", cwd=box.home / "elsewhere") == "above"


@pytest.mark.slow
def test_gits_settings_are_read_without_their_secrets(box):
    box.git_repository()
    box.write(box.home / "dotfiles/gitconfig", "[include]\npath = ~/dotfiles/work\n[core]\nexcludesFile = ~/ignored\n")
    box.write(box.home / "dotfiles/work", f'[user]\nname = Worker\n[http]\nextraHeader = "Authorization: {SECRET}"\n')
    box.write(box.home / "dotfiles/zshrc", SECRET)
    box.write(box.home / "ignored", "*.mine\n")
    box.sh("ln -sf dotfiles/gitconfig ~/.gitconfig; touch a.mine")
    assert box.ok("shell", "git config user.name; git status --short") == "Worker"
    assert SECRET not in box.run("shell", "git config --list; cat ~/dotfiles/*").stdout
    assert SECRET not in box.cli("read", box.home / "dotfiles/work").stdout


@pytest.mark.parametrize(
    "line",
    [
        'token = "VALUE"',
        "\tsmtpPass = VALUE",
        '[url "https://x-access-token:VALUE@example.test/"]',
        "GOPROXY=https://ada:VALUE@example.test,direct",
        "credentials { password 'VALUE' }",
        '"//example.test/:_authToken" "VALUE"',
        '{"STRIPE_KEY": "VALUE", "other": 1}',
        'helper = "!f() { echo password=VALUE; }; f"',
    ],
)
@given(value=st.from_regex(r"\A[A-Za-z][A-Za-z0-9+_-]{5,30}\Z"))
def test_a_secret_is_left_out_of_settings(line, value):
    copy = without_secrets(f"before = 1\n{line.replace('VALUE', f'zq{value}')}\nafter = 2\n")
    assert "zq" not in copy and copy.startswith("before = 1\n") and copy.endswith("\nafter = 2\n")
    assert copy.count('"') == line.count('"')


def test_ordinary_settings_stay_whole():
    text = """signingkey = ABCDEF12\ncredential-provider = "cargo:token"\nurl = https://org@example.test/a
        password = System.getenv("PW")\nkeyring.enabled = false\ntoken = "${TOKEN}"\nuseToken = true\n"""
    assert without_secrets(text) == text


@pytest.mark.slow
def test_a_failure_names_the_narrowest_read(box):
    box.write(box.home / "Downloads/in.csv", "a,b")
    box.write(box.home / "code/lib/pyproject.toml")
    box.write(box.home / "code/lib/src/shared/__init__.py", "print('imported')")
    box.write(box.home / "code/lib/.env.production", SECRET)
    assert suggestion(box, "wc -l ~/Downloads/in.csv") == "read ~/Downloads/in.csv"
    assert suggestion(box, "echo >~/Downloads/in.csv") == "write ~/Downloads/in.csv"
    assert suggestion(box, "open('../lib/src/shared/__init__.py')", "python") == "read ~/code/lib"
    assert "allow read" in box.run("shell", "grep -qs a ~/Downloads/in.csv || echo none").stderr
    assert "allow read" in box.run("shell", "find ~ -name '*.csv' | wc -l").stderr
    assert "allow read" in box.run("python", "import pathlib; (pathlib.Path.home() / 'Downloads').exists()").stderr
    assert "allow" not in box.run("shell", "cat ~/Downloads/missing").stdout

    box.sh(f"{sys.executable} -m venv --without-pip .venv")
    box.write(next(box.project.glob(".venv/lib/*/site-packages")) / "lib.pth", f"{box.home}/code/lib/src\n")
    assert suggestion(box, "import shared", "python") == "read ~/code/lib"
    assert box.at_a_terminal("y", "allow", "read", box.home / "code/lib")[0]
    assert box.ok("python", "import shared") == "imported"
    assert SECRET not in box.run("shell", "cat ../lib/.env.production").stdout


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["node", "go", "cargo"])
def test_a_dependency_on_a_sibling_takes_one_step(box, tool):
    files, set_up, script = {
        "node": (
            {"lib/package.json": '{"name": "shared"}', "lib/index.js": "console.log('linked')"},
            "mkdir node_modules; ln -s ../../lib node_modules/shared",
            "node -e \"require('shared')\"",
        ),
        "go": (
            {
                "lib/go.mod": "module a.test/shared\n",
                "lib/a.go": 'package shared\nfunc init() { println("linked") }',
                "app/go.mod": "module app\ngo 1.19\nrequire a.test/shared v0.0.0\nreplace a.test/shared => ../lib\n",
                "app/a.go": 'package main\nimport _ "a.test/shared"\nfunc main() {}',
            },
            "true",
            "go list -deps . && echo linked",
        ),
        "cargo": (
            {
                "lib/Cargo.toml": '[package]\nname = "shared"\nversion = "1.0.0"\n',
                "lib/src/lib.rs": "",
                "app/Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\n[dependencies]\nshared.path = "../lib"\n',
                "app/src/lib.rs": "",
            },
            "true",
            "cargo check && echo linked",
        ),
    }[tool]
    box.which(tool)
    for name, text in files.items():
        box.write(box.home / "code" / name, text)
    box.sh(set_up)
    assert suggestion(box, script) == "read ~/code/lib"
    box.configure({"sandbox.read": ["~/code/lib"]})
    assert "linked" in box.ok("shell", script)


@pytest.mark.slow
def test_the_user_can_index_any_folder_and_it_stays_searchable(make_box):
    box = make_box(all_in_home=True)
    box.write(box.home / "notes/a.md", "zebra crossing")
    box.write(box.home / "private/b.md", "zebra secrets")
    assert "ctxbox allow read" in box.call_error("ctx_index", {"path": "~/notes"})
    assert box.cli("index", box.home / "notes").returncode == 0
    box.write(box.home / "notes/a.md", "zebra stripes")
    (box.home / "notes/link.md").symlink_to(box.home / "private/b.md")
    box.cli("daemon", "stop")
    found = box.call("ctx_search", {"queries": "zebra"})["text"]
    assert "stripes" in found and "secrets" not in found


@pytest.mark.slow
def test_a_session_never_reads_a_file_that_has_been_replaced(box):
    box.write(box.home / "Downloads/in.csv", "old")
    box.configure({"sandbox.read": ["~/Downloads/in.csv"]})
    assert box.ok("shell", "cat ~/Downloads/in.csv", "--session", "s") == "old"
    box.sh("cd ~/Downloads; echo new >part; mv part in.csv")
    assert box.ok("shell", "cat ~/Downloads/in.csv", "--session", "s").startswith("new")


@pytest.mark.slow
def test_what_home_links_to_on_another_disk_is_closed_too(box):
    for name in ("documents/a", "zshrc", "cache/pre-commit/db.db", "cache/other/a"):
        box.write(box.root / "disk" / name, "quince" if "pre-commit" in name else SECRET)
    box.sh(f"cd; d={box.root}/disk; ln -s $d/documents Documents; ln -s $d/zshrc .zshrc; ln -s $d/cache .cache")
    output = box.run("shell", "cat ~/.cache/pre-commit/db.db ~/Documents/a ~/.zshrc ~/.cache/other/a").stdout
    assert "quince" in output and SECRET not in output
    assert box.at_a_terminal("y", "allow", "read", box.home / "Documents")[0]
    assert box.ok("shell", "cat ~/Documents/a") == SECRET


def test_other_peoples_homes_are_closed(tmp_path):
    home = str(tmp_path)
    view = home_view(Needs(home, workspace_at(home, home), (), (), (), ()))
    present = [path for path in ("/home", "/Users", "/root", "/media", "/Volumes") if os.path.isdir(path)]
    assert all(view.closes(f"{os.path.realpath(path)}/someone/file") for path in (home, *present))


@pytest.mark.slow
def test_one_setting_opens_home_but_not_its_logins(box):
    box.write(box.home / "Documents/a", "quince")
    box.write(box.home / ".aws/credentials", SECRET)
    box.configure({"sandbox.hideHome": False})
    output = box.run("shell", "cat ~/Documents/a ~/.aws/credentials").stdout
    assert "quince" in output and SECRET not in output and "quince" in box.cli("read", "~/Documents/a").stdout
