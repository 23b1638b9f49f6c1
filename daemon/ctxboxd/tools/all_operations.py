"""Every operation, by name, in the order in which MCP lists the tools."""

from ctxboxd.tools import (
    batch,
    doctor,
    execute,
    fetch,
    index,
    jobs,
    log,
    plain,
    read,
    rules,
    search,
    sources,
    stats,
    undo,
)
from ctxboxd.tools.operation import Operation

_MODULES = (execute, batch, read, undo, index, search, fetch, plain, jobs, sources, rules, log, stats, doctor)
_DEFINED = (item for module in _MODULES for item in vars(module).values())
OPERATIONS = {item.name: item for item in _DEFINED if isinstance(item, Operation)}
