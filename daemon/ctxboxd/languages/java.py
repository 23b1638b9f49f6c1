"""Java: one source file, as `java File.java` takes it, but compiled once."""

import glob
import os
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from ctxbox.system import SYSTEM
from ctxboxd.languages.language import OUTPUT, SCRIPT_NAME, Language, Launch, Script, compiled_launch
from ctxboxd.languages.runtime import Runtime, RuntimeSearch
from ctxboxd.languages.syntax import ONE_LINE, SLASHES, TRIPLE, Syntax
from ctxboxd.support.errors import UNREADABLE, logging_failure
from ctxboxd.support.files import read_text_or_empty

_SYNTAX = Syntax(
    call=r"(?:\bnew\s+ProcessBuilder|\.command|\.exec)\s*\((?!\s*\))",
    comment=SLASHES,
    string=f"{TRIPLE}|{ONE_LINE}",
    between_arguments=r"\bList\.of\(|\bArrays\.asList\(|\bnew\s+String\s*\[\]\s*\{|\}",
)
_NOT_CODE = re.compile(f"{_SYNTAX.string}|{SLASHES}", re.DOTALL)
_STRUCTURE = re.compile(
    r"[{}]|\b(?P<public>public)\b|(?<![.\w])(?:class|interface|enum|record)\s+(?P<type>[\w$]+)|\bvoid\s+(?P<main>main)\s*\("
)
_PACKAGE = re.compile(r"\bpackage\s+([\w.]+)\s*;")
_INPUT_CLASS = """package ctxbox;
public class CtxboxInput {
    static String read(String name) {
        try {
            return java.nio.file.Files.readString(java.nio.file.Path.of(System.getenv("CTXBOX_" + name)));
        } catch (java.io.IOException error) {
            throw new java.io.UncheckedIOException(error);
        }
    }
"""


def _blank_non_code(code: str) -> str:
    """Returns the code with spaces in place of its comments and strings, so that offsets stay the same."""
    return _NOT_CODE.sub(lambda text: " " * len(text[0]), code)


def _top_level_types(bare: str) -> tuple[str, dict[str, int]]:
    """Returns the main class, and the offset of each public type's `public`. `bare` has no comments or strings."""
    depth = 0
    current = SCRIPT_NAME
    main = ""
    public: dict[str, int] = {}
    modifier = None  # The offset of a `public` whose type hasn't been reached yet.
    for token in _STRUCTURE.finditer(bare):
        if token["main"] and depth == 0:
            # From Java 25, `main` needs no class around it. The class is then named after the file.
            return SCRIPT_NAME, {}
        if token["main"] and depth == 1:
            main = main or current
        elif token["public"] and depth == 0:
            modifier = token.start()
        elif token["type"] and depth == 0:
            current = token["type"]
            if modifier is not None:
                public[current] = modifier
            modifier = None
        elif token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
    return main or current, public


def _uses_project(bare: str, cwd: str) -> bool:
    """Returns whether the code names a class or a package that the compiler could find in the working directory."""
    with logging_failure(f"listing {cwd}", expected=UNREADABLE):
        entries = set(os.listdir(cwd))
        packages = re.findall(r"(?<![\w.])(\w++)\s*+[.;]", bare)
        words = set(re.findall(r"[\w$]+", bare))
        files = (word + suffix for word in words for suffix in (".java", ".class"))
        return not entries.isdisjoint([*packages, *files])
    return True


def _class_path(script: Script) -> Iterator[str]:
    """Yields CLASSPATH's entries with `lib/*` expanded, as only the javac command would, which may be missing."""
    for entry in script.env.get("CLASSPATH", ".").split(":"):
        if os.path.basename(entry) == "*":
            yield from glob.glob(f"{glob.escape(entry[:-1])}*.jar", root_dir=script.cwd)
        else:
            yield entry


_BUILD_OPTIONS = ("MAVEN_OPTS", "GRADLE_OPTS")
_HARMLESS_OPTION = re.compile(r"""-X[\w:+=.-]+|-D(?:user\.\w+|file\.encoding|maven\.repo\.local)=[^"']*""")
# Java dials 127.0.0.1 as ::ffff:127.0.0.1, which Seatbelt doesn't take for `localhost`.
_PLAIN_IPV4 = "-Djava.net.preferIPv4Stack=true"


class Java(Language):
    name = "java"
    suffix = ".java"
    syntax = _SYNTAX
    programs = ("java",)
    package = "a JDK, 11 or later (default-jdk-headless)"
    pins = (".java-version",)
    passed_variables = "CLASSPATH ANDROID_HOME"
    # A Gradle daemon would end with the job. And on an open network, Gradle could reach the user's unconfined one.
    tool_variables = {"GRADLE_OPTS": "{before} -Dorg.gradle.daemon=false"}
    # Every JVM announces this variable on stderr, but no other reaches those that a build starts for its tests.
    loopback_variables = {"JAVA_TOOL_OPTIONS": f"{{before}} {_PLAIN_IPV4}"}

    def passed_options(self, caller_env: dict[str, str]) -> dict[str, str]:
        words = {name: caller_env.get(name, "").split() for name in (*_BUILD_OPTIONS, "JAVA_TOOL_OPTIONS")}
        kept = {name: " ".join(filter(_HARMLESS_OPTION.fullmatch, given)) for name, given in words.items()}
        return {name: options for name, options in kept.items() if options}

    def proxy_variables(self, env: dict[str, str]) -> dict[str, str]:
        """Java ignores http_proxy and the like, so Maven and Gradle get system properties."""
        proxy = urlsplit(env["CTXBOX_PROXY"])
        options = [
            f"-D{scheme}.proxyHost={proxy.hostname} -D{scheme}.proxyPort={proxy.port}" for scheme in ("http", "https")
        ]
        options.append("-Daether.connector.http.useSystemProperties=true")
        if SYSTEM.shares_loopback:
            options.append(_PLAIN_IPV4)
        if not env["no_proxy"]:
            options.append("-Dhttp.nonProxyHosts=")
        return {name: " ".join([env.get(name, ""), *options]).strip() for name in _BUILD_OPTIONS}

    def examine(self, search: RuntimeSearch, kind: str, program: str) -> Runtime | None:
        release = read_text_or_empty(os.path.normpath(f"{os.path.realpath(program)}/../../release"))
        if release and "jdk.compiler" not in release:
            search.rejected.append(f"{program} has no compiler")
            return None
        return Runtime(kind, program)

    def with_variables(self, code: str, variables: dict[str, str]) -> str:
        start = package.end() if (package := _PACKAGE.search(_blank_non_code(code))) else 0
        return f"{code[:start]}import static ctxbox.CtxboxInput.*; {re.sub('^#!', '//', code[start:])}"

    def launch(self, script: Script) -> Launch:
        code = re.sub("^#!", "//", script.code)
        bare = _blank_non_code(code)
        main_class, public = _top_level_types(bare)
        # The compiler wants a public type in a file of its name, so only one can stay public.
        for start in list(public.values())[1:]:
            code = f"{code[:start]}{' ' * len('public')}{code[start + len('public') :]}"
        files = {f"{script.inputs}/{next(iter(public), SCRIPT_NAME)[:200]}{self.suffix}": code}
        if script.variables:
            fields = (f'public static final String {name} = read("{name}");' for name in script.variables)
            files[f"{script.inputs}/CtxboxInput.java"] = _INPUT_CLASS + "".join(fields) + "}"
        if package := _PACKAGE.search(bare):
            main_class = f"{package[1]}.{main_class}"

        # The JVM's own files would go to /tmp, which not every backend lets a job write.
        java = [script.runtime.program, "-XX:-UsePerfData", f"-Djava.io.tmpdir={script.tmp}"]
        java += [f"-D{stream}.encoding=UTF-8" for stream in ("file", "stdout", "stderr")]
        class_path = ":".join(_class_path(script))
        build = [*java, "-XX:TieredStopAtLevel=1", "-m", "jdk.compiler/com.sun.tools.javac.Main"]
        build += ["-encoding", "UTF-8", "-proc:none", "-nowarn", "-cp", class_path, "-d", OUTPUT, *files]
        depends_on = None if "CLASSPATH" in script.env or _uses_project(bare, script.cwd) else ()
        run = [*java, "-cp", f"{OUTPUT}:{class_path}", main_class]
        return compiled_launch(script, files, build, depends_on, run)
