"""Removing a folder that a script has had its way with."""

import os


def remove_tree(path: str) -> None:
    """Remove `path` however deep or locked it is. No process may still be writing there."""
    try:
        folder = _enter(path, None)
    except FileNotFoundError:
        return
    # One descriptor walks down and back up, so neither depth nor path length is a limit.
    trail: list[tuple[str, list[str]]] = []
    try:
        waiting = _remove_files(folder)
        while waiting or trail:
            if waiting:
                name = waiting.pop()
                trail.append((name, waiting))
                folder, left = _enter(name, folder), folder
                os.close(left)
                waiting = _remove_files(folder)
            else:
                name, waiting = trail.pop()
                folder, left = os.open("..", os.O_RDONLY, dir_fd=folder), folder
                os.close(left)
                os.rmdir(name, dir_fd=folder)
    finally:
        os.close(folder)
    os.rmdir(path)


def _enter(name: str, parent: int | None) -> int:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        folder = os.open(name, flags, dir_fd=parent)
    except PermissionError:
        os.chmod(name, 0o700, dir_fd=parent)
        folder = os.open(name, flags, dir_fd=parent)
    if os.fstat(folder).st_mode & 0o700 != 0o700:
        os.fchmod(folder, 0o700)
    return folder


def _remove_files(folder: int) -> list[str]:
    """Unlink all but the subfolders, and return their names."""
    subfolders = []
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            subfolders.append(entry.name)
        else:
            os.unlink(entry.name, dir_fd=folder)
    return subfolders
