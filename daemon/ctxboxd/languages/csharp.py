"""C#: one file, with top-level statements or a Main. The SDK's compiler is called directly, as MSBuild is slow."""

import glob
import json
import re

from msgspec.structs import replace

from ctxboxd.languages.language import OUTPUT, SCRIPT_NAME, Language, Launch, Script, compiled_launch
from ctxboxd.languages.runtime import Runtime, RuntimeSearch
from ctxboxd.languages.syntax import ONE_LINE, SLASHES, TRIPLE, Syntax

# The namespaces that a new console project imports.
_USINGS = """System System.Collections.Generic System.IO System.Linq System.Net.Http System.Threading
    System.Threading.Tasks"""
_COMPILER_FLAGS = "-nologo -warn:0 -nullable:annotations -unsafe -debug:embedded -codepage:65001".split()


def _newest(pattern: str) -> str:
    """Returns the path with the highest version number among those that match a glob, or ""."""
    return max(glob.glob(pattern), key=lambda path: [*map(int, re.findall(r"\d+", path))], default="")


def _toolchain(root: str) -> tuple[str, str]:
    """Returns the compiler, and the folder of the reference assemblies. Each is "" if missing."""
    root = glob.escape(root)
    compiler = _newest(f"{root}/sdk/*/Roslyn/bincore/csc.dll")
    return compiler, _newest(f"{root}/packs/Microsoft.NETCore.App.Ref/*/ref/net*")


class CSharp(Language):
    name = "csharp"
    aliases = ("cs", "c#")
    suffix = ".cs"
    programs = ("dotnet",)
    package = "the .NET SDK, 6 or later (dotnet-sdk)"
    passed_variables = "DOTNET_ROOT DOTNET_SYSTEM_GLOBALIZATION_INVARIANT"
    syntax = Syntax(
        call=r"\bProcess\.Start\s*\((?!\s*new\b)|\bnew\s+(?:[\w.]+\.)?ProcessStartInfo\s*(?:\(\s*\)\s*\{|\((?!\s*\))|\{)"
        r"|\.FileName\s*=(?!=)",
        comment=SLASHES,
        string=rf'\$?(?:{TRIPLE}|@\$?"(?:[^"]|"")*+"|{ONE_LINE})',
        interpolation=r"\{[^{}]*\}",
        interpolating=r"\$",
        between_arguments=r"(?:;\s*+[\w.]+\.|\b)(?:FileName|Arguments)\s*=|\}",
        joins_arguments=True,
    )

    def examine(self, search: RuntimeSearch, kind: str, program: str) -> Runtime | None:
        code, listing, stderr = search.ask([program, "--list-sdks"])
        for root in re.findall(r"\[(/.*)/sdk\]", listing):
            if all(_toolchain(root)):
                return Runtime("csc", f"{root}/dotnet", loader=root)
        search.reject(program, stderr if code else "it has a runtime, but no SDK")
        return None

    def launch(self, script: Script) -> Launch:
        dotnet = script.runtime.program
        compiler, references = _toolchain(script.runtime.loader)
        file, support, config = map(script.file, (self.suffix, "-support.cs", ".json"))
        usings = "".join(f"global using {name};" for name in (*_USINGS.split(), "static CtxboxInput"))
        read = 'public static readonly string {0} = File.ReadAllText(Environment.GetEnvironmentVariable("CTXBOX_{0}"));'
        framework = {"name": "Microsoft.NETCore.App", "version": f"{references.rpartition('/net')[2]}.0"}
        files = {
            file: re.sub("^#!", "//", script.code),
            support: f"{usings} static class CtxboxInput {{ {''.join(map(read.format, script.variables))} }}",
            config: json.dumps({"runtimeOptions": {"framework": framework, "rollForward": "Major"}}),
        }
        program = f"{OUTPUT}/{SCRIPT_NAME}.dll"
        build = ["/bin/sh", "-c", 'mkdir "$0" && exec "$@"', OUTPUT, dotnet, "exec", compiler]
        build += [*_COMPILER_FLAGS, f"-out:{program}", file, support]
        build += [f'-reference:"{path}"' for path in sorted(glob.glob(f"{glob.escape(references)}/*.dll"))]
        run = [dotnet, "exec", "--runtimeconfig", config, program]
        launch = compiled_launch(script, files, build, (compiler, references), run)
        # Diagnostics would open a Unix socket, which a job can't have on most kernels.
        return replace(launch, env={"DOTNET_EnableDiagnostics": "0"})
