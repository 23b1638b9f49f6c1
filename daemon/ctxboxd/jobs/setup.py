"""Works out everything about a job but its script: backend, plan, runtime and environment. It blocks."""

import os

from msgspec import Struct
from msgspec.structs import replace

from ctxboxd.config.gate import ReadGate
from ctxboxd.errors import Refusal
from ctxboxd.files import link_chain, outermost
from ctxboxd.jobs.backends import Backends
from ctxboxd.jobs.gateway import local_ports
from ctxboxd.jobs.granting import Granted, Granter, credential_paths
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.staging import OWN_CODE, Stage
from ctxboxd.policy.addresses import AllowedHost, allowed_hosts
from ctxboxd.project.workspace import Directory, resolve_below
from ctxboxd.runtimes.detect import Runtime, RuntimeCache, Search
from ctxboxd.runtimes.environment import job_environment
from ctxboxd.runtimes.languages import Language
from ctxboxd.sandbox.matching import PathFinder
from ctxboxd.sandbox.plan import Backend, Plan, Scratch
from ctxboxd.sandbox.planner import Access, make_plan, tmp_entries, writable_roots

_PROXY_VARIABLES = tuple(
    case(f"{name}_proxy") for name in ("http", "https", "all", "no") for case in (str.lower, str.upper)
)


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
    # What its proxy lets it reach; without any, it has no proxy.
    hosts: tuple[AllowedHost, ...]
    secrets: tuple[str, ...]

    def cwd_in(self, scratch: Scratch) -> str:
        return self.cwd if self.cwd.startswith("/") else resolve_below(scratch.tmp, self.cwd, create=True)


class Setups:
    def __init__(self, stage: Stage, backends: Backends, runtimes: RuntimeCache) -> None:
        self._stage = stage
        self._backends = backends
        self._runtimes = runtimes
        self._granter = Granter()
        self._finder = PathFinder()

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
        writable = writable_roots(scope.workspace, settings.sandbox.write, caller.home)
        backend = self._backends.choose(settings.sandbox, caller.search_path, [*writable, *own_writable])
        granted = self._granter.grant(scope, [*writable, *own_writable], request.code)
        is_open = granted.everything or settings.sandbox.network == "allow" or not backend.confines
        hosts = () if is_open else allowed_hosts([*settings.sandbox.allow_hosts, *granted.hosts])
        proxies = _PROXY_VARIABLES if is_open else ()
        env = job_environment(
            caller.env,
            [*settings.sandbox.env, *proxies],
            granted.env,
            caller.home,
            scope.tool_cache,
            is_open or bool(hosts),
        )
        plan = self._plan(scope, granted, hosts, is_open, writable, own_writable, env)
        if not backend.confines:
            _check_unconfined(plan, granted)

        if request.plain:
            language = replace(language, programs=language.programs[-1:])
        search = Search(
            language=language,
            configured=chosen.interpreter,
            root=scope.workspace.root,
            cwd=cwd if cwd.startswith("/") else scope.workspace.root,
            env=env,
            use_venv=not request.plain,
        )
        runtime = self._find_runtime(search, backend, plan)
        plan = _seeing(plan, [*link_chain(runtime.program), runtime.loader, request.path or ""], request.code)
        return Setup(
            backend=backend,
            plan=plan,
            runtime=runtime,
            env=_with_project_tools(env | runtime.env, search),
            cwd=cwd,
            hosts=hosts,
            secrets=granted.secrets,
        )

    def _find_runtime(self, search: Search, backend: Backend, plan: Plan) -> Runtime:
        def probe(argv: list[str]) -> tuple[int, str, str]:
            # A version manager obeys files in the project, so it is as untrusted as a script.
            sealed = replace(plan, writable=(), read_only=(), denies_edits=False)
            return self._stage.run(
                backend, _seeing(sealed, link_chain(argv[0])), argv, search.env, search.cwd
            )

        return self._runtimes.find(search, probe)

    def _plan(
        self,
        scope: Scope,
        granted: Granted,
        hosts: tuple[AllowedHost, ...],
        is_open: bool,
        writable: list[str],
        own_writable: list[str],
        env: dict[str, str],
    ) -> Plan:
        policy, home = scope.config.policy, scope.caller.home
        edit_rules = policy.restricted_paths("Edit")
        named = (rule.glob.start for rule in edit_rules if not rule.glob.segments)
        access = Access(
            roots=tuple(writable),
            network="allow" if is_open else "proxy" if hosts else "deny",
            local_ports=local_ports(hosts),
            hidden=(*granted.hidden, *self._finder.find(policy.restricted_paths("Read"))),
            uneditable=tuple(self._finder.find(edit_rules)),
            absent_uneditable=tuple(path for path in named if not os.path.lexists(path)),
        )
        in_use = [scope.workspace.root, os.path.realpath(home), *OWN_CODE]
        in_use += [path for value in env.values() for path in value.split(":") if scope.data not in path]
        private = self._stage.private
        return make_plan(
            scope.workspace,
            access,
            home,
            private=private,
            own_writable=own_writable,
            shared_tmp=tmp_entries(in_use),
        )

    def read_gate(self, scope: Scope) -> ReadGate:
        """Even in a project with a grant, the daemon never reads a credential file into a reply or an index."""
        policy = scope.config.policy
        denied = self._finder.find(policy.restricted_paths("Read"))
        return ReadGate(policy, outermost([*credential_paths(scope), *denied, *self._stage.private]))


def _with_project_tools(env: dict[str, str], search: Search) -> dict[str, str]:
    """Last on PATH, they supply what is missing and shadow nothing."""
    tools = [f"{folder}/node_modules/.bin" for folder in search.folders_up()]
    tools += [f"{venv}/bin" for venv in search.venvs()]
    return env | {"PATH": ":".join([env["PATH"], *filter(os.path.isdir, tools)])}


def _check_unconfined(plan: Plan, granted: Granted) -> None:
    denied = [item.path for item in plan.hidden if item.path not in granted.hidden]
    if denied or plan.denies_edits:
        raise Refusal(
            f"Without a sandbox, the rule that covers {denied[0] if denied else 'files in the workspace'} can't be "
            'enforced. Set sandbox.mode = "auto" to use bubblewrap (Seatbelt on macOS), or remove the rule.'
        )


def _seeing(plan: Plan, paths: list[str], code: str = "") -> Plan:
    return replace(plan, shared_tmp=outermost([*plan.shared_tmp, *tmp_entries(paths, [code])]))


def _working_directory(scope: Scope, directory: Directory) -> str:
    if directory.place == "workspace":
        return resolve_below(scope.workspace.root, directory.relative)
    if directory.place == "pluginData":
        return resolve_below(scope.plugin_data, directory.relative, create=True)
    return directory.relative
