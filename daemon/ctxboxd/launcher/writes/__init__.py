"""The supervisor's record of a job's writes. Begin with `recorder`."""
