"""Finding the program for a language, as the caller's own shell would."""

import json
import os
import re
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ctxboxd.errors import Refusal
from ctxboxd.files import Stamp, expand_home, is_within, parents, programs_on, stamp
from ctxboxd.runtimes.languages import Language

# Runs a command in the sandbox, and gives its exit code, stdout and stderr.
Probe = Callable[[list[str]], tuple[int, str, str]]

_MANAGER = re.compile(rb"pyenv|rbenv|nodenv|asdf|mise|volta|rustup")
_SHARED_PINS = (".tool-versions", "mise.toml", ".mise.toml")
_GLOBAL_PINS = (
    ("PYENV_ROOT", ".pyenv", "version"),
    ("RBENV_ROOT", ".rbenv", "version"),
    ("NODENV_ROOT", ".nodenv", "version"),
    ("RUSTUP_HOME", ".rustup", "settings.toml"),
    ("MISE_CONFIG_DIR", ".config/mise", "config.toml"),
    ("VOLTA_HOME", ".volta", "tools/user/platform.json"),
)
# Each prints [executable, version, environment] as JSON.
_QUESTIONS = {
    "python": ["-c", "import sys;sys.path.pop(0);import os,json;"
                     "print(json.dumps([sys.executable,sys.version,dict(os.environ)]))"],
    "node": ["-p", "JSON.stringify([process.execPath,process.versions.node,process.env])"],
    "ruby": ["-rjson", "-e", "puts JSON.dump([RbConfig.ruby,RUBY_VERSION,ENV.to_h])"],
}  # fmt: skip
_INCIDENTAL = {"_", "PWD", "OLDPWD", "SHLVL", "TMPDIR", "LC_CTYPE"}
_MOST_CACHED = 256


class Runtime(Struct, frozen=True):
    # Chooses how the script is launched: the language's usual program name, such as "node".
    kind: str
    program: str
    # What a version manager or a virtual environment adds.
    env: dict[str, str] = {}
    # The TypeScript package that Node is to load.
    loader: str = ""
    version: tuple[int, ...] = ()
    # False for a script that wraps the real program.
    is_binary: bool = True


class Search(Struct, frozen=True, kw_only=True):
    language: Language
    configured: str | None
    root: str
    cwd: str
    env: dict[str, str]
    # The project's virtual environment comes before PATH.
    use_venv: bool = True

    def folders_up(self) -> list[str]:
        below = [folder for folder in (self.cwd, *parents(self.cwd)) if is_within(folder, self.root)]
        return below or [self.root]

    def venvs(self) -> list[str]:
        found = [f"{folder}/{name}" for folder in self.folders_up() for name in (".venv", "venv")]
        return [folder for folder in found if os.path.exists(f"{folder}/pyvenv.cfg")]

    def pin_files(self) -> list[str]:
        names = (*self.language.pins, *_SHARED_PINS)
        return [f"{folder}/{name}" for folder in (self.cwd, *parents(self.cwd)) for name in names]

    def signature(self) -> list[Stamp]:
        """Changes when a runtime is installed, removed or selected."""
        home = self.env["HOME"]
        watched = [*self.env["PATH"].split(":"), *self.pin_files(), f"{home}/.tool-versions"]
        watched += [f"{self.env.get(root, f'{home}/{usual}')}/{file}" for root, usual, file in _GLOBAL_PINS]
        for folder in self.folders_up():
            watched += [f"{folder}/{name}" for name in (".venv/bin", "venv/bin", "node_modules/.bin")]
        return [stamp(path) for path in watched]


class RuntimeCache:
    def __init__(self) -> None:
        self._found: dict[str, tuple[list[Stamp], Stamp, Runtime]] = {}

    def find(self, search: Search, probe: Probe) -> Runtime:
        """Blocks. A miss is never cached, so a runtime works as soon as it is installed."""
        key, signature = repr(search), search.signature()
        if (entry := self._found.get(key)) and entry[:2] == (signature, stamp(entry[2].program)):
            return entry[2]
        runtime = _Finder(search, probe).find()
        runtime = replace(runtime, is_binary=not _start_of(runtime.program).startswith(b"#!"))
        if len(self._found) >= _MOST_CACHED:
            self.forget()
        self._found[key] = signature, stamp(runtime.program), runtime
        return runtime

    def forget(self) -> None:
        self._found.clear()


class _Finder:
    def __init__(self, search: Search, ask: Probe) -> None:
        self._search = search
        self._ask = ask
        self._rejected: list[str] = []

    def find(self) -> Runtime:
        language = self._search.language
        for kind, program in self._candidates():
            if runtime := self._examine(kind, program):
                return runtime
        why = "".join(f" {reason}." for reason in self._rejected[:3])
        if configured := self._search.configured:
            raise Refusal(
                f"{language.name}.interpreter is {configured!r}, which can't be run.{why} Correct it."
            )
        raise Refusal(
            f"No {language.name} runtime was found: looked for {', '.join(language.programs)} on PATH.{why} "
            f"Install {language.install}, or set {language.name}.interpreter."
        )

    def _candidates(self) -> Iterator[tuple[str, str]]:
        search, language = self._search, self._search.language
        path = search.env["PATH"]
        if search.configured:
            named = expand_home(search.configured, search.env["HOME"])
            folder, name = os.path.split(os.path.join(search.root, named))
            kind = name if name in language.programs else language.programs[-1]
            yield from ((kind, found) for found in programs_on(folder if "/" in named else path, name))
            return
        if language.name == "python" and search.use_venv:
            for venv in (*search.venvs(), *filter(None, [search.env.get("VIRTUAL_ENV")])):
                if os.access(f"{venv}/bin/python", os.X_OK):
                    yield "venv", f"{venv}/bin/python"
        project = ":".join(f"{folder}/node_modules/.bin" for folder in search.folders_up())
        for name in language.programs:
            where = f"{project}:{path}" if name in ("tsx", "ts-node") else path
            yield from ((name, found) for found in programs_on(where, name))

    def _examine(self, kind: str, program: str) -> Runtime | None:
        if kind == "venv":
            folder = os.path.dirname(program)
            path = f"{folder}:{self._search.env['PATH']}"
            return Runtime("python", program, {"VIRTUAL_ENV": os.path.dirname(folder), "PATH": path})
        if kind in ("tsx", "ts-node"):
            return self._with_loader(kind, program)
        if kind.startswith("python"):
            evidently_3 = os.path.basename(os.path.realpath(program)).startswith(("python3", "pypy3"))
            return self._identify("python", program, at_least=() if evidently_3 or kind != "python" else (3,))
        if kind == "node" and self._search.language.name == "typescript":
            return self._identify(kind, program, at_least=(22, 6))
        if kind == "rustc" and _is_shim(program):
            code, sysroot, complaint = self._ask([program, "--print", "sysroot"])
            real = f"{sysroot.strip()}/bin/rustc"
            if code:
                self._reject(program, complaint)
                return None
            return Runtime(kind, real if os.access(real, os.X_OK) else program)
        return self._identify(kind, program)

    def _with_loader(self, kind: str, program: str) -> Runtime | None:
        """The tsx command needs a Unix socket of its own; Node with its loader does not."""
        homes = (f"{os.path.dirname(program)}/../{kind}", f"{os.path.realpath(program)}/../..")
        entry = "dist/loader.mjs" if kind == "tsx" else "dist/transpilers"
        package = next(
            (home for home in map(os.path.normpath, homes) if os.path.exists(f"{home}/{entry}")), None
        )
        if package is None:
            return Runtime("command", program)
        for candidate in programs_on(self._search.env["PATH"], "node"):
            if node := self._identify("node", candidate):
                return Runtime(kind, node.program, node.env, os.path.realpath(package))
        self._rejected.append(f"{kind} needs node")
        return None

    def _identify(self, kind: str, program: str, at_least: tuple[int, ...] = ()) -> Runtime | None:
        """Asks the program about itself, in the sandbox, only when its path doesn't say enough."""
        shim = kind in _QUESTIONS and _is_shim(program)
        if not shim and not at_least:
            return Runtime(kind, program)
        code, answer, complaint = self._ask([program, *_QUESTIONS[kind]])
        if code:
            self._reject(program, complaint)
            return None
        *chatter, last = answer.strip().split("\n")
        try:
            real, version_text, env = json.loads(last)
            version = tuple(map(int, re.findall(r"\d+", version_text)[:2]))
        except (ValueError, TypeError):
            return Runtime(kind, program)
        if version < max(at_least, (3,) if kind == "python" else ()):
            self._rejected.append(f"{program} is version {'.'.join(map(str, version))}, which is too old")
            return None
        # A shim that does more than pick a version has to run every time.
        if not shim or chatter or complaint or not os.access(real, os.X_OK):
            return Runtime(kind, program, version=version)
        given = self._search.env
        added = {
            name: value for name, value in env.items() if name not in _INCIDENTAL and given.get(name) != value
        }
        return Runtime(kind, real, added, version=version)

    def _reject(self, program: str, complaint: str) -> None:
        reason = f"{program} failed: {' '.join(complaint.split())[:300]}"
        names = self._search.language.pins
        pins = [pin for pin in self._search.pin_files() if pin.endswith(names) and os.path.exists(pin)]
        if pins and "not installed" in complaint:
            # Running some other version would give a believable, wrong answer.
            raise Refusal(f"{reason}. Install the version that {pins[0]} asks for.")
        self._rejected.append(reason)


def _start_of(program: str) -> bytes:
    try:
        with open(program, "rb") as file:
            return file.read(2048)
    except OSError:
        return b""


def _is_shim(program: str) -> bool:
    folder = os.path.dirname(program)
    if os.path.basename(program) == "rustc":
        return os.path.exists(f"{folder}/rustup")
    if _MANAGER.search(os.fsencode(os.path.basename(os.path.realpath(program)))):
        return True
    start = _start_of(program)
    return (
        folder.endswith("/shims")
        and start.startswith(b"#!")
        and bool(_MANAGER.search(start + os.fsencode(folder)))
    )
