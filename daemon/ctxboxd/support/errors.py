"""Errors that are meant for the caller, and the one way to go on after an error that isn't."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

# The errors that mean that a path is missing, or closed to this user.
UNREADABLE = (FileNotFoundError, NotADirectoryError, PermissionError)


class Refusal(Exception):
    """The request was understood and will not be carried out. The message names the cause and the next step."""


class BadArguments(Refusal):
    """The request's arguments don't fit the operation."""


class NoSuchName(Refusal):
    """No run or source has that name. The caller may have meant another kind of thing, such as a file."""


class NeedsWorker(Exception):
    """A reply that began in one of the daemon's threads is too much work for it, and must move to a worker."""


def first_cause(error: BaseException) -> BaseException:
    """Returns the first error of a nursery, without the exception groups around it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


@contextmanager
def collecting_refusals(problems: list[str]) -> Iterator[None]:
    """Adds a refusal's message to the list instead of raising it."""
    try:
        yield
    except Refusal as refusal:
        problems.append(str(refusal))


class logging_failure:
    """Goes on after an OSError, and logs it as "ACTION failed" unless its class or its errno is expected."""

    def __init__(self, action: str, expected: tuple[type[Exception], ...] = (), errnos: tuple[int, ...] = ()) -> None:
        self._action, self._expected, self._errnos = action, expected, errnos

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, self._expected):
            return True
        if isinstance(error, OSError) and error.errno not in self._errnos:
            _log_once(self._action, error.strerror or str(error))
        return isinstance(error, OSError)


@lru_cache(256)
def _log_once(action: str, cause: str) -> None:
    """Repeats are left out, because a job could otherwise fill the log by failing in a loop."""
    # A supervisor seldom gets here, and importing this early would make each one larger.
    import logging

    logging.getLogger("ctxboxd").warning("%s failed: %s", action, cause)
