"""Words about saved cases."""

from .topics import Facts, short_path


def place(evidence: Facts) -> str | None:
    """Where a verdict's case went."""
    if "save_error" in evidence:
        return f"no: {evidence['save_error']}"
    return short_path(evidence["saved_case"]) if "saved_case" in evidence else None


def origin(manifest: Facts) -> str:
    """What a stored verdict was made with."""
    versions = manifest["versions"]
    parts = [f"closecall {versions['closecall']}"]
    parts += [f"torch {versions['torch']}"] if versions.get("torch") else []
    parts += [f"through {manifest['backend']}"] if manifest["backend"] else []
    parts += [f"on {manifest['device']}"] if manifest["device"] else []
    return ", ".join(parts)
