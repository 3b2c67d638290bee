"""Import what may be missing: PyTorch, or something that the user names in a file of theirs."""

import re
import sys
import traceback
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import InputError, describe
from .progress import Progress

_OLDEST_TORCH = (2, 7)


def require_torch(purpose: str) -> None:
    try:
        with Progress("loading PyTorch"):
            torch = import_module("torch")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            reason = "is not installed: pip install torch"
        else:
            reason = f"cannot be imported ({describe(error)})"
        raise InputError(f"{purpose} needs PyTorch, which {reason}") from error
    if why := unsupported(torch):
        raise InputError(f"{purpose} {why}")


def unsupported(torch: ModuleType) -> str | None:
    """Why this PyTorch will not do. A vendor's build, such as 2.7.0a0+git1234, is its release."""
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if release >= _OLDEST_TORCH:
        return None
    return "needs PyTorch {}.{} or later, and this is {}".format(*_OLDEST_TORCH, torch.__version__)


def accelerator_module(torch: Any) -> Any:
    """Such as `torch.cuda`; None if this PyTorch has no accelerator."""
    with suppress(AttributeError, RuntimeError):
        device = torch.accelerator.current_accelerator()
        return device and torch.get_device_module(device)
    return None


def accelerator_in_use(torch: Any) -> Any:
    """The same, but None too for one that starts at its first use, and has had none.

    MPS and many vendors' devices have no such state.
    """
    module = accelerator_module(torch)
    is_up = getattr(module, "is_initialized", None) or getattr(module, "is_available", None)
    return module if is_up and is_up() else None


def from_file(path: Path, name: str, imported: dict[Path, ModuleType] | None = None) -> Any:
    """A file in `imported` does not run again, which would draw other random weights."""
    imported = {} if imported is None else imported
    try:
        module = imported[path.resolve()] = imported.get(path.resolve()) or _import(path.resolve())
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} cannot be imported: {_failure(error, path)}") from error
    return member(module, name, str(path))


def member(module: ModuleType, name: str, origin: str) -> Any:
    """`name` may be dotted. `origin` is what the user called the module."""
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            near = get_close_matches(part, dir(found), n=1)
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise InputError(f"{origin} does not define {name!r}{hint}")
        found = getattr(found, part)
    return found


def _import(path: Path) -> ModuleType:
    """As `python file.py` would run it, but not as __main__, and within its package if any."""
    root = path.parent
    packages: list[str] = []
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    sys.path[:0] = [str(path.parent), str(root), str(Path.cwd())]
    sys.argv = [str(path)]  # a script that parses its options must not see ours
    name = ".".join([*packages, path.stem])
    if packages and path.suffix == ".py" and path.stem.isidentifier():
        module = import_module(name.removesuffix(".__init__"))
        if Path(module.__file__ or "") == path:
            return module
    # A file called random.py or torch.py must not replace the real one.
    if name in sys.modules or "." in name:
        name = "closecall_reference"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    # From the source: cached bytecode misses an edit of the same length within one second.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


def _failure(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
    place = f" (line {lines[-1]})" if lines else ""
    if isinstance(error, SystemExit):
        return f'it exits{place}; put its script under `if __name__ == "__main__":`'
    return describe(error) + place
