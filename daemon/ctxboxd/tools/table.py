"""Every operation, by name, in the order in which MCP lists the tools."""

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
from ctxboxd.tools.operation import Operation

_MODULES = (execute, batch, read, index, search, fetch, plain, jobs, sources, rules, stats, doctor)
OPERATIONS = {
    item.name: item for module in _MODULES for item in vars(module).values() if isinstance(item, Operation)
}
