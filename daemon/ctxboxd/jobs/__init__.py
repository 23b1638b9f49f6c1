"""A script's run, from the request to the clean-up. Begin with `job`."""
