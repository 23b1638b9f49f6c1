"""One module for each way of enforcing a plan, listed in `table`, and choosing among them."""
