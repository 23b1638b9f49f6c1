"""Answers editors' hook events: judges their own tools' calls, briefs a session, and digests long output."""
