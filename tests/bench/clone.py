"""Times a 200 MB clone over ssh and over HTTPS with a token, in a job and outside, and the daemon's memory meanwhile."""

import statistics

from bench.common import print_table, status_mb, throwaway_box, timed
from grants.forge import TOKEN, forge
from ssh_server import grant, ssh_server

_ROUNDS = 5
_FILL = "for n in $(seq 200); do head -c 1000000 /dev/urandom > $n; done"
_SCRIPTS = {
    "Clone 200 MB into the project": "git clone -q {} copy",
    "Clone 200 MB into `$TMPDIR`": 'git clone -q {} "$TMPDIR/copy"',
    "`git ls-remote`": "git ls-remote {}",
}


def measure(box, transport, url):
    """Yields a row for each script."""
    box.ok("shell", f"git ls-remote {url}")
    before, outside_tmp = status_mb(box.pid, "VmHWM"), {"TMPDIR": str(box.root)}
    for name, script in _SCRIPTS.items():
        outside, inside = [], []
        for _ in range(_ROUNDS):
            outside.append(timed(box.sh, script.format(url), env=outside_tmp)[0])
            box.sh("rm -rf copy $TMPDIR/copy", env=outside_tmp)
            inside.append(timed(box.ok, "shell", script.format(url))[0])
            box.sh("rm -rf copy")
            # The history would otherwise have these files already.
            box.cli("purge", "--runs")
        medians = statistics.median(outside), statistics.median(inside)
        yield [transport, name, *map(round, medians), f"{medians[1] / medians[0]:.2f}"]
    print(f"{transport}: the daemon's peak memory went from {before:.1f} to {status_mb(box.pid, 'VmHWM'):.1f} MB.")


def main():
    with ssh_server() as server, throwaway_box() as box:
        server.admit(box)
        url = server.repository("large", _FILL)
        server.sh("git -C large.git repack -adq")
        box.git_repository()
        grant(box, "ssh", "--host", server.destination)
        rows = [*measure(box, "ssh", url)]
    with throwaway_box() as box, forge(box) as server:
        bare = f"{server.folder}/ada/app.git"
        box.sh(f"""git init -q -b main ../large; cd ../large; {_FILL}; git add .; git commit -qm one
            git push -q {bare} main; git -C {bare} repack -adq; git config --global credential.helper store
            git config --global http.sslCAInfo {server.folder}/cert""")
        box.write(box.home / ".git-credentials", f"https://ada:{TOKEN}@localhost:{server.port}\n")
        box.git_repository()
        box.configure({"grants": ["git"]})
        rows += measure(box, "HTTPS", f"https://localhost:{server.port}/ada/app.git")
    print_table(["Over", "Command", "Outside, ms", "In a job, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
