"""Reading a settings file logs only the failures that a user should hear of."""

import os

from ctxboxd.support.files import read_text_or_empty


def test_what_is_not_a_regular_file_reads_as_empty_in_silence(tmp_path, caplog):
    os.mkfifo(tmp_path / "fifo")
    for path in (os.devnull, tmp_path, tmp_path / "fifo", tmp_path / "missing"):
        assert read_text_or_empty(str(path)) == ""
    assert not caplog.records


def test_a_file_that_is_too_large_is_logged(tmp_path, caplog):
    (tmp_path / "large").write_text("12345")
    assert read_text_or_empty(str(tmp_path / "large"), limit=4) == ""
    assert "larger than 4 bytes" in caplog.text
