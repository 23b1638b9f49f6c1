"""The quick forms of bench.crashes and bench.load, which check as they go."""

import sys

import pytest

from bench import crashes, load

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")]


def test_kills_at_random_moments(box):
    editor, _, _ = crashes.survive(box, kills=4)
    assert editor.interrupted["sleeper"] == 4


def test_many_clients_get_their_own_replies(make_box):
    ((calls, *_),) = load.endure(make_box(user="ordinary"), calls=400, stages=1)
    assert int(calls) >= 400
