"""What jobs write to tools' folders in HOME: private to the project, and never the user's copy."""

import json
import os
import random
import sys
from pathlib import Path

import pytest

from harness import unavailable, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="overlays are Linux's")


@pytest.fixture(params=["ordinary", pytest.param("root", marks=pytest.mark.slow)])
def box(make_box, request):
    box = make_box("bubblewrap", request.param, all_in_home=True)
    box.which("git")
    box.sh("git init -q")
    if "--overlay" not in box.sh("bwrap --help"):
        unavailable("bubblewrap 0.11")
    return box


def in_home(box, files):
    for name, text in files.items():
        box.write(box.home / name, text)


def failure(box, code):
    done = box.run("shell", code)
    assert done.returncode not in (0, 125), done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_a_tools_state_lasts_for_this_project_alone(box):
    in_home(box, {".tool/edited": "theirs\n", ".tool/removed": "theirs\n", ".tool/tree/leaf": "theirs\n"})
    look = "cd; grep -r . .tool .newtool .cache .local/share/tool 2>/dev/null | sort"
    before = box.sh(look)
    box.ok(
        "shell",
        """set -e; cd; echo ours >>.tool/edited; rm -r .tool/removed .tool/tree
        for folder in .newtool .cache/tool .local/share/tool; do mkdir -p $folder; echo ours >$folder/new; done""",
    )
    ours = [".cache/tool/new:ours", ".local/share/tool/new:ours", ".newtool/new:ours"]
    ours += [".tool/edited:ours", ".tool/edited:theirs"]
    assert box.ok("shell", look).split() == ours
    box.cli("daemon", "stop")
    assert box.ok("shell", look).split() == ours
    other = box.write(box.home / "code/other/file").parent
    assert box.sh(look) == before == box.ok("shell", look, cwd=other) + "\n"

    assert box.cli("purge", "--caches").returncode == 0
    assert box.ok("shell", look) + "\n" == before


def test_the_users_newer_file_wins(box):
    in_home(box, {f".tool/{name}": "old" for name in ("edited", "removed", "uninstalled", "kept")})
    box.ok("shell", "cd ~/.tool; rm removed; for name in edited uninstalled kept new; do echo ours >$name; done")
    box.sh("cd ~/.tool; rm uninstalled; for name in edited removed new later; do echo theirs >$name; done")
    seen = box.ok("shell", "cd ~/.tool; grep . *").split()
    assert seen == ["edited:theirs", "kept:ours", "later:theirs", "new:theirs", "removed:theirs"]


def test_a_folder_that_the_user_makes_anew_starts_clean(box):
    in_home(box, {f".cache/tool/{number}/file": "old" for number in range(40)} | {".cache/env/file": "old"})
    box.ok("shell", "cd ~/.cache; rm -r tool; echo ours >env/stale")
    box.sh("cd ~/.cache; rm -r env; mkdir env; for name in tool/3?; do echo theirs >$name/new; done")
    assert box.ok("shell", "cd ~/.cache; ls env; cat tool/35/new") == "theirs"


def test_jobs_that_overlap_lose_nothing(box):
    in_home(box, {".tool/theirs": "theirs"})
    script = """mkdir -p ~/.tool/shared; echo NAME >~/.tool/shared/NAME; echo NAME >~/.tool/index; touch NAME
        until [ -e a ] && [ -e b ] && [ -e c ]; do sleep .02; done; cat ~/.tool/index"""
    jobs = {name: box.start("run", "shell", script.replace("NAME", name)) for name in "abc"}
    assert [job.communicate()[0].decode().split()[0] for job in jobs.values()] == [*"abc"]
    *shared, index = box.ok("shell", "cat ~/.tool/shared/* ~/.tool/index").split()
    assert shared == [*"abc"] and index in shared


@pytest.mark.slow
def test_a_write_that_is_no_tools_state_fails_and_names_the_fix(box):
    in_home(box, {"Documents/notes": "theirs", ".bashrc": "theirs", ".config/git/config": "", "code/b/x": ""})
    for target in ("report.csv", "Documents/notes", "code/b/.env.test"):
        reply = failure(box, f"echo ours >~/{target}")
        assert "Read-only file system" in reply and "sandbox.write" in reply, reply
    box.sh("mkdir ~/.dotfiles; echo >~/.dotfiles/zshrc; ln -s .dotfiles/zshrc ~/.zshrc")
    assert "Read-only file system" in failure(box, "echo ours >~/.zshrc")
    for target in (".bashrc", ".config/git/config"):
        assert failure(box, f"echo ours >~/{target}").endswith("change it in their terminal\n")
    for command in ("rm ~/Documents/notes", "mkdir ~/results", "mkdir -p ~/.t; echo >~/.t/a; mv ~/.t/a ~/a"):
        assert "Read-only file system" in failure(box, command)

    box.configure({"sandbox.write": ["~/Documents", "~/.real"]})
    (box.home / ".real").mkdir()
    box.ok("shell", "echo ours >~/Documents/notes; echo ours >~/.real/file")
    assert box.sh("cat ~/Documents/notes ~/.real/file ~/.bashrc") == "ours\nours\ntheirs"


@pytest.mark.slow
def test_a_private_write_that_was_meant_for_the_user_is_pointed_out(box):
    box.git_repository()
    box.stub("old", "", folder=".local/bin")
    box.sh("git init -q --bare ~/.repos/app.git; git remote add backup ~/.repos/app.git")
    for script, place in {
        "git worktree add -q ~/.worktrees/next": ".worktrees/next",
        "git push -q backup HEAD": ".repos/app.git",
        "cd; cp .local/bin/old .local/bin/new": ".local/bin",
    }.items():
        assert f"only this project's jobs see what was written to {box.home}/{place};" in box.ok("shell", script)
    assert box.ok("shell", "mkdir -p ~/.cache/tool; echo >~/.cache/tool/file") == ""


def test_secrets_stay_hidden_whatever_a_job_leaves_behind(box):
    secrets = {".aws/credentials": "a-secret", ".cargo/credentials.toml": "a-secret", ".ssh/id_rsa": "a-secret"}
    in_home(box, secrets)
    look = f"cd; cat {' '.join(secrets)} .moved/* .cargo/copy .local/share/ctxbox/config.toml; true"
    attempts = "mv .cargo .moved; ln .cargo/credentials.toml .cargo/copy; rm -rf .aws .cargo .ssh .local"
    for script in (f"cd; {attempts}; ln -s /usr .cargo; {look}", look):
        reply = box.run("shell", f"exec 2>/dev/null; {script}").stdout
        assert "a-secret" not in reply and "sandbox.backend" not in reply
    assert box.sh(f"cd; cat {' '.join(secrets)}") == "a-secret" * 3


@pytest.mark.slow
@pytest.mark.parametrize("grant", ["maven", "all"])
def test_a_granted_login_is_not_kept_for_later_jobs(box, grant):
    in_home(box, {".m2/settings.xml": "a-secret\n"})
    box.configure({"grants": [grant]})
    script = "cd ~/.m2; echo >>settings.xml; cp settings.xml settings.xml.bak; cp settings.xml settings-security.xml"
    assert "a-secret" in box.ok("shell", f"{script}; echo kept >other; cat settings.xml")
    assert box.command("grep", "-rhE", "a-secret|^kept", *box.data.glob("projects/*/tool-state")).stdout == "kept\n"


def test_a_stopped_job_keeps_its_state_and_leaves_no_folders(box):
    box.run("shell", "mkdir ~/.tool; echo ours >~/.tool/file; chmod 500 ~/.tool; sleep 60", "--timeout", "1500")
    assert box.ok("shell", "cat ~/.tool/file; rm -rf ~/.other") == "ours"
    box.ok("shell", "set -e; chmod 700 ~/.tool; rm -r ~/.tool; mkdir ~/.tool; [ ! -e ~/.tool/file ]")
    box.ok("shell", "mv ~/.tool ~/.renamed")
    box.ok("shell", "[ ! -e ~/.tool ] && [ -d ~/.renamed ] && mkdir ~/.tool")
    box.ok("shell", "[ -d ~/.tool ]")
    box.cli("daemon", "stop")
    wait_until(lambda: not [*box.data.glob("projects/*/tool-state/pending/*")])


@pytest.mark.slow
def test_a_standby_sees_what_changed_while_it_waited(box):
    in_home(box, {".tool/file": "old"})
    read = "import os; print(open(os.path.expanduser('~/.tool/file')).read().strip())"
    assert [box.ok("python", read) for _ in range(2)] == ["old", "old"]
    box.ok("shell", "echo ours >~/.tool/file")
    assert box.ok("python", read) == "ours"
    box.sh("echo theirs >~/.tool/new; mv ~/.tool/new ~/.tool/file")
    assert box.ok("python", read) == "theirs"


def test_an_older_bubblewrap_gets_the_table(make_box):
    box = make_box("bubblewrap", "ordinary", all_in_home=True)
    program = Path(box.which("bwrap")).read_bytes().replace(b"--overlay-src\0", b"--not-yet-src\0")
    box.env["PATH"] = f"{box.write(box.root / 'old/bwrap', program, 0o755).parent}:{box.env['PATH']}"
    in_home(box, {".cache/unlisted/file": "theirs"})
    assert box.ok("shell", 'mkdir -p "$UV_CACHE_DIR"; echo "$UV_CACHE_DIR"').startswith(str(box.data))
    assert f'"{box.home}/.cache/unlisted" to sandbox.write' in failure(box, "echo >~/.cache/unlisted/file")
    assert "older than 0.11" in box.cli("doctor").stdout


def test_nothing_is_moved_by_the_overlay_or_without_a_sandbox(box):
    show = "import json, os; print(json.dumps({**os.environ}))"
    for mode in ("auto", "none"):
        box.configure({"sandbox.mode": mode})
        variables = json.loads(box.ok("python", show).splitlines()[0])
        assert not {"XDG_CACHE_HOME", "GOCACHE", "UV_CACHE_DIR", "npm_config_cache"} & variables.keys()
    box.ok("shell", "mkdir ~/.tool")
    assert (box.home / ".tool").is_dir()


@pytest.mark.parametrize("overlay", [True, False])
def test_a_large_cache_that_is_not_used_costs_nothing(make_box, overlay):
    box = make_box("bubblewrap", "ordinary", all_in_home=True)
    box.configure({"sandbox.overlayHome": overlay})
    in_home(box, {f".npm/_cacache/index-v5/{number % 16:02x}/{number}": "x" for number in range(500)})
    assert box.ok("shell", "echo npx") == "npx"
    kept = [*box.data.glob("projects/*/cache"), *box.data.glob("projects/*/tool-state/files")]
    assert sum(len(folders + files) for top in kept for _, folders, files in os.walk(top)) < 10


def _random_step(chance):
    def path():
        return "/".join(chance.choices("abc", k=chance.randint(1, 3)))

    forms = ["mkdir -p {0}", "mkdir -p {0}", "echo {2} >{0}", "echo {2} >>{0}", "rm -rf {0}", "mv -T {0} {1}"]
    form = chance.choice([*forms, "rm -rf {0}; mkdir {0}", "ln -s nowhere/{2} {0}", "chmod u+x {0}"])
    return form.format(path(), path(), chance.randrange(1000))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_series_of_jobs_sees_what_a_plain_folder_would_hold(box, seed):
    chance = random.Random(seed)
    listing = "find . -type f -exec grep -H . {} + | sort; find . ! -type d -printf '%p %y %m %l\\n' -o -print | sort"
    start = "\n".join(_random_step(chance) for _ in range(40))
    for folder in (".tool", "plain"):
        box.sh(f"set +e; mkdir ~/{folder}; cd ~/{folder}; {start}; true")
    before = box.sh(f"cd ~/.tool; {listing}")
    for _ in range(12):
        steps = "\n".join(_random_step(chance) for _ in range(6))
        script = f"exec 2>/dev/null; set +e; ({listing})|cksum; {steps}; ({listing})|cksum"
        assert box.ok("shell", f"cd; cd .tool; {script}") == box.sh(f"cd ~/plain; {script}").strip(), steps
    assert box.sh(f"cd ~/.tool; {listing}") == before


def test_an_edit_rule_above_ctxboxs_data_leaves_a_job_its_own_folders(box):
    box.configure({"sandbox.write": ["~"], "policy.deny": ["Edit(~/.local/**)"]})
    assert box.ok("shell", 'echo x > "$TMPDIR/a" && cat "$TMPDIR/a"') == "x"
    assert "Read-only" in failure(box, "echo x > ~/.local/a")


def test_setting_the_times_of_a_missing_file_under_an_edit_rule_is_left_to_the_kernel(box):
    box.configure({"policy.deny": ["Edit(./missing)"]})
    box.ok("shell", "touch -c missing")
    assert "Read-only" in failure(box, "touch missing")
