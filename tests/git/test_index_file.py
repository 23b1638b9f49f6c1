"""git's index is read and edited as git itself does it."""

import random

import pytest

from ctxboxd.git import index_file


@pytest.mark.parametrize("hashing", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 4])
def test_random_indexes(box, hashing, version):
    chance = random.Random(f"{hashing}{version}")
    for number in range(40):
        folders = chance.choices(["a", "b c", "語", "d" * 150], k=chance.randint(0, 3))
        box.write("/".join([*folders, "f" * chance.randint(1, 9) + str(number)]), "x")
    box.sh(f"git init -q --object-format={hashing} .; git add .; git update-index --index-version {version}")
    file = box.project / ".git/index"
    index = file.read_bytes()
    entries = list(index_file.entries(index))
    assert [entry.path.decode() for entry in entries] == box.sh("git ls-files -z").split("\0")[:-1]

    chosen = [entry for entry in entries if chance.random() < 0.3]
    file.write_bytes(index_file.with_skipping(index, chosen, is_skipped=True))
    flagged = [line[2:] for line in box.sh("git fsck >/dev/null; git ls-files -zt").split("\0") if line[:1] == "S"]
    assert flagged == [entry.path.decode() for entry in chosen]

    for _ in range(500):
        damaged = bytearray(index[: chance.randint(1, len(index))])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        assert all(entry.start < entry.end for entry in index_file.entries(bytes(damaged)))
