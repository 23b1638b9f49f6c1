"""What a job changed. So far, that is the files that programs outside the sandbox obey."""
