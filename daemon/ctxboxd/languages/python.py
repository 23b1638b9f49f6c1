"""Python, from the project's virtual environment if it has one."""

import glob
import os
import re
from collections.abc import Iterator
from functools import lru_cache

from ctxboxd.languages.language import BOOT, Language, Launch, Script, UserPin
from ctxboxd.languages.runtime import Runtime, RuntimeSearch
from ctxboxd.languages.syntax import BARE, ONE_LINE, TRIPLE, Syntax
from ctxboxd.support import disk
from ctxboxd.support.files import Stamp, real_path, stamp

_PROBE = "import sys;sys.path.pop(0);import os,json;print(json.dumps([sys.executable,sys.version,dict(os.environ)]))"


def _imported_calls(code: str) -> Iterator[str]:
    """Yields patterns for calls through the script's own names for subprocess and its functions."""
    for alias in re.findall(r"import subprocess as (\w+)", code)[:3]:
        yield rf"\b{alias}\.(?:run|call)\s*\("
    imported = " ".join(re.findall(r"from (?:subprocess|os) import (.*)", code))
    yield from (rf"{BARE}{name}\s*\(" for name in re.findall(r"\b(?:run|call|system|popen)\b", imported))


class Python(Language):
    name = "python"
    aliases = ("py", "python3")
    suffix = ".py"
    programs = ("python", "python3")
    package = "Python 3 (python3)"
    pins = (".python-version",)
    user_pins = (UserPin("PYENV_ROOT", ".pyenv", "version"),)
    project_folders = (".venv/bin", "venv/bin")
    arguments = (f"{BOOT}/python_main.py",)
    has_sessions = True
    package_grant = "pip"
    offline_variables = {"UV_OFFLINE": "1", "PIP_RETRIES": "0"}
    passed_variables = "PYTHONPATH PYTHONHOME PYTHONUSERBASE VIRTUAL_ENV PYENV_ROOT PYENV_VERSION WORKON_HOME"
    syntax = Syntax(
        call=r"(?:\bos\.(?:system|popen|exec[lv]p?e?)|\bpty\.spawn|\bcreate_subprocess_(?:shell|exec)|\bPopen"
        r"|\b(?:check_output|check_call|getoutput|getstatusoutput)|\bsubprocess\.(?:run|call)|(?<=\))\.system)\s*\(",
        string=rf"[rbfuRBFU]{{0,2}}(?:{TRIPLE}|{ONE_LINE})",
        interpolation=r"\{[^{}]*\}",
        interpolating="f",
        between_arguments=r"\bshlex\.split\(",
        script_call=r"os\.popen",
        interpreter=r"python[\d.]*",
        code_flag=r"-[A-Za-z]*c",
        imported_calls=_imported_calls,
    )

    def candidates(self, search: RuntimeSearch) -> Iterator[tuple[str, str]]:
        if not search.is_plain and (venv := _working_venv(search)):
            yield "venv", f"{venv}/bin/python"
        yield from super().candidates(search)

    def examine(self, search: RuntimeSearch, kind: str, program: str) -> Runtime | None:
        if kind == "venv":
            return Runtime("python", program, self.activation(search))
        real_name = os.path.basename(real_path(program))
        may_be_2 = kind == "python" and not real_name.startswith(("python3", "pypy3"))
        return search.identify("python", program, ["-c", _PROBE], at_least=(3,), needs_version=may_be_2)

    def activation(self, search: RuntimeSearch) -> dict[str, str]:
        venv = _working_venv(search)
        return {"VIRTUAL_ENV": venv, "PATH": f"{venv}/bin:{search.env['PATH']}"} if venv else {}

    def project_tools(self, search: RuntimeSearch) -> list[str]:
        return [f"{venv}/bin" for venv in _venvs(search)]

    def launch_session(self, script: Script) -> Launch:
        return Launch([script.runtime.program, f"{BOOT}/python_session.py", script.inputs, script.outbox], {})

    def statements_to_remember(self, code: str) -> dict[str, str]:
        imports = re.findall(r"import subprocess as \w+|from (?:subprocess|os) import [^;\n]*", code)
        return {line: line for line in imports}

    def lost_picture(self, code: str) -> str:
        shown = re.search(r"(?m)(?:^|[;:])[ \t]*+((?:plt|pyplot)\.show)\(", code)
        return f"{shown[1]}()" if shown and "savefig" not in code else ""

    def standby_variables(self, runtime: Runtime, env: dict[str, str]) -> dict[str, str] | None:
        return {}

    def read_at_start(self, runtime: Runtime, env: dict[str, str], cwd: str) -> list[str]:
        user_base = env.get("PYTHONUSERBASE") or f"{env['HOME']}/.local"
        prefixes = (os.path.dirname(os.path.dirname(runtime.program)), user_base, "/usr/local")
        installed = _package_folders(prefixes, tuple(stamp(f"{prefix}/lib") for prefix in prefixes))
        added = filter(None, env.get("PYTHONPATH", "").split(":"))
        return [*installed, *(os.path.join(cwd, path) for path in added)]


def _venvs(search: RuntimeSearch) -> list[str]:
    return [folder for folder in search.upwards(".venv", "venv") if disk.exists(f"{folder}/pyvenv.cfg")]


def _working_venv(search: RuntimeSearch) -> str | None:
    venvs = filter(None, (*_venvs(search), search.env.get("VIRTUAL_ENV")))
    return next((venv for venv in venvs if disk.is_executable(f"{venv}/bin/python")), None)


@lru_cache(64)
def _package_folders(prefixes: tuple[str, ...], _versions: tuple[Stamp, ...]) -> list[str]:
    """Returns the site-packages folders. `_versions` is there only so that a new one misses the cache."""
    patterns = (f"{glob.escape(prefix)}/lib/python3*/*-packages" for prefix in prefixes)
    return [path for pattern in patterns for path in disk.glob(pattern)]
