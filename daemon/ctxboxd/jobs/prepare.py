"""From a request to its setup: backend, plan, runtime and environment. Call these from a thread."""

import os
from collections.abc import Iterable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from ctxboxd.config.preapproved import standing_approvals, unprompted_danger
from ctxboxd.config.scope import Scope, Scopes
from ctxboxd.grants.credentials import stand_in_variables, stand_ins
from ctxboxd.grants.granting import Granted, Granter
from ctxboxd.grants.presets import ALL, PRESETS
from ctxboxd.jobs.handlers import choose_handlers, may_intercept_writes
from ctxboxd.jobs.tool_state import with_tool_state
from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.languages.detect import RuntimeCache
from ctxboxd.languages.environment import job_environment, sandbox_variables
from ctxboxd.languages.language import Language, Launch, Script
from ctxboxd.languages.search import Runtime, Search
from ctxboxd.network.addresses import AllowedHost, allowed_hosts
from ctxboxd.network.gateway import Gateway
from ctxboxd.network.network_access import NetworkAccess, filtered_access, local_ports, proxy_port
from ctxboxd.project.workspace import resolve_below
from ctxboxd.protected.guard import ActiveGuards, Guard
from ctxboxd.protected.locations import paths_in_sandbox, protected_in
from ctxboxd.protected.path_rules import WorkspacePaths
from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.backends.choice import Backends
from ctxboxd.sandbox.home import rest_of_home
from ctxboxd.sandbox.plan import Invocation, Plan, Scratch
from ctxboxd.sandbox.planner import make_plan, showing, with_empty_folders, writable_roots
from ctxboxd.sandbox.scratch import OWN_CODE, ScratchFolders
from ctxboxd.sandbox.state.overlays import Overlays
from ctxboxd.sandbox.state.tool_folders import LOCATING_VARIABLES
from ctxboxd.supervisor.client import Captured
from ctxboxd.supervisor.handler import Interception
from ctxboxd.supervisor.messages import LaunchSpec
from ctxboxd.support.errors import Refusal
from ctxboxd.support.files import all_but, link_chain, trusted_program, within_any
from ctxboxd.support.masking import secret_values
from ctxboxd.support.real_paths import real_path


class Request(Struct, frozen=True):
    """What a caller wants run, and where."""

    scope: Scope
    language: Language
    code: str
    cwd: str | None = None
    timeout: int | None = None
    background: bool = False
    label: str | None = None
    # run_python and run_javascript: python3 or node from PATH, and JavaScript as an ES module.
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
    # What its proxy lets it reach, if its plan gives it one.
    hosts: tuple[AllowedHost, ...]
    # Those of them that each package grant opens.
    registries: dict[str, tuple[AllowedHost, ...]]
    secrets: tuple[str, ...]
    # The text of files that grants and stand-ins add, by the variable that names each.
    granted_files: dict[str, str]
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
        added: dict[str, str],
        gateway: Gateway | None = None,
        is_held: bool = False,
    ) -> LaunchSpec:
        cwd, limits = self._cwd_in(scratch), self.request.scope.settings.limits
        env = self.env | launch.env | added | {"TMPDIR": scratch.tmp, "PWD": cwd}
        if gateway:
            env |= gateway.variables()
            for language in LANGUAGES:
                env |= language.proxy_variables(env)
        port = gateway.port if gateway else None
        helpers = self.backend.helpers
        invocation = Invocation(
            launch.argv, env, cwd, scratch, launch.stdin, port, is_held, self.interception
        )
        return self.backend.render(self.plan, invocation)._replace(
            max_memory=limits.job_memory_bytes,
            max_processes=limits.job_processes + helpers,
            helpers=helpers,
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
    """Works out setups, with what earlier ones have taught it about this machine."""

    def __init__(self, scopes: Scopes, scratch: ScratchFolders) -> None:
        self.backends = Backends(scratch, scopes.paths.data)
        self.overlays = Overlays(scratch, scopes.paths.data)
        self.runtimes, self._guards = RuntimeCache(), ActiveGuards()
        self._scopes, self._scratch, self._granter = scopes, scratch, Granter()

    def backend_for(self, scope: Scope, writable: Iterable[str] = ()) -> Backend:
        writable = [*writable, *scope.workspace.writable_folders]
        return self.backends.choose(scope.settings.sandbox.wanted_backend, scope.caller.search_path, writable)

    def check_unprompted(self, scope: Scope, backend: Backend) -> None:
        """Refuses a run that little would hold, if nobody would be asked about it either."""
        if not backend.confines or ALL in scope.config.grants:
            standing = standing_approvals(self._scopes.paths.config_dir, scope.workspace, scope.caller)
            if standing:
                raise Refusal(unprompted_danger(standing, backend.confines))

    def prepare(self, request: Request) -> Setup:
        scope, language = request.scope, request.language
        sandbox, caller, chosen = scope.settings.sandbox, scope.caller, scope.settings.language(language.name)
        if not chosen.enabled:
            raise Refusal(
                f"{language.name} is disabled ({language.name}.enabled = false). Use another language."
            )
        for folder in scope.own_writable:
            os.makedirs(folder, mode=0o700, exist_ok=True)
        cwd = _working_directory(request)
        roots = writable_roots(scope.workspace, sandbox.write, caller.home)
        backend = self.backend_for(scope, [*roots, *scope.own_writable])
        self.check_unprompted(scope, backend)
        granted = self._granted(scope, backend, [*roots, *scope.own_writable])
        access = _network_access(scope, backend, [host for hosts in granted.hosts.values() for host in hosts])
        env = job_environment(
            caller, LOCATING_VARIABLES, [*sandbox.env, *access.passed_variables], granted.env
        )
        plan, uneditable = self._plan(scope, backend, roots, granted, env)
        plan = replace(plan, network=access.mode, local_ports=local_ports(access.hosts))
        if backend.confines:
            env |= sandbox_variables(env, lambda each: access.is_online(each.package_grant))
            can_download = partial(self._can_download, scope, access, plan)
            plan, moved = with_tool_state(self.overlays, scope, backend, plan, env, uneditable, can_download)
            env |= moved
        else:
            _check_unconfined(plan, granted)

        def ask(argv: list[str]) -> Captured:
            # A version manager obeys files in the project, so it is as untrusted as a script.
            sealed = showing(_sealed(plan), link_chain(argv[0]))
            return self._scratch.run_in_new(backend, sealed, argv, env, search.cwd)

        root = scope.workspace.root
        search = Search(root, cwd if cwd.startswith("/") else root, env, language.pins, request.is_plain, ask)
        runtime = self.runtimes.find(language, chosen.interpreter, search)
        env = env | runtime.env
        for each in LANGUAGES if language.activates_project else ():
            env |= each.activation(search)
        # Last on PATH, the project's other tools supply what is missing and shadow nothing.
        tools = filter(os.path.isdir, (folder for each in LANGUAGES for folder in each.project_tools(search)))
        copies = {
            item.path: item.stand_in for item in plan.hidden if backend.confines and item.stand_in is not None
        }
        plan = showing(
            plan, [*link_chain(runtime.program), runtime.loader, request.path or ""], [request.code]
        )
        paths = paths_in_sandbox(scope.workspace, caller.home, plan, backend)
        return Setup(
            request=request,
            backend=backend,
            plan=plan,
            runtime=runtime,
            env=env | {"PATH": ":".join([env["PATH"], *tools])},
            cwd=cwd,
            hosts=access.hosts,
            registries={name: allowed_hosts(granted.hosts[name]) for name in access.package_grants},
            secrets=secret_values(granted.env),
            granted_files=stand_in_variables(copies, caller, backend.has_namespaces) | granted.files,
            granted_folders=granted.folders,
            logins=tuple(granted.logins),
            workspace_paths=paths,
            interception=choose_handlers(sandbox, backend, plan, scope.workspace, paths),
        )

    def guard_for(self, setup: Setup) -> Guard | None:
        def committed(path: str) -> bytes | None:
            # A git that a script had put on PATH could vouch for anything.
            if git := trusted_program(setup.request.scope.caller.search_path, "git", setup.plan.writable):
                argv = [
                    git,
                    "-C",
                    os.path.dirname(path),
                    "cat-file",
                    "blob",
                    f"HEAD:./{os.path.basename(path)}",
                ]
                code, content, _ = self._scratch.run_in_new(
                    setup.backend, _sealed(setup.plan), argv, setup.env, "/"
                )
                return None if code else content.encode()
            return None

        if setup.workspace_paths is None or not setup.backend.confines:
            return None
        return Guard(setup.request.scope, setup.plan, setup.workspace_paths, self._guards, committed)

    def _granted(self, scope: Scope, backend: Backend, writable: list[str]) -> Granted:
        if ALL in scope.config.grants:
            return self._granter.everything(scope.caller, writable)
        known, added = scope.settings.known_grants, scope.config.added_hosts
        grants = [
            known[name]._replace(hosts=(*known[name].hosts, *added.get(name, ())))
            for name in scope.config.grants
        ]
        if not backend.filters_hosts:
            # Most runs download nothing, so these stay offline with a hint, where other grants are refused.
            offline = _package_grants(scope)
            grants = [
                grant._replace(hosts=(), named_hosts=None) if grant.name in offline else grant
                for grant in grants
            ]
        return self._granter.only(grants, scope.credential_paths(), scope.caller, writable)

    def _can_download(self, scope: Scope, access: NetworkAccess, plan: Plan, grant: str) -> bool:
        """A registry may be open through sandbox.allowHosts, without its grant."""
        if access.is_granted(grant) or not access.has_other_hosts:
            return access.is_granted(grant)
        return access.covers_any(self._granter.hosts(PRESETS[grant], scope.caller, [*plan.writable]))

    def _plan(
        self, scope: Scope, backend: Backend, roots: list[str], granted: Granted, env: dict[str, str]
    ) -> tuple[Plan, list[str]]:
        """Gives the files' part of the plan, and all that Edit rules cover, in the workspace or not."""
        policy, home, find = scope.config.policy, scope.caller.home, self._scopes.finder.find
        hidden = [*find(policy.restricted_paths("Read"))]
        if scope.settings.sandbox.hide_home:
            hidden += rest_of_home(home, [*roots, *granted.opened, *OWN_CODE], scope.workspace, env)
        copies = stand_ins([path for path in granted.hidden if not within_any(path, hidden)], scope.caller)
        shown = [path for path, copy in copies.items() if copy.is_whole and not backend.has_namespaces]
        hidden += [*all_but(granted.hidden, [*copies]), *(path for path in copies if path not in shown)]
        edit_rules = policy.restricted_paths("Edit")
        named = (rule.glob.start for rule in edit_rules if not rule.glob.segments)
        uneditable, absent = find(edit_rules), [path for path in named if not os.path.lexists(path)]
        plan = make_plan(
            scope.workspace,
            lambda writable: protected_in(scope.workspace, writable, home),
            roots=roots,
            hidden=hidden,
            stand_ins={path: copy.text for path, copy in copies.items()},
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


def _package_grants(scope: Scope) -> tuple[str, ...]:
    known = scope.settings.known_grants
    return tuple(name for name in scope.config.grants if name in known and known[name].failed_download)


def _network_access(scope: Scope, backend: Backend, granted_hosts: list[str]) -> NetworkAccess:
    sandbox, for_packages = scope.settings.sandbox, _package_grants(scope)
    if ALL in scope.config.grants or sandbox.network == "allow" or not backend.confines:
        return NetworkAccess("allow")
    has_other_hosts = bool(sandbox.allow_hosts or set(scope.config.grants) - set(for_packages))
    return filtered_access(
        [*sandbox.allow_hosts, *granted_hosts], for_packages, has_other_hosts, backend.filters_hosts
    )


def _sealed(plan: Plan) -> Plan:
    return replace(plan, writable=(), read_only=(), denies_edits=False, state=None, swapped=())


def _check_unconfined(plan: Plan, granted: Granted) -> None:
    denied = [item.path for item in plan.hidden if not within_any(item.path, granted.hidden)]
    if denied or plan.denies_edits:
        raise Refusal(
            f"Without a sandbox, the rule that covers {denied[0] if denied else 'files in the workspace'} can't be "
            'enforced. Set sandbox.mode = "auto" to use bubblewrap (Seatbelt on macOS), or remove the rule.'
        )


def _working_directory(request: Request) -> str:
    directory = request.scope.directory(request.cwd)
    if directory.place == "workspace":
        return resolve_below(request.scope.workspace.root, directory.relative)
    if directory.place == "pluginData":
        return resolve_below(request.scope.plugin_data, directory.relative, create=True)
    return directory.relative
