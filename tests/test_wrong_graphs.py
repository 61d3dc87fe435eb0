"""Every wrong graph fails, in every precision, with full lists of detections and with sparse ones."""

import numpy as np
import pytest
from support import IMAGES, SIZE, kinds_of, model_of
from wrong_graphs import FAULTS, HEAD_FAULTS, SQUARE, edit_setting, hide_inner_tensors, with_faults

import frcnn2trt
from frcnn2trt.data.samples import draw_shapes

FULL_AND_ROUNDED = [pytest.param(each, marks=pytest.mark.slow) for each in ("fp16-full", "int8-full")]
GRAPHS = ["ranged", "fp16", "int8-pairs", "fp32-full", *FULL_AND_ROUNDED]
# The example is blind to colour, so in low precision only its first stage shows exchanged channels.
SEEN_ONLY_INSIDE = {"channels swapped"}


@pytest.fixture
def verified(exported, tmp_path):
    def report_on(variant, *faults, images=IMAGES):
        return frcnn2trt.verify_model(
            model_of(variant), with_faults(exported(variant), tmp_path / "m.onnx", *faults), images
        )

    return report_on


@pytest.mark.parametrize("variant", GRAPHS)
def test_the_untouched_graph_passes(verified, variant):
    for faults in ([], [hide_inner_tensors]):
        report = verified(variant, *faults)
        assert (report.failures, report.caveats) == ([], [])
        assert (report.reference_detections == 3 * 8) == variant.endswith("full")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("variant", GRAPHS)
def test_a_wrong_graph_fails(verified, variant, fault):
    """By its outputs alone where that can be done, since an engine has no others."""
    hidden = [] if fault in SEEN_ONLY_INSIDE else [hide_inner_tensors]
    assert kinds_of(verified(variant, FAULTS[fault], *hidden)) - {"malformed", "nothing_compared"}


@pytest.mark.parametrize("variant", GRAPHS[:3])
def test_a_threshold_that_costs_one_or_two_boxes_is_found_in_its_stage(verified, variant):
    assert "stage" in kinds_of(verified(variant, lambda model: edit_setting(model, "Greater", 0.05, 0.9)))


@pytest.mark.parametrize("fault", ["a class dropped", "classes swapped", "classes merged"])
@pytest.mark.parametrize("variant", GRAPHS[:3])
def test_a_rare_class_counts(verified, variant, fault):
    rare = 3 if fault == "classes merged" else SQUARE
    scenes = [draw_shapes(seed, *SIZE) for seed in range(120)]
    common = [each for each in scenes if set(each.labels) <= {1, 2, 3} - {rare, 1 if fault == "classes swapped" else 0}]
    images = [np.array(each.image) for each in [*common[:14], next(s for s in scenes if s.labels.count(rare) == 1)]]
    assert "class" in kinds_of(verified(variant, FAULTS[fault], hide_inner_tensors, images=images))


@pytest.mark.parametrize(
    "variant", ["heads", *(pytest.param(each, marks=pytest.mark.slow) for each in ("heads-fp16", "heads-int8"))]
)
@pytest.mark.parametrize(("kind", "fault"), [(kind, name) for kind, faults in HEAD_FAULTS.items() for name in faults])
def test_wrong_masks_and_keypoints_fail_and_are_named(verified, variant, kind, fault):
    report = verified(variant, HEAD_FAULTS[kind][fault])
    assert (kinds_of(report), report.diagnosis.stage) == ({kind}, kind)
    assert kind in {each.kind for each in report.artefacts["onnx"].listed}
