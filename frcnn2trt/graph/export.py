"""The static model as a finished, checked ONNX graph."""

import onnx

from frcnn2trt.config import Target
from frcnn2trt.contract import Contract
from frcnn2trt.errors import StageError, describe
from frcnn2trt.graph import causes
from frcnn2trt.graph.assemble import StaticModel
from frcnn2trt.graph.onnx_file import write_contract
from frcnn2trt.graph.plugin import append_plugin
from frcnn2trt.graph.rules import check_rules
from frcnn2trt.graph.simplify import simplify
from frcnn2trt.graph.trace import trace
from frcnn2trt.progress import Progress, megabytes
from frcnn2trt.runtime.images import find_images


def export_graph(static: StaticModel, target: Target, progress: Progress) -> onnx.ModelProto:
    contract = static.contract
    calibration = (
        find_images(target.calibration.images) if target.precision == "int8" and target.calibration.images else None
    )
    with progress.stage("Export") as stage:
        model = trace(static)
        traced_nodes = len(model.graph.node)
        stage.result = f"{traced_nodes:,} nodes, {contract.inputs[0]}"
    with progress.stage("Simplify") as stage:
        model = simplify(model)
        stage.result = f"{traced_nodes:,} -> {len(model.graph.node):,} nodes"
    handovers = set(static.wrapper.handover_names)
    for output in [each for each in model.graph.output if each.name in handovers]:
        model.graph.value_info.append(output)
        model.graph.output.remove(output)
    if calibration:
        from frcnn2trt.graph.quantize import quantize  # a second to import

        for note in calibration.notes:
            progress.notice(note)
        with progress.stage("Quantise") as stage:
            model = quantize(model, contract, calibration, stage)
            stage.result = f"INT8, calibrated on {len(calibration.paths)} images"
    if contract.graph.nms == "efficientnms":
        settings = static.wrapper.detections.settings
        names = [tensor.name for tensor in contract.outputs]
        append_plugin(model, names, settings.score_thresh, settings.nms_thresh, contract.detections)
    write_contract(model, contract)
    with progress.stage("Check graph") as stage:
        check_graph(model, contract)
        stage.result = f"all rules hold, {megabytes(model.ByteSize())}"
    return model


def check_graph(model: onnx.ModelProto, contract: Contract) -> None:
    # Every profile of ours starts at 1, so a dynamic axis is never empty.
    allowed = {causes.WILDCARD_BESIDE_DYNAMIC}
    if contract.graph.roi_align == "native":
        allowed.add(causes.ROI_ALIGN)
    if contract.graph.nms == "efficientnms":
        allowed.add(causes.CUSTOM_OPERATOR)
    if findings := [finding for finding in check_rules(model) if finding.cause not in allowed]:
        raise StageError("The exported graph breaks these rules:\n" + "\n".join(each.explain() for each in findings))
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise StageError(f"ONNX's checker refuses the exported graph: {describe(error)}") from error
