"""A job's environment: the caller's listed variables, and caches that it may write."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

_PASSED = frozenset(
    """PATH HOME USER LOGNAME TERM TZ LANG LANGUAGE LOCALE_ARCHIVE XDG_CONFIG_HOME XDG_DATA_HOME
    LD_LIBRARY_PATH SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE
    NODE_PATH NVM_DIR VOLTA_HOME FNM_DIR BUN_INSTALL NODENV_ROOT NODENV_VERSION
    PYTHONPATH PYTHONHOME PYTHONUSERBASE VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION
    GEM_HOME GEM_PATH RUBYLIB RBENV_ROOT RBENV_VERSION PERL5LIB PHP_INI_SCAN_DIR
    R_HOME R_LIBS R_LIBS_USER R_LIBS_SITE MIX_HOME ERL_LIBS JAVA_HOME SDKROOT DEVELOPER_DIR
    GOROOT GOPATH GOMODCACHE GOTOOLCHAIN CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN
    ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR MISE_CONFIG_DIR""".split()
)
_PASSED_PATTERNS = ("LC_*", "ASDF_*_VERSION", "MISE_*_VERSION")


def listed_variables(env: dict[str, str], patterns: Iterable[str]) -> dict[str, str]:
    patterns = tuple(patterns)
    prefixes = tuple(pattern.split("*")[0].split("?")[0] for pattern in patterns)
    candidates = (name for name in env if name.startswith(prefixes) and name and "=" not in name)
    return {name: env[name] for name in candidates if any(fnmatchcase(name, item) for item in patterns)}


def job_environment(
    caller_env: dict[str, str],
    extra: Iterable[str],
    granted: dict[str, str],
    home: str,
    cache: str,
    online: bool,
) -> dict[str, str]:
    env = {name: value for name, value in caller_env.items() if name in _PASSED}
    env |= listed_variables(caller_env, (*_PASSED_PATTERNS, *extra)) | granted
    env["HOME"] = home
    env.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")
    if not env.keys() & {"LANG", "LC_ALL", "LC_CTYPE"}:
        env["LANG"] = "C.UTF-8"
    # Output that is still in a buffer would be lost at a timeout.
    env.setdefault("PYTHONUNBUFFERED", "1")
    env |= {
        "XDG_CACHE_HOME": cache,
        "GOCACHE": f"{cache}/go-build",
        "npm_config_cache": f"{cache}/npm",
        "npm_config_update_notifier": "false",
        "PIP_CACHE_DIR": f"{cache}/pip",
        "UV_CACHE_DIR": f"{cache}/uv",
        "BUN_INSTALL_CACHE_DIR": f"{cache}/bun",
        "YARN_CACHE_FOLDER": f"{cache}/yarn",
    }
    if online:
        # Downloads need a cache that can be written; `seeding` lends it what the user already has.
        return env | {
            "GOPATH": f"{cache}/go",
            "GOMODCACHE": f"{cache}/go/pkg/mod",
            "CARGO_HOME": f"{cache}/cargo",
        }
    # Go and Cargo read the user's caches in place; told that they are offline, they don't retry.
    return env | {
        "CARGO_NET_OFFLINE": "true",
        "npm_config_offline": "true",
        "GOPROXY": "off",
        "GOSUMDB": "off",
    }
