"""What the command line prints."""

import json
import sys
from typing import Any


def show(result: dict[str, Any], as_json: bool) -> int:
    """Print a method's result and return the exit code that it stands for."""
    if as_json:
        print(json.dumps(result, ensure_ascii=False))
    elif text := result["text"]:
        print(text, end="" if text.endswith("\n") else "\n")
    return int(result.get("exitCode") or result["failed"])


def complain(message: str) -> None:
    print(f"ctxbox: {message}", file=sys.stderr)
