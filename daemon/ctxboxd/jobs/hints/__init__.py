"""Notes that tell a run's caller how the sandbox affected it, and what would help. `all_hints` has the table."""
