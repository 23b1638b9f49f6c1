"""The proxy through which a job reaches the hosts that it is allowed."""
