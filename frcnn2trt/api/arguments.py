"""Arguments that several functions share."""

from pathlib import Path

from frcnn2trt.base.errors import InputError
from frcnn2trt.spec.config import Config
from frcnn2trt.spec.config_file import default_folder, load_config

PathLike = str | Path


def as_config(config: PathLike | Config) -> Config:
    return config if isinstance(config, Config) else load_config(config)


def output_folder(config: PathLike | Config, out: PathLike | None) -> Path:
    if out is not None:
        return Path(out)
    if isinstance(config, Config):
        raise InputError("A Config in memory has no name to make a folder from. Pass `out`.")
    return default_folder(Path(config))
