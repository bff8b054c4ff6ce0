"""Finding the library's scripts."""

import gc
import importlib
import pkgutil
from pathlib import Path

import rl_transport
from rl_transport._server.script import Script

_ROOT = Path(rl_transport.__file__).parent


def all_scripts() -> list[Script]:
    """Every script that exists now, wherever it is kept. A few are made only on first use."""
    for module in pkgutil.iter_modules([str(_ROOT)]):
        if (_ROOT / module.name / "lua").is_dir():
            importlib.import_module(f"rl_transport.{module.name}")
    # isinstance would ask each object for its class, which wakes lazy objects of other packages.
    return [each for each in gc.get_objects() if issubclass(type(each), Script)]


def unused_files(scripts: list[Script]) -> set[str]:
    """The Lua files that are neither one of these scripts nor a module that they require."""
    found = {path.relative_to(_ROOT).as_posix() for path in _ROOT.rglob("*.lua")}
    used = {
        "_run/lua/prelude.lua",
        "_payload/lua/lib/short_write.lua",
        "_weights/lua/lib/short_read.lua",
    }
    for script in scripts:
        for ending in ("", "_short"):
            used.add("_{}/lua/{}{}.lua".format(*script.name.split("."), ending))
        used.update("_{}/lua/lib/{}.lua".format(*name.split(".")) for name in script.modules())
    return found - used
