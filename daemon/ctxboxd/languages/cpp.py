"""C++20, built as C is."""

from ctxboxd.languages.c import C


class Cpp(C):
    name = "cpp"
    aliases = ("c++",)
    suffix = ".cpp"
    programs = ("c++", "g++", "clang++")
    package = "a C++ compiler (g++)"
    # Compilers from before the standard was final know it only by this name.
    flags = ("-std=gnu++2a",)
    standard_header = rf"{C.standard_header}|[a-z_]+|bits/stdc\+\+\.h"
