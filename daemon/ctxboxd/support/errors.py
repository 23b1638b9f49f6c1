"""Failures that are meant for the caller. Each message names the cause and the next step."""

from collections.abc import Iterator
from contextlib import contextmanager


class Refusal(Exception):
    """The request was understood and will not be carried out."""


class BadArguments(Refusal):
    """The request's arguments don't fit the operation."""


def first_cause(error: BaseException) -> BaseException:
    """What went wrong in a nursery, without the groups around it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


class NeedsWorker(Exception):
    """A reply that began in one of the daemon's threads has turned out to need a worker."""


class NoSuchName(Refusal):
    """Nothing of the kind has that name, so the caller may mean something of another kind."""


@contextmanager
def collecting_refusals(problems: list[str]) -> Iterator[None]:
    """Adds a refusal to the list instead of raising it."""
    try:
        yield
    except Refusal as refusal:
        problems.append(str(refusal))
