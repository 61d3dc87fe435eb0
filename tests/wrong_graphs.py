"""Faults to put into a right graph, by surgery on the ONNX file. Each takes the model and changes it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

CIRCLE, SQUARE, TRIANGLE = 1, 2, 3


def rewire(model, tensor, steps):
    """Pass a tensor through `steps` wherever it is used: each an operator, a constant or None, and attributes."""
    index, maker = next((i, node) for i, node in enumerate(model.graph.node) if tensor in node.output)
    names = [f"{tensor}/fault_{len(model.graph.node)}_{number}" for number in range(len(steps))] + [tensor]
    maker.output[list(maker.output).index(tensor)] = names[0]
    for number, (op_type, constant, attributes) in enumerate(steps):
        inputs = [names[number]]
        if constant is not None:
            inputs.append(f"{names[number]}/constant")
            model.graph.initializer.append(numpy_helper.from_array(constant, inputs[1]))
        model.graph.node.insert(
            index + 1 + number, helper.make_node(op_type, inputs, [names[number + 1]], **attributes)
        )


def times(tensor, factor):
    return lambda model: rewire(model, tensor, [("Mul", np.array(factor, np.float32), {})])


def reordered(tensor, order, axis):
    return lambda model: rewire(model, tensor, [("Gather", np.array(order), {"axis": axis})])


def edit_weights(model, ending, edit):
    (tensor,) = (each for each in model.graph.initializer if each.name.endswith(ending))
    tensor.CopyFrom(numpy_helper.from_array(edit(numpy_helper.to_array(tensor).copy()), tensor.name))


def edit_setting(model, op_type, old, new):
    """A threshold of the last stage."""
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    constants |= {
        n.output[0]: numpy_helper.to_array(n.attribute[0].t) for n in model.graph.node if n.op_type == "Constant"
    }
    model.graph.initializer.append(numpy_helper.from_array(np.float32(new), "wrong_setting"))
    for node in model.graph.node:
        value = (
            constants.get(node.input[1]) if node.op_type == op_type and node.name.startswith("detections/") else None
        )
        if value is not None and value.size == 1 and value == np.float32(old):
            node.input[1] = "wrong_setting"


def swap_classes(model):
    """In the weights, so that every stage still agrees with the one before."""
    for name in ("weight", "bias"):
        edit_weights(model, f"cls_score.{name}", lambda rows: rows[[0, SQUARE, CIRCLE, TRIANGLE]])


def another_class_mask(model):
    for node in model.graph.node:
        if node.op_type == "Gather" and node.name.startswith("masks/"):
            edit_weights(model, node.input[0], lambda rows: np.roll(rows, 1, axis=0))


def hide_inner_tensors(model):
    """Then only its outputs can be judged, as with an engine."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [name.replace("box_head/logits", "hidden") for name in names]


FAULTS = {
    "classes swapped": swap_classes,
    "channels swapped": reordered("preprocess/batch", [2, 1, 0], 1),
}
HEAD_FAULTS = {
    "another class's mask": another_class_mask,
    "keypoints exchanged": reordered("det_keypoints", [0, 2, 1], 2),
}


def with_faults(folder, path, *faults):
    model = onnx.load(folder / "model.onnx")
    for fault in faults:
        fault(model)
    onnx.save(model, path)
    return path
