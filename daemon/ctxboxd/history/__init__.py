"""What a job wrote, the earlier content, and undo. Protected files are one use of it. Begin with `tracker`."""
