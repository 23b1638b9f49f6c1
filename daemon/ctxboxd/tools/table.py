"""Every operation, by name."""

from ctxboxd.tools import (
    batch,
    doctor,
    execute,
    fetch,
    index,
    jobs,
    plain,
    read,
    rules,
    search,
    sources,
    stats,
)

OPERATIONS = {
    operation.name: operation
    for operation in (
        execute.EXECUTE,
        execute.EXECUTE_FILE,
        batch.BATCH_EXECUTE,
        read.READ,
        index.INDEX,
        search.SEARCH,
        fetch.FETCH,
        plain.RUN_PYTHON,
        plain.RUN_JAVASCRIPT,
        read.READ_BYTES,
        jobs.JOBS,
        sources.SOURCES,
        sources.WAIT,
        sources.PURGE,
        rules.CHECK,
        rules.LOG,
        stats.STATS,
        doctor.DOCTOR,
    )
}
