"""Hints about files that a job couldn't read or write. Each names the narrowest setting that would permit it."""

import os
import re
from collections.abc import Iterator

from ctxboxd.grants.presets import PRESETS
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.state.moving import users_folders
from ctxboxd.support.files import expand_home, is_within, parents, real_path, within_any
from ctxboxd.support.text import printable
from ctxboxd.support.variables import expand_paths

# A path in quotes, before a colon, or after a space.
_PATH = re.compile(r"""['"‘`]([^'"’`\n]+)['"’`]|((?:[~.]?/|\.?\w)[^\s:'",()]*)(?=: )|(?<= )(/[^\s:'",()]+)""")
_ERROR = re.compile(r"(?i)error|fatal|fail|can(?:no|')t|could ?n[o']t|unable|no such file|not found")
_MISSING_IN_TMP = re.compile(r"""(?im)^(?=.*(?:no such file|ENOENT)).*[ '"]/tmp/[^/\s]+['":]""")
_CA_BUNDLE = re.compile(r"(?i)/(ca-?certs?|ca-?bundle|ca-certificates|cert|roots|ca)\.(pem|crt)$")
_LOGIN_ERROR = re.compile(r"(?i)credential|auth|log ?in|token|permission denied")
_SIGNING_ERROR = re.compile(r"gpg failed to sign|failed to write commit object|unable to sign the tag")
_BRANCH_OF_BARE_REPOSITORY = re.compile(r"(.*\.git)/refs/heads/")
# A script that could write one of these in HOME could run anything as the user.
_OBEYED = re.compile(
    r"/\.(?:ssh|gnupg|gitconfig|(?:bash_|z)?(?:profile|login)|bashrc|zshrc|zshenv"
    r"|config/(?:git|systemd|autostart|environment\.d|fish))(?:$|/|\.lock)"
)
# These folders in HOME hold the state of many tools, and so are too much to open for one.
_SHARED_STATE = (".config", ".cache", ".local", ".local/share", ".local/state")
# What is written to these folders in HOME is never meant for the user.
_FOR_TOOLS_ALONE = (".cache", ".local/state")


# Paths that are hidden or read-only


def uncovered_file(run: EndedRun) -> Iterator[Note]:
    if run.uncovered_file:
        cause = f"the hidden file {printable(run.uncovered_file)} was replaced, which uncovered it"
        yield Note("stopped", f"{cause}, so what the job printed from then on is withheld; run it again")


def hidden_signing_key(run: EndedRun) -> Iterator[Note]:
    is_about_key = _SIGNING_ERROR.search(run.output) and re.search(r"(?i)gpg|\bkey\b|ssh|agent", run.output)
    if is_about_key and any(_is_hidden(run, real_path(f"{run.home}/{name}")) for name in (".ssh", ".gnupg")):
        remedy = "commit outside ctxbox, or with --no-gpg-sign if the user agrees"
        yield Note("sandbox", f"signing keys and their agents are closed to scripts; {remedy}")


def hidden_or_protected_path(run: EndedRun) -> Iterator[Note]:
    """Explains a denial that names a path which is hidden, or read-only on purpose."""
    for path in _paths_in(run, run.denials):
        yield from _why_hidden(run, path)
        yield from _why_protected(run, path)


def denied_path(run: EndedRun) -> Iterator[Note]:
    """Explains a denial that names a path. A tool that succeeds without its own cache or settings has lost nothing."""
    for path in _paths_in(run, run.denials):
        if run.succeeded and _is_tool_state(run, path) and not _is_hidden(run, path):
            continue
        yield from _why_hidden(run, path)
        yield from _why_protected(run, path)
        # Where writes are intercepted, `denied_write` knows which ones were refused.
        if not run.setup.interception.covers_writes:
            yield from _why_unwritable(run, path)


def hidden_certificates(run: EndedRun) -> Iterator[Note]:
    """Names a hidden CA bundle after a TLS error, since a client seldom says which file it couldn't read."""
    if re.search(r"(?i)ssl|tls|certif|load_verify|\bca\b", run.output):
        for hidden in run.setup.plan.hidden:
            if _CA_BUNDLE.search(hidden.path):
                for note in _why_hidden(run, hidden.path):
                    yield note._replace(text=f"{note.text}, and HTTPS clients need it")


def missing_credentials(run: EndedRun) -> Iterator[Note]:
    """Names the grant of a tool that failed to log in, or to read its hidden settings."""
    caller = run.scope.caller
    for name, grant in PRESETS.items():
        is_missing = grant.is_required and name not in run.scope.config.grants
        if is_missing and re.search(rf"\b{name} [\w-]", run.code) and _LOGIN_ERROR.search(run.output):
            yield Note("sandbox", f"{name} has no credentials here; the user can run `ctxbox grant {name}`")
        if grant.failed_read and re.search(grant.failed_read, run.output):
            for path in expand_paths(grant.files, caller.env, caller.home):
                yield from _why_hidden(run, real_path(path))


def hidden_path_in_an_error(run: EndedRun) -> Iterator[Note]:
    """Explains any error that names a hidden path. Some tools call a file that they can't read missing, or damaged."""
    errors = [line for line in run.output.split("\n") if _ERROR.search(line)][-5:]
    for path in _paths_in(run, errors):
        yield from _why_hidden(run, path)


def folder_looks_empty(run: EndedRun) -> Iterator[Note]:
    """Says that a folder which the script names is hidden. The script gets no error, and sees an empty folder."""
    for hidden in (item for item in run.setup.plan.hidden if item.looks_empty):
        name = re.escape(os.path.basename(hidden.path))
        if re.search(rf"(?<![\w-])(?<!import )(?<!from ){name}(?![\w.-])", run.code):
            for note in _why_hidden(run, hidden.path):
                yield Note("note", printable(note.text), is_aside=True, topic="hidden path")
            return


def missing_in_tmp(run: EndedRun) -> Iterator[Note]:
    if run.setup.backend.has_namespaces and _MISSING_IN_TMP.search(run.output):
        yield Note("sandbox", "each run has its own /tmp; keep files in the project to use them in a later run")


def _paths_in(run: EndedRun, lines: list[str]) -> Iterator[str]:
    """Yields the real path of each word in the lines that may name a file."""
    cwd = run.setup.cwd if run.setup.cwd.startswith("/") else run.scope.tool_cache
    for line in lines:
        for found in _PATH.finditer(re.sub(r"line \d+: ", "", line[:500])):
            name = found[1] or found[2] or found[3]
            yield real_path(os.path.join(cwd, expand_home(name, run.scope.caller.home)))


def _is_hidden(run: EndedRun, path: str) -> bool:
    return any(is_within(path, hidden.path) for hidden in run.setup.plan.hidden)


def _why_hidden(run: EndedRun, path: str) -> Iterator[Note]:
    scope = run.scope
    hidden = next((item for item in run.setup.plan.hidden if is_within(path, item.path)), None)
    if hidden is None:
        return
    if rule := scope.config.policy.decide_path("Read", path).rule:
        text = f"{path} is hidden by {rule}"
        if any(item.looks_empty for item in run.setup.plan.hidden if item.path == hidden.path):
            text += " (a denied folder looks empty)"
        yield Note("sandbox", text, topic="hidden path")
    elif scope.settings.sandbox.hide_home and not within_any(hidden.path, scope.credential_paths()):
        text = f"{path} is hidden by sandbox.hideHome; the user can define a grant for it"
        yield Note("sandbox", text, topic="hidden path")
    else:
        env, home = scope.caller.env, scope.caller.home
        files = {name: expand_paths(grant.files, env, home) for name, grant in PRESETS.items()}
        grant = next((name for name in files if within_any(hidden.path, files[name])), None)
        remedy = f"run `ctxbox grant {grant}`" if grant else "define a grant for it"
        yield Note("sandbox", f"{hidden.path} is a credential; the user can {remedy}")


def _why_protected(run: EndedRun, path: str) -> Iterator[Note]:
    """Yields one note if the path is a protected file, or is under an Edit rule."""
    plan = run.setup.plan
    if within_any(path, [*dict(plan.read_only), *plan.uneditable]) or path in plan.pinned():
        rule = run.scope.config.policy.decide_path("Edit", path).rule
        why = f"under {rule}" if rule else "because programs outside the sandbox obey it"
        yield Note("sandbox", f"{path} is read-only {why}")


# Writes outside the workspace


def denied_write(run: EndedRun) -> Iterator[Note]:
    """Explains a write that the supervisor saw fail, and that the job complained of."""
    complaints = "\n".join(run.denials)
    output = complaints if run.succeeded else run.output
    has_failed = bool(run.report and run.report.exit_code)
    # A tool that succeeds without its own cache or settings folder has lost nothing.
    denied = [path for path in reversed(run.denied_writes.paths) if has_failed or not _is_tool_state(run, path)]

    suspects = [path for path in denied if os.path.basename(path) in complaints]
    suspects += [path for path in denied if path in output and not _is_only_in_warnings(path, output)]
    # Some tools wrap their messages, even inside a path.
    unwrapped = output.replace("\n", "")
    suspects += [path for path in denied if path not in output and path in unwrapped]
    if has_failed:
        # Removing what isn't there fails too on a read-only mount, which the supervisor doesn't count as denied.
        suspects += re.findall(r"Read-only file system: ?'(/[^']+)'", unwrapped)
        if complaints and "/" not in complaints:
            suspects += denied[:1]
    for path in suspects:
        yield from _why_unwritable(run, path)


def denied_last_write(run: EndedRun) -> Iterator[Note]:
    """Explains a denied write in HOME that was the last thing a job did. Some tools give up without saying why."""
    denied = run.denied_writes
    if not denied.was_last_action or not is_within(path := denied.paths[-1], run.home):
        return
    # Many tools try to save a history file as they exit, which is not why they failed.
    is_history = os.path.dirname(path) == run.home and run.setup.plan.state and _is_tool_state(run, path)
    # A tool that ctxbox knows works without writing the user's folder, though it may try.
    is_known_tool = within_any(path, users_folders(run.scope.caller.env, run.home).values())
    if not is_history and not is_known_tool:
        yield from _why_unwritable(run, path)


def private_overlay_write(run: EndedRun) -> Iterator[Note]:
    """Points out a write that the overlay kept private, where the script most likely meant it for the user."""
    if not run.overlay_writes:
        return
    caller = run.scope.caller
    caches = [f"{run.home}/{name}" for name in _FOR_TOOLS_ALONE]
    written = [path for path in run.overlay_writes if not within_any(path, caches)]
    spellings_of_home = "|".join([r"~|\$HOME|\$\{HOME\}", re.escape(caller.home), re.escape(run.home)])
    endings = re.findall(rf"""(?:{spellings_of_home})"?(/\.[\w./@+-]*\w)""", run.code)
    named = [os.path.realpath(run.home + ending) for ending in list(dict.fromkeys(endings))[:20]]
    # A version manager remakes its shims whenever a shell starts.
    on_path = {folder for folder in caller.search_path.split(":") if not folder.endswith("/shims")}
    pushes = filter(None, map(_BRANCH_OF_BARE_REPOSITORY.match, written))
    meant = [
        *(path for path in named if any(is_within(path, each) or is_within(each, path) for each in written)),
        *(folder for folder in map(os.path.dirname, written) if folder in on_path),
        *(push[1] for push in pushes if os.path.isdir(push[1])),
    ]
    if meant:
        path = printable(meant[0])
        yield Note("note", f"only this project's jobs see what was written to {path}; the user's copy is unchanged")


def _is_tool_state(run: EndedRun, path: str) -> bool:
    return path.startswith(f"{run.home}/.")


def _is_only_in_warnings(path: str, output: str) -> bool:
    return all("warn" in line.lower() for line in output.split("\n") if path in line)


def _nearest_existing(path: str) -> str:
    return next(filter(os.path.exists, (path, *parents(path))))


def _why_unwritable(run: EndedRun, path: str) -> Iterator[Note]:
    """Yields one note, unless the job may write the path, or the user can't write it either."""
    plan = run.setup.plan
    if not within_any(path, [*plan.writable, *plan.closed()]) and os.access(_nearest_existing(path), os.W_OK):
        yield Note("sandbox", _advice_on_writing(run, path))


def _advice_on_writing(run: EndedRun, path: str) -> str:
    scope, home = run.scope, run.home
    if is_within(path, scope.workspace.root) and not scope.workspace.writable:
        return "the workspace is your home folder, which is read-only; start in a project folder"
    if os.path.dirname(path) == "/tmp":
        return f"{path} can't be written; use $TMPDIR"
    if rule := scope.config.policy.decide_path("Edit", path).rule:
        return f"{path} is read-only under {rule}"

    outside = f"{path} is outside the workspace"
    if not _is_tool_state(run, path):
        folder = _nearest_existing(os.path.dirname(path))
        if folder == home:
            return f"{outside}; write inside it, or the user can {_how_to_open(path)}"
        return f"{outside}; the user can {_how_to_open(folder)}"
    if _OBEYED.match(path[len(home) :]):
        return f"{path} is obeyed by programs outside the sandbox; the user can change it in their terminal"
    how_to_open = _how_to_open(_folder_of_tool(run, path))
    if run.setup.plan.state or os.path.dirname(path) == home:
        return f"{outside}; the user can change it in their terminal, or {how_to_open}"
    return f"{outside}; the user can {how_to_open}"


def _folder_of_tool(run: EndedRun, path: str) -> str:
    """Returns the folder in HOME that a tool needs. Opening only `path` wouldn't do, as it goes on to write others."""
    candidates = [step for step in reversed([path, *parents(path)]) if _is_tool_state(run, step)]
    if environment := next((step for step in candidates if os.path.exists(f"{step}/pyvenv.cfg")), None):
        return environment
    if checkout := next((step for step in candidates if os.path.exists(f"{step}/.git")), None):
        candidates = candidates[candidates.index(checkout) :]
    # A script that can write a folder of PATH can plant a program there.
    on_path = run.scope.caller.search_path.split(":")
    too_wide = {parent for folder in on_path for parent in parents(folder)}
    too_wide |= set(on_path) - {path, os.path.dirname(path)}
    too_wide |= {f"{run.home}/{name}" for name in _SHARED_STATE}
    return next((step for step in candidates if step not in too_wide), path)


def _how_to_open(path: str) -> str:
    if os.path.exists(path):
        return f'add "{path}" to sandbox.write'
    return f'create "{path}" and add it to sandbox.write'
