"""Finding the library's scripts."""

import gc
import importlib
from pathlib import Path

import rl_transport
from rl_transport._server.script import PRELUDES, Script, folder_of

_ROOT = Path(rl_transport.__file__).parent


def all_scripts() -> list[Script]:
    """Every script that exists now, wherever it is kept. A few are made only on first use."""
    for folder in _ROOT.rglob("lua"):
        importlib.import_module(".".join(folder.parent.relative_to(_ROOT.parent).parts))
    # isinstance would ask each object for its class, which wakes lazy objects of other packages.
    return [each for each in gc.get_objects() if issubclass(type(each), Script)]


def _file_of(name: str, folder: str) -> str:
    package, stem = name.split(".")
    return f"{folder_of(package)}/{folder}/{stem}.lua"


def unused_files(scripts: list[Script]) -> set[str]:
    """The Lua files that are neither one of these scripts nor a module that they require."""
    found = {path.relative_to(_ROOT).as_posix() for path in _ROOT.rglob("*.lua")}
    used = {_file_of(name, "lua") for name in PRELUDES}
    for script in scripts:
        used.add(_file_of(script.name, "lua"))
        used.update(_file_of(name, "lua/lib") for name in script.linked().modules)
    return found - used
