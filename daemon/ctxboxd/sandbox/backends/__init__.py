"""One module for each way of enforcing a plan, listed in `all_backends`."""
