"""Background servers: how the project's other jobs, and the user's browser, reach them."""
