import sys
import tempfile
from pathlib import Path


def test_the_projects_virtual_environment_comes_first(box):
    assert box.run("python", "import only_here").returncode == 1
    box.sh(f"{sys.executable} -m venv --without-pip .venv")
    (packages,) = box.project.glob(".venv/lib/*/site-packages")
    box.write(packages / "only_here.py", "WORD = 'venv'")
    assert box.ok("python", "import only_here; print(only_here.WORD)") == "venv"
    box.write(".venv/bin/pytest", "#!/bin/sh\necho the projects own", 0o755)
    assert (
        box.ok("shell", "pytest; python -c 'import only_here'; echo $VIRTUAL_ENV")
        == f"the projects own\n{box.project}/.venv"
    )


def test_the_callers_own_wrapper_runs_every_time(each_backend):
    node = each_backend.which("node")
    each_backend.hide_programs("bun")
    each_backend.stub("node", f'echo wrapped; exec {node} "$@"', folder=".nodenv/shims")
    for _ in range(2):
        assert each_backend.ok("js", "console.log(1)").split() == ["wrapped", "1"]


def test_a_version_managers_shim_is_resolved_and_follows_its_pin(box):
    for version in ("one", "two"):
        box.sh(f"{sys.executable} -m venv --without-pip ~/.pyenv/versions/{version}")
    shim = """[ -d ~/.pyenv/versions/$(cat .python-version) ] || { echo version not installed >&2; exit 1; }
touch shim-ran 2>/dev/null; export CHOSEN=$(cat .python-version); exec ~/.pyenv/versions/$CHOSEN/bin/python "$@" """
    box.stub("python", shim, folder=".pyenv/shims")
    for version in ("one", "two"):
        box.write(".python-version", version)
        reply = box.ok("python", "import os, sys; print(os.path.basename(sys.prefix), os.environ['CHOSEN'])")
        assert reply == f"{version} {version}"
    assert not (box.project / "shim-ran").exists()
    box.write(".python-version", "three")
    assert ".python-version asks for" in box.refused("python", "pass")


def test_a_python_2_is_passed_over(box):
    box.stub("python", """echo '["/old", "2.7.18", {}]'""")
    assert box.ok("python", "print(6 * 7)") == "42"


def test_a_runtime_that_comes_and_goes_is_noticed(each_backend):
    each_backend.hide_programs("Rscript")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        each_backend.env["PATH"] += f":{folder}"
        assert "Install R" in each_backend.refused("r", "1")
        program = each_backend.write(Path(folder) / "Rscript", "#!/bin/sh\necho installed\n", 0o755)
        assert each_backend.ok("r", "1") == "installed"
        program.unlink()
        assert "Install R" in each_backend.refused("r", "1")


def test_configured_and_disabled_languages(box):
    box.write(box.home / "mine", "#!/bin/sh\necho mine\n", 0o755)
    box.configure({"ruby.interpreter": "~/mine", "php.interpreter": "/nowhere/php", "perl.enabled": False})
    assert box.ok("ruby", "1") == "mine"
    assert "php.interpreter" in box.refused("php", "1;")
    assert "perl.enabled" in box.refused("perl", "1;")


def test_each_client_brings_its_own_environment(box):
    box.configure({"sandbox.env": ["FLAVOUR"]})
    clients = [{"FLAVOUR": "mint"}, {"FLAVOUR": "plum"}, {}]
    assert [box.ok("sh", 'echo "${FLAVOUR-unset}"', env=env) for env in clients] == ["mint", "plum", "unset"]
