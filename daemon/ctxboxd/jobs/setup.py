"""Works out everything about a job but its script: backend, plan, runtime and environment. It blocks."""

import os

from msgspec import Struct
from msgspec.structs import replace

from ctxboxd.errors import Refusal
from ctxboxd.files import link_chain, outermost
from ctxboxd.jobs.backends import Backends
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.staging import OWN_CODE, Stage
from ctxboxd.project.workspace import Directory, resolve_below
from ctxboxd.runtimes.detect import Runtime, RuntimeCache, Search
from ctxboxd.runtimes.environment import job_environment
from ctxboxd.runtimes.languages import Language
from ctxboxd.sandbox.plan import Backend, Plan, Scratch
from ctxboxd.sandbox.planner import Access, make_plan, tmp_entries


class Request(Struct, frozen=True, kw_only=True):
    language: Language
    code: str
    cwd: str | None = None
    timeout: int | None = None
    background: bool = False
    label: str | None = None
    # run_python and run_javascript: python3 or node from PATH, and JavaScript as an ES module.
    plain: bool = False
    # The file that ctx_execute_file hands to the script.
    path: str | None = None


class Setup(Struct, frozen=True, kw_only=True):
    backend: Backend
    plan: Plan
    runtime: Runtime
    env: dict[str, str]
    # An absolute path, or one relative to the run's scratch folder.
    cwd: str

    def cwd_in(self, scratch: Scratch) -> str:
        return self.cwd if self.cwd.startswith("/") else resolve_below(scratch.tmp, self.cwd, create=True)


class Setups:
    def __init__(self, stage: Stage, backends: Backends, runtimes: RuntimeCache) -> None:
        self._stage = stage
        self._backends = backends
        self._runtimes = runtimes

    def prepare(self, scope: Scope, request: Request) -> Setup:
        settings, caller, language = scope.settings, scope.caller, request.language
        chosen = settings.language(language.name)
        if not chosen.enabled:
            raise Refusal(
                f"{language.name} is disabled ({language.name}.enabled = false). Use another language."
            )
        own_writable = [scope.tool_cache, scope.plugin_data]
        for folder in own_writable:
            os.makedirs(folder, mode=0o700, exist_ok=True)
        cwd = _working_directory(scope, scope.directory(request.cwd))
        access = Access(write=settings.sandbox.write, network=settings.sandbox.network)
        online = access.network != "deny" or "none" in (settings.sandbox.mode, settings.sandbox.backend)
        env = job_environment(caller.env, settings.sandbox.env, caller.home, scope.tool_cache, online)

        in_use = [scope.workspace.root, os.path.realpath(caller.home), *OWN_CODE]
        in_use += [path for value in env.values() for path in value.split(":") if scope.data not in path]
        plan = make_plan(
            scope.workspace,
            access,
            caller.home,
            private=self._stage.private,
            own_writable=own_writable,
            shared_tmp=tmp_entries(in_use),
        )
        backend = self._backends.choose(settings.sandbox, caller.search_path, plan.writable)

        if request.plain:
            language = replace(language, programs=language.programs[-1:])
        search_from = cwd if cwd.startswith("/") else scope.workspace.root
        search = Search(
            language=language,
            configured=chosen.interpreter,
            root=scope.workspace.root,
            cwd=search_from,
            env=env,
            use_venv=not request.plain,
        )

        def probe(argv: list[str]) -> tuple[int, str, str]:
            # A version manager obeys files in the project, so it is as untrusted as a script.
            sealed = _seeing(replace(plan, writable=(), read_only=(), network="deny"), link_chain(argv[0]))
            return self._stage.run(backend, sealed, argv, env, search_from)

        runtime = self._runtimes.find(search, probe)
        env = env | runtime.env
        # Last on PATH, the project's own tools supply what is missing and shadow nothing.
        tools = [f"{folder}/node_modules/.bin" for folder in search.folders_up()]
        tools += [f"{venv}/bin" for venv in search.venvs()]
        env["PATH"] = ":".join([env["PATH"], *filter(os.path.isdir, tools)])
        plan = _seeing(plan, [*link_chain(runtime.program), runtime.loader, request.path or ""], request.code)
        return Setup(backend=backend, plan=plan, runtime=runtime, env=env, cwd=cwd)


def _seeing(plan: Plan, paths: list[str], code: str = "") -> Plan:
    return replace(plan, shared_tmp=outermost([*plan.shared_tmp, *tmp_entries(paths, [code])]))


def _working_directory(scope: Scope, directory: Directory) -> str:
    if directory.place == "workspace":
        return resolve_below(scope.workspace.root, directory.relative)
    if directory.place == "pluginData":
        return resolve_below(scope.plugin_data, directory.relative, create=True)
    return directory.relative
