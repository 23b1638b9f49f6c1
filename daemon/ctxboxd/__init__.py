"""The per-user daemon."""
