"""Importing the code beside a config, apart from any other config's, and telling it from libraries."""

import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), Path(__file__).parent.parent)
]
# These stay importable until the next config, because a layer may import lazily and a pickle looks classes up.
_of_last_config: dict[str, ModuleType] = {}


@contextmanager
def importing_from(folder: Path) -> Iterator[dict[str, Path]]:
    """Once the block has ended, the result holds the file of each of the user's modules that it imported."""
    for name, module in _of_last_config.items():
        if sys.modules.get(name) is module:
            del sys.modules[name]
    _of_last_config.clear()
    set_aside = {name: module for name, module in list(sys.modules.items()) if _has_namesake(name, module, folder)}
    for name in set_aside:
        del sys.modules[name]
    before, files = set(sys.modules), dict[str, Path]()
    # Python's bytecode cache misses an edit of the same length made within a second.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield files
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = wrote_bytecode
        for name in set(sys.modules) - before:
            place = _users_place(sys.modules[name])
            if place and place.is_file():
                files[name] = place
            if place and place.is_relative_to(folder.resolve()):
                _of_last_config[name] = sys.modules[name]
        sys.modules.update(set_aside)


def _has_namesake(name: str, module: ModuleType, folder: Path) -> bool:
    top = name.partition(".")[0]
    if top == "__main__" or not ((folder / f"{top}.py").is_file() or (folder / top).is_dir()):
        return False
    return _users_place(module) is not None


def _users_place(module: ModuleType) -> Path | None:
    """Its file, or the folder of a package that has none. None for a library's."""
    attributes = getattr(module, "__dict__", {})
    place = attributes.get("__file__") or next(iter(getattr(attributes.get("__path__"), "_path", ())), None)
    if not isinstance(place, str) or not Path(place).is_absolute():
        return None
    path = Path(place).resolve()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return None if is_installed or any(map(path.is_relative_to, _LIBRARY_FOLDERS)) else path
