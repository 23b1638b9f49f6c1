"""A reply's notes go by their type, and never by their words."""

import json

from ctxboxd.config.schema import Limits
from ctxboxd.runs.record import Note, Record, load, save
from ctxboxd.runs.replies import run_reply
from ctxboxd.runs.store import RunStore


def record(**fields):
    return Record(number=1, language="shell", title="", started=0, state="exited", exit_code=0, **fields)


def test_only_the_command_line_leaves_asides_out_even_if_a_secret_was_masked_in_them(tmp_path):
    runs = RunStore(str(tmp_path))
    capture = runs.begin(str(tmp_path), record(notes=["given first"]), Limits(), ("hunter2hunter2",))
    capture.stdout.write_now(b"out\n")
    notes = [Note("warning", "inline"), Note("note", "aside hunter2hunter2", is_aside=True)]
    run = runs.end(capture, "", notes)

    assert run_reply(run, "command", "", 1000, 5).text == "out\ngiven first\nwarning: inline"
    for_tool = run_reply(run, "tool", "", 1000, 5).text
    assert "note: aside " in for_tool and "hunter2" not in for_tool
    assert load(run.folder).notes == for_tool.split("\n")[1:]


def test_undo_is_offered_only_for_changes_that_are_known(tmp_path):
    (folder := tmp_path / "1").mkdir()

    def note_after_saving(record):
        save(str(folder), record)
        return str(*load(str(folder)).change_notes("command"))

    assert note_after_saving(record(changed="1 added (a)")) == "changed: 1 added (a) · ctxbox undo run:1"
    assert note_after_saving(record(changed="too many", changes_known=False)) == "changed: too many"

    older = json.loads((folder / "run.json").read_text()) | {"changed": "unknown, since it is large"}
    del older["changesKnown"]
    (folder / "run.json").write_text(json.dumps(older))
    assert str(*load(str(folder)).change_notes("tool")) == "changed: unknown, since it is large"
