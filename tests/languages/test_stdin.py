import pytest

from scripts import PROGRAMS

COPY_INPUT = {
    "javascript": "process.stdin.pipe(process.stdout)",
    "typescript": "process.stdout.write(fs.readFileSync(0) as Buffer)",
    "python": "import sys; print(sys.stdin.read(), end='')",
    "shell": "cat /dev/stdin",
    "ruby": "require_relative 'beside'; print STDIN.gets; print $<.read",
    "php": "echo stream_get_contents(STDIN);",
    "perl": "print while <>;",
    "r": "writeLines(readLines(file('stdin')))",
    "elixir": "IO.write(IO.read(:stdio, :eof))",
    "go": 'import ("io"; "os")\nfunc main() { io.Copy(os.Stdout, os.Stdin) }',
    "rust": "fn main() { std::io::copy(&mut std::io::stdin(), &mut std::io::stdout()).unwrap(); }",
    "java": "class A { public static void main(String[] a) throws Exception { System.in.transferTo(System.out); } }",
    "c": "#include <stdio.h>\nint main(void) { for (int c; (c = getchar()) != EOF;) putchar(c); }",
    "cpp": "#include <cstdio>\nint main() { for (int c; (c = std::getchar()) != EOF;) std::putchar(c); }",
    "csharp": "Console.Write(Console.In.ReadToEnd());",
}
QUICK = ("javascript", "python", "shell", "ruby", "perl")


@pytest.mark.parametrize(
    "languages", [QUICK, pytest.param(COPY_INPUT.keys() - QUICK, marks=pytest.mark.slow)], ids=["quick", "rest"]
)
def test_each_language_reads_its_input(box, languages):
    box.write("beside.rb")
    for language in languages:
        box.which(PROGRAMS[language])
        done = box.cli("run", language, COPY_INPUT[language], "--stdin", input="één\n'two' $x\n")
        assert done.stdout == "één\n'two' $x\n", (language, done.stderr)


def test_input_is_exact_and_each_runs_own(each_backend):
    box = each_backend
    text = "\ufeffa\r\n\0" + "x" * 3_000_000
    count = {"language": "shell", "code": "wc -c"}
    assert box.call("ctx_execute", count)["text"].strip() == "0"
    assert box.call("ctx_execute", count | {"stdin": text})["text"].strip() == str(len(text.encode()))
    assert box.call("ctx_execute", count)["text"].strip() == "0"
    with_data = {"language": "perl", "code": "print <STDIN>, <DATA>;\n__DATA__\nown", "stdin": "given "}
    assert box.call("ctx_execute", with_data)["text"] == "given own"
    assert "as an argument" in box.cli("run", "sh", "--stdin").stderr


def test_input_that_is_run_as_code_is_judged(box):
    box.configure({"policy.deny": ["Bash(shipit *)"]})
    for language, code, text in [
        ("shell", "bash", "shipit now"),
        ("shell", "cat | sh -s", "true; shipit now"),
        ("shell", "python3 -", "import os; os.system('shipit now')"),
        ("python", "import os; os.system('sh')", "shipit now"),
    ]:
        assert "denied" in box.call_error("ctx_execute", {"language": language, "code": code, "stdin": text})
    assert box.call("ctx_execute", {"language": "sh", "code": "cat", "stdin": "shipit now"})["text"] == "shipit now"
