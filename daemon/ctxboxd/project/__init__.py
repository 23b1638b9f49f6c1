"""Who is calling, and which project the call is about."""
