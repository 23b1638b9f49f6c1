"""The quick forms of bench.crashes and bench.soak, which check as they go."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench import crashes, soak
from harness import http_server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")]


def test_kills_at_random_moments(box):
    editor, _, _ = crashes.survive(box, kills=4)
    assert editor.interrupted["sleeper"] == 4


def test_a_team_of_agents_get_their_own_replies(box, tmp_path):
    (files := tmp_path / "files").mkdir()
    for name in "abc":
        (files / f"{name}.py").write_text("def parse(request): ...\n")
    with http_server(lambda request: f"{request.path} page") as server, ThreadPoolExecutor(4) as pool:
        team = soak.Team(box, files, server.url, agents=4)
        list(pool.map(soak.Agent.do_a_round, team.agents))
    assert team.problems == [] and box.log == ""
    assert team.done["acknowledged, and found again later"] == 4 * 5
