import os
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxboxd.protected.checked_changes import JudgeChange, Version
from ctxboxd.sandbox.denied_writes import DeniedPaths
from ctxboxd.supervisor.messages import Answer, Begin, ExitReport, Freeze, Pause, encode, read_message, take_message

MESSAGES = [
    Freeze(),
    Pause(),
    Begin("/runs/1/changes", 5),
    JudgeChange("/a/\udcff", None, Version(0o100644, b"\0"), None),
    Answer(),
    ExitReport(1, handler_reports=(None, DeniedPaths(("/x",), True))),
]


@given(st.integers(1, 300))
def test_messages_keep_their_types_however_the_bytes_arrive(step):
    stream, received, found = b"".join(map(encode, MESSAGES)), bytearray(), []
    for at in range(0, len(stream), step):
        received += stream[at : at + step]
        while (message := take_message(received)) is not None:
            found.append(message)
    assert found == MESSAGES and [*map(type, found)] == [*map(type, MESSAGES)] and not received
    assert found[-1].of_handler(DeniedPaths).paths == ("/x",) and ExitReport(0).of_handler(DeniedPaths).paths == ()


def test_a_read_takes_one_message_and_none_that_was_cut_short():
    reader, writer = os.pipe()
    os.write(writer, encode(Freeze()) + encode(Begin("a")) + encode(Begin("b"))[:-1])
    os.close(writer)
    assert [read_message(reader) for _ in range(3)] == [Freeze(), Begin("a"), None]
    os.close(reader)


@pytest.mark.parametrize("other", [os.getpid, encode, pickle.Unpickler])
def test_a_message_can_name_only_message_types(other):
    with pytest.raises(pickle.UnpicklingError):
        take_message(bytearray(encode(Answer(other))))
