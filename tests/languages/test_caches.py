"""Builds work offline, reuse a cache outside the repository, and can read but not write the user's."""

import hashlib
import json
import tempfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.sandbox.home.downloads import go_downloads, npm_downloads
from harness import http_server


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_go_resolves_from_the_users_module_cache(each_backend):
    box = each_backend
    box.which("go")
    proxy = box.root / "proxy/example.test/dep/@v"
    box.write(proxy / "v1.0.0.mod", "module example.test/dep\n")
    box.write(proxy / "v1.0.0.info", '{"Version": "v1.0.0"}')
    with zipfile.ZipFile(proxy / "v1.0.0.zip", "w") as archive:
        archive.writestr("example.test/dep@v1.0.0/dep.go", "package dep\nconst N = 42\n")
    box.write("go.mod", "module demo\ngo 1.18\nrequire example.test/dep v1.0.0\n")
    box.write("main.go", 'package main\nimport "example.test/dep"\nfunc main() { println(dep.N) }\n')
    box.sh(f"GOPROXY=file://{box.root}/proxy GOSUMDB=off go mod tidy && rm -r ../proxy")
    theirs, ours = listing(box.home / "go"), set(box.project.iterdir())
    build = 'go build -x -o "$TMPDIR/a" . 2>&1 | grep -c /compile; "$TMPDIR/a" 2>&1'
    compiled, answer = box.ok("shell", build).split()
    assert int(compiled) > 0 and answer == "42"
    assert box.ok("shell", build).split() == ["0", "42"]
    box.configure({"sandbox.network": "allow"})
    assert box.ok("shell", "GOPROXY=off go run . 2>&1").endswith("42")
    box.run("shell", "touch ~/go/pkg/mod/x")
    assert listing(box.home / "go") == theirs and set(box.project.iterdir()) == ours


@pytest.mark.slow
def test_cargo_resolves_from_the_users_registry_cache(each_backend):
    box = each_backend
    box.which("cargo")
    box.write(box.root / "dep-1.0.0/Cargo.toml", '[package]\nname = "dep"\nversion = "1.0.0"\n')
    box.write(box.root / "dep-1.0.0/src/lib.rs", "pub const N: u8 = 42;")
    box.sh("tar czf dep.crate dep-1.0.0", cwd=box.root)
    crate = (box.root / "dep.crate").read_bytes()
    entry = {"name": "dep", "vers": "1.0.0", "deps": [], "cksum": hashlib.sha256(crate).hexdigest(), "features": {}}
    with http_server(lambda _: crate) as server:
        box.write(box.root / "index/config.json", json.dumps({"dl": server.url}))
        box.write(box.root / "index/3/d/dep", json.dumps(entry) + "\n")
        box.sh("git init -q . && git add . && git commit -qm index", cwd=box.root / "index")
        box.write(box.home / ".cargo/config.toml", f'[registries.mock]\nindex = "file://{box.root}/index"\n')
        needs = '[dependencies]\ndep = { version = "1", registry = "mock" }\n'
        box.write("Cargo.toml", f'[package]\nname = "demo"\nversion = "0.1.0"\nedition = "2021"\n{needs}')
        box.write("src/main.rs", 'fn main() { println!("{}", dep::N) }')
        box.sh("cargo fetch")
    theirs = listing(box.home / ".cargo")
    assert box.ok("shell", "cargo run 2>&1 | grep -c Compiling; target/debug/demo").split() == ["2", "42"]
    assert box.ok("shell", "cargo run 2>&1 | grep -c Compiling; true") == "0"
    assert listing(box.home / ".cargo") == theirs


@pytest.mark.slow
def test_npm_installs_from_the_users_cache_and_a_local_tarball(each_backend):
    box = each_backend
    box.which("npm")
    for name in ("cached", "local"):
        box.write(box.root / "package/package.json", json.dumps({"name": name, "version": "1.0.0"}))
        box.write(box.root / "package/index.js", "module.exports = 21")
        box.sh(f"tar czf {name}.tgz package", cwd=box.root)
    box.write("package.json", '{"name": "demo"}')
    with http_server(lambda _: (box.root / "cached.tgz").read_bytes()) as server:
        box.sh(f"npm install --no-audit --no-update-notifier {server.url}/cached.tgz && rm -r node_modules")
    theirs = listing(box.home / ".npm")
    script = """npm ci -s && npm install -s ../local.tgz && node -p "require('cached') + require('local')" """
    assert box.ok("shell", script) == "42"
    assert listing(box.home / ".npm") == theirs
    assert {path.name for path in box.project.iterdir()} == {"package.json", "package-lock.json", "node_modules"}


@given(st.text("aZ/.-_ \n!v1=+") | st.text().map(lambda text: f"sha1-{text}= ../{text} v1/go.mod x"))
def test_a_lock_file_names_nothing_outside_the_cache(text):
    with tempfile.NamedTemporaryFile("w", errors="replace") as lock:
        lock.write(f"{text}\nexample.test/Dep v1.0.0/go.mod h1:a\n sha512-{'A' * 86}==")
        lock.flush()
        names = [*go_downloads(lock.name, "", ""), *npm_downloads(lock.name, "", "")]
    assert {"mod/cache/download/example.test/!dep/@v/v1.0.0.mod", f"_cacache/content-v2/sha512/00/00/{'0' * 124}"} <= {
        *names
    }
    assert not [name for name in names if ".." in name.split("/")]
