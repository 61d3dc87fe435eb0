"""The trtexec command that builds a graph as we would."""

import shlex
from pathlib import Path

from frcnn2trt.spec.contract import Profile


def shape_arguments(profile: Profile) -> dict[str, str]:
    """The min, opt and max shapes as NVIDIA's tools spell them. Empty if they are all the same."""
    shapes = {
        end: ",".join(f"{tensor}:{'x'.join(map(str, each[index]))}" for tensor, each in profile.items())
        for index, end in enumerate(("min", "opt", "max"))
    }
    return shapes if shapes["min"] != shapes["max"] else {}


def trtexec_line(folder: Path, profile: Profile) -> str:
    files = [f"--onnx={folder / 'model.onnx'}", f"--saveEngine={folder / 'model.plan'}"]
    shapes = [f"--{end}Shapes={value}" for end, value in shape_arguments(profile).items()]
    return shlex.join(["trtexec", *files, "--stronglyTyped", "--noTF32", *shapes])
