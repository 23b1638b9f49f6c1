"""The grant for the repositories and mirrors of the user's Maven."""

import re
from xml.etree import ElementTree

from ctxboxd.grants.grant import NOTICE, URL_HOST, Grant, StandIn, UserTools, is_plain_url

_SETTINGS = "~/.m2/settings.xml"
# The ids are kept because, offline, Maven uses a download only if it knows the id of its repository.
_HARMLESS_TAGS = """localRepository interactiveMode offline pluginGroups pluginGroup mirrors mirror id name mirrorOf url
    blocked layout profiles profile activation activeByDefault jdk repositories repository pluginRepositories
    pluginRepository releases snapshots enabled updatePolicy checksumPolicy activeProfiles activeProfile""".split()


def _parsed(text: str) -> ElementTree.Element | None:
    """Returns the root of a settings.xml without namespaces or attributes, or None if the text isn't one."""
    try:
        root = ElementTree.fromstring(text.removeprefix("\ufeff").strip())
    except (ElementTree.ParseError, ValueError):
        return None
    for element in root.iter():
        element.tag, element.attrib = element.tag.rpartition("}")[2], {}
    return root if root.tag == "settings" else None


def _without_logins(text: str) -> StandIn | None:
    if (root := _parsed(text)) is None:
        return None
    is_whole = "<!" not in text
    for element in list(root.iter()):
        for child in [child for child in element if child.tag not in _HARMLESS_TAGS]:
            element.remove(child)
            is_whole = False
        if element.tag == "url" and not is_plain_url((element.text or "").strip()):
            element.text = "https://left-out.invalid/"
            is_whole = False
    return StandIn(f"<!-- {NOTICE.format('maven')} -->\n{ElementTree.tostring(root, 'unicode')}\n", is_whole)


def _hosts(user: UserTools) -> list[str]:
    """Returns the hosts in the user's and the system's settings.

    The central repository is in neither. Unless a mirror replaces it, the first refused download names it.
    """
    about = user.ask("mvn", "--version", "--batch-mode")
    system = (f"{folder}/conf/settings.xml" for folder in re.findall(r"Maven home: (/.*)", about))
    roots = (root for file in (_SETTINGS, *system) if (root := _parsed(user.read(file))) is not None)
    sources = (each for root in roots for each in root.iter() if each.findtext("blocked") != "true")
    return [host for each in sources for host in re.findall(URL_HOST, each.findtext("url") or "")]


GRANT = Grant(
    "maven",
    env=("MAVEN_*", "MVNW_*"),
    files=(_SETTINGS, "~/.m2/settings-security.xml"),
    discover_hosts=_hosts,
    settings=("~/.mavenrc", "~/.m2/toolchains.xml"),
    failed_download=r"Could not transfer (?:artifact|metadata) |Cannot access \S+ \(\S+\) in offline mode",
    stand_ins={_SETTINGS: _without_logins},
)
