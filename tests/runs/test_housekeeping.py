"""All that ctxbox keeps is shown, bounded, and can be freed."""

import os
import shutil
import time

import pytest

from harness import wait_until

MEGABYTE = bytes(1 << 20)


def project_with_a_cache(box, name):
    (folder := box.root / name).mkdir()
    box.ok("shell", "echo kept", cwd=folder)
    [data] = box.data.glob(f"projects/{name}-*")
    box.write(data / "cache/blob", MEGABYTE)
    return data


def age(data, days):
    for path in (data, *data.iterdir()):
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_doctor_shows_the_sizes_and_purge_frees_them(box):
    own, other, deleted = (project_with_a_cache(box, name) for name in ("own", "other", "deleted"))
    for name in ("vectors-0123.db", "copies/a/1", "plugin-data/mine"):
        box.write(own / name, MEGABYTE)
    shutil.rmtree(box.root / "deleted")
    text = box.call("doctor", {"runtimes": False}, cwd=box.root / "own")["text"]
    assert all(part in text for part in ("tool caches 1.", "vectors 1.", "1 other project", "1 missing project")), text
    box.cli("purge", "--caches", cwd=box.root / "own")
    # Its disk may only be unmounted.
    assert (deleted / "runs/1").exists() and f"purge --project {box.root}/deleted" in text
    box.cli("purge", "--project", box.root / "deleted", cwd=box.root / "own")
    assert not deleted.exists() and not any((own / name).exists() for name in ("cache", "copies", "vectors-0123.db"))
    assert (other / "cache/blob").exists() and (own / "plugin-data/mine").exists()
    assert "kept" in box.cli("read", "run:1", cwd=box.root / "own").stdout


@pytest.mark.slow
def test_caches_go_by_age_and_then_by_size(box):
    ages = {"newest": 0, "older": 1, "unused": 61, "deleted": 61, "moved": 2}
    data = {name: project_with_a_cache(box, name) for name in ages}
    box.cli("daemon", "stop")
    for name, days in ages.items():
        age(data[name], days)
    for name in ("deleted", "moved"):
        shutil.rmtree(box.root / name)
    box.configure({"limits.cacheBytes": 1_500_000})
    box.cli("daemon", "start")
    wait_until(lambda: [name for name in ages if (data[name] / "cache/blob").exists()] == ["newest"])
    assert all((data[name] / "runs/1").exists() for name in ("deleted", "moved")) and "limits.cacheBytes" in box.log


@pytest.mark.slow
def test_no_scripts_text_outlives_purging_all(box):
    box.which("cc")
    box.ok("c", 'int main() { __builtin_puts("hunter2"); }')
    box.ok("sh", "word=hunter2", "--session", "one")
    box.refused("sh", "rm -rf / # hunter2")
    box.ok("sh", "sleep 600", "--background")
    assert "is still running" in box.cli("purge", "--all").stdout
    wait_until(lambda: not box.command("grep", "-rls", "hunter2", box.data).stdout)
