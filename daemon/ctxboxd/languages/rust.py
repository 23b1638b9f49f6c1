"""Rust, with rustc alone. The source comes on stdin, so `mod` looks in the working directory."""

import os
import re

from ctxboxd.languages.compiling import OUTPUT, compiled
from ctxboxd.languages.language import Language, Launch, Script
from ctxboxd.languages.search import Runtime, Search
from ctxboxd.languages.syntax import DOUBLE, SLASHES, Syntax

_READS_MORE = re.compile(r"\bmod\s+\w+\s*;|\b(include\w*|(option_)?env)!|#\[link")


class Rust(Language):
    name, aliases, suffix = "rust", ("rs",), ".rs"
    programs, package, pins = ("rustc",), "Rust (rustc, or rustup)", ("rust-toolchain", "rust-toolchain.toml")
    package_grant = "cargo"
    passed_variables = "RUSTUP_HOME RUSTUP_TOOLCHAIN RUSTC_WRAPPER RUSTFLAGS"
    user_pins = (("RUSTUP_HOME", ".rustup", "settings.toml"),)
    offline_variables = {"CARGO_NET_OFFLINE": "true"}
    definition = '\nconst {name}: &str = include_str!("{file}");'
    own_definition = r"(?:let|const|static)\s+(?:mut\s+)?{name}\b"
    syntax = Syntax(
        call=r"\bCommand::new\s*\(",
        comment=SLASHES,
        string=rf'r#"(?:(?!r#").)*?"#|r?{DOUBLE}|\'\\?"\'',
        between_arguments=r"\]?\)\s*\.args?\(",
    )

    def examine(self, search: Search, kind: str, program: str) -> Runtime | None:
        """Goes past rustup's proxy to the compiler that it picks."""
        if not os.path.exists(f"{os.path.dirname(program)}/rustup"):
            return Runtime(kind, program)
        code, sysroot, complaint = search.ask([program, "--print", "sysroot"])
        if code:
            search.reject(program, complaint)
            return None
        real = f"{sysroot.strip()}/bin/rustc"
        return Runtime(kind, real if os.access(real, os.X_OK) else program)

    def with_variables(self, code: str, variables: dict[str, str]) -> str:
        return code + super().with_variables("", variables)

    def launch(self, script: Script) -> Launch:
        file, flags = script.file(self.suffix), ["--edition=2021", "--crate-name=script", "-Awarnings"]
        build = [script.runtime.program, *flags, "-o", OUTPUT, "-"]
        depends_on = None if _READS_MORE.search(script.code) else ()
        return compiled(script, {file: script.code}, build, depends_on, stdin=file)
