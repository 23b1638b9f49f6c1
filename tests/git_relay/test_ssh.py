"""With the grant `ssh`, a job's git reaches a real sshd, and the job gets no key and no other use of ssh."""

import json
import os
import signal

import pytest

from harness import http_server, processes_with, unique_seconds, wait_until
from ssh_server import grant, ssh_server

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    with ssh_server() as started:
        yield started


def cloned(box, server):
    """Makes the project a clone of the server's `app`. Returns that repository's address."""
    server.admit(box)
    url = server.repository("app")
    box.sh(f"git clone -q {url} .")
    return url


def test_git_clones_fetches_and_pushes_without_a_key_or_a_network(each_backend, server):
    box = each_backend
    url = cloned(box, server)
    library = server.repository("library", "head -c 3000000 /dev/urandom > large")
    assert "the user can run `ctxbox grant ssh`" in box.run("shell", "git fetch 2>&1 | tail").stdout
    assert f"hosts: {server.destination}\r" in grant(box, "ssh")

    script = f"""set -e
        git submodule -q add {library} library; git commit -qm second; git push -q
        git clone -q --recurse-submodules {url} $TMPDIR/copy; cmp library/large $TMPDIR/copy/library/large
        git archive --remote={url} main file | tar xO
        GIT_TRACE_PACKET=1 git fetch 2>&1 | grep -c 'fetch< version 2'
        cat ~/.ssh/id 2>/dev/null || env | grep -c SSH_AUTH_SOCK || grep -rl 'PRIVATE K[E]Y' $TMPDIR/.. 2>&- || echo no key
    """
    assert box.ok("shell", script, env={"SSH_AUTH_SOCK": "/agent"}).startswith("served\n1\n0\nno key")
    assert server.sh("git -C app.git log --format=%s") == "second\nfirst"

    # The second of these has a standby, and Python closes the descriptors that it would pass on.
    python = "import subprocess; subprocess.run(['git', 'ls-remote'], check=True)"
    for flags in ((), (), ("--session", "one"), ("--session", "one")):
        assert "refs/heads/main" in box.ok("python", python, *flags)
    assert "ERROR" not in box.log and "WARNING" not in box.log


def test_only_gits_own_commands_run_and_only_at_granted_hosts(box, server):
    url = cloned(box, server)
    grant(box, "ssh")
    relay, login, path = '"$GIT_SSH_COMMAND"', f"-p {server.port} {server.user}@127.0.0.1", f"{server.root}/app.git"
    mark, logins = box.home / "mark", server.logins
    refusals = {
        f"git ls-remote ssh://{server.user}@localhost:{server.port}{path}": "localhost:[0-9]* is not granted",
        f"git ls-remote ssh://other@127.0.0.1:{server.port}{path}": "other@.* is not granted",
        f"git ls-remote ssh://{server.user}@127.0.0.1{path}": "1 is not granted",
        f"git remote add later forge:{path}; git fetch later": "grant ssh --host forge",
        f"git fetch --upload-pack='touch {mark};'": "only git's own commands",
        "git push --receive-pack='git-receive-pack --stateless-rpc'": "only git's own commands",
        f"{relay} -oProxyCommand='touch {mark}' {login} 'git-upload-pack {path}'": "can't give ssh the option",
        f"{relay} -- -oProxyCommand=x 'git-upload-pack {path}'": "is not a host",
        f"{relay} {login} 'git-upload-pack --help'": "leading dash",
        f"""{relay} {login} "git-upload-pack 'x;touch {mark}'" """: "shell's character",
        f"{relay} {login}": "only for git's fetch and push",
        f"git init -q --bare planted; git push ssh://{server.destination}$PWD/planted main": "would run its hooks",
        f"git push ssh://{server.destination}$TMPDIR/planted main": "would run its hooks",
    }
    lines = (
        f'({line}) 2>&1 | grep -q -- "^ctxbox: .*{said}" || echo {n}' for n, (line, said) in enumerate(refusals.items())
    )
    reply = box.ok("shell", "echo missed:\n" + "\n".join(lines) + "\necho none")
    assert reply.startswith("missed:\nnone") and "sandbox: ssh to" in reply
    assert server.logins == logins

    box.sh(f"git config core.sshCommand 'touch {mark}; ssh'")
    assert "main" in box.ok("shell", f"git -c core.sshCommand='touch {mark}' ls-remote {url}")
    failed = box.run("shell", f"GIT_SSH_COMMAND='touch {mark}; ssh' git fetch")
    assert failed.returncode and "own GIT_SSH_COMMAND runs inside" in failed.stdout
    assert not mark.exists()

    box.configure({"grant.ssh.hosts": ["forge"]})
    assert "main" in box.ok("shell", "git ls-remote later")
    jump = f"Host behind\nHostName localhost\nPort {server.port}\nProxyJump forge\nStrictHostKeyChecking accept-new"
    box.sh(f"echo '{jump}' >> ~/.ssh/config")
    grant(box, "ssh", "--host", "behind")
    assert "main" in box.ok("shell", f"git ls-remote behind:{path}")


def test_nothing_that_a_job_can_write_runs_outside(box, server):
    cloned(box, server)
    grant(box, "ssh")
    planted = box.write("bin/ssh", f"#!/bin/sh\ntouch {box.home}/mark\n", 0o755)
    box.write("included", f"[core]\nsshCommand = {planted}\n")
    box.sh(f"git config --global include.path {box.project}/included")
    assert "main" in box.ok("shell", "git ls-remote", env={"PATH": f"{planted.parent}:{box.env['PATH']}"})
    for command, said in {
        planted: "there is no program",
        f"sh {planted}": "scripts can write",
        "a | b": "more than",
    }.items():
        assert said in box.run("shell", "git fetch", env={"GIT_SSH_COMMAND": str(command)}).stdout
    box.sh(f"echo 'ProxyCommand {planted}' > ~/.ssh/more; echo 'Include ~/.ssh/mor*' >> ~/.ssh/config")
    assert f"scripts can write {planted}" in box.run("shell", "git fetch").stdout
    assert not (box.home / "mark").exists()


def test_a_prompt_fails_with_what_to_do(box, server):
    cloned(box, server)
    grant(box, "ssh")
    asker = box.stub("asker", "sleep 100")
    env = {"SSH_ASKPASS": str(asker), "SSH_ASKPASS_REQUIRE": "force", "DISPLAY": ":9"}
    box.sh("ssh-keygen -q -p -N secret -f ~/.ssh/id")
    assert "`ssh-add`" in box.run("shell", "git fetch", "--timeout", "10000", env=env).stdout
    box.sh("rm ~/.ssh/known_hosts")
    reply = box.run("shell", "git fetch", "--timeout", "10000", env=env).stdout
    assert f"by running `ssh -p {server.port} {server.user}@127.0.0.1`" in reply


def test_lfs_logs_in_over_ssh_and_no_agent_is_forwarded(box, server):
    box.which("git-lfs")
    cloned(box, server)
    grant(box, "ssh")
    box.sh("echo 'ForwardAgent yes' >> ~/.ssh/config; git lfs install >/dev/null; git config lfs.locksverify false")
    agent = box.start("-D", "-a", str(box.home / "agent"), program="ssh-agent")
    agent.stdout.readline()

    def has_everything(request):
        return 200, {"Content-Type": "application/vnd.git-lfs+json"}, json.dumps(json.loads(request.body))

    with http_server(has_everything) as store:
        answer = f'{{"href": "{store.url}", "header": {{"Authorization": "for $2, agent: $SSH_AUTH_SOCK."}}}}'
        box.write(server.root / "bin/git-lfs-authenticate", f"#!/bin/sh\ncat <<END\n{answer}\nEND\n", 0o755)
        box.configure({"sandbox.network": "allow"})
        script = "git lfs track '*.bin' && echo large > a.bin && git add . && git commit -qm large && git push"
        box.ok("shell", script, env={"SSH_AUTH_SOCK": str(box.home / "agent")})
    assert {request.headers["Authorization"] for request in store.requests} == {"for upload, agent: ."}
    assert "git-lfs" in server.sh("git -C app.git show main:a.bin")


def test_ssh_ends_with_its_job_or_the_daemon_and_serves_no_other_job(each_backend):
    box, seconds = each_backend, unique_seconds()
    box.stub("ssh", f"sleep {seconds} & wait")
    grant(box, "ssh", "--host", "forge")
    script = "echo $TMPDIR > where; git ls-remote forge:app"

    box.ok("shell", script, "--background")
    wait_until(lambda: processes_with(seconds))
    assert box.run("shell", "echo > $(cat where)/.ctxbox-git/calls").returncode
    assert box.cli("jobs", "--stop", "1").returncode == 0
    wait_until(lambda: not processes_with(seconds))

    box.ok("shell", script, "--background")
    wait_until(lambda: processes_with(seconds))
    os.kill(box.pid, signal.SIGKILL)
    wait_until(lambda: not processes_with(seconds))


def test_a_damaged_call_writes_nothing_and_stops_no_other(box):
    box.stub("ssh", "echo ran >&2")
    grant(box, "ssh", "--host", "forge")
    kept = box.write(box.home / "kept", "kept")
    script = f"""cd $TMPDIR/.ctxbox-git; mkdir {"a" * 16}; ln -s {kept} {"a" * 16}/reply
        printf '%s\\n' ../.. {"a" * 16} {"b" * 16} > calls; git ls-remote forge:app"""
    assert "\nran\n" in box.run("shell", script).stdout
    assert kept.read_text() == "kept" and "ERROR" not in box.log


def test_a_revocation_holds_for_a_running_job(box):
    box.stub("ssh", "echo ran >&2")
    grant(box, "ssh", "--host", "forge")
    script = "git ls-remote forge:app 2> before; until [ -e go ]; do sleep 0.05; done; git ls-remote forge:app 2> after"
    box.ok("shell", script, "--background")

    def said(name):
        return (box.project / name).exists() and "fatal" in (text := (box.project / name).read_text()) and text

    assert wait_until(lambda: said("before")).startswith("ran\n")
    box.cli("grant", "ssh", "--revoke")
    box.write("go")
    assert wait_until(lambda: said("after")).startswith("ctxbox: ssh is not granted")
