"""The commands that run as the user's own process, without the daemon."""
