"""What jobs write to tools' folders in HOME: private to the project, and never the user's copy."""

import os
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only bubblewrap has a private HOME")


@pytest.fixture
def box(make_box, request):
    box = make_box("bubblewrap", getattr(request, "param", "ordinary"), all_in_home=True)
    box.which("git")
    box.sh("git init -q")
    return box


def in_home(box, files):
    for name, text in files.items():
        box.write(box.home / name, text)


def failure(box, code):
    done = box.run("shell", code)
    assert done.returncode not in (0, 125), done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_tools_state_lasts_for_this_project_alone(box, is_closed):
    box.configure({"sandbox.hideHome": is_closed})
    folders = ".cache/tool .config/tool .local/share/tool .newtool"
    look = f"cd; grep -rs . {folders} .toolrc | sort"
    box.ok("shell", f"cd; echo ours >.toolrc; for each in {folders}; do mkdir $each; echo ours >$each/new; done")
    ours = [*(f"{folder}/new:ours" for folder in folders.split()), ".toolrc:ours"]
    assert box.ok("shell", look).split() == ours
    box.cli("daemon", "stop")
    assert box.ok("shell", look).split() == ours
    assert "ours" in box.cli("read", "~/.newtool/new").stdout
    other = box.write(box.home / "code/other/file").parent
    assert box.sh(look) == "" == box.ok("shell", look, cwd=other)

    assert box.cli("purge", "--caches").returncode == 0
    assert box.ok("shell", look) == ""


@pytest.mark.slow
def test_what_a_job_reads_of_the_users_is_current(box):
    read = "import os; print(open(os.path.expanduser('~/.pyenv/version')).read().strip())"
    box.ok("shell", "mkdir ~/.pyenv; echo ours >~/.pyenv/version")
    assert [box.ok("python", read) for _ in range(2)] == ["ours", "ours"]
    in_home(box, {".pyenv/version": "theirs"})
    assert f"what jobs had there is in {box.home}/.pyenv.covered" in box.run("shell", "true").stderr
    assert [box.ok("python", read) for _ in range(2)] == ["theirs", "theirs"]
    box.sh("rm -r ~/.pyenv; mkdir ~/.pyenv; echo anew >~/.pyenv/version; rm ~/.gitconfig")
    assert box.ok("python", read) == "anew"
    assert "No such file" in failure(box, "cat ~/.gitconfig")


@pytest.mark.slow
def test_a_tool_keeps_its_state_beside_its_programs_and_in_xdg_folders(box):
    box.ok("shell", "mkdir ~/.tool; echo earlier >~/.tool/log")
    box.stub("tool", "echo later >>~/.tool/log; mkdir -p $XDG_STATE_HOME/tool $XDG_CONFIG_HOME/tool", ".tool/bin")
    box.env |= {"XDG_STATE_HOME": f"{box.home}/.xdg/state", "XDG_CONFIG_HOME": f"{box.home}/.xdg/config"}
    in_home(box, {".xdg/config/git/config": "[user]\nnick = Ada", ".tool/login": "a-secret"})
    assert box.ok("shell", "tool; cat ~/.tool/log; ls ~/.tool; git config user.nick").split() == [
        *("earlier", "later", "bin", "log", "Ada")
    ]
    assert "Read-only" in failure(box, "echo >~/.tool/bin/tool") and not (box.home / ".tool/log").exists()


def test_jobs_that_overlap_share_one_folder(box):
    script = """mkdir -p ~/.tool/shared; echo NAME >~/.tool/shared/NAME; echo NAME >~/.tool/index; touch NAME
        until [ -e a ] && [ -e b ] && [ -e c ]; do sleep .02; done; ls ~/.tool/shared"""
    jobs = {name: box.start("run", "shell", script.replace("NAME", name)) for name in "abc"}
    assert [job.communicate()[0].decode().split()[:3] for job in jobs.values()] == [[*"abc"]] * 3
    *shared, index = box.ok("shell", "cat ~/.tool/shared/* ~/.tool/index").split()
    assert shared == [*"abc"] and index in shared


@pytest.mark.slow
def test_a_write_that_is_no_tools_state_fails_and_names_the_fix(box):
    in_home(box, {"Documents/notes": "theirs", ".bashrc": "theirs", ".config/git/config": "", "code/b/x": ""})
    for target in ("report.csv", "Documents/notes", "code/b/.env.test"):
        reply = failure(box, f"echo ours >~/{target}")
        assert "ctxbox allow write" in reply, reply
    box.sh("mkdir ~/.dotfiles; echo >~/.dotfiles/zshrc; ln -s .dotfiles/zshrc ~/.zshrc")
    assert "Read-only file system" in failure(box, "echo ours >~/.zshrc")
    for target in (".bashrc", ".config/git/config"):
        assert failure(box, f"echo ours >~/{target}").endswith("change it in their terminal\n")
    assert "ctxbox allow write" in failure(box, "rm ~/Documents/notes")
    for command in ("mkdir ~/results", "touch ../beside", "mkdir -p ~/.t; echo >~/.t/a; mv ~/.t/a ~/a"):
        assert "Read-only file system" in failure(box, command)

    box.configure({"sandbox.write": ["~/Documents", "~/.real"]})
    (box.home / ".real").mkdir()
    box.ok("shell", "echo ours >~/Documents/notes; echo ours >~/.real/file")
    assert box.sh("cat ~/Documents/notes ~/.real/file ~/.bashrc") == "ours\nours\ntheirs"


@pytest.mark.slow
@pytest.mark.parametrize("changes", ["record", "compare"])
def test_the_first_write_that_stays_private_is_pointed_out(box, changes):
    box.configure({"sandbox.changes": changes})
    script = "mkdir -p ~/.local/share/todo; echo two >>~/.local/share/todo/list"
    first, second = box.run("shell", script), box.run("shell", script)
    assert f"only this project's jobs see what is written to {box.home}/.local/share/todo;" in first.stderr
    assert (first.stdout, second.stdout, second.stderr) == ("", "", "")


def test_a_write_to_a_file_that_the_user_has_too_is_always_pointed_out(box):
    in_home(box, {".todo/list": "theirs"})
    for _ in range(2):
        assert "the user's own file is unchanged" in box.run("shell", "mkdir -p ~/.todo; echo >>~/.todo/list").stderr


@pytest.mark.slow
def test_what_a_job_leaves_at_a_later_mount_point_leads_nowhere(box):
    box.ok(
        "shell", f"cd; ln -s /oldroot{box.home}/made .rustup; ln -s /oldroot{box.home}/made .editorconfig; chmod 0 ."
    )
    in_home(box, {".rustup/file": "theirs ", ".editorconfig": "too"})
    assert box.ok("shell", "cat ~/.rustup/file ~/.editorconfig") == "theirs too"
    assert not (box.home / "made").exists()


@pytest.mark.slow
@pytest.mark.parametrize("box", ["ordinary", "root"], indirect=True)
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
@pytest.mark.parametrize("grant", ["npm", "all"])
def test_no_backup_of_a_granted_login_is_kept_for_later_jobs(box, grant):
    in_home(box, {".npmrc": "_authToken=a-secret\n"})
    box.configure({"grants": [grant]})
    assert "a-secret" in box.ok("shell", "cd; cp .npmrc .npmrc.bak; echo kept >.other; cat .npmrc")
    assert box.command("grep", "-rhE", "a-secret|^kept", *box.data.glob("projects/*/private-home")).stdout == "kept\n"


def test_without_a_private_home_an_unknown_tool_is_told_what_to_allow(box):
    box.configure({"sandbox.overlayHome": False})
    assert box.ok("shell", 'mkdir -p "$XDG_CACHE_HOME/tool"; echo "$XDG_CACHE_HOME"').startswith(str(box.data))
    assert f"`ctxbox allow write {box.home}/.unlisted/`" in failure(box, "mkdir ~/.unlisted")
    assert "sandbox.overlayHome is false" in box.cli("doctor").stdout


def test_nothing_is_moved_or_closed_without_a_sandbox(box):
    box.configure({"sandbox.mode": "none"})
    in_home(box, {"notes": "theirs"})
    script = 'mkdir ~/.tool; cat ~/notes; echo "$XDG_CACHE_HOME$GOCACHE$UV_CACHE_DIR$npm_config_cache"'
    assert box.ok("shell", script).splitlines()[0] == "theirs" and (box.home / ".tool").is_dir()


def test_a_large_cache_that_is_not_used_costs_nothing(box):
    in_home(box, {f".npm/_cacache/index-v5/{number % 16:02x}/{number}": "x" for number in range(500)})
    assert box.ok("shell", "echo npx") == "npx"
    kept = box.data.glob("projects/*/cache")
    assert sum(len(folders + files) for top in kept for _, folders, files in os.walk(top)) < 10


def test_an_edit_rule_above_ctxboxs_data_leaves_a_job_its_own_folders(box):
    box.configure({"sandbox.write": ["~"], "policy.deny": ["Edit(~/.local/**)"]})
    assert box.ok("shell", 'echo x > "$TMPDIR/a" && cat "$TMPDIR/a"') == "x"
    assert "Read-only" in failure(box, "echo x > ~/.local/a")


def test_setting_the_times_of_a_missing_file_under_an_edit_rule_is_left_to_the_kernel(box):
    box.configure({"policy.deny": ["Edit(./missing)"]})
    box.ok("shell", "touch -c missing")
    assert "Read-only" in failure(box, "touch missing")
