"""Every backend, by name, in order of preference."""

import sys

from ctxboxd.sandbox.backends.backend import Backend
from ctxboxd.sandbox.backends.bubblewrap import Bubblewrap
from ctxboxd.sandbox.backends.landlock import Landlock
from ctxboxd.sandbox.backends.seatbelt import Seatbelt
from ctxboxd.sandbox.backends.unconfined import Unconfined

BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (Bubblewrap, Landlock, Seatbelt, Unconfined)}
NATIVE = [name for name, kind in BACKENDS.items() if kind.platform == sys.platform]
