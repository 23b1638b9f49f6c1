import os
from contextlib import ExitStack

import pytest

from real_editors.drivers import DRIVERS, opened

# These tests need the programs and the namespace that `scripts/test-editors` provides.
collect_ignore_glob = [] if "EDITORS" in os.environ else ["test_*.py"]


@pytest.fixture
def open_editor(make_box):
    with ExitStack() as editors:
        yield lambda name: editors.enter_context(opened(name, make_box(user="ordinary")))


@pytest.fixture(params=DRIVERS)
def bare(request, open_editor):
    """Each editor, without ctxbox."""
    return open_editor(request.param)


@pytest.fixture
def editor(bare):
    bare.install()
    return bare
