"""The same small programs in each language."""

PROGRAMS = {
    "javascript": "node", "typescript": "tsx", "python": "python3", "shell": "bash", "ruby": "ruby", "php": "php",
    "perl": "perl", "r": "Rscript", "elixir": "elixir", "go": "go", "rust": "rustc",
    "java": "java",
    "c": "cc",
    "cpp": "c++",
    "csharp": "dotnet",
}  # fmt: skip

PRINT_42 = {
    "javascript": "console.log(6 * 7)",
    "typescript": "const n: number = 6; console.log(n * 7)",
    "python": "print(6 * 7)",
    "shell": "echo $((6 * 7))",
    "ruby": "puts 6 * 7",
    "php": "echo 6 * 7;",
    "perl": "print 6 * 7;",
    "r": "cat(6 * 7)",
    "elixir": "IO.puts(6 * 7)",
    "go": 'package main\nimport "fmt"\nfunc main() { fmt.Println(6 * 7) }',
    "rust": 'fn main() { println!("{}", 6 * 7); }',
    "java": "class A { public static void main(String[] a) { System.out.println(6 * 7); } }",
    "c": '#include <stdio.h>\nint main(void) { printf("%d\\n", 6 * 7); }',
    "cpp": '#include <cstdio>\nint main() { std::printf("%d\\n", 6 * 7); }',
    "csharp": "Console.WriteLine(6 * 7);",
}

_PRINT_FILE = {
    "javascript": 'console.log(fs.readFileSync("PATH", "utf8"))',
    "typescript": 'console.log(fs.readFileSync("PATH", "utf8") as string)',
    "python": 'print(open("PATH").read())',
    "shell": 'name="PATH"; while read -r line; do echo "$line"; done < "$name"',
    "ruby": 'puts File.read("PATH")',
    "php": '$text = file_get_contents("PATH"); if ($text === false) exit(1); echo $text;',
    "perl": 'open(my $file, "<", "PATH") or die $!; print <$file>;',
    "r": 'cat(readLines("PATH"))',
    "elixir": 'IO.puts(File.read!("PATH"))',
    "go": 'import "os"\nfunc main() { b, e := os.ReadFile("PATH"); if e != nil { panic(e) }; os.Stdout.Write(b) }',
    "rust": 'fn main() { print!("{}", std::fs::read_to_string("PATH").unwrap()); }',
    "java": 'class A { public static void main(String[] a) throws Exception { System.out.print(java.nio.file.Files.readString(java.nio.file.Path.of("PATH"))); } }',
    "c": '#include <stdio.h>\nint main(void) { char line[99]; FILE *f = fopen("PATH", "r"); if (!f) { perror("open"); return 1; } fputs(fgets(line, 99, f), stdout); }',
    "cpp": '#include <cstdio>\nint main() { char line[99]; auto f = std::fopen("PATH", "r"); if (!f) { std::perror("open"); return 1; } std::fputs(std::fgets(line, 99, f), stdout); }',
    "csharp": 'Console.Write(File.ReadAllText("PATH"));',
}


def print_file(language, path):
    return _PRINT_FILE[language].replace("PATH", str(path))
