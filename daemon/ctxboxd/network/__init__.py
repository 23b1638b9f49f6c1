"""What a job may reach: hosts through the proxy, servers' ports, and Unix sockets."""
