"""Running the user's own model-building function."""

import difflib
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from frcnn2trt.base.errors import InputError, describe, suggest
from frcnn2trt.base.files import sha256
from frcnn2trt.model.adjust import set_options
from frcnn2trt.model.support import UserModel, examine
from frcnn2trt.model.user_code import importing_from
from frcnn2trt.spec.config import ADJUSTABLE_OPTIONS, Options


class FactoryResult(NamedTuple):
    model: UserModel
    function: Callable[..., Any]
    imported_files: list[Path]  # the user's own modules that it needed


def call_factory(factory: str, options: dict[str, Any]) -> FactoryResult:
    source, _, name = factory.rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"model.factory: {source} does not exist. The path is relative to the config file.")
    try:
        with importing_from(Path(source).parent if is_file else Path.cwd()) as imported:
            module = _import_file(Path(source)) if is_file else importlib.import_module(source)
            function = getattr(module, name, None)
            if not callable(function):
                functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
                raise InputError(f"model.factory: {source} has no function {name!r}. {suggest(name, functions)}")
            model = function(**_taken_by(function, options))
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # a training script may parse arguments on import
        raise InputError(f"model.factory {factory} failed: {describe(error)}. --verbose shows where.") from error
    result = FactoryResult(examine(model), function, list(imported.values()))
    _refuse_mistyped_options(function, options)
    # A function may lack `**options`, or fail to pass them on. One that names an option has dealt with it.
    named = inspect.signature(function).parameters
    set_options(result.model.core, {key: value for key, value in options.items() if key not in named})
    return result


def _taken_by(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters if options else {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {
        key: value for key, value in options.items() if takes_any or key in parameters or key not in ADJUSTABLE_OPTIONS
    }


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
