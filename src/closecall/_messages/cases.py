"""Words about saved cases."""

from collections.abc import Iterator

from .registry import Facts, short_path

NOT_TWO_ARRAYS = "a case holds two arrays of values, and this check did not compare any"


def place(evidence: Facts) -> str | None:
    """Where a verdict's case went."""
    if "save_error" in evidence:
        return f"no: {evidence['save_error']}"
    return short_path(evidence["saved_case"]) if "saved_case" in evidence else None


def over_budget(what: str | None) -> str:
    flag = "--closecall-memory" if what == "memory" else "--closecall-seconds"
    return f"writing the case took too much {what or 'time'}; raise {flag}"


def origin(manifest: Facts) -> Iterator[tuple[str, str]]:
    """The rows that say where a stored verdict came from."""
    if manifest["test"]:
        yield "test", manifest["test"]["id"]
    versions = manifest["versions"]
    parts = [f"{name} {versions[name]}" for name in ("closecall", "torch") if versions.get(name)]
    parts += [f"through {manifest['backend']}"] if manifest["backend"] else []
    parts += [f"on {manifest['device']}"] if manifest["device"] else []
    yield "judged by", ", ".join(parts)
