"""Forwards to ctxboxd.housekeeping."""

from ctxboxd.tools.operation import Services


def free(services: Services, data: str) -> str:
    return services.housekeeper.purge_caches(data)
