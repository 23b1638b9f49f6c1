"""A plan says what a job may do; a backend renders it for one mechanism of the OS."""
