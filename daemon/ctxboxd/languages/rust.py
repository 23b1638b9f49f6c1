"""Rust, with rustc alone. The source comes on stdin, so `mod` looks in the working directory."""

import os
import re

from ctxboxd.languages.language import OUTPUT, Language, Launch, Script, UserPin, compiled_launch
from ctxboxd.languages.runtime import Runtime, RuntimeSearch
from ctxboxd.languages.syntax import DOUBLE, SLASHES, Syntax

# With these, the build depends on more than the script.
_UNCACHEABLE = re.compile(r"\bmod\s+\w+\s*;|\b(include\w*|(option_)?env)!|#\[link")


class Rust(Language):
    name = "rust"
    aliases = ("rs",)
    suffix = ".rs"
    programs = ("rustc",)
    package = "Rust (rustc, or rustup)"
    pins = ("rust-toolchain", "rust-toolchain.toml")
    package_grant = "cargo"
    passed_variables = "RUSTUP_HOME RUSTUP_TOOLCHAIN RUSTC_WRAPPER RUSTFLAGS"
    user_pins = (UserPin("RUSTUP_HOME", ".rustup", "settings.toml"),)
    offline_variables = {"CARGO_NET_OFFLINE": "true"}
    definition = '\nconst {name}: &str = include_str!("{file}");'
    own_definition = r"(?:let|const|static)\s+(?:mut\s+)?{name}\b"
    syntax = Syntax(
        call=r"\bCommand::new\s*\(",
        comment=SLASHES,
        string=rf'r#"(?:(?!r#").)*?"#|r?{DOUBLE}|\'\\?"\'',
        between_arguments=r"\]?\)\s*\.args?\(",
    )

    def examine(self, search: RuntimeSearch, kind: str, program: str) -> Runtime | None:
        """Resolves rustup's proxy to the compiler that it would pick."""
        if not os.path.exists(f"{os.path.dirname(program)}/rustup"):
            return Runtime(kind, program)
        code, sysroot, stderr = search.ask([program, "--print", "sysroot"])
        if code:
            search.reject(program, stderr)
            return None
        real = f"{sysroot.strip()}/bin/rustc"
        return Runtime(kind, real if os.access(real, os.X_OK) else program)

    def with_variables(self, code: str, variables: dict[str, str]) -> str:
        return code + super().with_variables("", variables)

    def launch(self, script: Script) -> Launch:
        file = script.file(self.suffix)
        build = [script.runtime.program, "--edition=2021", "--crate-name=script", "-Awarnings", "-o", OUTPUT, "-"]
        depends_on = None if _UNCACHEABLE.search(script.code) else ()
        return compiled_launch(script, {file: script.code}, build, depends_on, stdin=file)
