import pytest

from history.agent import Agent
from history.trees import needs_the_record, run


@pytest.fixture
def agent(make_box):
    return Agent(make_box(user="ordinary"))


@pytest.fixture(
    params=[
        pytest.param("recorded", marks=needs_the_record),
        "own",
        "compared",
        pytest.param("macos", marks=pytest.mark.slow),
    ]
)
def stepper(request, make_box):
    """A box whose `step(script)` makes a step in one of the ways that there are, and returns what is said of it."""
    box = make_box(user="ordinary")
    box.way = request.param
    if box.way == "compared":
        box.configure({"sandbox.changes": "compare"})
    elif box.way == "macos":
        box.env["CTXBOX_SIMULATE"] = "macos"
        box.configure({"sandbox.mode": "none"})

    def step(script):
        if box.way == "own":
            return Agent(box).shell(script)
        result = run(box, script)
        assert result["exitCode"] == 0, result["text"]
        return "\n".join(result["notes"])

    box.step, box.prompt = step, Agent(box).prompt
    return box
