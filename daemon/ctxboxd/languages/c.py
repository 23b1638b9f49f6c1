"""C, with the system's compiler. `#include "…"` looks in the working directory."""

import re

from ctxboxd.languages.language import OUTPUT, Language, Launch, Script, compiled_launch
from ctxboxd.languages.syntax import ONE_LINE, SLASHES, Syntax

_SEARCH_PATHS = "CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH"
_INCLUDE = re.compile(r"#[ \t]*+(?:include|import|embed)\w*+[ \t]*+([^\n]*)")
# With these, the same code can compile to a different program.
_UNCACHEABLE = re.compile(r"__(DATE|TIME|TIMESTAMP)__|__has_include|\.incbin|\.include")
# This is compiled as a separate file, because a header included above the script would defeat its feature macros.
_SUPPORT = """
#include <stdio.h>
#include <stdlib.h>
static const char *text_of(const char *variable) {
    FILE *file = fopen(getenv(variable), "rb");
    long size = file && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
    char *text = size < 0 ? NULL : (char *)calloc(size + 1, 1);
    if (!text || fseek(file, 0, SEEK_SET) || fread(text, 1, size, file) != (size_t)size) {
        perror(variable);
        exit(1);
    }
    fclose(file);
    return text;
}
"""
# Output that is still in a buffer would be lost at a timeout or a crash.
_CONSTRUCTOR_START = "__attribute__((constructor(101))) static void start(void) { setvbuf(stdout, NULL, _IOLBF, 0);"


class C(Language):
    name = "c"
    suffix = ".c"
    programs: tuple[str, ...] = ("cc", "gcc", "clang")
    package = "a C compiler (gcc and libc6-dev)"
    passed_variables = _SEARCH_PATHS
    own_definition = r"\b(?:char|string|string_view|auto)\b(?:[\s&*]|const\b)*+{name}\b"
    syntax = Syntax(
        # An exec function's first argument is the program, whose name then comes again.
        call=rf"(?<![\w.>])(?:(?:system|popen|execvp?e?)\s*\(|execlp?e?\s*\((?:\s*(?:{ONE_LINE})\s*,)?)",
        comment=SLASHES,
        string=rf'R"\((?:(?!R"\().)*?\)"|{ONE_LINE}',
        between_arguments=r"\bNULL\b|\bnullptr\b|\(char\s*\*\)\s*0?",
        script_call="popen",
    )
    flags: tuple[str, ...] = ()
    # Headers that come with the compiler or the C library, so that a cached program can't be out of date.
    standard_header = (
        r"(sys/\w+|std\w+|assert|complex|ctype|dirent|errno|fcntl|fenv|float|getopt|inttypes|limits|locale|math"
        r"|pthread|regex|setjmp|signal|strings?|tgmath|threads|time|uchar|unistd|wchar|wctype)\.h"
    )

    def mentions(self, code: str, variable: str) -> bool:
        """In C, FILE is the name of a type, so that variable is only in the environment."""
        return variable != "FILE" and super().mentions(code, variable)

    def launch(self, script: Script) -> Launch:
        file, support, header = map(script.file, (self.suffix, f"-support{self.suffix}", ".h"))
        definitions = "".join(f"const char *{name};" for name in script.variables)
        reads = "".join(f'{name} = text_of("CTXBOX_{name}");' for name in script.variables)
        files = {
            file: re.sub("^#!", "//", script.code),
            support: f"{_SUPPORT}{definitions}{_CONSTRUCTOR_START}{reads}}}\n",
            header: "".join(f"extern const char *{name};\n" for name in script.variables),
        }
        build = [script.runtime.program, *self.flags, "-O1", "-pthread", "-iquote", script.cwd]
        build += ["-include", header, "-o", OUTPUT, file, support, "-lm"]
        included = _INCLUDE.findall(script.code)
        is_standard = all(re.match(f"<({self.standard_header})>", name) for name in included)
        reads_more = script.env.keys() & _SEARCH_PATHS.split() or _UNCACHEABLE.search(script.code)
        return compiled_launch(script, files, build, () if is_standard and not reads_more else None)
