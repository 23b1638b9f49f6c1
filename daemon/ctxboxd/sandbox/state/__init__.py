"""Tools' state in HOME: a private overlay where that works, and elsewhere a table of folders to move."""
