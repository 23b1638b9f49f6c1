"""Run by tests/vm/run: the toolchains' basics on Debian's own kernel and bubblewrap."""


def test_a_c_project_builds_and_is_committed(each_backend):
    box = each_backend
    box.write("a.c", '#include <stdio.h>\nint main() { puts("built"); }\n')
    box.git_repository()
    assert (
        box.ok(
            "shell", "make -s a && ./a && git add a && git commit -qm built && git log -1 --format=%s"
        ).split()[:2]
        == ["built"] * 2
    )


def test_npm_installs_a_local_package(each_backend):
    box = each_backend
    box.write("package.json", '{"name": "app"}')
    box.write("lib/package.json", '{"name": "lib", "version": "1.0.0"}')
    box.write("lib/index.js", "console.log(42)")
    script = "npm pack -s ./lib >/dev/null && npm install -s lib-1.0.0.tgz && node -e 'require(\"lib\")'"
    assert box.ok("shell", script, "--timeout", "190000").startswith("42")


def test_a_virtual_environment_is_made_and_used(each_backend):
    each_backend.ok("shell", "/usr/bin/python3 -m venv --without-pip .venv")
    assert each_backend.ok("python", "import sys; print(sys.prefix)") == str(each_backend.project / ".venv")
