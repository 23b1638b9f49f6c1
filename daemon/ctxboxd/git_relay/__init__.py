"""Runs the user's ssh and signing programs outside the sandbox, for the git inside it."""
