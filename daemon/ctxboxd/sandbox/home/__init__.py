"""HOME in a sandbox: what a job sees of it, and where tools keep their state."""
