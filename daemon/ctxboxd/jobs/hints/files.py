"""Hints about files that a job couldn't read or write. Each names the narrowest command that would permit it."""

import os
import re
from collections.abc import Iterator

from ctxboxd.config.allowances import danger_of, is_obeyed
from ctxboxd.grants.allowance import Allowance
from ctxboxd.grants.presets import PRESETS
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.remedies import blocked
from ctxboxd.policy.decide import Decision, RuleApproval
from ctxboxd.policy.home_view import SHARED_FOLDERS
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.home.tool_folders import users_folders
from ctxboxd.sandbox.lasting_tmp import wants_files
from ctxboxd.support.files import expand_home, is_within, parents, real_path, within_any
from ctxboxd.support.installation import OWN_INSTALLATION
from ctxboxd.support.variables import expand_paths

# A path in quotes, before a colon, or after a space.
_PATH = re.compile(
    r"""['"‘`]([^'"’`\n]+)['"’`]|((?:(?:~|\.\.?)?/|\.?\w)[^\s:'",()]*)(?=: )|(?<= )((?:file://|\.\.)?/[^\s:'",()]+)"""
)
_MISSING_IN_TMP = re.compile(r"""(?im)^(?=.*(?:no such file|ENOENT)).*[ '"]/tmp/[^/\s]+['":]""")
_NOT_FOUND = re.compile(r"(?i)no such file|not found|ENOENT")
_CA_BUNDLE = re.compile(r"(?i)/(ca-?certs?|ca-?bundle|ca-certificates|cert|roots|ca)\.(pem|crt)$")
# Without its config, kubectl falls back to port 8080.
_LOGIN_ERROR = re.compile(r"(?i)credential|auth|log ?in|token|permission denied|server localhost:8080 was refused")
_TEMPORARY_NAME = re.compile(r"(?i)^sed\w{6}$|tmp|temp\b|\.(?:part|swp)$|^\..+\.\w{6}$")
_HATCH_PROJECT = re.compile(r".*/hatch/env/virtual/[^/]+/[^/]+")


# Paths that are hidden or read-only


def uncovered_file(run: EndedRun) -> Iterator[Note]:
    if run.uncovered_file:
        cause = f"the hidden file {run.uncovered_file} was replaced, which uncovered it"
        yield Note("stopped", f"{cause}, so what the job printed from then on is withheld; run it again")


def hidden_or_protected_path(run: EndedRun) -> Iterator[Note]:
    """Explains a denial that names a path which is hidden, or read-only on purpose."""
    for path in paths_in(run, run.denials):
        yield from _why_hidden(run, path)
        yield from _why_protected(run, path)


def denied_path(run: EndedRun) -> Iterator[Note]:
    """Explains a denial that names a path. A tool that succeeds without its own cache or settings has lost nothing."""
    for path in paths_in(run, run.denials):
        if run.succeeded and _is_tool_state(run, path) and not is_hidden(run, path):
            continue
        yield from _why_hidden(run, path)
        yield from _why_protected(run, path)
        # Where writes are intercepted, `denied_write` knows which ones were refused.
        if not run.setup.interception.covers_writes and not _is_closed_for_reading(run, path):
            yield from why_unwritable(run, path)


def _is_closed_for_reading(run: EndedRun, path: str) -> bool:
    """Where nothing was intercepted, a closed file was probably read, unless the script redirects to it."""
    is_written = re.search(rf">\s*\S*{re.escape(os.path.basename(path))}", run.code)
    return run.setup.plan.home.closes(path) and os.path.exists(path) and not is_written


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
            yield blocked(f"{name} has no credentials here", ("grant", name))
        if grant.failed_read and re.search(grant.failed_read, run.output):
            for path in expand_paths(grant.files, caller.env, caller.home):
                yield from _why_hidden(run, real_path(path))


def hidden_path_in_an_error(run: EndedRun) -> Iterator[Note]:
    """Explains any error that names a hidden path. Some tools call a file that they can't read missing, or damaged."""
    for path in paths_in(run, run.errors):
        yield from _why_hidden(run, path)


def folder_looks_empty(run: EndedRun) -> Iterator[Note]:
    """Says that a folder which the script names is hidden. The script gets no error, and sees an empty folder."""
    for hidden in (item for item in run.setup.plan.hidden if item.looks_empty):
        name = re.escape(os.path.basename(hidden.path))
        if re.search(rf"(?<![\w-])(?<!import )(?<!from ){name}(?![\w.-])", run.code):
            for note in _why_hidden(run, hidden.path):
                yield Note("note", note.text, is_aside=True, topic="hidden path")
            return


def missing_in_tmp(run: EndedRun) -> Iterator[Note]:
    if run.setup.backend.has_namespaces and _MISSING_IN_TMP.search(run.output):
        whose = "this checkout's runs have a /tmp of their own, which loses its oldest files past limits.tmpBytes"
        yield Note(
            "sandbox",
            whose if run.setup.plan.tmp else "this run had a new /tmp, to see a large or special file of the host's",
        )


def limit_of_tmp(run: EndedRun) -> Iterator[Note]:
    """Explains what a job couldn't do in /tmp, where no mount gives it one of its own."""
    plan = run.setup.plan
    if run.setup.backend.has_namespaces or within_any("/tmp", plan.writable):
        return
    for path in paths_in(run, run.errors):
        if os.path.dirname(path) != "/tmp" or os.path.lexists(path):
            continue
        if plan.has_files_in_tmp and os.path.isfile(plan.tmp + path.removeprefix("/tmp")):
            if any(path in line and _NOT_FOUND.search(line) for line in run.errors):
                yield Note("sandbox", f"{path} can be read and written, but not started; copy it to $TMPDIR for that")
        elif any(path in line for line in run.denials):
            yield Note("sandbox", f"{path} can't be written; {_instead_of_tmp(run)}")
    if plan.has_files_in_tmp and any("annot mkdir" in line for line in run.denials):
        yield Note("sandbox", _instead_of_tmp(run))


def _instead_of_tmp(run: EndedRun) -> str:
    setup = run.setup
    text = f"use $TMPDIR, which lasts for this {'conversation' if setup.request.is_shell else 'run'}"
    if setup.plan.has_files_in_tmp:
        return f"this sandbox's /tmp can hold only plain files. For anything else, {text}"
    if setup.backend.has_namespaces or not setup.interception.covers_writes:
        return text
    if setup.request.session:
        return "use $TMPDIR. A session has files in /tmp only if its first call spells out /tmp"
    if setup.request.is_shell and wants_files(run.code):
        return f"{text}. /tmp is closed while processes go on that were started without it"
    return f"{text}. A script that spells out /tmp can also keep plain files there"


def paths_in(run: EndedRun, lines: list[str]) -> Iterator[str]:
    """Yields the real path of each word in the lines that may name a file."""
    cwd = run.setup.cwd if run.setup.cwd.startswith("/") else run.scope.tool_cache
    for line in lines:
        for found in _PATH.finditer(re.sub(r"line \d+: ", "", line[:500])):
            name = (found[1] or found[2] or found[3]).removeprefix("file://")
            yield real_path(os.path.join(cwd, expand_home(name, run.scope.caller.home)))


def is_hidden(run: EndedRun, path: str) -> bool:
    return any(is_within(path, hidden.path) for hidden in run.setup.plan.hidden)


def _why_hidden(run: EndedRun, path: str) -> Iterator[Note]:
    scope = run.scope
    hidden = next((item for item in run.setup.plan.hidden if is_within(path, item.path)), None)
    if hidden is None:
        return
    if (decision := scope.config.policy.decide_path("Read", path)).rule:
        text = f"{path} is hidden by {decision.rule}"
        if hidden.looks_empty:
            text += " (a denied folder looks empty)"
        yield Note("sandbox", text, topic="hidden path", approval=_approval_for(decision))
    else:
        env, home = scope.caller.env, scope.caller.home
        files = {name: expand_paths((*each.files, *each.settings), env, home) for name, each in PRESETS.items()}
        grant = next((name for name in files if within_any(hidden.path, map(real_path, files[name]))), None)
        cause = f"{hidden.path} is a credential"
        if grant:
            yield blocked(cause, ("grant", grant))
        elif os.path.isfile(path) and not is_obeyed(path, scope):
            yield blocked(cause, Allowance("read", path), "Scripts could then use or print it.")
        else:
            yield Note("sandbox", f"{cause}, which is closed to scripts")


def _approval_for(decision: Decision) -> RuleApproval | None:
    return decision.approval if decision.effect == "ask" and os.path.exists(decision.subject) else None


def _why_protected(run: EndedRun, path: str) -> Iterator[Note]:
    """Yields one note if the path is a protected file, or is under an Edit rule."""
    plan = run.setup.plan
    if within_any(path, [*dict(plan.read_only), *plan.uneditable]) or path in plan.pinned():
        decision = run.scope.config.policy.decide_path("Edit", path)
        why = f"under {decision.rule}" if decision.rule else "because programs outside the sandbox obey it"
        if not decision.rule and within_any(path, OWN_INSTALLATION):
            why = "because ctxbox itself is installed there; the user can install ctxbox outside the project"
        yield Note("sandbox", f"{path} is read-only {why}", approval=_approval_for(decision))


# Writes outside the workspace


def denied_write(run: EndedRun) -> Iterator[Note]:
    """Explains a write that the supervisor saw fail, and that the job complained of."""
    complaints = "\n".join(run.denials)
    output = complaints if run.succeeded else run.output
    has_failed = not run.succeeded if run.setup.request.is_shell else bool(run.report and run.report.exit_code)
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
        yield from why_unwritable(run, path)


def denied_last_write(run: EndedRun) -> Iterator[Note]:
    """Explains a denied write in HOME that was the last thing a job did. Some tools give up without saying why."""
    denied = run.denied_writes
    if not denied.was_last_action or not is_within(path := denied.paths[-1], run.home):
        return
    # Many tools try to save a history file as they exit, which is not why they failed.
    is_history = os.path.dirname(path) == run.home and run.setup.plan.private_home and _is_tool_state(run, path)
    # A tool that ctxbox knows works without writing the user's folder, though it may try.
    is_known_tool = within_any(path, users_folders(run.scope.caller.env, run.home).values())
    if not is_history and not is_known_tool:
        yield from why_unwritable(run, path)


def _is_tool_state(run: EndedRun, path: str) -> bool:
    return path.startswith(f"{run.home}/.")


def _is_only_in_warnings(path: str, output: str) -> bool:
    return all("warn" in line.lower() for line in output.split("\n") if path in line)


def _nearest_existing(path: str) -> str:
    return next(filter(os.path.exists, (path, *parents(path))))


def why_unwritable(run: EndedRun, path: str) -> Iterator[Note]:
    """Yields one note, unless the job may write the path, or the user can't write it either."""
    plan = run.setup.plan
    if not within_any(path, [*plan.writable, *plan.closed()]) and os.access(_nearest_existing(path), os.W_OK):
        yield _advice_on_writing(run, path)


def _advice_on_writing(run: EndedRun, path: str) -> Note:
    scope = run.scope
    if is_within(path, scope.workspace.root) and not scope.workspace.writable:
        return Note("sandbox", "the workspace is your home folder, which is read-only; start in a project folder")
    if os.path.dirname(path) == "/tmp" and not os.path.isdir(path):
        return Note("sandbox", f"{path} can't be written; {_instead_of_tmp(run)}")
    if rule := scope.config.policy.decide_path("Edit", path).rule:
        return Note("sandbox", f"{path} is read-only under {rule}")
    for place in _places_to_open(run, path):
        # A missing folder is told from a missing file by its slash.
        is_missing_folder = not os.path.exists(place) and (place != path or _was_to_be_a_folder(run, path))
        if not danger_of(allowance := Allowance("write", f"{place}/" if is_missing_folder else place), scope):
            return blocked(f"{path} is outside the workspace", allowance)
    why = "is obeyed by programs outside the sandbox" if is_obeyed(path, scope) else "is outside the workspace"
    return Note("sandbox", f"{path} {why}; the user can change it in their terminal")


def _was_to_be_a_folder(run: EndedRun, path: str) -> bool:
    if run.setup.interception.covers_writes:
        return path in run.denied_writes.folders
    return bool(re.search(r"(?i)create directory|mkdir|makedirs", run.output))


def _places_to_open(run: EndedRun, path: str) -> list[str]:
    """Returns what would let the job write the path, best first."""
    if _is_tool_state(run, path):
        return [*_folders_of_tool(run, path), path]
    folder = os.path.dirname(path)
    has_neighbours = any(other != path and os.path.dirname(other) == folder for other in run.denied_writes.paths)
    if os.path.isfile(path) and not has_neighbours and not re.search(r"\b(?:rm|mv|unlink|rename|remove)\b", run.code):
        return [path]
    # What makes one file often makes another beside it, or writes a temporary one first.
    present = _nearest_existing(folder)
    first_missing = next(step for step in (path, *parents(path)) if os.path.dirname(step) == present)
    if _TEMPORARY_NAME.search(name := os.path.basename(path)) and name not in run.code:
        return [present]  # The next run would choose another name.
    is_general = os.path.dirname(present) in (run.home, "/") and not os.path.exists(f"{present}/.git")
    return [first_missing] if is_general else [present, first_missing]


def _folders_of_tool(run: EndedRun, path: str) -> list[str]:
    """Returns the folders in HOME that a tool may need, widest first. It goes on to write others than `path`."""
    candidates = [step for step in reversed(list(parents(path))) if _is_tool_state(run, step)]
    # Hatch makes a project's environments side by side, and notes each in the folder above them.
    if hatch := _HATCH_PROJECT.match(path):
        return [hatch[0]]
    for marker in ("pyvenv.cfg", ".git"):
        if top := next((step for step in candidates if os.path.exists(f"{step}/{marker}")), None):
            candidates = candidates[candidates.index(top) :]
    return [step for step in candidates if step.removeprefix(f"{run.home}/") not in SHARED_FOLDERS]
