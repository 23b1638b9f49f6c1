"""One task owns a run: spawn, capture, deadline and clean-up."""
