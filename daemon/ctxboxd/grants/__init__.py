"""Grants, which open one tool's credentials and hosts to a project's jobs. Start at `grant` and `presets`."""
