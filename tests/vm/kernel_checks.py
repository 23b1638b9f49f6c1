"""Basic builds on Debian's own kernel and bubblewrap. tests/vm/run runs these in its virtual machine."""


def test_a_c_project_builds_and_is_committed(each_backend):
    box = each_backend
    box.write("a.c", '#include <stdio.h>\nint main() { puts("built"); }\n')
    box.git_repository()
    script = "make -s a && ./a && git add a && git commit -qm built && git log -1 --format=%s"
    assert box.ok("shell", script).split()[:2] == ["built", "built"]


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
