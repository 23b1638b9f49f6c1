"""Checks that install ctxbox as a user would. They download its dependencies, so pytest doesn't run them."""
