"""Which hosts a job may reach, and so which package managers are online."""

from typing import Literal, NamedTuple

from ctxboxd.config.scope import Scope
from ctxboxd.grants.presets import ALL
from ctxboxd.languages.language import Language
from ctxboxd.network.addresses import AllowedHost, allowed_hosts
from ctxboxd.sandbox.backends.backend import Backend

_PROXY_VARIABLES = [f"{name}_proxy" for name in ("http", "https", "all", "no")]
_PROXY_VARIABLES += [name.upper() for name in _PROXY_VARIABLES]


class NetworkAccess(NamedTuple):
    network: Literal["deny", "allow", "proxy"]
    hosts: tuple[AllowedHost, ...] = ()
    package_grants: tuple[str, ...] = ()
    # Whether some hosts are open for another reason than a package grant.
    has_other_hosts: bool = False

    @property
    def passed_variables(self) -> list[str]:
        return _PROXY_VARIABLES if self.network == "allow" else []

    def is_granted(self, grant: str) -> bool:
        return self.network == "allow" or grant in self.package_grants

    def is_online(self, language: Language) -> bool:
        """Another language's registry is no reason for its tools to try theirs."""
        return self.has_other_hosts or self.is_granted(language.package_grant)

    def covers_any(self, hosts: list[str]) -> bool:
        wanted = allowed_hosts(hosts)
        return any(entry.covers(host, port or 443) for entry in self.hosts for host, port in wanted)


def package_grants(scope: Scope) -> tuple[str, ...]:
    known = scope.settings.known_grants
    return tuple(name for name in scope.config.grants if name in known and known[name].failed_download)


def reach_of(scope: Scope, backend: Backend, granted_hosts: list[str]) -> NetworkAccess:
    sandbox, for_packages = scope.settings.sandbox, package_grants(scope)
    if ALL in scope.config.grants or sandbox.network == "allow" or not backend.confines:
        return NetworkAccess("allow")
    hosts = allowed_hosts([*sandbox.allow_hosts, *granted_hosts])
    # Even where its settings name no host, a package manager needs the proxy to say which one it wanted.
    if not hosts and not (backend.filters_hosts and for_packages):
        return NetworkAccess("deny")
    has_other_hosts = bool(sandbox.allow_hosts or set(scope.config.grants) - set(for_packages))
    return NetworkAccess("proxy", hosts, for_packages, has_other_hosts)
