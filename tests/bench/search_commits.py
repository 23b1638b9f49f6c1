"""Given a commit's title, is a file that it changed among the five default hits, and is one the first?

python -m bench.search_commits FOLDER [--half tuning] [--model NAME]

FOLDER holds Debian 12's source archives, from
`apt-get source --download-only poppler wget golang-github-go-git-go-git-fixtures`. The last of those has the git
histories of go-git and Spinnaker. Titles and labels are the projects' own. Tune on the `tuning` half only.
"""

import argparse
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from bench.common import print_table
from bench.search_code import COLUMNS, measure

ARCHIVES = {"poppler": "poppler_22.12.0.orig.tar.xz", "wget": "wget_1.21.3.orig.tar.gz"}
FIXTURES = "golang-github-go-git-go-git-fixtures_4.2.2.orig.tar.gz"
PACKS = {"go-git": "3559b3b47e695b33b0913237a4df3357e739831c", "spinnaker": "f2e0a8889a746f7600e07d2246a2e29a72f696be"}
QUESTIONS_PER_PROJECT = 240
SOURCE = re.compile(r"(?!.*test).*\.(?:c|cc|cpp|go|py)")
# Such a title says nothing about what the code does.
CHORE = re.compile(
    r"(?i)\b(?:merge|revert|typos?|warnings?|copyright|whitespace|clang|lint|unused|const|release)\b|\(C\)"
)


def run(folder, *command, **options):
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, **options).stdout.decode("latin-1")


def commits_of_git_log(text):
    """Yields the title and the files of each commit in the output of `git log --stat`."""
    for entry in re.split(r"(?m)^commit \w{40}.*\n", text)[1:]:
        title = entry.partition("\n\n")[2].partition("\n\n")[0]
        yield " ".join(title.split()), re.findall(r"(?m)^ (\S+) +\|", entry)


def commits_of_gnu_changelog(text):
    """Yields the same for each entry that has a title above its files."""
    for title, rest in re.findall(r"(?m)(?<=\n\n)\t([^*\s].*)\n((?:\t.*\n)+)", text):
        yield title, [file for files in re.findall(r"\* ([^:(\n]+)", rest) for file in re.findall(r"[\w./-]+", files)]


def unpack(archives, name, project):
    """Fills the folder `project`, and returns its commits, the newest first. No file there holds their titles."""
    project.mkdir()
    if name in ARCHIVES:
        run(project, "tar", "xf", archives / ARCHIVES[name], "--strip-components=1")
        log = (project / "ChangeLog").read_text(errors="replace")
        for path in [*project.rglob("ChangeLog*"), *project.rglob("NEWS")]:
            path.unlink()
        return commits_of_git_log(log) if log.startswith("commit ") else commits_of_gnu_changelog(log)
    run(project, "git", "init")
    pack = run(project, "tar", "xOf", archives / FIXTURES, "--wildcards", f"*/pack-{PACKS[name]}.pack")
    run(project, "git", "index-pack", "--stdin", input=pack.encode("latin-1"))
    objects = run(project, "git", "cat-file", "--batch-all-objects", "--batch-check")
    newest = run(project, "git", "rev-list", "-1", *re.findall(r"(\w+) commit", objects)).strip()
    run(project, "git", "checkout", newest)
    return commits_of_git_log(run(project, "git", "log", "--no-merges", "--no-renames", "--stat=300"))


def questions_from(commits, project):
    """Returns the newest commits that changed up to three source files, each in a half that its title's hash chooses."""
    questions = {}
    for title, changed in commits:
        files = sorted({file for file in changed if SOURCE.fullmatch(file)})
        present = [file for file in files if (project / file).exists()]
        if present and len(files) <= 3 and 4 <= len(title.split()) <= 20 and not CHORE.search(title):
            half = "tuning" if hashlib.sha256(title.encode()).digest()[0] % 2 else "test"
            questions.setdefault(title, {"query": title, "files": present, "half": half})
    return [*questions.values()][:QUESTIONS_PER_PROJECT]


def rows(archives, half, model):
    for name in (*ARCHIVES, *PACKS):
        with tempfile.TemporaryDirectory() as scratch:
            project = Path(scratch, name)
            questions = questions_from(unpack(archives, name, project), project)
            yield measure([each for each in questions if each["half"] == half], project, model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--half", choices=["tuning", "test"], default="test")
    parser.add_argument("--model")
    options = parser.parse_args()
    print_table(COLUMNS, rows(options.folder.resolve(), options.half, options.model))
