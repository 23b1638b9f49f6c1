"""From a request and its setup to what the launcher starts. It blocks."""

from ctxboxd.files import stamp
from ctxboxd.jobs.gateway import Gateway
from ctxboxd.jobs.scope import Scope
from ctxboxd.jobs.setup import Request, Setup
from ctxboxd.jobs.world import world_of
from ctxboxd.launcher.spec import Spec
from ctxboxd.runtimes.launch import Launch, Script, plan_launch, standby_variables
from ctxboxd.sandbox.plan import Command, Scratch


def launch_for(
    scope: Scope, request: Request, setup: Setup, scratch: Scratch, variables: dict[str, str] | None = None
) -> Launch:
    cwd = setup.cwd_in(scratch)
    # go.mod chooses the language version, and may choose the toolchain.
    toolchain = (
        setup.runtime,
        stamp(setup.runtime.program),
        stamp(f"{cwd}/go.mod"),
        setup.env.get("GOTOOLCHAIN"),
    )
    script = Script(
        language=request.language.name,
        code=request.code.removeprefix("\ufeff"),
        cwd=cwd,
        inputs=scratch.inputs,
        tmp=scratch.tmp,
        cache=scope.tool_cache,
        toolchain=repr(toolchain),
        as_module=request.plain,
        variables=variables or {},
    )
    return plan_launch(setup.runtime, script)


def write_files(launch: Launch) -> None:
    for path, content in launch.files.items():
        with open(path, "wb") as file:
            file.write(content.encode())


def spec_for(
    scope: Scope,
    setup: Setup,
    scratch: Scratch,
    launch: Launch,
    more_env: dict[str, str],
    gateway: Gateway | None,
) -> Spec:
    cwd, limits = setup.cwd_in(scratch), scope.settings.limits
    env = setup.env | launch.env | more_env | {"TMPDIR": scratch.tmp, "PWD": cwd}
    command = Command(
        argv=launch.argv,
        env=env | gateway.variables(env) if gateway else env,
        cwd=cwd,
        scratch=scratch,
        stdin=launch.stdin,
        proxy_port=gateway.port if gateway else None,
    )
    spec = setup.backend.render(setup.plan, command)
    most_processes = limits.job_processes + setup.backend.helpers
    return spec._replace(max_memory=limits.job_memory_bytes, max_processes=most_processes)


def can_stand_by(request: Request, setup: Setup) -> bool:
    """Not where the job needs something of its own from the start, nor through a wrapper that runs each time."""
    has_own = request.path or setup.hosts or not setup.cwd.startswith("/") or "BASH_ENV" in setup.env
    is_usual = setup.backend.confines and setup.runtime.is_binary
    return is_usual and not has_own and standby_variables(setup.runtime) is not None


def standby_world(scope: Scope, request: Request, setup: Setup) -> object | None:
    if not can_stand_by(request, setup):
        return None
    return world_of(scope, setup, launch_for(scope, request, setup, Scratch("/scratch")).argv)
