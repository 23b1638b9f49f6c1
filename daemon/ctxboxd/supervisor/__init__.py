"""The process that runs beside each job: it starts the job, answers its syscalls, and ends it."""
