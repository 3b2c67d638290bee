"""Import a folder of case files, wherever it lies."""

import importlib
import sys
import types


def load_folder(folder):
    """Give the folder's modules by name. They form a package, so may import each other."""
    package = types.ModuleType("cases")
    package.__path__ = [str(folder)]
    sys.modules["cases"] = package
    names = [path.stem for path in sorted(folder.glob("*.py"))]
    return {name: importlib.import_module(f"cases.{name}") for name in names}
