"""`verify DIR`, and what a folder's verdict keeps from one verification to the next.

No engine runs here. Where a test has one, it is a stand-in that runs the graph in ONNX Runtime, to test our own logic.
"""

import json

import pytest
from predictions import rows_of, saved
from support import ANNOTATIONS, CONFIG, IMAGES, cli, example_model, kinds_of

import frcnn2trt
from frcnn2trt.runtime.onnx_runner import OnnxRunner


def stored(folder):
    return json.loads((folder / "verdict.json").read_text())


@pytest.fixture
def stand_in_engine(monkeypatch):
    """Installs one that is wrong at the given batch size, and returns the batch sizes that it is given."""

    def install(wrong_at=None):
        sizes = set()

        class StandIn(OnnxRunner):
            def __call__(self, feed):
                outputs = super().__call__(feed)
                sizes.add(len(feed["images"]))
                return outputs | {"det_boxes": outputs["det_boxes"] * (1.001 if len(feed["images"]) == wrong_at else 1)}

        monkeypatch.setattr("frcnn2trt.verify.folder.open_engine", lambda source: StandIn(source.model))
        return sizes

    return install


def test_a_stand_in_engine_is_run_at_both_ends_of_its_batch_and_the_verdict_is_recorded(converted, stand_in_engine):
    sizes = stand_in_engine()
    assert "passed: the engine matches its ONNX graph." in cli("verify", converted, "--images", IMAGES)
    assert sizes == {1, 4}
    assert stored(converted)["engine_sha256"] == json.loads((converted / "model.json").read_text())["engine"]["sha256"]


@pytest.mark.parametrize(("batch", "side"), [(1, "engine"), (4, "engine_batch_4")])
def test_a_stand_in_engine_that_is_wrong_at_one_batch_size_fails(converted, stand_in_engine, tmp_path, batch, side):
    stand_in_engine(wrong_at=batch)
    report = frcnn2trt.verify_folder(converted, IMAGES, expected=saved(rows_of(example_model()), tmp_path))
    assert {failure.artefact for failure in report.failures} == {side}
    assert "expected" in kinds_of(report)
    # Without the engine, no verification clears its failure.
    assert "which stands" in cli("verify", CONFIG, "--out", converted, "--images", IMAGES)
    assert not stored(converted)["passed"]
    stand_in_engine()
    cli("verify", converted, "--images", IMAGES, "--expected", tmp_path / "results.json")
    assert stored(converted)["passed"]


def test_with_no_engine_and_nothing_else_to_compare_a_folder_does_not_pass(exported):
    folder = exported("ranged")
    assert "No engine ran" in cli("verify", folder, "--images", IMAGES, status=1)
    assert not (folder / "verdict.json").exists()


def test_with_no_engine_labels_alone_are_no_pass(exported):
    report = frcnn2trt.verify_folder(exported("ranged"), IMAGES, annotations=ANNOTATIONS)
    assert (kinds_of(report), report.accuracy["onnx"].map > 0.8) == ({"no_engine"}, True)


def test_a_folder_is_judged_against_predictions_with_no_engine(exported, tmp_path):
    folder = exported("ranged")
    command = ("verify", folder, "--images", IMAGES, "--expected")
    cli(*command, saved(rows_of(example_model(min_size=192)), tmp_path), status=1)
    assert not stored(folder)["passed"]
    assert "it matches your predictions" in cli(*command, saved(rows_of(example_model()), tmp_path))
    assert (stored(folder)["passed"], stored(folder)["proof"]) == (True, "predictions")


def test_weaker_evidence_never_replaces_stronger(exported, tmp_path):
    folder = exported("ranged")
    verify = ("verify", CONFIG, "--out", folder)
    labelled = ("--images", IMAGES, "--annotations", ANNOTATIONS)
    cli(*verify, *labelled, "--min-map", 0.999, status=1)
    one_image = ("--images", IMAGES / "shapes_1.jpg", "--annotations", ANNOTATIONS)
    for weaker in [(), ("--images", IMAGES), one_image]:
        assert "failed an earlier verification, which stands" in cli(*verify, *weaker)
        cli("package", folder, "--triton", tmp_path / "repository", "--format", "python", status=1)
    cli(*verify, *labelled, "--min-map", 0.5)
    cli("package", folder, "--triton", tmp_path / "repository", "--format", "python")


def test_a_plain_verification_keeps_the_stronger_proof(exported, tmp_path):
    folder = exported("ranged")
    verify = ("verify", CONFIG, "--out", folder, "--images", IMAGES)
    cli(*verify, "--expected", saved(rows_of(example_model()), tmp_path))
    cli(*verify)
    assert stored(folder)["proof"] == "predictions"
