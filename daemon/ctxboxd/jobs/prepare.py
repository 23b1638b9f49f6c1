"""Works out a request's setup: its backend, plan, runtime and environment. Call these from a thread."""

import os
from collections.abc import Iterable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from ctxboxd.config.approvals import active_preapprovals, preapproval_refusal
from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.grants.credentials import stand_in_variables, stand_ins
from ctxboxd.grants.presets import ALL, PRESETS
from ctxboxd.grants.resolver import GrantedAccess, GrantResolver
from ctxboxd.jobs.handlers import choose_handlers, may_intercept_writes
from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.languages.environment import job_environment, sandbox_variables
from ctxboxd.languages.language import Language, Launch, RuntimeCache, Script
from ctxboxd.languages.runtime import Runtime, RuntimeSearch
from ctxboxd.network.addresses import AllowedHost, allowed_hosts
from ctxboxd.network.gateway import Gateway
from ctxboxd.network.network_access import NetworkAccess, filtered_access, local_ports, proxy_port
from ctxboxd.project import resolve_below
from ctxboxd.protected.guard import ActiveGuards, Guard
from ctxboxd.protected.locations import paths_in_sandbox, protected_in
from ctxboxd.protected.path_rules import WorkspacePaths
from ctxboxd.sandbox.backend_choice import Backends
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.plan import Invocation, Plan, Scratch
from ctxboxd.sandbox.planner import make_plan, rest_of_home, showing, with_empty_folders, writable_roots
from ctxboxd.sandbox.scratch import OWN_CODE, ScratchFolders
from ctxboxd.sandbox.state import pnpm
from ctxboxd.sandbox.state.moving import move_tools, users_folders
from ctxboxd.sandbox.state.overlays import Overlays
from ctxboxd.sandbox.state.tool_folders import LOCATING_VARIABLES, SHARED_PLACES
from ctxboxd.supervisor.client import Captured
from ctxboxd.supervisor.handler import Interception
from ctxboxd.supervisor.messages import LaunchSpec
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import all_but, link_chain, real_path, trusted_program, within_any
from ctxboxd.support.masking import secret_values
from ctxboxd.support.safe_path import SafePath
from ctxboxd.support.variables import expand_paths


class Request(Struct, frozen=True):
    scope: Scope
    language: Language
    code: str
    cwd: str | None = None
    timeout: int | None = None
    background: bool = False
    label: str | None = None
    # True for run_python and run_javascript, which use python3 or node from PATH, and JavaScript as an ES module.
    is_plain: bool = False
    # The file that ctx_execute_file hands to the script.
    path: str | None = None
    encoding: str | None = None
    stdin: str | None = None
    # The loopback ports on which a background job serves the project's other jobs.
    ports: tuple[int, ...] = ()
    session: str | None = None


class Setup(Struct, frozen=True, kw_only=True):
    """Everything that goes into a request's sandbox. Nothing has been started for it."""

    request: Request
    backend: Backend
    plan: Plan
    runtime: Runtime
    env: dict[str, str]
    # An absolute path, or one relative to the run's scratch folder.
    cwd: str
    # The hosts that the job's proxy lets it reach, if it has a proxy.
    hosts: tuple[AllowedHost, ...]
    # The hosts that each package grant opens, by the grant's name.
    registries: dict[str, tuple[AllowedHost, ...]]
    secrets: tuple[str, ...]
    # The text of each file that a grant or a stand-in adds, by the environment variable that will name it.
    granted_files: dict[str, str]
    # The same for folders, each with the text of its files by name.
    granted_folders: dict[str, dict[str, str]]
    # Where the credentials that grants open are, or would be. What a job writes there is not kept.
    logins: tuple[str, ...]
    # This is None where the workspace is read-only.
    workspace_paths: WorkspacePaths | None
    interception: Interception

    def script_in(self, scratch: Scratch, variables: dict[str, str] | None = None) -> Script:
        return Script(
            code=self.request.code.removeprefix("\ufeff"),
            runtime=self.runtime,
            env=self.env,
            cwd=self._cwd_in(scratch),
            inputs=scratch.inputs,
            tmp=scratch.tmp,
            cache=self.request.scope.tool_cache,
            is_plain=self.request.is_plain,
            variables=variables or {},
            stdin=self.request.stdin,
        )

    def launch_in(self, scratch: Scratch, variables: dict[str, str] | None = None) -> Launch:
        """Returns the command that runs the script, with the files and variables that it and the grants need."""
        script, language = self.script_in(scratch, variables), self.request.language
        launch = language.launch_session(script) if self.request.session else language.plan_launch(script)
        paths = {variable: f"{scratch.inputs}/{variable.lower()}" for variable in self.granted_files}
        files = {paths[variable]: text for variable, text in self.granted_files.items()}
        for variable, contents in self.granted_folders.items():
            paths[variable] = f"{scratch.tmp}/.{variable.lower()}"
            files |= {f"{paths[variable]}/{name}": text for name, text in contents.items()}
        return replace(launch, env=launch.env | paths, files=launch.files | files)

    def spec(
        self,
        scratch: Scratch,
        launch: Launch,
        added_env: dict[str, str],
        gateway: Gateway | None = None,
        is_held: bool = False,
    ) -> LaunchSpec:
        """Returns what a supervisor needs to start the sandbox. With `is_held`, the script waits for HOLD_FD."""
        cwd = self._cwd_in(scratch)
        limits = self.request.scope.settings.limits
        env = self.env | launch.env | added_env | {"TMPDIR": scratch.tmp, "PWD": cwd}
        if gateway:
            env |= gateway.variables()
            for language in LANGUAGES:
                env |= language.proxy_variables(env)
        port = gateway.port if gateway else None
        helpers = self.backend.helpers
        invocation = Invocation(launch.argv, env, cwd, scratch, launch.stdin, port, is_held, self.interception)
        return self.backend.render(self.plan, invocation)._replace(
            max_memory=limits.job_memory_bytes, max_processes=limits.job_processes + helpers, helpers=helpers
        )

    def new_gateway(self) -> Gateway | None:
        return Gateway(self.hosts, self.backend.has_namespaces) if self.plan.network == "proxy" else None

    @property
    def forwarded_ports(self) -> tuple[int, ...]:
        """The ports on the job's loopback that lead out of its sandbox."""
        return (*self.plan.local_ports, proxy_port(self.hosts)) if self.plan.network == "proxy" else ()

    @property
    def has_own_loopback(self) -> bool:
        return self.backend.has_namespaces and self.plan.network != "allow"

    def _cwd_in(self, scratch: Scratch) -> str:
        return self.cwd if self.cwd.startswith("/") else resolve_below(scratch.tmp, self.cwd, create=True)


class Preparer:
    """Works out setups. It caches what it learns of this machine's backends, runtimes and logins."""

    def __init__(self, scopes: ScopeResolver, scratch: ScratchFolders) -> None:
        self.backends = Backends(scratch, scopes.paths.data)
        self.overlays = Overlays(scratch, scopes.paths.data)
        self.runtimes = RuntimeCache()
        self._scopes = scopes
        self._scratch = scratch
        self._guards = ActiveGuards()
        self._granter = GrantResolver()

    def backend_for(self, scope: Scope, writable: Iterable[str] = ()) -> Backend:
        writable = [*writable, *scope.workspace.writable_folders]
        return self.backends.choose(scope.settings.sandbox.wanted_backend, scope.caller.search_path, writable)

    def check_unprompted(self, scope: Scope, backend: Backend) -> None:
        """Refuses a run without a sandbox, or with every grant, if an editor would run it without asking."""
        if not backend.confines or ALL in scope.config.grants:
            standing = active_preapprovals(self._scopes.paths.config_dir, scope.workspace, scope.caller)
            if standing:
                raise Refusal(preapproval_refusal(standing, backend.confines))

    def overlay_objection(self, scope: Scope, backend: Backend) -> str:
        """Returns why this project's jobs get no overlay on HOME, or ""."""
        sandbox = scope.settings.sandbox
        if not sandbox.overlay_home:
            return "sandbox.overlayHome is false"
        if not scope.workspace.writable:
            return "the workspace holds your home folder"
        # Only the supervisor can turn down a write that the overlay would take and hide.
        if backend.has_namespaces and not may_intercept_writes(sandbox, backend):
            return "jobs' writes aren't intercepted"
        return self.overlays.objection(backend, real_path(scope.caller.home))

    def prepare(self, request: Request) -> Setup:
        scope, caller = request.scope, request.scope.caller
        name = request.language.name
        if not scope.settings.language(name).enabled:
            raise Refusal(f"{name} is disabled ({name}.enabled = false). Use another language.")
        for folder in scope.own_writable:
            os.makedirs(folder, mode=0o700, exist_ok=True)
        cwd = _working_directory(request)

        roots = writable_roots(scope.workspace, scope.settings.sandbox.write, caller.home)
        writable = [*roots, *scope.own_writable]
        backend = self.backend_for(scope, writable)
        self.check_unprompted(scope, backend)
        granted = self._granted(scope, backend, writable)
        access = _network_access(scope, backend, granted)
        passed = [*scope.settings.sandbox.env, *access.passed_variables]
        env = job_environment(caller, LOCATING_VARIABLES, passed, granted.env)
        plan, uneditable = self._plan_files(scope, backend, roots, granted, env)
        plan = replace(plan, network=access.mode, local_ports=local_ports(access.hosts))
        if backend.confines:
            env |= sandbox_variables(env, lambda language: access.is_online(language.package_grant))
            plan, tool_env = self._with_tool_state(scope, backend, plan, env, uneditable, access)
            env |= tool_env
        else:
            _check_unconfined(plan, granted)

        search = self._runtime_search(request, backend, plan, env, cwd)
        runtime = self.runtimes.find(request.language, scope.settings.language(name).interpreter, search)
        plan = showing(plan, [*link_chain(runtime.program), runtime.loader, request.path or ""], [request.code])
        copies = {item.path: item.stand_in for item in plan.hidden if backend.confines and item.stand_in is not None}
        paths = paths_in_sandbox(scope.workspace, caller.home, plan, backend)
        return Setup(
            request=request,
            backend=backend,
            plan=plan,
            runtime=runtime,
            env=_with_project_tools(env | runtime.env, request.language, search),
            cwd=cwd,
            hosts=access.hosts,
            registries={grant: allowed_hosts(granted.hosts[grant]) for grant in access.package_grants},
            secrets=secret_values(granted.env),
            granted_files=stand_in_variables(copies, caller, backend.has_namespaces) | granted.files,
            granted_folders=granted.folders,
            logins=tuple(granted.logins),
            workspace_paths=paths,
            interception=choose_handlers(scope.settings.sandbox, backend, plan, scope.workspace, paths),
        )

    def guard_for(self, setup: Setup) -> Guard | None:
        """Starts to watch the setup's protected files. Returns None without a sandbox or a writable workspace."""
        if setup.workspace_paths is None or not setup.backend.confines:
            return None
        committed = partial(self._committed_content, setup)
        return Guard(setup.request.scope, setup.plan, setup.workspace_paths, self._guards, committed)

    def _committed_content(self, setup: Setup, path: str) -> bytes | None:
        # A git that a script had put on PATH could vouch for anything.
        if not (git := trusted_program(setup.request.scope.caller.search_path, "git", setup.plan.writable)):
            return None
        folder, name = os.path.split(path)
        argv = [git, "-C", folder, "cat-file", "blob", f"HEAD:./{name}"]
        result = self._scratch.run_in_new(setup.backend, _read_only(setup.plan), argv, setup.env, "/")
        return None if result.exit_code else result.stdout.encode()

    def _granted(self, scope: Scope, backend: Backend, writable: list[str]) -> GrantedAccess:
        """Returns the variables, hosts and files that the project's grants open."""
        if ALL in scope.config.grants:
            return self._granter.everything(scope.caller, writable)
        grants = []
        for name in scope.config.grants:
            grant = scope.settings.known_grants[name]
            # A backend that can't filter hosts refuses a grant that has some. But most runs download nothing, so
            # a package grant only loses its hosts, and a hint explains a download that fails.
            if grant.failed_download and not backend.filters_hosts:
                grants.append(grant._replace(hosts=(), discover_hosts=None))
            else:
                grants.append(grant._replace(hosts=(*grant.hosts, *scope.config.added_hosts.get(name, ()))))
        return self._granter.only(grants, scope.credential_paths(), scope.caller, writable)

    def _plan_files(
        self, scope: Scope, backend: Backend, roots: list[str], granted: GrantedAccess, env: dict[str, str]
    ) -> tuple[Plan, list[str]]:
        """Returns a plan with only its paths set, and all that Edit rules cover, in the workspace or not."""
        home = scope.caller.home
        hidden, stand_in_texts = self._hidden_paths(scope, backend, roots, granted, env)
        edit_rules = scope.config.policy.restricted_paths("Edit")
        uneditable = self._scopes.finder.find(edit_rules)
        named = (rule.glob.start for rule in edit_rules if not rule.glob.segments)
        absent = [path for path in named if not os.path.lexists(path)]
        plan = make_plan(
            scope.workspace,
            lambda writable: protected_in(scope.workspace, writable, home),
            roots=roots,
            hidden=hidden,
            stand_ins=stand_in_texts,
            uneditable=uneditable,
            absent_uneditable=absent,
            private=self._scopes.paths.private_folders,
            own_writable=scope.own_writable,
        )
        if backend.has_namespaces:
            intercepts_writes = may_intercept_writes(scope.settings.sandbox, backend)
            plan = with_empty_folders(plan, scope.workspace, scope.caller, intercepts_writes)
        in_variables = (path for value in env.values() for path in value.split(":") if scope.data not in path)
        needed = [scope.workspace.root, real_path(home), *OWN_CODE, *in_variables]
        return showing(plan, needed), [*uneditable, *absent]

    def _hidden_paths(
        self, scope: Scope, backend: Backend, roots: list[str], granted: GrantedAccess, env: dict[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """Returns the paths to hide, and the text without secrets that stands in for some credential files."""
        hidden = list(self._scopes.finder.find(scope.config.policy.restricted_paths("Read")))
        if scope.settings.sandbox.hide_home:
            shown = [*roots, *granted.opened, *OWN_CODE]
            hidden += rest_of_home(scope.caller.home, shown, scope.workspace, env)
        copies = stand_ins([path for path in granted.hidden if not within_any(path, hidden)], scope.caller)
        hidden += all_but(granted.hidden, list(copies))
        # Where no copy can be mounted over it, a file that has no secret in it stays readable.
        hidden += (path for path, copy in copies.items() if backend.has_namespaces or not copy.is_whole)
        return hidden, {path: copy.text for path, copy in copies.items()}

    def _with_tool_state(
        self, scope: Scope, backend: Backend, plan: Plan, env: dict[str, str], uneditable: list[str], net: NetworkAccess
    ) -> tuple[Plan, dict[str, str]]:
        """Lets tools write their state. Returns the plan with overlays on HOME, and variables that move the rest."""
        caller, writable = scope.caller, list(plan.writable)

        def can_download(grant: str) -> bool:
            # A registry may be open through sandbox.allowHosts, without its grant.
            if net.is_granted(grant):
                return True
            return net.has_other_hosts and net.covers_any(self._granter.hosts(PRESETS[grant], caller, writable))

        home = real_path(caller.home)
        folders = users_folders(env, caller.home)
        store = pnpm.store_for(scope.workspace.root, folders[pnpm.ROW], backend.has_namespaces)
        folders[pnpm.ROW] = store.path
        if not within_any(home, plan.writable) and not self.overlay_objection(scope, backend):
            shared = map(real_path, expand_paths(SHARED_PLACES, env, home))
            plan = self.overlays.add_to(plan, scope.tool_state, home, [*folders.values(), *shared], uneditable)
        moves = move_tools(folders, plan, env, scope.workspace.root, scope.tool_cache, can_download)
        if within_any(f"{home}/.cache", (item.path for item in plan.hidden)):
            moves.variables["XDG_CACHE_HOME"] = scope.tool_cache
        if moves.mounts and backend.has_namespaces:
            plan = replace(plan, swapped=tuple(pair for pair in moves.mounts.items() if _is_safe_to_mount(pair[1])))
        return plan, moves.variables | store.variables

    def _runtime_search(
        self, request: Request, backend: Backend, plan: Plan, env: dict[str, str], cwd: str
    ) -> RuntimeSearch:
        """Returns where to look for the language's runtime, with a way to ask a version manager."""
        root = request.scope.workspace.root
        folder = cwd if cwd.startswith("/") else root

        def run_confined(argv: list[str]) -> Captured:
            # A version manager obeys files in the project, so it is as untrusted as a script.
            confined = showing(_read_only(plan), link_chain(argv[0]))
            return self._scratch.run_in_new(backend, confined, argv, env, folder)

        return RuntimeSearch(root, folder, env, request.language.pins, request.is_plain, run_confined)


def _with_project_tools(env: dict[str, str], language: Language, search: RuntimeSearch) -> dict[str, str]:
    """Returns the environment with the project's virtual environment and its other tools on PATH."""
    if language.activates_project:
        for each in LANGUAGES:
            env = env | each.activation(search)
    # These go last on PATH, so that they supply what is missing and shadow nothing.
    folders = [folder for each in LANGUAGES for folder in each.project_tools(search) if os.path.isdir(folder)]
    return env | {"PATH": ":".join([env["PATH"], *folders])}


def _network_access(scope: Scope, backend: Backend, granted: GrantedAccess) -> NetworkAccess:
    sandbox = scope.settings.sandbox
    if ALL in scope.config.grants or sandbox.network == "allow" or not backend.confines:
        return NetworkAccess("allow")
    hosts = [*sandbox.allow_hosts, *(host for hosts in granted.hosts.values() for host in hosts)]
    known = scope.settings.known_grants
    package_grants = tuple(name for name in scope.config.grants if name in known and known[name].failed_download)
    has_other_hosts = bool(sandbox.allow_hosts or set(scope.config.grants) - set(package_grants))
    return filtered_access(hosts, package_grants, has_other_hosts, backend.filters_hosts)


def _read_only(plan: Plan) -> Plan:
    """Returns the plan with nothing writable, for one of ctxbox's own commands."""
    return replace(plan, writable=(), read_only=(), denies_edits=False, state=None, swapped=())


def _check_unconfined(plan: Plan, granted: GrantedAccess) -> None:
    """Refuses a run without a sandbox if a Read or Edit rule would need one."""
    denied = [item.path for item in plan.hidden if not within_any(item.path, granted.hidden)]
    if denied or plan.denies_edits:
        raise Refusal(
            f"Without a sandbox, the rule that covers {denied[0] if denied else 'files in the workspace'} can't be "
            'enforced. Set sandbox.mode = "auto" to use bubblewrap (Seatbelt on macOS), or remove the rule.'
        )


def _working_directory(request: Request) -> str:
    """Returns the directory as `Setup.cwd` has it."""
    directory = request.scope.directory(request.cwd)
    if directory.base == "workspace":
        return resolve_below(request.scope.workspace.root, directory.relative)
    if directory.base == "pluginData":
        return resolve_below(request.scope.plugin_data, directory.relative, create=True)
    return directory.relative


def _is_safe_to_mount(folder: str) -> bool:
    """Makes the folder if it is missing. Returns False for a link that a script has put there."""
    try:
        with SafePath(f"{folder}/-", create_folders=True):
            return True
    except OSError:
        return False
