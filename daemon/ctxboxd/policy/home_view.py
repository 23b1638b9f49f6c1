"""What jobs see of people's own folders, as data."""

from typing import NamedTuple

from ctxboxd.support.files import within_any

# These folders in HOME hold the files of many tools, and so are never opened for one.
SHARED_FOLDERS = (".cache", ".config", ".local", ".local/share", ".local/state")
XDG_FOLDERS = ("$XDG_CACHE_HOME", "$XDG_CONFIG_HOME", "$XDG_DATA_HOME", "$XDG_STATE_HOME")


class HomeView(NamedTuple):
    """All paths are real and absolute. The default closes nothing."""

    # HOME, other users' homes and personal disks.
    closed: tuple[str, ...] = ()
    # What can be read inside those.
    shown: tuple[str, ...] = ()
    # The closed symlinks that lead to something readable, each with its target.
    links: tuple[tuple[str, str], ...] = ()
    # The user's shared folders, which tools expect to find, however empty.
    shared: tuple[str, ...] = ()
    # The files in `shown` that hold a secret, and so are to be hidden after all.
    secrets: tuple[str, ...] = ()

    def closes(self, path: str) -> bool:
        return within_any(path, self.closed) and not within_any(path, self.shown)
