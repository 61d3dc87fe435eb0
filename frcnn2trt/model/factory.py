"""Running the user's own model-building function."""

import difflib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torchvision.models.detection import FasterRCNN

from frcnn2trt.config import Options
from frcnn2trt.errors import InputError, describe, suggest
from frcnn2trt.files import sha256
from frcnn2trt.model.support import supported_model


def call_factory(factory: str, options: dict[str, Any]) -> tuple[FasterRCNN, Callable[..., Any]]:
    """The model, and the function that built it."""
    source, _, name = factory.rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"model.factory: {source} does not exist. The path is relative to the config file.")
    try:
        with _importable(Path(source).parent if is_file else Path.cwd()):
            module = _import_file(Path(source)) if is_file else importlib.import_module(source)
            function = getattr(module, name, None)
            if not callable(function):
                functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
                raise InputError(f"model.factory: {source} has no function {name!r}. {suggest(name, functions)}")
            model = function(**options)
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # a training script may parse arguments on import
        raise InputError(f"model.factory {factory} failed: {describe(error)}. --verbose shows where.") from error
    model = supported_model(model)
    _refuse_mistyped_options(function, options)
    return model, function


def _refuse_mistyped_options(function: Callable[..., Any], options: dict[str, Any]) -> None:
    """FasterRCNN ignores unknown keywords, so a typo passed through `**options` would change nothing, silently."""
    known = [*inspect.signature(function).parameters, *Options.model_fields]
    for key in options:
        if key not in known and (nearest := difflib.get_close_matches(key, known, n=1, cutoff=0.8)):
            raise InputError(
                f"model.options: unknown key {key!r}. Did you mean {nearest[0]}? "
                "If it is an option of your own, name it among the factory's parameters."
            )


def _import_file(path: Path) -> Any:
    module = ModuleType(f"frcnn2trt_factory_{sha256(bytes(path))[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # Compiled afresh: Python's bytecode cache misses an edit of the same length made within a second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
