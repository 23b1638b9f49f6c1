"""Hints about HOME: what a job missed because it is closed, and what it wrote that only the project's jobs see."""

import glob
import os
import re
from collections.abc import Iterator

from ctxboxd.config.allowances import danger_of
from ctxboxd.git.repository import find_checkout
from ctxboxd.grants.allowance import Allowance
from ctxboxd.jobs.hints.ended_run import EndedRun
from ctxboxd.jobs.hints.files import is_hidden, paths_in, why_unwritable
from ctxboxd.jobs.hints.remedies import blocked
from ctxboxd.policy.home_view import SHARED_FOLDERS
from ctxboxd.runs.record import Note
from ctxboxd.sandbox.home.private import COVERED, newly_private
from ctxboxd.support.files import is_within, parents, read_text_or_empty, real_path, within_any

# These files mark the top of a project, and may name another one by its path.
_MANIFESTS = """package.json pyproject.toml setup.py requirements.txt requirements-dev.txt Pipfile Cargo.toml
    go.mod go.work Gemfile composer.json tsconfig.json pnpm-workspace.yaml pom.xml settings.gradle
    settings.gradle.kts CMakeLists.txt mix.exs pubspec.yaml Package.swift Makefile
    .git/objects/info/alternates""".split()
_PATH_IN_A_MANIFEST = re.compile(r"(?<![\w./])(?:\.\./|/(?=\w+/))[\w@.+/-]*\w")
_PATH_IN_A_SCRIPT = re.compile(r"""(?<![\w./~-])(~|\$HOME|\$\{HOME\}|\.\.|(?=/\w+/))"?(/[\w@.+/-]*)?(?![\w.])""")
# It captures what Python, Node or Ruby code joins to the home folder.
_BELOW_HOME = re.compile(r"""(?:\bhome(?:dir)?\(\)|Dir\.home)\s*[/,+]\s*['"]/?([^'"\n]+)""")
_LISTS_A_FOLDER = re.compile(
    r"""\b(?:find|ls|grep|rg|du|tree|fd)\b[^|;&\n]{0,200} "?(~|\$HOME|\$\{HOME\}|\.\.)/?"?(?![^\s|;&)])"""
    r"""|\bhome\(\)\.(?:r?glob|iterdir|walk)"""
)
_MISSING_MODULE = re.compile(
    r"""(?i)(?:module named|(?:find|resolve) (?:module|package|import)?) ?['"]([\w@][\w@./-]*)"""
)
# These write a temporary file beside the one that they change.
_EDITS_IN_PLACE = r"sed -i|perl -\w*i"
_MAX_PATHS = 40


def closed_path_in_an_error(run: EndedRun) -> Iterator[Note]:
    """Explains an error that names a closed path. Under bubblewrap, the job was told that it doesn't exist."""
    if run.setup.plan.home.closed:
        for path in paths_in(run, run.errors):
            yield from _why_closed(run, path)


def closed_dependency(run: EndedRun) -> Iterator[Note]:
    """Explains a failure to find another project that this one depends on by path, which few tools then name."""
    if not run.setup.plan.home.closed or not run.errors or not run.setup.cwd.startswith("/"):
        return
    errors = "\n".join(run.errors)
    folders = dict.fromkeys((run.setup.cwd, run.scope.workspace.root))
    for module in dict.fromkeys(_MISSING_MODULE.findall(errors)):
        for path in (path for folder in folders for path in _where_installed_from(module, folder, run.setup.env)):
            yield from _why_closed(run, real_path(path))
    for folder in folders:
        texts = (read_text_or_empty(f"{folder}/{name}") for name in _MANIFESTS)
        for name in [*dict.fromkeys(name for text in texts for name in _PATH_IN_A_MANIFEST.findall(text))][:_MAX_PATHS]:
            if re.search(rf"(?<![\w-]){re.escape(os.path.basename(name))}(?![\w-])", errors):
                yield from _why_closed(run, real_path(os.path.join(folder, name)))


def _where_installed_from(module: str, folder: str, env: dict[str, str]) -> Iterator[str]:
    """Yields the places to which a linked Node package or an editable Python package of this name may lead."""
    yield f"{folder}/node_modules/{'/'.join(module.split('/')[: 2 if module[0] == '@' else 1])}"
    top = module.partition(".")[0]
    packages = f"{glob.escape(env.get('VIRTUAL_ENV') or f'{folder}/.venv')}/lib/python*/site-packages"
    for file in (*glob.glob(f"{packages}/*.pth"), *glob.glob(f"{packages}/__editable__*finder.py")):
        for path in re.findall(r"(?m)(?:^|')(/[^'\n]+)", read_text_or_empty(file))[:_MAX_PATHS]:
            yield from (path,) if os.path.basename(path) == top else (f"{path}/{top}", f"{path}/{top}.py")


def closed_path_in_the_script(run: EndedRun) -> Iterator[Note]:
    """Says that a path in the script is closed. A script that looks for it may get no error, and find nothing."""
    if not run.setup.plan.home.closed or not run.setup.cwd.startswith("/"):
        return
    named = [*_PATH_IN_A_SCRIPT.findall(run.code), *(("~", f"/{rest}") for rest in _BELOW_HOME.findall(run.code))]
    bases = {"..": os.path.dirname(run.setup.cwd), "": ""}
    paths = [bases.get(start, run.home) + rest for start, rest in dict.fromkeys(named) if rest][:_MAX_PATHS]
    # Without its interpreter, an activated environment falls through to the next Python on PATH.
    if "activate" in run.code:
        paths += (f"{run.setup.cwd}/{name}/bin/python" for name in (".venv", "venv"))
    for path in map(real_path, paths):
        is_read = path not in run.denied_writes.paths and not _is_written(run, path)
        if is_read and (note := next(_why_closed(run, path), None)):
            yield note._replace(kind="note", is_aside=True)
            return
    listed = _LISTS_A_FOLDER.search(run.code)
    if listed and run.setup.plan.home.closes(folder := bases.get(listed[1] or "~", run.home)):
        text = f"most of {folder} is closed to scripts; the user can open a part with `ctxbox allow read PATH`"
        yield Note("note", text, is_aside=True, topic="hidden path")


def _why_closed(run: EndedRun, path: str) -> Iterator[Note]:
    return (note._replace(topic="hidden path") for note in _advice_on_closed(run, path))


def _advice_on_closed(run: EndedRun, path: str) -> Iterator[Note]:
    plan = run.setup.plan
    if not plan.home.closes(path) or is_hidden(run, path) or within_any(path, plan.private):
        return
    if run.scope.config.policy.decide_path("Read", path).rule:
        return
    # A folder on the way to what jobs see is there for them, and only looks emptier.
    if any(is_within(shown, path) for shown in (*plan.home.shown, run.home)) or _is_shared(run, path):
        return
    private = plan.private_home
    if private and path.startswith(f"{run.home}/.") and os.path.lexists(private.stored_at(path)):
        return  # The job has a file of its own there.
    folder = Allowance("write", os.path.dirname(path))
    if not _is_written(run, path):
        if os.access(path, os.R_OK):
            yield blocked(f"{path} is closed to scripts", Allowance("read", _place_to_read(run, path)))
    elif re.search(_EDITS_IN_PLACE, run.code) and not danger_of(folder, run.scope):
        yield blocked(f"{path} is outside the workspace", folder)
    else:
        yield from why_unwritable(run, path)


def _is_written(run: EndedRun, path: str) -> bool:
    """Whether the script plainly changes the path. To allow that allows reading it too, which saves a step."""
    name = re.escape(os.path.basename(path))
    return bool(
        re.search(rf"(?:>|\b(?:{_EDITS_IN_PLACE}|tee|rm|touch|mkdir)\b[^|;&\n]* )\s*\S*{name}(?![\w./-])", run.code)
    )


def _is_shared(run: EndedRun, path: str) -> bool:
    return path.removeprefix(f"{run.home}/") in SHARED_FOLDERS


def _place_to_read(run: EndedRun, path: str) -> str:
    """A build that needs one file of another project or installation goes on to need the rest."""
    own = run.scope.workspace.root
    folders = [each for each in (path, *parents(path)) if not is_within(own, each) and not is_within(run.home, each)]
    if (checkout := find_checkout(path if os.path.isdir(path) else os.path.dirname(path))) in folders:
        return checkout or path
    for folder in (each for each in folders if not _is_shared(run, each) and run.setup.plan.home.closes(each)):
        is_installation = is_within(path, f"{folder}/bin") and os.path.isdir(f"{folder}/lib")
        if is_installation or any(os.path.exists(f"{folder}/{name}") for name in _MANIFESTS):
            return folder
    return path


def private_write(run: EndedRun) -> Iterator[Note]:
    """Points out a new entry of the private HOME, and any write there to a file that the user has too."""
    if (private := run.setup.plan.private_home) is None:
        return
    new, shadowing = newly_private(private), run.denied_writes.shadowing
    for path in (path for path in new if path.endswith(COVERED)):
        text = f"the user's own {path.removesuffix(COVERED)} is now in view, and what jobs had there is in {path}"
        yield Note("note", text, is_aside=True)
    new = [path for path in new if not path.endswith(COVERED)]
    if shadowing and os.path.lexists(private.stored_at(shadowing)):
        text = f"only this project's jobs see what was written to {shadowing}; the user's own file is unchanged"
        yield Note("note", text, is_aside=True)
    elif new:
        others = f" and {len(new) - 1:,} more in HOME" if new[1:] else ""
        text = f"only this project's jobs see what is written to {new[0]}{others}; the user's HOME is unchanged"
        yield Note("note", text, is_aside=True)
