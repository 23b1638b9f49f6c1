"""Each real tool: set up outside, used offline inside, given a dependency inside, and used outside again."""

import os
import re
import shlex
from pathlib import Path

import pytest

from registry import registry
from toolchains.projects import PROJECTS

SANDBOXES = ("bubblewrap", "landlock")
FOLDERS = ("python/bin", "node_modules/.bin", "conda/bin")
# The tools whose program has another name.
PROGRAMS = {"maven": "mvn", "bundler": "bundle", "pnpm-10": "pnpm", "pnpm-12": "pnpm"}


class User:
    """Runs commands in the sandbox, and does just what a hint says when one fails."""

    def __init__(self, box):
        self.box, self.opened = box, []

    def run(self, command):
        """Returns the output, and the advice that it took to get there."""
        followed = []
        while True:
            done = self.box.run("shell", f"set -e\n{command}", "--timeout", "150000")
            reply = done.stdout + done.stderr
            print(f"$ {command}\n{reply}")
            hints = re.findall(r"(?m)^sandbox: .*", reply)
            if done.returncode == 0:
                assert not hints, reply
                return reply, followed
            advice = self.follow(hints[0]) if hints else None
            assert advice and advice not in followed, reply
            followed.append(advice)

    def follow(self, hint):
        box = self.box
        if command := re.search(r"`ctxbox (grant .*)`", hint):
            assert box.at_a_terminal("y", *shlex.split(command[1]))[0]
            return command[1]
        if command := re.search(r"`ctxbox (allow (?:write|host) [^`]*)`", hint):
            _, kind, value = arguments = shlex.split(command[1])
            assert box.at_a_terminal("y", *arguments)[0]
            self.opened += [value.rstrip("/")] if kind == "write" else []
            return f"write {value}" if kind == "write" else "host"
        return None


def contents_of_home(box):
    found = {}
    for folder, folders, files in os.walk(box.home):
        folders[:] = [name for name in folders if Path(folder, name) not in (box.data, box.project)]
        statuses = {path: os.lstat(path) for path in (f"{folder}/{name}" for name in files)}
        found |= {path: (status.st_ino, status.st_size, status.st_mtime_ns) for path, status in statuses.items()}
        found[folder] = None
    return found


def kinds(advice):
    return {step.split()[0] for step in advice}


@pytest.fixture
def box(make_box, sandbox, name):
    box = make_box(sandbox, "ordinary", all_in_home=True)
    first = [f"{os.environ['TOOLCHAINS']}/{folder}" for folder in (PROJECTS[name].programs, *FOLDERS) if folder]
    box.env["PATH"] = ":".join([*first, box.env["PATH"]])
    del box.env["RUSTUP_HOME"]
    if sandbox == "landlock":  # This is Ubuntu 24.04's.
        box.env["CTXBOX_SIMULATE"] = "landlock=4"
        box.hide_programs("bwrap")
    # Java takes its home from the account, and Debian's Ruby installs for the whole machine.
    box.env |= {"GRADLE_USER_HOME": f"{box.home}/.gradle", "GEM_HOME": f"{box.home}/.gem"}
    box.env["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    box.which(PROGRAMS.get(name, name))
    return box


@pytest.mark.parametrize("sandbox", SANDBOXES)
@pytest.mark.parametrize("name", PROJECTS)
def test_a_real_tool(box, name, sandbox):
    project, user = PROJECTS[name], User(box)
    box.git_repository()
    with registry() as (index, files):

        def filled(text):
            return text.replace("@URL@", index.url)

        for path, text in project.files.items():
            box.write(path.replace("~", str(box.home)), filled(text))
        assert "first-value" in box.sh(f"exec 2>&1; {filled(project.set_up)}\n{project.test}")
        before, asked = contents_of_home(box), len(index.requests + files.requests)
        may_need = {"write"} if sandbox in project.writes_home else set()

        output, advice = user.run(project.test)
        assert "first-value" in output
        assert len(index.requests + files.requests) == asked or advice
        assert kinds(advice) == set(project.under_landlock if sandbox == "landlock" else ())

        if project.grant:
            first = f"grant {project.grant}"
            expected = [[first], [first, f"{first} --host localhost:{files.port}"]]
            expected = [steps[1:] for steps in expected] if first in advice else expected
        else:
            expected = [["host"]]
        downloaded = len(files.requests)
        advice = user.run(filled(project.add))[1]
        assert project.downloads_again or not [
            each.path for each in files.requests[downloaded:] if "first" in each.path
        ]
        assert [step for step in advice if not kinds([step]) & may_need] in expected
        output, advice = user.run(project.test_added)
        assert "second-value" in output and not advice

        after = contents_of_home(box)
        changed = {path for path, _ in before.items() ^ after.items()}
        assert not {
            path
            for path in changed
            if not any(Path(path).is_relative_to(folder) or Path(folder).is_relative_to(path) for folder in user.opened)
        }
        assert "second-value" in box.sh(f"exec 2>&1; {project.sync}\n{project.test_added}")
