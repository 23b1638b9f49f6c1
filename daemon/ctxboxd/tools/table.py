"""Every operation, by name."""

from ctxboxd.tools import batch, doctor, execute, jobs, plain, read, rules

OPERATIONS = {
    operation.name: operation
    for operation in (
        execute.EXECUTE,
        execute.EXECUTE_FILE,
        batch.BATCH_EXECUTE,
        read.READ,
        plain.RUN_PYTHON,
        plain.RUN_JAVASCRIPT,
        read.READ_BYTES,
        jobs.JOBS,
        rules.CHECK,
        rules.LOG,
        doctor.DOCTOR,
    )
}
