"""Gives a job Unix sockets of its own where Landlock can't tell them from the host's."""
