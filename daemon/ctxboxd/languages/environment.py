"""Builds a job's environment, from the caller's variables that may pass and those that tools need in a sandbox."""

import re
from collections.abc import Callable, Iterable

from ctxbox.system import SYSTEM
from ctxboxd.languages.all_languages import LANGUAGES
from ctxboxd.languages.language import Language
from ctxboxd.project import Caller
from ctxboxd.support.masking import is_secret
from ctxboxd.support.variables import matching_variables

_COMMON = """PATH HOME USER LOGNAME TERM TZ LANG LANGUAGE LOCALE_ARCHIVE XDG_CONFIG_HOME XDG_DATA_HOME
    LD_LIBRARY_PATH SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE CONDA_PREFIX JAVA_HOME
    SDKROOT DEVELOPER_DIR ASDF_DIR ASDF_DATA_DIR MISE_DATA_DIR MISE_CONFIG_DIR"""
_PASSED = frozenset(" ".join([_COMMON, *(language.passed_variables for language in LANGUAGES)]).split())
_PASSED_PATTERNS = ("LC_*", "ASDF_*_VERSION", "MISE_*_VERSION")
# These say how to build or in which mode to run, and hold no secret.
_SETTINGS = """CI DEBUG LOG_LEVEL NO_COLOR SOURCE_DATE_EPOCH NODE_ENV BABEL_ENV APP_ENV RAILS_ENV RACK_ENV MIX_ENV
    FLASK_ENV FLASK_APP FLASK_DEBUG DJANGO_SETTINGS_MODULE ASPNETCORE_ENVIRONMENT DOTNET_ENVIRONMENT
    CC CXX CPP FC AR AS LD RANLIB CFLAGS CXXFLAGS CPPFLAGS FFLAGS LDFLAGS LDLIBS ARCHFLAGS MACOSX_DEPLOYMENT_TARGET
    PKG_CONFIG PKG_CONFIG_PATH PKG_CONFIG_LIBDIR PKG_CONFIG_SYSROOT_DIR ACLOCAL_PATH OPENSSL_DIR LIBCLANG_PATH
    CMAKE_PREFIX_PATH CMAKE_BUILD_TYPE CMAKE_GENERATOR CMAKE_TOOLCHAIN_FILE CMAKE_BUILD_PARALLEL_LEVEL
    RUST_LOG RUST_BACKTRACE CARGO_INCREMENTAL CARGO_BUILD_JOBS GOOS GOARCH CGO_CFLAGS CGO_LDFLAGS GOMAXPROCS
    PYTHONHASHSEED PYTHONWARNINGS PYTHONUTF8 PYTHONDONTWRITEBYTECODE MPLBACKEND PGHOST PGPORT PGUSER PGDATABASE
    OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS CUDA_HOME CUDA_PATH CUDA_VISIBLE_DEVICES ROCM_PATH
    HIP_VISIBLE_DEVICES""".split()
_SECRET_FLAG = re.compile(r"(?i)(?:token|secret|passw\w*|key)=")


def job_environment(
    caller: Caller, names: Iterable[str], patterns: Iterable[str], granted: dict[str, str]
) -> dict[str, str]:
    """Returns the caller's variables that always pass, are in `names` or match `patterns`, with the `granted` ones."""
    passed = _PASSED.union(names)
    env = {name: value for name, value in caller.env.items() if name in passed}
    settings = {name: caller.env[name] for name in _SETTINGS if name in caller.env}
    # Flags can carry one all the same, as in CFLAGS=-DAPI_KEY=….
    env |= {
        name: value for name, value in settings.items() if not _SECRET_FLAG.search(value) and not is_secret("", value)
    }
    for language in LANGUAGES:
        env |= language.passed_options(caller.env)
    env |= matching_variables(caller.env, (*_PASSED_PATTERNS, *patterns)) | granted
    env["HOME"] = caller.home
    env.setdefault("PATH", "/usr/local/bin:/usr/bin:/bin")
    if not env.keys() & {"LANG", "LC_ALL", "LC_CTYPE"}:
        env["LANG"] = SYSTEM.utf8_locale
    # Output that is still in a buffer would be lost at a timeout.
    env.setdefault("PYTHONUNBUFFERED", "1")
    return env


def loopback_variables(env: dict[str, str]) -> dict[str, str]:
    """Returns the variables that tools need to reach those ports of a Mac's loopback that are open."""
    added = (item for language in LANGUAGES for item in language.loopback_variables.items())
    return {name: value.format(before=env.get(name, "")).strip() for name, value in added}


def sandbox_variables(env: dict[str, str], is_online: Callable[[Language], bool]) -> dict[str, str]:
    """Returns the variables that tools need in a sandbox. Offline, they say to use caches and not to retry."""
    added: dict[str, str] = {}
    for language in LANGUAGES:
        added |= language.tool_variables
        if not is_online(language):
            added |= language.offline_variables
    return {name: value.format(before=env.get(name, "")).strip() for name, value in added.items()}
