"""Long outputs of real tools. The answers are model-labelled."""

from itertools import product
from typing import NamedTuple


class Case(NamedTuple):
    name: str
    tool: str
    files: dict
    command: str
    # All of these must be in the reply.
    answer: list
    intent: str = ""
    # This script runs first, outside the sandbox.
    setup: str = "true"


NOUNS = [
    "invoice",
    "cart",
    "user",
    "session",
    "report",
    "ledger",
    "route",
    "cache",
    "token",
    "upload",
    "error",
    "queue",
]
VERBS = ["parse", "render", "merge", "load", "store", "check", "retry", "split", "close", "fail"]
NAMES = [f"{verb}_{noun}_{kind}" for noun, verb, kind in product(NOUNS, VERBS, ["empty", "large", "nested", "twice"])]


def each(template, fault_at=None, fault="", count=480):
    """Repeats `template` with each name in place of NAME. At one position, `fault` is used instead."""
    return "".join(
        (fault if index == fault_at else template).replace("NAME", name) + "\n"
        for index, name in enumerate(NAMES[:count])
    )


def files(pattern, template, fault_at, fault, count):
    """Returns a file from `template` for each name. The one at `fault_at` ends in `fault`."""
    return {
        pattern.replace("NAME", name): (template + (fault if index == fault_at else "")).replace("NAME", name)
        for index, name in enumerate(NAMES[:count])
    }


CRATE = '[package]\nname = "demo"\nversion = "0.1.0"\nedition = "2021"\n'
HISTORY = """git init -q .; n=0; for name in $(cat names); do n=$((n + 1)); echo "value_$name = $n" >> settings.py
[ $n = 83 ] && echo "POOL_TIMEOUT = 0" >> settings.py; git add .; git commit -qm "Handle $name"; done"""
SERVER = """import http.server, threading, urllib.request
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500 if self.path == "/orders/611" else 404 if self.path.endswith("7") else 200)
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for n in range(1500):
    try: urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/orders/{n}")
    except OSError: pass
"""
PACKAGES = {
    f"{name}/package.json": f'{{"name": "{name}", "version": "1.0.0", "scripts": {{"build": "echo built {name}"}}}}'
    for name in NAMES[:110]
}

CASES = [
    Case("pytest-assertion", "pytest", {"test_all.py": each("def test_NAME(): pass", 211, "def test_NAME():\n    total = 1200 * 100\n    assert total == 1200")},
         "pytest -v -p no:cacheprovider", [NAMES[211], "assert 120000 == 1200", "1 failed, 479 passed"]),
    Case("pytest-noisy-warnings", "pytest", {"test_all.py": "import warnings\n" + each("def test_NAME(): warnings.warn('NAME is deprecated')", 30, "def test_NAME(): {}['currency']", 200)},
         "pytest -p no:cacheprovider", [NAMES[30], "KeyError: 'currency'"]),
    Case("unittest-cause", "python", {"test_all.py": "import unittest\nclass T(unittest.TestCase):\n" + each("    def test_NAME(self): pass", 400, "    def test_NAME(self):\n        try: int('1,5')\n        except ValueError as e: raise RuntimeError('bad price') from e")},
         "python -m unittest -v", [NAMES[400], "invalid literal for int()", "RuntimeError: bad price"]),
    Case("go-test", "go", {"go.mod": "module demo\ngo 1.18\n", "a_test.go": 'package a\nimport "testing"\n' + each('func Test_NAME(t *testing.T) { t.Log("checked NAME") }', 150, 'func Test_NAME(t *testing.T) { t.Errorf("got 17 rows, want 18") }')},
         "go test -v ./...", [f"FAIL: Test_{NAMES[150]}", "got 17 rows, want 18"]),
    Case("go-panic", "go", {"main.go": 'package main\nimport "log"\nfunc pick(a []int, i int) int { return a[i] }\nfunc main() {\nfor i := 0; i < 900; i++ { log.Printf("error: retrying job %d", i) }\npick(nil, 3)\n}\n'},
         "go run main.go; for i in $(seq 400); do echo cleaned worker $i >&2; done", ["index out of range [3]", "main.go:3"]),
    Case("cargo-test", "cargo", {"Cargo.toml": CRATE, "src/lib.rs": each("#[test] fn NAME() {}", 300, "#[test] fn NAME() { assert_eq!(6 * 7, 41); }")},
         "cargo test", [NAMES[300], "42", "41", "479 passed; 1 failed"]),
    Case("cargo-build", "cargo", {"Cargo.toml": CRATE, "src/lib.rs": each("pub fn NAME() { let unused = 1; }", 70, "pub fn NAME() { let v = vec![1]; drop(v); v.len(); }", 150)},
         "cargo build", ["E0382", "src/lib.rs:71"]),
    Case("make-gcc", "gcc", {"Makefile": "CFLAGS=-Wall\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n", **files("NAME.c", "int NAME(void) {\n  int unused;\n  return 0;\n}\n", 50, "int broken(void) { return widht; }\n", 100)},
         "make -k", [f"{NAMES[50]}.c:5", "widht"]),
    Case("link", "gcc", {"main.c": "int price(void);\n" + each("int NAME(void) { int unused; return 0; }", count=150) + "int main(void) { return price(); }"},
         "gcc -Wall main.c; gcc -Wall -c main.c", ["undefined reference to `price'"]),
    Case("tsc", "tsc", {"a.ts": each("export function NAME(value) { return value }", 222, "import { x } from './ledger-v2'")},
         "tsc --noEmit --strict --lib es5 a.ts", ["./ledger-v2"]),
    Case("eslint", "eslint", {"eslint.config.js": 'module.exports = [{rules: {"no-var": "warn", "no-unused-vars": "warn", "no-undef": "error"}}]', **files("src/NAME.js", "var NAME = 1\nvar other = 2\n" * 4, 25, "recieve()\n", 60)},
         "eslint src", [f"{NAMES[25]}.js", "'recieve' is not defined"]),
    Case("ruff", "ruff", files("NAME.py", "import os\nimport sys\n", 41, "print(totl)\n", 90),
         "ruff check --no-cache --select F .", [f"{NAMES[41]}.py", "totl"]),
    Case("mypy", "mypy", {"a.py": each("def NAME(value): return value", 333, "count: int = 'many'")},
         "mypy --strict --cache-dir /dev/null a.py", ["a.py:334", "Incompatible types in assignment"]),
    Case("node-test", "node", {"a.test.js": "const test = require('node:test'), assert = require('assert')\n" + each("test('NAME', () => {})", 120, "test('NAME', () => assert.strictEqual(19.99, 20))", 300)},
         "node --test a.test.js", [NAMES[120], "19.99 !== 20"]),
    Case("npm-workspaces", "npm", {**PACKAGES, "package.json": '{"workspaces": ["*_*"]}', f"{NAMES[60]}/package.json": '{"name": "billing", "version": "1.0.0", "scripts": {"build": "webpak"}}'},
         "npm run build --workspaces", ["webpak: not found", "billing"]),
    Case("git-log", "git", {"names": each("NAME", count=150)}, "git log -p -- settings.py", ["+POOL_TIMEOUT = 0", f"Handle {NAMES[82]}"],
         intent="when was POOL_TIMEOUT changed", setup=HISTORY),
    Case("http-server", "python", {"serve.py": SERVER}, "python serve.py", ['/orders/611 HTTP/1.1" 500']),
    Case("pip-json", "pip", {}, "pip inspect", ["jsonrpcserver", "5.0.9"], intent="jsonrpcserver version"),
]  # fmt: skip
