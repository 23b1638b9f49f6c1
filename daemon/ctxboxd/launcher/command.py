"""The command line that runs one of this package's programs."""

import os
import sys

PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))


def isolated_python(module: str) -> list[str]:
    """Runs `module.main()`, deaf to the environment and without site-packages' start-up cost."""
    boot = f"import sys; sys.path.append(sys.argv.pop(1)); from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", boot, PACKAGE_PARENT]
