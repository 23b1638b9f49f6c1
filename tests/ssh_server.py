"""A real sshd on loopback, which serves git repositories to a box's user."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import unavailable, wait_until


class SshServer:
    """It runs as the user who runs the tests, with a throwaway HOME in `root`."""

    def __init__(self, root):
        self.root = root
        self.user = pwd.getpwuid(os.getuid()).pw_name
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.destination = f"{self.user}@127.0.0.1:{self.port}"
        self.sh("mkdir bin; for key in host_key user_key; do ssh-keygen -q -t ed25519 -N '' -f $key; done")
        settings = f"""ListenAddress 127.0.0.1:{self.port}
            HostKey {root}/host_key
            AuthorizedKeysFile {root}/user_key.pub
            PidFile none
            StrictModes no
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            KexAlgorithms curve25519-sha256
            AcceptEnv GIT_PROTOCOL
            SetEnv HOME={root} PATH={root}/bin:/usr/bin:/bin
        """
        (root / "sshd_config").write_text(settings)

    def sh(self, script):
        people = {f"GIT_{role}_{part}": "server" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
        env = {"HOME": str(self.root), "PATH": os.environ["PATH"], **people}
        done = subprocess.run(["sh", "-ec", script], cwd=self.root, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def repository(self, name, fill="echo served > file"):
        """Makes a bare repository with one commit of what the script `fill` writes. Returns its address."""
        self.sh(f"git init -qb main work; cd work; {fill}; git add .; git commit -qm first")
        self.sh(f"git clone -q --bare work {name}.git; rm -rf work")
        return f"ssh://{self.destination}{self.root}/{name}.git"

    def admit(self, box):
        """Gives the box's user the key, the host's key, and an ssh config in which the server is also `forge`."""
        folder = box.home / ".ssh"
        box.write(folder / "id", (self.root / "user_key").read_text(), 0o600)
        box.write(folder / "known_hosts", f"[127.0.0.1]:{self.port} {(self.root / 'host_key.pub').read_text()}")
        alias = f"Host forge\nHostName 127.0.0.1\nPort {self.port}\nUser {self.user}\n"
        box.write(folder / "config", f"IdentityFile {folder}/id\nUserKnownHostsFile {folder}/known_hosts\n{alias}")
        # ssh finds its config by the account's home folder, and not by $HOME.
        box.sh("git config --global core.sshCommand 'ssh -F ~/.ssh/config'")

    @property
    def logins(self):
        return (self.root / "log").read_text().count("Accepted publickey")

    def is_listening(self):
        return (self.root / "log").exists() and "Server listening" in (self.root / "log").read_text()


@contextmanager
def ssh_server():
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin") or unavailable("sshd")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # As root, sshd won't start without it.
    with tempfile.TemporaryDirectory(prefix="sshd", dir="/var/tmp") as folder:
        server = SshServer(Path(folder).resolve())
        process = subprocess.Popen([program, "-D", "-f", server.root / "sshd_config", "-E", server.root / "log"])
        try:
            wait_until(server.is_listening)
            yield server
        finally:
            process.terminate()
            process.wait()


def grant(box, *arguments):
    """Runs `ctxbox grant` and answers yes. Returns the question."""
    succeeded, printed = box.at_a_terminal("y", "grant", *arguments)
    assert succeeded, printed
    return printed
