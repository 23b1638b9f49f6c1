"""The repositories that the user's Gradle adds to every build. A project's own are added with --host."""

import glob
import re

from ctxboxd.grants.grant import URL_HOST, Grant, UserTools, hosts_in_settings
from ctxboxd.grants.stand_ins import keeping_lines

_PROPERTIES = ("~/.gradle/gradle.properties", "$GRADLE_USER_HOME/gradle.properties")
_REDACT = keeping_lines("gradle", r"(?:org\.gradle\.(?!project\.)|android\.|kotlin\.)\S+")


def _hosts(user: UserTools) -> list[str]:
    folder = glob.escape(user.env.get("GRADLE_USER_HOME", f"{user.home}/.gradle"))
    scripts = user.read(*glob.glob(f"{folder}/init.gradle*"), *glob.glob(f"{folder}/init.d/*"))
    # The two slashes of an address start no comment, and neither does what follows them.
    code = re.sub(r"(?ms)(?:^|\s)(?://[^\n]*|/\*.*?\*/)", " ", scripts)
    named = hosts_in_settings(user.read(*_PROPERTIES), r"(?i)^[^=]*(repo|mirror|maven|artifactory|nexus)")
    return [*re.findall(URL_HOST, code), *named]


GRANT = Grant(
    "gradle",
    env=("GRADLE_*", "ORG_GRADLE_PROJECT_*"),
    files=_PROPERTIES,
    named_hosts=_hosts,
    failed_download=r"Could not (?:GET|HEAD|get resource) 'http|org\.gradle\.wrapper\.Download"
    r"|No cached version of .* available for offline|Plugin \[id: .*\] was not found",
    stand_ins=dict.fromkeys(_PROPERTIES, _REDACT),
)
