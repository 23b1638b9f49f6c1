"""Every operation, by name."""

from ctxboxd.tools import doctor, execute

OPERATIONS = {
    operation.name: operation
    for operation in (
        execute.EXECUTE,
        execute.RUN_PYTHON,
        execute.RUN_JAVASCRIPT,
        doctor.DOCTOR,
    )
}
