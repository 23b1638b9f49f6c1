"""One module for each preset grant, listed in `table`, and what a project's grants give its jobs."""
