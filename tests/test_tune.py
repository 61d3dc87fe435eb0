import json
from dataclasses import replace

import pytest
from PIL import Image
from support import ANNOTATIONS, CONFIG, IMAGES, cli, frames

import frcnn2trt
from frcnn2trt.base.progress import QUIET, Stage
from frcnn2trt.exporter.pipeline import prepare
from frcnn2trt.judge.accuracy import loss_of
from frcnn2trt.optimize.tuning import run
from frcnn2trt.optimize.tuning.choices import Choice
from frcnn2trt.optimize.tuning.finalists import changed
from frcnn2trt.optimize.tuning.search import search
from frcnn2trt.optimize.tuning.sweep import Sweep
from frcnn2trt.proof.evidence import Evidence
from frcnn2trt.verify.baseline import measure_baseline


@pytest.fixture(scope="module")
def prepared():
    return prepare(frcnn2trt.load_config(CONFIG), QUIET)


@pytest.fixture(scope="module")
def evidence():
    return Evidence.gather(IMAGES, ANNOTATIONS)


def test_the_sweeps_shared_work_gives_what_each_config_gives_alone(prepared, evidence):
    own = Choice.of(prepared.built.model)
    choices = [
        Choice((128, 205), (1, 2), 50, 20),
        Choice((128, 205), (1, 2), 50, 4),
        Choice((128, 205), (0, 1, 2), 9, 9),
    ]
    scored = Sweep(prepared).score(choices, evidence.dataset, Stage())
    alone = [prepare(changed(prepared.config, choice.values(own, prepared.config)), QUIET) for choice in choices]
    assert [each.map for each in scored] == pytest.approx(
        [measure_baseline(each, evidence, QUIET)[1].map for each in alone], abs=1e-6
    )
    assert scored[1].map < scored[0].map
    assert scored[1].work < scored[0].work


def test_a_loss_comes_with_its_uncertainty(prepared, evidence):
    own, sweep = Choice.of(prepared.built.model), Sweep(prepared)
    full, poor = sweep.score([own, replace(own, proposals=3)], evidence.dataset, Stage())
    loss = loss_of(full.scorecard, poor.scorecard)
    assert loss.value == pytest.approx(full.map - poor.map)
    assert 0 < loss.margin < loss.value
    assert loss_of(full.scorecard, full.scorecard) == (0, 0)


def test_it_confirms_on_images_that_it_did_not_choose_on(prepared, evidence, monkeypatch):
    seen, score = [], Sweep.score
    monkeypatch.setattr(
        Sweep, "score", lambda self, *given: seen.append(set(given[1].images.names)) or score(self, *given)
    )
    found = search(prepared, evidence.dataset, 0.05, QUIET)
    assert (len(seen[0] | seen[-1]), seen[0] & seen[-1], found.images) == (8, set(), (4, 4))
    assert all(each.holds == (each.loss.value <= 0.05) for each in found.confirmations)


def test_too_few_images_and_other_peoples_files_are_refused(tmp_path):
    assert "too few" in cli(
        "tune", CONFIG, "--images", IMAGES / "shapes_1.jpg", "--write", tmp_path / "t.yaml", status=2
    )
    (tmp_path / "t.yaml").write_text("mine")
    assert "did not write" in cli("tune", CONFIG, "--images", IMAGES, "--write", tmp_path / "t.yaml", status=2)


@pytest.mark.slow
def test_it_writes_a_cheaper_config_that_passes_against_the_baseline(tmp_path):
    (tmp_path / "images").mkdir()
    for number, frame in enumerate(frames(24)):
        Image.fromarray(frame).save(tmp_path / "images" / f"{number}.png")
    options, tuned = ["--images", tmp_path / "images", "--max-map-drop", 0.03], tmp_path / "configs" / "tuned.yaml"
    output = cli("tune", CONFIG, *options, "--write", tuned, overrides=["input.batch=1"])
    assert all(part in output for part in ("stand in as labels", "It is not a time", "Chosen: fp16", "int8, min_size"))
    assert "<circle" in tuned.with_suffix(".html").read_text()
    assert "# tuned" in tuned.read_text()
    cli("convert", tuned, *options, "--baseline", CONFIG, "--out", tmp_path / "out", "--json", tmp_path / "r.json")
    assert all(
        1.5 * each["used"] <= each["available"] for each in json.loads((tmp_path / "r.json").read_text())["budgets"]
    )


@pytest.mark.slow
def test_it_says_when_nothing_is_faster(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_candidates", lambda *_: [({}, None)])
    monkeypatch.setattr(run, "_precisions", lambda *_, **__: [{"precision": "int8", "calibration.images": str(IMAGES)}])
    output = cli(
        "tune",
        CONFIG,
        "--images",
        IMAGES,
        "--write",
        tmp_path / "t.yaml",
        overrides=["precision=fp16", "input.batch=1"],
    )
    assert "Nothing is faster" in output
    assert not (tmp_path / "t.yaml").exists()
