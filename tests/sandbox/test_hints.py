"""Hints name the narrowest fix, and stay away when nothing went wrong."""


def test_a_signed_commit_says_that_the_key_is_closed(each_backend):
    box = each_backend
    box.which("ssh-keygen")
    box.git_repository()
    box.sh("mkdir ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_sign; git config gpg.format ssh")
    box.sh("git config user.signingkey ~/.ssh/id_sign; git config commit.gpgsign true")
    assert "sandbox: signing keys" in box.run("shell", "git commit --allow-empty -m inside").stdout


def test_a_tools_own_folder_is_named_only_if_the_run_fails(each_backend):
    box = each_backend
    box.configure({"sandbox.overlayHome": False})
    box.write(box.home / ".config/other/settings")
    script = "mkdir -p ~/.config/plotter/fonts"
    assert "sandbox:" not in box.ok("shell", f"{script}; echo drawn")
    assert f'create "{box.home}/.config/plotter" and add it' in box.run("shell", script).stdout
    assert "sandbox:" in box.ok("shell", "echo 42 > ~/result.txt; echo saved")
