import pytest

from scripts import PROGRAMS

TEXT = "第一行 'a' \"b\" $c \\ #{d}\n第二行数据\n"
COPY = {
    "javascript": "process.stdout.write(FILE_CONTENT + FILE_PATH)",
    "typescript": "const text: string = FILE_CONTENT; process.stdout.write(text + FILE_PATH)",
    "python": "print(FILE_CONTENT + FILE_PATH, end='')",
    "shell": 'printf %s "$FILE_CONTENT$FILE_PATH"',
    "ruby": "print FILE_CONTENT + FILE_PATH",
    "php": "echo $FILE_CONTENT . FILE_PATH;",
    "perl": "use strict; print $FILE_CONTENT . $FILE_PATH;",
    "r": "cat(FILE_CONTENT, FILE_PATH, sep = '')",
    "elixir": "IO.write(FILE_CONTENT <> file_path)",
    "go": 'package main\nimport "fmt"\nfunc main() { fmt.Print(FILE_CONTENT + FILE_PATH) }',
    "rust": 'fn main() { print!("{}{}", FILE_CONTENT, FILE_PATH); }',
    "java": "package a.b;\npublic class Copy { public static void main(String[] a) { System.out.print(FILE_CONTENT + FILE_PATH); } }",
    "c": '#include <stdio.h>\nint main(void) { FILE *out = stdout; fprintf(out, "%s%s", FILE_CONTENT, FILE_PATH); }',
    "cpp": "#include <cstdio>\n#include <string>\nint main() { std::fputs((std::string(FILE_CONTENT) + FILE_PATH).c_str(), stdout); }",
    "csharp": "class Copy { static void Main() { Console.Write(FILE_CONTENT + FILE_PATH); } }",
}


@pytest.mark.slow
@pytest.mark.parametrize("language", COPY)
def test_each_language_gets_the_decoded_content(box, language):
    box.which(PROGRAMS[language])
    path = box.write("a b'$.txt", TEXT.encode("gbk"))
    result = box.call("ctx_execute_file", {"path": path.name, "language": language, "code": COPY[language]})
    printed, _, note = result["text"].rpartition("\n")
    assert printed == f"{TEXT}{path}" and "read as gb18030" in note


def test_file_is_an_exact_read_only_copy_that_stays_out_of_the_reply(each_backend):
    data = bytes(range(256)) + b"private words"
    path = each_backend.write(each_backend.root / "my archive.tar.gz", data)
    script = 'cmp $FILE "$FILE_PATH" && ! (echo x >> $FILE) 2>/dev/null && echo ${FILE#*.}'
    assert each_backend.ok("shell", script, "--file", path) == "tar.gz"


def test_files_that_cannot_be_given(box):
    box.configure({"maxTimeout": 9000})
    box.sh("mkfifo pipe; ln -s ../data/config.toml link")
    for path, cause in [("none", "No such file"), (".", "regular"), ("pipe", "regular"), ("link", "closed")]:
        assert cause in box.refused("shell", "cat $FILE", "--file", path)
    assert "closed" in box.refused("shell", "cat $FILE", "--file", "/proc/self/environ")
    assert not list((box.data / "tmp").iterdir())
