"""With the grant `signing`, the user's own key signs a job's commits and tags, and nothing else."""

import pytest

from harness import wait_until
from ssh_server import grant

pytestmark = pytest.mark.slow

EVERY_KIND = """set -e
    git switch -qc side; echo 1 > one; git add one; git commit -qm one; git commit -q --amend -m amended
    git switch -q -; git commit -q --allow-empty -m two; git switch -q side; git rebase -q -
    git switch -q -; git merge -q --no-ff --no-edit side; git tag -sm release v1
    git verify-tag v1 2>&-; git log -3 --format=%G? | xargs
"""
SIGN_ONE = "git commit -q --allow-empty -m one && git log -1 --format=%G?"


def with_ssh_key(box):
    box.git_repository()
    box.sh("""mkdir ~/.ssh; cd ~/.ssh; for key in id other; do ssh-keygen -q -t ed25519 -N '' -f $key; done
        echo "tester@example.test $(cat id.pub)" > signers; git config --global gpg.ssh.allowedSignersFile ~/.ssh/signers
        git config --global gpg.format ssh; git config --global commit.gpgSign true""")


@pytest.fixture
def with_gpg_key(make_box):
    box = make_box(user="ordinary")
    box.which("gpg")
    box.git_repository()
    box.sh("""gpg -q --batch --passphrase '' --quick-gen-key 'Tester <tester@example.test>' ed25519 2>&1
        git config --global commit.gpgSign true""")
    yield box
    box.sh("gpgconf --kill all")


def test_an_ssh_key_signs_and_verifies(each_backend):
    box = each_backend
    with_ssh_key(box)
    box.sh(f"""git config -f ~/work user.signingKey '~/.ssh/id'
        git config --global includeIf.gitdir:{box.project}/.path '~/work'""")
    assert "the user can run `ctxbox grant signing`" in box.run("shell", SIGN_ONE).stdout
    assert "key: ~/.ssh/id\r" in grant(box, "signing")
    assert box.ok("shell", f"{EVERY_KIND} cat ~/.ssh/id 2>&- || echo no key").startswith("G G G\nno key")
    assert box.sh("git log -3 --format=%G?").split() == ["G"] * 3


def test_a_gpg_key_signs_and_verifies(with_gpg_key):
    box = with_gpg_key
    assert "the user can run `ctxbox grant signing`" in box.run("shell", SIGN_ONE).stdout
    assert "key: Tester <tester@example.test>" in grant(box, "signing")
    assert box.ok("shell", f"{EVERY_KIND} cat ~/.gnupg/private*/* 2>&- || echo no key").startswith("G G G\nno key")

    mark = box.home / "mark"
    box.sh(f"git config gpg.program {box.stub('planted', f'touch {mark}')}; gpgconf --kill all")
    assert box.ok("shell", SIGN_ONE).startswith("G") and not mark.exists()
    script = """gpg=$(git config gpg.openpgp.program); git commit --allow-empty -Sother -m other
        echo 'any text' | $gpg --status-fd=2 -bsau 'Tester <tester@example.test>'"""
    reply = box.run("shell", script).stdout
    assert "another signing key" in reply and "this is neither" in reply and "BEGIN PGP" not in reply


def test_a_locked_gpg_key_fails_with_what_to_do(box):
    box.which("gpg")
    box.git_repository()
    box.write(box.home / ".gnupg/gpg-agent.conf", "s2k-count 65536\n").parent.chmod(0o700)
    box.sh("gpg -q --batch --passphrase secret --quick-gen-key tester@example.test ed25519 2>&1; gpgconf --kill all")
    box.sh("git config --global user.signingKey tester@example.test")
    grant(box, "signing")
    assert "unlock the key" in box.run("shell", "git tag -sm release v1", "--timeout", "10000").stdout


def test_a_key_in_the_agent_signs(box):
    with_ssh_key(box)
    box.env["SSH_AUTH_SOCK"] = str(box.home / "agent")
    box.start("-D", "-a", box.env["SSH_AUTH_SOCK"], program="ssh-agent")
    wait_until((box.home / "agent").exists)
    box.sh("git config --global gpg.ssh.defaultKeyCommand 'ssh-add -L'")
    grant(box, "signing")
    assert "gave no key" in box.run("shell", SIGN_ONE).stdout
    box.sh("ssh-add -q ~/.ssh/id ~/.ssh/other; rm ~/.ssh/id")
    assert box.ok("shell", SIGN_ONE).startswith("G")
    box.sh('git config user.signingKey "key::$(cat ~/.ssh/id.pub)"')
    grant(box, "signing")
    assert box.ok("shell", SIGN_ONE).startswith("G")
    other = (box.home / ".ssh/other.pub").read_text().strip()
    assert "another signing key" in box.run("shell", f"git commit --allow-empty -m other -S'key::{other}'").stdout


def test_the_repositorys_key_counts_only_as_the_user_saw_it(box):
    with_ssh_key(box)
    box.sh("git config user.signingKey ~/.ssh/id")
    assert f"as it is now: user.signingkey = {box.home}/.ssh/id" in grant(box, "signing")
    assert box.ok("shell", SIGN_ONE).startswith("G")

    script = "echo text > f; $(git config gpg.ssh.program) -Y sign -n git -f ~/.ssh/id f; ls f.sig"
    assert "this is neither" in box.run("shell", script).stdout and not (box.project / "f.sig").exists()
    box.sh("git config user.signingKey ~/.ssh/other")
    assert "was granted; the user can run `ctxbox grant signing`" in box.run("shell", SIGN_ONE).stdout
    # A project's tests may sign with a key that they have made.
    own_key = "ssh-keygen -q -t ed25519 -N '' -f $TMPDIR/k; git -c user.signingKey=$TMPDIR/k tag -sm own own"
    assert "SSH SIGNATURE" in box.ok("shell", f"{own_key}; git cat-file tag own")


def test_an_x509_program_signs(box):
    box.git_repository()
    signer = box.stub("signer", """printf '\\n[GNUPG:] SIG_CREATED \\n' >&2; echo "signed $(head -c 6) with $*" """)
    box.sh(
        f"for each in 'gpg.format x509' 'user.signingKey 0xAB' 'gpg.x509.program {signer}'; do git config --global $each; done"
    )
    grant(box, "signing")
    assert "signed object with --status-fd=2 -bsau 0xAB" in box.ok("shell", "git tag -sm one v1; git cat-file tag v1")
