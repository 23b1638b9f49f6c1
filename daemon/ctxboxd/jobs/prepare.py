"""Works out a request's setup: its backend, plan, runtime and environment. Call these from a thread."""

import os
from collections.abc import Iterable
from functools import cache, partial

from msgspec import Struct
from msgspec.structs import replace

from ctxbox.paths import IN_SANDBOX_VARIABLE
from ctxboxd.config.approvals import active_preapprovals, preapproval_refusal
from ctxboxd.config.scope import Scope, ScopeResolver
from ctxboxd.git_relay.job_setup import RelayedGit, relayed_git
from ctxboxd.grants.credentials import stand_in_variables
from ctxboxd.grants.presets import ALL, PRESETS
from ctxboxd.grants.resolver import GrantedAccess, GrantResolver
from ctxboxd.jobs.file_plan import Covered, plan_files, with_tool_state
from ctxboxd.jobs.handlers import choose_handlers, may_intercept_writes
from ctxboxd.jobs.job_tokens import real_values, tokens_for_proxy, trust_files, with_projects_helpers
from ctxboxd.jobs.outside import environment_outside, obstacle_to_running_outside, script_and_backend_outside
from ctxboxd.jobs.shell_environment import shell_environment
from ctxboxd.jobs.unbuffering import unbuffering_variables
from ctxboxd.languages.all_languages import LANGUAGES, SHELL
from ctxboxd.languages.environment import job_environment, sandbox_variables
from ctxboxd.languages.language import Language, Launch, RuntimeCache, Script
from ctxboxd.languages.runtime import Runtime, RuntimeSearch
from ctxboxd.network.addresses import AllowedHost, allowed_hosts
from ctxboxd.network.gateway import Gateway, GatewayKind
from ctxboxd.network.network_access import NetworkAccess, filtered_access, local_ports, proxy_port
from ctxboxd.network.tokens import Tokens
from ctxboxd.policy.outside import mentions_listed
from ctxboxd.project import resolve_below
from ctxboxd.protected.guard import ActiveGuards, Guard
from ctxboxd.protected.locations import paths_in_sandbox
from ctxboxd.protected.path_rules import WorkspacePaths
from ctxboxd.sandbox import lasting_tmp
from ctxboxd.sandbox.backend_choice import Backends
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.backends.unconfined import Outside
from ctxboxd.sandbox.home.moving import tools_named_in
from ctxboxd.sandbox.home.tool_folders import LOCATING_VARIABLES
from ctxboxd.sandbox.home.toolchains import TOOLCHAIN_VARIABLES
from ctxboxd.sandbox.plan import Invocation, Plan, Scratch
from ctxboxd.sandbox.planner import showing, tmp_entries
from ctxboxd.sandbox.scratch import ScratchFolders
from ctxboxd.supervisor.client import Captured
from ctxboxd.supervisor.handler import Interception
from ctxboxd.supervisor.messages import GATE_FD, LaunchSpec
from ctxboxd.support import disk, survey
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import link_chain, trusted_program, within_any
from ctxboxd.support.job_code import JOB_CODE
from ctxboxd.support.masking import secret_values
from ctxboxd.support.survey import Kept
from ctxboxd.support.variables import matching_variables

# The time limit is for what no file shows, such as a backend that works again.
_MAX_KEPT, _KEPT_SECONDS = 64, 60
_NOT_A_LINE = "only a plain shell line can run outside, without a session, a file or ports"
# With -B it writes no bytecode, which in the workspace would have to wait for a run.
_PYTHON, *_SPAWNER_ARGUMENTS = JOB_CODE.python("ctxboxd.supervisor.spawner")
_SPAWNER = (_PYTHON, "-B", *_SPAWNER_ARGUMENTS, str(GATE_FD))
# Every later command can read the spawner's variables, even after the user has withdrawn one, so it gets only these.
_SPAWNERS_VARIABLES = ("PATH", "TMPDIR", "LD_LIBRARY_PATH")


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
    # Whether the user can be asked about a host while the script runs.
    can_ask: bool = False
    # For a command of `ctxbox shell`, its conversation's temporary folder. Its `cwd` may then be any absolute path.
    shell_tmp: str = ""
    # That conversation's $TMPDIR, where no mount can make `shell_tmp` its /tmp.
    shell_tmpdir: str = ""
    # Whether it comes from an editor's own shell tool, and so has passed that editor's prompts.
    has_editor_asked: bool = False

    @property
    def is_shell(self) -> bool:
        return bool(self.shell_tmp)

    @property
    def start_directory(self) -> str | None:
        """The path that the script starts in, or None if that is one of ctxbox's own folders."""
        return self.cwd if self.is_shell else self.scope.start_directory(self.cwd)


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
    # The text of each file that a grant or a stand-in adds, as in `Login.files`.
    granted_files: dict[str, str]
    # The same for folders, each with the text of its files by name.
    granted_folders: dict[str, dict[str, str]]
    # This is None where the workspace is read-only.
    workspace_paths: WorkspacePaths | None
    interception: Interception
    # Whether runtimes that ignore the usual proxy variables are made to use the proxy, which slows their start.
    forces_proxy: bool = False
    # Why a script that seems to have a command of sandbox.outside runs in the sandbox.
    outside_obstacle: str = ""
    # This is None unless the daemon runs ssh or a signing program for the job's git.
    relayed_git: RelayedGit | None = None
    tokens: Tokens = Tokens()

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
        if self._starts_spawner:
            launch = Launch([*_SPAWNER], {})
        else:
            launch = language.launch_session(script) if self.request.session else language.plan_launch(script)
        paths, files = dict[str, str](), dict[str, str]()
        for key, text in self.granted_files.items():
            names, slash, file = key.partition("/")
            path = f"{scratch.inputs}/{names.split()[0].lower()}"
            paths |= dict.fromkeys(names.split(), path)
            files[path + slash + file] = text
        for variable, contents in self.granted_folders.items():
            paths[variable] = f"{scratch.tmp}/.{variable.lower()}"
            files |= {f"{paths[variable]}/{name}": text for name, text in contents.items()}
        return replace(launch, env=launch.env | paths, files=launch.files | files)

    def environment(self, scratch: Scratch, launch: Launch, gateway: Gateway | None) -> dict[str, str]:
        env = self.env | launch.env | {"TMPDIR": scratch.tmp, "PWD": self._cwd_in(scratch)}
        if not self.backend.has_namespaces:
            env["TMPPREFIX"] = f"{scratch.tmp}/zsh"  # zsh ignores $TMPDIR for here-documents.
        if gateway:
            env |= gateway.variables()
            for language in LANGUAGES if self.forces_proxy else ():
                env |= language.proxy_variables(env)
        if self.relayed_git:
            env |= self.relayed_git.variables(scratch, env)
        return env

    def spec(
        self,
        scratch: Scratch,
        launch: Launch,
        added_env: dict[str, str],
        gateway: Gateway | None = None,
        is_held: bool = False,
    ) -> LaunchSpec:
        """Returns what a supervisor needs to start the sandbox. With `is_held`, the script waits for HOLD_FD."""
        limits, cwd = self.request.scope.settings.limits, self._cwd_in(scratch)
        env = self.environment(scratch, replace(launch, env=launch.env | added_env), gateway)
        if self._starts_spawner:
            env = {name: env[name] for name in _SPAWNERS_VARIABLES if name in env}
        port = gateway.port if gateway else None
        helpers = self.backend.helpers
        invocation = Invocation(
            launch.argv, env, cwd, scratch, launch.stdin, port, is_held, self.interception, self._starts_spawner
        )
        return self.backend.render(self.plan, invocation)._replace(
            max_memory=limits.job_memory_bytes, max_processes=limits.job_processes + helpers, helpers=helpers
        )

    def new_gateway(self) -> Gateway | None:
        if not self.has_proxy:
            return None
        kind: GatewayKind = "supervisor" if self.backend.supervises_tcp else "host"
        return Gateway(self.hosts, "namespace" if self.backend.has_namespaces else kind, self.tokens)

    @property
    def has_proxy(self) -> bool:
        return self.backend.filters_hosts and self.plan.network != "allow"

    @property
    def forwarded_ports(self) -> tuple[int, ...]:
        """The ports on the job's loopback that lead out of its sandbox."""
        return (*self.plan.local_ports, proxy_port(self.plan.local_ports)) if self.has_proxy else ()

    @property
    def has_own_loopback(self) -> bool:
        return self.backend.has_namespaces and self.plan.network != "allow"

    @property
    def has_own_servers(self) -> bool:
        """Whether the job can serve on loopback, and reaches only its own servers and its project's there."""
        return self.has_own_loopback or (self.backend.supervises_tcp and self.plan.network != "allow")

    @property
    def _starts_spawner(self) -> bool:
        return self.request.is_shell and not isinstance(self.backend, Outside)

    def _cwd_in(self, scratch: Scratch) -> str:
        return self.cwd if self.cwd.startswith("/") else resolve_below(scratch.tmp, self.cwd, create=True)


class Preparer:
    """Works out setups. It caches what it learns of this machine's backends, runtimes and logins."""

    def __init__(self, scopes: ScopeResolver, scratch: ScratchFolders) -> None:
        self.backends = Backends(scratch, scopes.paths.data)
        self._runtimes = RuntimeCache()
        self._scopes = scopes
        self._scratch = scratch
        self._guards = ActiveGuards()
        self._granter = GrantResolver()
        self._kept = Kept[Setup](_MAX_KEPT, _KEPT_SECONDS)

    def forget(self) -> None:
        """Drops the runtimes and setups that it has found."""
        self._runtimes.forget()
        self._kept.forget()

    def backend_for(self, scope: Scope, writable: Iterable[str] = ()) -> Backend:
        writable = [*writable, *scope.workspace.writable_folders]
        return self.backends.choose(scope.settings.sandbox.wanted_backend, scope.caller.search_path, writable)

    def check_unprompted(self, scope: Scope, backend: Backend) -> None:
        """Refuses a run without a sandbox, or with every grant, if an editor would run it without asking."""
        if not backend.confines or ALL in scope.config.grants:
            survey.expire_at(0)  # This is checked for each call.
            standing = active_preapprovals(self._scopes.paths.config_dir, scope.workspace, scope.caller)
            if standing:
                raise Refusal(preapproval_refusal(standing, backend.confines))

    def prepare(self, request: Request) -> Setup:
        """Returns the setup, which is an earlier call's if nothing that went into that has changed.

        The rules, and the paths that they cover, are found afresh for each call. So a new deny holds at once.
        """
        scope = request.scope
        name = request.language.name
        if not scope.settings.language(name).enabled:
            raise Refusal(f"{name} is disabled ({name}.enabled = false). Use another language.")
        obstacle = ""
        if mentions_listed(request.code, scope.settings.sandbox.outside):
            cwd = _working_directory(request)
            is_line = request.language is SHELL and not (request.session or request.path or request.ports)
            obstacle = obstacle_to_running_outside(request.code, cwd, scope) if is_line else _NOT_A_LINE
            if not obstacle:
                return self._prepare_outside(request, cwd, [*scope.writable_roots(), *scope.own_writable])
        covered = Covered(self._scopes.covered_by_rules(scope, "Read"), self._scopes.covered_by_rules(scope, "Edit"))
        tools = tools_named_in(request.code)
        if request.background or "/tmp" in request.code:
            setup = self._work_out(request, covered, tools)
        else:
            blank = replace(request, code="", timeout=None, label=None, stdin=None)
            blank = replace(blank, scope=replace(scope, caller=replace(scope.caller, parent=0)))
            key = (scope.workspace.root, name, request.cwd, request.session, tools, *scope.caller.env.items())
            setup = self._kept.get(key, partial(self._work_out, blank, covered, tools), (blank, covered))
        lasting_tmp.remove_hidden_copies(setup.plan, request.shell_tmp or scope.lasting_tmp)
        return replace(setup, request=request, outside_obstacle=obstacle)

    def _work_out(self, request: Request, covered: Covered, tools: frozenset[str]) -> Setup:
        """`tools` are those that the script names."""
        scope, caller, name = request.scope, request.scope.caller, request.language.name
        cwd = _working_directory(request)
        roots = scope.writable_roots()
        writable = [*roots, *scope.own_writable]
        backend = self.backend_for(scope, writable)
        self.check_unprompted(scope, backend)
        granted = self._granted(scope, backend, writable)
        access = _network_access(scope, backend, granted)
        passed = [*scope.settings.sandbox.env, *access.passed_variables]
        env = job_environment(caller, LOCATING_VARIABLES | TOOLCHAIN_VARIABLES, passed, granted.env)
        plan = plan_files(self._scopes.paths, scope, covered, backend, roots, granted, env)
        plan = replace(plan, network=access.mode, local_ports=local_ports(access.hosts))
        if request.is_shell:
            env = shell_environment(caller.env, env, granted.env, scope.settings.known_grants.values())
        if backend.confines:
            env |= sandbox_variables(env, lambda language: access.is_online(language.package_grant))
            can_download = partial(self._can_download, scope, access, writable)
            plan, tool_env = with_tool_state(scope, backend, plan, env, granted, can_download, tools)
            env |= tool_env | {IN_SANDBOX_VARIABLE: "1"}
        else:
            _check_unconfined(plan, granted)

        search = self._runtime_search(request, backend, plan, env, cwd)
        runtime = self._runtimes.find(request.language, scope.settings.language(name).interpreter, search)
        plan = self._with_tmp(plan, request, backend, [*link_chain(runtime.program), runtime.loader])
        copies = {item.path: item.stand_in for item in plan.hidden if backend.confines and item.stand_in is not None}
        paths = paths_in_sandbox(scope.workspace, caller.home, plan, backend, caller.env)
        tokens = tokens_for_proxy(granted.tokens, scope, writable)
        env = with_projects_helpers(tokens, env, scope, writable)
        if request.background:
            env |= unbuffering_variables(env, scope.tool_cache, self._scratch, backend, _read_only(plan))
        allowed = {name: env[name] for name in _allowed_variables(scope) if name in env}
        files = stand_in_variables(copies, caller, backend.has_namespaces) | granted.files
        return Setup(
            request=request,
            backend=backend,
            plan=plan,
            runtime=runtime,
            env=env if request.is_shell else _with_project_tools(env | runtime.env, request.language, search),
            cwd=cwd,
            hosts=access.hosts,
            registries={grant: allowed_hosts(granted.hosts[grant]) for grant in access.package_grants},
            secrets=(*secret_values(granted.env | allowed), *real_values(tokens)),
            granted_files=files | trust_files(tokens, scope, env),
            tokens=tokens,
            granted_folders=granted.folders,
            workspace_paths=paths,
            interception=choose_handlers(scope.settings.sandbox, backend, plan, scope.workspace, paths),
            forces_proxy=access.mode == "proxy" or request.can_ask,
            relayed_git=relayed_git(scope, writable) if backend.confines else None,
        )

    def _with_tmp(self, plan: Plan, request: Request, backend: Backend, runtime_files: list[str]) -> Plan:
        """Returns the plan with the job's /tmp, and with what the job needs of the host's in view."""
        scope = request.scope
        folder, gate = request.shell_tmp or scope.lasting_tmp, cache(partial(self._scopes.read_gate, scope))
        if backend.has_namespaces and request.is_shell:
            return replace(showing(plan, runtime_files), tmp=folder)
        if backend.has_namespaces:
            named = tmp_entries([*runtime_files, request.path or ""], [request.code])
            return lasting_tmp.for_run(plan, folder, named, gate)
        can_have_files = scope.workspace.writable and may_intercept_writes(scope.settings.sandbox, backend)
        # Without a mount, files in /tmp make the job stop at each look at any file. So it must show that it wants them.
        has_files = can_have_files and not within_any("/tmp", plan.writable) and lasting_tmp.wants_files(request.code)
        if request.is_shell:
            plan = replace(plan, tmp=request.shell_tmpdir, writable=(*plan.writable, request.shell_tmpdir))
        # The writable folders of a session or a shell must not depend on its call.
        if has_files or (can_have_files and (request.session or request.is_shell)):
            lasting_tmp.make_usable(folder)
            plan = replace(plan, tmp=folder, writable=(*plan.writable, folder), has_files_in_tmp=has_files)
        if has_files:
            lasting_tmp.copy_files_in(lasting_tmp.paths_named_in(request.code, ""), plan, gate)
        return plan

    def _prepare_outside(self, request: Request, cwd: str, writable: list[str]) -> Setup:
        """A job may have planted a shell or a program, so nothing is taken from a folder that it can write."""
        scope = request.scope
        code, backend = script_and_backend_outside(request.code, cwd, scope)
        request = replace(request, code=code)
        env = environment_outside(scope, writable)
        if not (shell := trusted_program(f"{env['PATH']}:{os.defpath}", "bash", writable)):
            raise Refusal("A command outside the sandbox needs bash. Install it.")
        plan = Plan(writable=tuple(writable), network="allow")
        return Setup(
            request=request,
            backend=backend,
            plan=plan,
            runtime=Runtime("bash", shell),
            env=env,
            cwd=cwd,
            hosts=(),
            registries={},
            secrets=secret_values(scope.caller.env),
            granted_files={},
            granted_folders={},
            workspace_paths=paths_in_sandbox(scope.workspace, scope.caller.home, plan, backend, scope.caller.env),
            interception=Interception(),
        )

    def guard_for(self, setup: Setup) -> Guard | None:
        """Starts to watch the setup's protected files. Returns None without a sandbox or a writable workspace."""
        if setup.workspace_paths is None or not setup.backend.confines:
            return None
        committed = partial(self._committed_content, setup)
        scope, is_intercepted = setup.request.scope, setup.interception.covers_writes
        return Guard(scope, setup.plan, setup.workspace_paths, self._guards, committed, is_intercepted)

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
        for name in _direct_grants(scope):
            grant = scope.settings.known_grants[name]
            # A backend that can't filter hosts refuses a grant that has some. But most runs download nothing, so
            # a package grant only loses its hosts, and a hint explains a download that fails.
            if grant.failed_download and not backend.filters_hosts:
                grants.append(grant._replace(hosts=(), discover_hosts=None))
            else:
                grants.append(grant._replace(hosts=(*grant.hosts, *scope.config.added_hosts.get(name, ()))))
        sandbox = scope.settings.sandbox
        has_proxy = backend.filters_hosts and sandbox.network != "allow"
        return self._granter.only(grants, scope.credential_paths(), scope.caller, writable, has_proxy, sandbox.env)

    def _can_download(self, scope: Scope, access: NetworkAccess, writable: list[str], grant: str) -> bool:
        # A registry may be open through sandbox.allowHosts, without its grant.
        if access.is_granted(grant):
            return True
        return access.has_other_hosts and access.covers_any(self._granter.hosts(PRESETS[grant], scope.caller, writable))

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
    folders = [folder for each in LANGUAGES for folder in each.project_tools(search) if disk.is_dir(folder)]
    return env | {"PATH": ":".join([env["PATH"], *folders])}


def _direct_grants(scope: Scope) -> list[str]:
    """Returns the grants that open something to the job itself."""
    known = scope.settings.known_grants
    return [name for name in scope.config.grants if name not in known or not known[name].is_relayed]


def _network_access(scope: Scope, backend: Backend, granted: GrantedAccess) -> NetworkAccess:
    sandbox = scope.settings.sandbox
    if ALL in scope.config.grants or sandbox.network == "allow" or not backend.confines:
        return NetworkAccess("allow")
    # A yes to a host must not stop every run where the backend has changed to one that can't open it.
    unusable = () if backend.filters_hosts else [value for kind, value in scope.config.allowed if kind == "host"]
    listed = [host for host in sandbox.allow_hosts if host not in unusable]
    hosts = [*listed, *(host for hosts in granted.hosts.values() for host in hosts)]
    known = scope.settings.known_grants
    package_grants = tuple(name for name in scope.config.grants if name in known and known[name].failed_download)
    has_other_hosts = bool(listed or set(_direct_grants(scope)) - set(package_grants))
    return filtered_access(hosts, package_grants, has_other_hosts, backend.filters_hosts)


def _allowed_variables(scope: Scope) -> dict[str, str]:
    return matching_variables(scope.caller.env, (value for kind, value in scope.config.allowed if kind == "env"))


def _read_only(plan: Plan) -> Plan:
    """Returns the plan with nothing writable, for one of ctxbox's own commands."""
    return replace(plan, writable=(), read_only=(), denies_edits=False, private_home=None, swapped=(), tmp="")


def _check_unconfined(plan: Plan, granted: GrantedAccess) -> None:
    """Refuses a run without a sandbox if a Read or Edit rule would need one."""
    denied = [item.path for item in plan.hidden if not within_any(item.path, granted.hidden)]
    if denied or plan.denies_edits:
        raise Refusal(
            f"Without a sandbox, the rule that covers {denied[0] if denied else 'files in the workspace'} can't be "
            'enforced. Set sandbox.mode = "auto" to use bubblewrap (Seatbelt on macOS), or remove the rule.'
        )


def _working_directory(request: Request) -> str:
    """Returns the directory as `Setup.cwd` has it. It may be in one of ctxbox's own folders, so those are made."""
    for folder in request.scope.own_writable:
        disk.make_folders(folder)
    if request.is_shell and request.cwd:
        return request.cwd
    directory = request.scope.directory(request.cwd)
    if directory.base == "workspace":
        return resolve_below(request.scope.workspace.root, directory.relative)
    if directory.base == "pluginData":
        return resolve_below(request.scope.plugin_data, directory.relative, create=True)
    return directory.relative
