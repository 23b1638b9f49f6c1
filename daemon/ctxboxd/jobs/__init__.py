"""A script's run, from the request to the clean-up. Start reading at `Job.run` in job.py."""
