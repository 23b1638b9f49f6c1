"""ctxbox ignores exactly the files that real git ignores."""

import os
import random
import re
import subprocess
import time
from pathlib import Path

import pytest

from ctxboxd.git.ignore import IgnoredPaths
from ctxboxd.git.patterns import IgnorePatterns
from ctxboxd.git.repository import claimed_layout

TREES = 3000 if os.environ.get("CTXBOX_FUZZ") == "long" else 25
# No two of these differ only in case, so they can share a folder on any disk.
NAMES = ["a", "b", "ab", "Ba", "C", "a.x", "b.X", ".d", "a b", "a ", "#a", "!a", "[a]", "a*", "a\\", "-", "]", "ß", "1"]
WILDCARDS = r"""* * * ** *** ? ?? [ab] [!a] [^a] [a-c] [A-C] [c-a] []] [!]] [a-] [--a] [a\]] [a/] [[:alpha:]] [[:upper:]]
    [![:lower:]] [[:digit:][:punct:]] [[:space:]] [[:nope:]] [[:a] [ß] [B] [ \ \a \B \* \[ \# \! A c .x""".split()
# git once took the stars of `a**/b` for a whole `**`, against its own manual, so its versions may differ here.
STARS_AFTER_PLAIN_TEXT = re.compile(r"[^*?\[\\]*[^*?\[\\/]\*\*+(?:\\?/|\s*$)")


class Machine:
    """A home folder and a repository, with real git to compare against."""

    def __init__(self, folder):
        self.home = folder.resolve() / "home"
        self.top = self.home / "code/app"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "GIT_CONFIG_SYSTEM": f"{self.home}/system"}
        self.init(self.top)

    def init(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.git("init", "-q", "--template=", "-b", "main", cwd=folder)

    def write(self, path, text=""):
        path = self.top / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    def git(self, *arguments, cwd=None, paths=()):
        command = ["git", "-c", "user.name=T", "-c", "user.email=t@example.org", *arguments]
        given = "".join(f"{path}\0" for path in paths).encode()
        done = subprocess.run(command, cwd=cwd or self.top, env=self.env, input=given, capture_output=True)
        assert done.returncode in (0, 1), done.stderr
        return [name for name in done.stdout.decode().split("\0") if name]

    def listed_by_git(self, top):
        listed = set()
        for name in self.git("ls-files", "-zco", "--exclude-standard", cwd=top):
            path = top / name
            listed |= self.listed_by_git(path) if path.is_dir() else {path}
        return listed

    def engine(self, root=None):
        return IgnoredPaths(str(root or self.top), claimed_layout(str(self.top)), str(self.home), self.env)

    def listed_by_us(self, root=None):
        ignored, listed, folders = self.engine(root), set(), [root or self.top]
        for folder in folders:
            for entry in os.scandir(folder):
                if entry.name == ".git" or ignored.ignores(entry.path, entry.is_dir()):
                    continue
                if entry.is_dir():
                    folders.append(entry.path)
                else:
                    listed.add(Path(entry.path))
        return listed

    def agreed(self):
        """Returns the names of the files that aren't ignored, once git has confirmed them."""
        listed = self.listed_by_us()
        assert listed == self.listed_by_git(self.top)
        return {str(path.relative_to(self.top)) for path in listed}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def random_pattern(chance):
    def segment():
        if chance.random() < 0.2:
            return "**"
        return "".join(chance.choice(chance.choice([NAMES, WILDCARDS])) for _ in range(chance.choice([1, 1, 2, 3])))

    body = chance.choice(["/"] * 9 + ["\\/"]).join(segment() for _ in range(chance.choice([1, 1, 1, 2, 2, 3, 4])))
    line = chance.choice(["", "", "", "/", "!", "!", "!/"]) + body + chance.choice([""] * 6 + ["/", "/", "  ", "\\ "])
    return random_pattern(chance) if STARS_AFTER_PLAIN_TEXT.match(line) and "/" in line else line


def random_ignore_file(chance):
    ending = chance.choice(["\n", "\n", "\r\n"])
    lines = [random_pattern(chance) for _ in range(chance.randint(1, 6))]
    return chance.choice(["", "", "\ufeff"]) + ending.join(lines) + chance.choice(["", ending])


def random_tree(machine, chance):
    """Returns its folders and its files."""
    folders, files = [machine.top], []
    for _ in range(90):
        path = chance.choice(folders) / chance.choice(NAMES)
        if path.exists():
            continue
        if chance.random() < 0.25 or len(folders) == 1:
            path.mkdir()
            folders.append(path)
        else:
            files.append(machine.write(path))
    for folder in {machine.top, *chance.sample(folders, len(folders) // 3)}:
        if chance.random() < 0.1:
            (folder / ".gitignore").symlink_to(machine.write(machine.home / "linked", "*"))
        else:
            machine.write(folder / ".gitignore", random_ignore_file(chance))
    machine.write(".git/info/exclude", random_ignore_file(chance))
    machine.write(machine.home / ".config/git/ignore", random_ignore_file(chance))
    machine.git("config", "core.ignoreCase", chance.choice(["true", "false"]))
    return folders, files


@pytest.mark.parametrize("seed", range(TREES))
def test_random_trees_and_patterns(machine, seed):
    chance = random.Random(seed)
    folders, files = random_tree(machine, chance)

    paths = [*folders[1:], *files]
    by_patterns = machine.git("check-ignore", "--no-index", "-z", "--stdin", paths=paths)
    ignored = machine.engine()
    assert [str(path) for path in paths if ignored.ignored_part(str(path), path.is_dir())] == by_patterns

    forced = [path.relative_to(machine.top) for path in chance.sample(files, 4)]
    machine.git("update-index", "--add", "-z", "--stdin", paths=forced)
    nested = chance.choice(folders[1:])
    machine.init(nested)
    machine.write(nested / ".git/info/exclude", random_ignore_file(chance))
    if chance.random() < 0.5 and not any((machine.top / path).is_relative_to(nested) for path in forced):
        machine.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},{nested.relative_to(machine.top)}")
    machine.agreed()


EXCLUDES = "[core]\nexcludesFile = ~/excludes\n"
OTHER = "[core]\nexcludesFile = ~/other\n"


def including(condition):
    return {".gitconfig": f'[includeIf "{condition}"]\npath = more', "more": EXCLUDES}


@pytest.mark.parametrize(
    ("files", "env", "is_ignored"),
    [
        ({".config/git/ignore": "private"}, {}, True),
        ({".config/git/ignore": "private"}, {"XDG_CONFIG_HOME": "~/xdg"}, False),
        ({".config/git/ignore": "private", ".gitconfig": "[core]\nexcludesFile ="}, {}, False),
        ({"xdg/git/ignore": "private"}, {"XDG_CONFIG_HOME": "~/xdg"}, True),
        ({"xdg/git/config": EXCLUDES}, {"XDG_CONFIG_HOME": "~/xdg"}, True),
        ({"system": EXCLUDES}, {}, True),
        ({"system": EXCLUDES}, {"GIT_CONFIG_NOSYSTEM": "1"}, False),
        ({"system": EXCLUDES, ".gitconfig": OTHER}, {}, False),
        ({".config/git/config": OTHER, ".gitconfig": EXCLUDES}, {}, True),
        ({".gitconfig": OTHER, "code/app/.git/config": EXCLUDES}, {}, True),
        ({".gitconfig": OTHER, "chosen": EXCLUDES}, {"GIT_CONFIG_GLOBAL": "~/chosen"}, True),
        ({".gitconfig": EXCLUDES}, {"GIT_CONFIG_GLOBAL": "/dev/null"}, False),
        (
            {},
            {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.excludesFile", "GIT_CONFIG_VALUE_0": "~/excludes"},
            True,
        ),
        ({".gitconfig": "[core]\nexcludesFile = ../../excludes"}, {}, True),
        ({".gitconfig": '\ufeff[CORE] ExcludesFile = "~/exc"\\\r\nludes ; why\r\n'}, {}, True),
        ({".gitconfig": '[core]\n# why \\\nexcludesFile = "~/a \\"#"', 'a "#': "private"}, {}, True),
        ({".gitconfig": "[core]\nignoreCase", ".config/git/ignore": "PRIVATE"}, {}, True),
        ({".gitconfig": "[include]\npath = a/b", "a/b": "[include]\npath = c", "a/c": EXCLUDES}, {}, True),
        ({".gitconfig": f"[include]\npath = ~/more\n{OTHER}", "more": EXCLUDES}, {}, False),
        (including("gitdir:~/code/"), {}, True),
        (including("gitdir:./code/"), {}, True),
        (including("gitdir:app/.git"), {}, True),
        (including("gitdir:~/work/"), {}, False),
        (including("gitdir/i:~/CODE/"), {}, True),
        (including("onbranch:ma*"), {}, True),
        (including("onbranch:other"), {}, False),
        (
            including("hasconfig:remote.*.url:/srv/**") | {"code/app/.git/config": '[remote "o"]\nurl = /srv/a/b'},
            {},
            True,
        ),
        (including("hasconfig:remote.*.url:/srv/**"), {}, False),
    ],
)
def test_the_global_excludes_file_is_found_where_git_finds_it(machine, files, env, is_ignored):
    for name, text in {"excludes": "private", "code/app/private": "", **files}.items():
        machine.write(machine.home / name, text)
    machine.env |= {name: value.replace("~", str(machine.home)) for name, value in env.items()}
    assert machine.agreed() == (set() if is_ignored else {"private"})


def test_a_linked_worktree_shares_info_exclude_and_has_its_own_index_and_config(machine):
    machine.git("commit", "-q", "--allow-empty", "-m", "start")
    machine.git("worktree", "add", "-q", "../tree")
    machine.git("config", "extensions.worktreeConfig", "true")
    machine.write(".git/info/exclude", "*.log")
    machine.top = machine.top.with_name("tree")
    machine.git("config", "--worktree", "core.excludesFile", str(machine.write(machine.home / "own", "notes")))
    for name in ("a.log", "forced.log", "notes", "app.py"):
        machine.write(name)
    machine.git("add", "-f", "forced.log")
    assert machine.agreed() == {"forced.log", "app.py"}


def test_a_submodule_has_its_own_rules_even_in_an_ignored_folder(machine):
    library = machine.home / "library"
    machine.init(library)
    machine.write(library / ".gitignore", "*.tmp")
    machine.git("add", ".", cwd=library)
    machine.git("commit", "-qm", "start", cwd=library)
    machine.write(".git/info/exclude", "vendor/\n*.log")
    machine.git("-c", "protocol.file.allow=always", "submodule", "add", "-f", str(library), "vendor/lib")
    for name in ("vendor/other", "vendor/lib/a.log", "vendor/lib/a.tmp"):
        machine.write(name)
    assert machine.agreed() == {".gitmodules", "vendor/lib/.gitignore", "vendor/lib/a.log"}


def test_force_added_files_in_a_split_index(machine):
    machine.write(".git/info/exclude", "*")
    machine.git("config", "splitIndex.maxPercentChange", "100")
    names = [machine.write(f"{number:03}").name for number in range(400)]
    machine.git("add", "-f", *names[:390])
    machine.git("update-index", "--split-index")
    assert len(machine.agreed()) == 390
    machine.git("rm", "-q", "--cached", names[3], *names[100:300])
    machine.write(names[5], "changed")
    machine.git("add", "-f", names[5], names[399])
    assert len(machine.agreed()) == 190


def test_a_chosen_folder_that_git_ignores_has_only_its_own_patterns(machine):
    machine.write(".gitignore", "out/\n*.html")
    machine.write("out/docs/.gitignore", ".*")
    page = machine.write("out/docs/a.html")
    assert machine.listed_by_us(page.parent) == {page}


def test_outside_a_repository_what_can_be_rebuilt_is_ignored(tmp_path):
    root = tmp_path / ".cache/app"
    root.mkdir(parents=True)
    (root / ".gitignore").write_text("!.tox")
    ignored = IgnoredPaths(str(root), None, str(tmp_path), {})
    assert ignored.ignored_part(f"{root}/web/node_modules/a/b.js") == f"{root}/web/node_modules"
    assert not ignored.ignored_part(f"{root}/a.py") and not ignored.ignored_part(f"{root}/.tox/a")


def test_dev_null_as_a_config_or_an_excludes_file_is_no_failure(machine, caplog):
    machine.env["GIT_CONFIG_GLOBAL"] = "/dev/null"
    machine.git("config", "core.excludesFile", "/dev/null")
    assert not machine.engine().ignored_part(f"{machine.top}/a") and not caplog.records


def test_only_a_change_that_matters_is_reported(machine):
    machine.write(".gitignore", "*.log")
    log = machine.write("src/a.log")
    machine.write("src/a.py")
    changes = [
        (lambda: machine.git("add", "."), False),
        (lambda: machine.git("add", "-f", "src/a.log"), True),
        (lambda: machine.write(".gitignore", "*.log\n*.tmp"), True),
        (lambda: machine.write(".git/info/exclude", "a"), True),
        (lambda: machine.write(machine.home / ".config/git/ignore", "a"), True),
        (lambda: machine.write(machine.home / ".gitconfig", EXCLUDES), True),
    ]
    for change, matters in changes:
        ignored = machine.engine(log.parent)
        ignored.ignores(str(log))
        assert not ignored.has_changed()
        change()
        assert ignored.has_changed() == matters


def test_hostile_patterns_and_configs_take_little_time(machine):
    started = time.process_time()
    patterns = IgnorePatterns(["*a" * 100 + "b", "**/a*/" * 50 + "b", "[[:" * 2000, "**/" * 2000 + "b"])
    assert not patterns.covers("/".join(["a" * 200] * 20)) and not patterns.covers("a/" * 200 + "a")
    machine.write(".git/config", "[include]\n" + "path = config\n" * 50)
    assert not machine.engine().ignored_part(f"{machine.top}/a")
    assert time.process_time() - started < 5
