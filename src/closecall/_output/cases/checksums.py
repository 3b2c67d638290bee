"""What tells a damaged case from a wrong result."""

import hashlib
import json
from pathlib import Path
from typing import Any


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_manifest(manifest: dict[str, Any]) -> str:
    """Of its content, so that it survives other line endings and indentation."""
    content = {key: item for key, item in manifest.items() if key != "sha256"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
