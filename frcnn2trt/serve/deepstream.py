"""A folder for DeepStream: an nvinfer config, labels, and a graph that NVIDIA's EfficientDet parser reads."""

import copy
import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from frcnn2trt.artefact.folder import Folder, Source
from frcnn2trt.base.errors import InputError
from frcnn2trt.base.files import explaining_write_errors, prepare_folder, write_files
from frcnn2trt.base.progress import Progress
from frcnn2trt.base.templates import render
from frcnn2trt.engine.profile import trtexec_line
from frcnn2trt.serve.shipping import labels_file, open_for_shipping
from frcnn2trt.spec.contract import Contract

# NvDsInferParseCustomEfficientDetTAO takes exactly these four, and boxes with y first.
_PARSER_NAMES = {
    "num_dets": "num_detections",
    "det_boxes": "detection_boxes",
    "det_scores": "detection_scores",
    "det_classes": "detection_classes",
}
_PLAN = "model.plan"
_Y_FIRST = "deepstream/y_first"


def write_deepstream(
    folder: Folder, out: Path, *, replace: bool, ignore_verdict: bool, progress: Progress
) -> list[Path]:
    source = Source.of(folder, open_for_shipping(folder, False, ignore_verdict, progress))
    contract = source.contract
    _check_input(contract)
    line = trtexec_line(Path(), contract.profile())
    names = [name.replace(";", ",") for name in contract.classes]  # nvinfer splits labels at semicolons
    config = render("serve/nvinfer.txt.j2", contract=contract, outputs=_PARSER_NAMES.values(), trtexec=line)
    contents = {
        out / "model.onnx": for_the_parser(source.model).SerializeToString(),
        out / "labels.txt": labels_file(names).encode(),
        out / "nvinfer.txt": config.encode(),
    }
    if out.resolve() == folder.path.resolve():
        raise InputError(f"{out} is the converted folder, whose graph would be replaced. Choose another.")
    if not replace and (taken := [path for path in (*contents, out / _PLAN) if path.exists()]):
        raise InputError(f"{taken[0]} exists. Pass --force to replace it, or choose another folder.")
    prepare_folder(out)
    _set_stale_plan_aside(out, contents[out / "model.onnx"], progress)
    write_files(contents)
    if contract.graph.exact_output:
        progress.notice(
            "NVIDIA's parser does not report a budget that ran out. Your pipeline must read that from the second value "
            f"of num_detections, as {out / 'nvinfer.txt'} says."
        )
    if dropped := [each.name for each in contract.outputs if each.name not in (*_PARSER_NAMES, "det_exact")]:
        progress.notice(f"The parser reads boxes only, so this graph lacks {', '.join(dropped)}.")
    return list(contents)


def for_the_parser(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose outputs have the names and the order of coordinates that the parser reads."""
    model = copy.deepcopy(model)
    graph = model.graph
    ours = {each.name: copy.deepcopy(each) for each in graph.output}
    del graph.output[:], model.metadata_props[:]  # it no longer keeps our contract
    graph.initializer.append(numpy_helper.from_array(np.array([1, 0, 3, 2], np.int32), _Y_FIRST))
    for name, theirs in _PARSER_NAMES.items():
        if name == "det_boxes":
            graph.node.append(helper.make_node("Gather", [name, _Y_FIRST], [theirs], axis=2))
        elif name == "num_dets" and "det_exact" in ours:  # the parser reads only the first value
            graph.node.append(helper.make_node("Concat", [name, "det_exact"], [theirs], axis=1))
            ours[name].type.tensor_type.shape.dim[1].dim_value = 2
        else:
            graph.node.append(helper.make_node("Identity", [name], [theirs]))
        ours[name].name = theirs
        graph.output.append(ours[name])
    return model


def _set_stale_plan_aside(out: Path, graph: bytes, progress: Progress) -> None:
    """nvinfer would go on serving the earlier graph's engine, under the new labels."""
    plan, earlier_graph = out / _PLAN, out / "model.onnx"
    with explaining_write_errors(plan):
        if not plan.exists() or (earlier_graph.is_file() and earlier_graph.read_bytes() == graph):
            return
        names = (f"earlier.{number}.plan" for number in itertools.count(1))
        aside = plan.rename(next(out / name for name in names if not (out / name).exists()))
    progress.notice(f"{plan} was built from another graph, and is now {aside.name}. Build it again.")


def _check_input(contract: Contract) -> None:
    frames = contract.input
    if frames.size is None or (frames.dtype, frames.layout) != ("float32", "nchw") or contract.channels not in (1, 3):
        raise InputError(
            "DeepStream feeds planar floats of one size, in one channel or three. Export with a fixed input.size, "
            "and with the default input.dtype and input.layout."
        )
    if frames.batch.min > 1:
        raise InputError("DeepStream's batches can be short. Export with an input.batch that starts at 1.")
