"""Failed tests and findings: where each is in the output, its cause, and how it compares with the last run."""
