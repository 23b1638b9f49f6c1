"""Scripts as agents write them."""

import json

import pytest

from scripts import PRINT_42, PROGRAMS, print_file

pytestmark = pytest.mark.slow


@pytest.fixture(params=["bun", "node"])
def js(request, box):
    box.which("bun" if request.param == "bun" else "tsx")
    if request.param == "node":
        box.hide_programs("bun")
    return box


@pytest.mark.parametrize("language", PROGRAMS)
def test_each_language_follows_cwd_into_a_worktree(each_backend, language):
    box = each_backend
    box.which(PROGRAMS[language])
    box.git_repository()
    box.sh("git worktree add -q ../b; echo A > which.txt; echo B > ../b/which.txt")
    assert box.ok(language, print_file(language, "which.txt"), "--cwd", box.root / "b") == "B"


def test_aliases(box):
    for alias, language in {"js": "javascript", "py": "python", "bash": "shell", "SH": "shell", "pl": "perl"}.items():
        assert box.call("ctx_execute", {"lang": alias, "code": PRINT_42[language]})["text"].strip() == "42"


def test_javascript_and_typescript_behave_as_if_saved_in_the_project(js):
    js.write("package.json", '{"name": "demo", "type": "module"}')
    js.write("near.js", "export const near = 1")
    js.write("node_modules/dep/index.js", "exports.dep = 2")
    js.write(js.home / "global/far/index.js", "exports.far = 3")
    js.write(".env", "FROM_DOTENV=1")
    js.env["NODE_PATH"] = str(js.home / "global")
    cases = {
        "console.log(require('./package.json').name, require('dep').dep + require('far').far)": "demo 5",
        "import {near} from './near.js'; import {dep} from 'dep'; console.log(near + dep + require('far').far)": "6",
        "const {near} = await import('./near.js'); console.log(near, await (Promise.resolve(2)))": "1 2",
        "console.log(fs.existsSync(path.join(__dirname, 'near.js')), typeof os.EOL)": "true string",
        "const fs = require('fs'), path = require('path'); console.log(path.basename('a/b'))": "b",
        "import fs from 'node:fs'; console.log(fs.existsSync(new URL('./near.js', import.meta.url)))": "true",
        "console.log(child_process.execSync('echo hi').toString().trim(), process.env.FROM_DOTENV)": "hi undefined",
        "if (require.main === module) console.log(process.argv.length)": "2",
    }
    for language in ("javascript", "typescript"):
        for code, expected in cases.items():
            assert js.ok(language, code) == expected, (language, code)


def test_javascript_failures_keep_their_line_code_and_output(js):
    for language, start in (("js", "1"), ("js", "await 1"), ("js", "import 'fs'"), ("ts", "interface A {}")):
        done = js.run(language, f"{start}\n\nthrow new Error('third')")
        assert done.returncode == 1 and "s:3" in done.stdout, done.stdout
    assert js.run("js", "Promise.reject(new Error('late'))").returncode == 1
    assert js.run("js", "const = 1").returncode == 1
    reply = js.call("run_javascript", {"code": "console.log('x'.repeat(120000)); process.exit(3)"})
    assert (json.loads(reply["text"])["exitCode"], len(json.loads(reply["text"])["stdout"])) == (3, 120001)


def test_typescript_imports_names_from_a_commonjs_project(js):
    js.write("lib.ts", "export const near: number = 42")
    assert js.ok("ts", "import {near} from './lib'; console.log(near, __dirname === process.cwd())") == "42 true"


def test_ts_node_serves_when_it_is_all_there_is(box):
    box.which("ts-node")
    box.hide_programs("bun", "tsx")
    box.write("near.ts", "export const near: number = 41")
    assert (
        box.ok("ts", "import os from 'os'\nconst n: number = await 1; console.log(require('./near').near + n)") == "42"
    )
    assert "s:3" in box.run("ts", "interface A {}\n\nthrow new Error('third')").stdout


def test_everyday_repository_questions(js):
    js.write("src/a.ts", "const a: number = 'x';\nconst b: string = 1;\n")
    js.write("tsconfig.json", '{"compilerOptions": {"noEmit": true, "types": [], "lib": ["es5"]}}')
    js.git_repository()
    (js.project / "node_modules/.bin").mkdir(parents=True)
    (js.project / "node_modules/.bin/tsc").symlink_to(js.which("tsc"))
    walk = """
const walk = d => fs.readdirSync(d, {withFileTypes: true}).flatMap(e => e.isDirectory() ? walk(path.join(d, e.name)) : e.name);
console.log(walk('src').join())"""
    assert js.ok("js", walk) == "a.ts"
    authors = "const {execSync} = require('child_process'); console.log(execSync('git log --format=%an') + '')"
    assert js.ok("js", authors) == "Tester"
    errors = """import {spawnSync} from 'child_process';
const out: string = spawnSync('npx', ['tsc'], {encoding: 'utf8'}).stdout; console.log(out.match(/error TS/g)!.length)"""
    assert js.ok("ts", errors) == "2"


NEIGHBOURS = {
    "python": ("near.py", "N = 42", "import near, pathlib\nassert (pathlib.Path(__file__).parent / 'near.py').exists()\nprint(near.N)"),
    "shell": ("near.sh", "N=42", 'set -u; . "$(dirname "${BASH_SOURCE[0]}")/near.sh"; echo $N'),
    "ruby": ("near.rb", "N = 42", "require_relative 'near'; puts N if __FILE__ == $0"),
    "php": ("near.php", "<?php const N = 42;", "<?php\ndeclare(strict_types=1);\nrequire __DIR__ . '/near.php'; echo N;"),
    "perl": ("Near.pm", "sub n { 42 } 1;", "use Near; print n();"),
    "rust": ("near.rs", "pub const N: u8 = 42;", 'mod near; fn main() { print!("{}", near::N) }'),
    "java": ('Near.java', 'class Near { static int n() { return 42; } }', 'class A { public static void main(String[] a) { System.out.println(Near.n()); } }'),
    "c": ('near.h', '#define N 42', '#include <stdio.h>\n#include "near.h"\nint main(void) { printf("%d", N); }'),
    "cpp": ('near.hpp', 'consteval int n() { return 42; }', '#include <cstdio>\n#include "near.hpp"\nint main() { std::printf("%d", n()); }'),
}  # fmt: skip
FAILS_ON_LINE_3 = {
    "python": ("\n\nraise SystemError('x')", 'line 3, in <module>'),
    "shell": ("\n\nno-such-command", "line 3"),
    "ruby": ("\n\nraise 'x'", ":3:"),
    "php": ("\n\nnothing();", "on line 3"),
    "perl": ("\n\ndie 'x';", "line 3"),
    "rust": ("fn main() {\n\nnothing() }", ":3:"),
    "go": ("func main() {\n\nnothing() }", ".go:3:"),
    "elixir": ("\n\nraise \"x\"", ".exs:3"),
    "java": ('public class A {\npublic static void main(String[] a) {\nthrow new Error(); } }', 'A.java:3'),
    "c": ('int main(void) {\n\nreturn nothing; }', '.c:3:'),
    "cpp": ('int main() {\n\nreturn nothing; }', '.cpp:3:'),
    "csharp": ('await Task.Yield();\n\nthrow new Exception();', '.cs:line 3'),
}  # fmt: skip


@pytest.mark.parametrize("language", FAILS_ON_LINE_3)
def test_neighbours_resolve_and_line_numbers_are_the_callers(box, language):
    box.which(PROGRAMS[language])
    if language in NEIGHBOURS:
        name, content, code = NEIGHBOURS[language]
        box.write(name, content)
        assert box.ok(language, code) == "42"
    code, place = FAILS_ON_LINE_3[language]
    done = box.run(language, code)
    assert done.returncode not in (0, 125) and place in done.stdout and "python_main" not in done.stdout


def test_go_keeps_its_exit_code_and_sees_the_module(box):
    box.which("go")
    box.write("go.mod", "module demo\ngo 1.18\n")
    box.write("internal/near/near.go", "package near\nconst N = 7\n")
    assert box.run("go", 'import ("os"; "demo/internal/near")\nfunc main() { os.Exit(near.N) }').returncode == 7


def test_java_finds_its_main_class_and_sees_a_changed_neighbour(box):
    box.which("java")
    code = """// public class Decoy { void main() {} }
public record Pair(int a) {}
class Helper { static Class<?> kind = Pair.class; }
public class Report { public static void main(String[] a) { System.out.print("語 " + new Pair(Near.N)); } }"""
    for number in (1, 2):
        box.write("Near.java", f"class Near {{ static int N = {number}; }}")
        assert box.ok("java", code) == f"語 Pair[a={number}]"


def test_c_sees_a_changed_header_and_keeps_its_output_at_a_crash(box):
    box.which("cc")
    code = '#define _GNU_SOURCE\n#include <stdio.h>\n#include <stdlib.h>\n#include "n.h"\n'
    code += 'int main(void) { char *text; asprintf(&text, "is %d", N); puts(text); abort(); }'
    for number in (1, 2):
        box.write("n.h", f"#define N {number}")
        done = box.run("c", code)
        assert done.returncode == 134 and f"is {number}\n" in done.stdout and "warning" not in done.stdout
