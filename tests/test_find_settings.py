"""Settings that weights do not record: found from images, remembered as guesses, and checked."""

import json
import re
from dataclasses import replace

import pytest
import torch
from support import (
    ANNOTATIONS,
    CONFIG,
    EXAMPLE,
    IMAGES,
    build_example,
    cli,
    enliven,
    example_model,
    kinds_of,
    read_tensor,
    static_model,
)

import frcnn2trt
from frcnn2trt.autoconfig.check import check_settings
from frcnn2trt.autoconfig.fit import Fit, Guess
from frcnn2trt.autoconfig.search import Conclusion, search_labelled, search_unlabelled
from frcnn2trt.base.progress import QUIET, Stage
from frcnn2trt.data.annotations import read_annotations
from frcnn2trt.data.images import find_images
from frcnn2trt.exporter.pipeline import prepare
from frcnn2trt.judge.accuracy import Scorecard

TRUTH = Guess.of(example_model())
WRONG = ["model.anchors={sizes: [[48], [96], [192]]}", "model.options={min_size: 800, max_size: 1333}"]


def fit_of(model):
    return Fit(model, [read_tensor(path) for path in sorted(IMAGES.iterdir())], Stage())


def checked(*overrides):
    return check_settings(prepare(frcnn2trt.load_config(CONFIG, overrides), QUIET), find_images(IMAGES), QUIET)


def test_the_example_is_found_from_far_off():
    finding = search_unlabelled(fit_of(example_model()), replace(TRUTH.scaled(4), limits=(800, 1333)))
    assert (finding.guess.sizes, finding.clear) == (TRUTH.sizes, {"sizes", "limits"})
    assert finding.guess.limits is None or 128 <= finding.guess.limits[0] <= 224  # its images are 192 high


def test_right_settings_are_left_alone():
    assert search_unlabelled(fit_of(example_model()), TRUTH).guess == TRUTH
    report = checked()
    assert (report.failures, report.notes, report.caveats) == ([], [], [])


def untrained(seed):
    torch.manual_seed(seed)
    return enliven(build_example())


@pytest.mark.slow
def test_an_untrained_model_settles_nothing():
    assert search_unlabelled(fit_of(untrained(0)), TRUTH) == Conclusion(TRUTH)


@pytest.mark.slow
def test_anchors_that_fit_better_with_no_peak_refute_a_guess_and_are_not_offered(tmp_path):
    model = untrained(5)  # by chance it is sure of anchors 4 times as large, and as sure at 8 times
    torch.save(model.state_dict(), tmp_path / "plateau.pth")
    report = checked(
        f"model.weights={tmp_path / 'plateau.pth'}",
        "model.assumed={anchors.sizes: [[24], [48], [96]]}",
        "model.anchors={sizes: [[24], [48], [96]]}",
    )
    assert kinds_of(report) == {"assumed_setting"}
    assert "Several anchor sizes fit alike" in report.failures[0]
    assert "[[" not in report.failures[0]


@pytest.mark.slow
def test_anchors_with_no_peak_are_taken_only_if_labels_prefer_them():
    """The scores stand in for an mAP, which an untrained model does not have."""
    fit = fit_of(untrained(5))
    rival = search_unlabelled(fit, TRUTH).rival
    assert rival.sizes != TRUTH.sizes
    assert search_labelled(fit, TRUTH, lambda guesses: [0.5] * len(guesses)).guess == TRUTH
    assert search_labelled(fit, TRUTH, lambda guesses: [float(each == rival) for each in guesses]).guess == rival


@pytest.mark.slow
def test_a_contradicted_guess_fails_and_a_users_own_value_is_a_note():
    fix = "model.anchors.sizes: [[24], [48], [96]]"
    guessed = checked(*WRONG, "model.assumed={anchors.sizes: [[48], [96], [192]]}")
    assert (kinds_of(guessed), fix in guessed.failures[0]) == ({"assumed_setting"}, True)
    edited = checked(*WRONG, "model.assumed={anchors.sizes: [[32], [64], [128]]}")
    assert (edited.failures, edited.caveats, fix in edited.notes[0]) == ([], [], True)


def test_a_contradicted_guess_reaches_the_verdict(exported):
    overrides = [WRONG[0], "model.assumed={anchors.sizes: [[48], [96], [192]]}"]
    output = cli(
        "verify", CONFIG, "--onnx", exported("ranged") / "model.onnx", "--images", IMAGES, overrides=overrides, status=1
    )
    assert "contradict the assumed anchors.sizes" in output


def test_the_verdict_lists_the_assumed_values_that_would_change_the_results(copy_of):
    options = {
        "min_size": 160,
        "max_size": 256,
        "box_nms_thresh": 0.5,
        "rpn_score_thresh": 0.0,
        "box_detections_per_img": 30,
    }
    assumed = {f"options.{name}": value for name, value in options.items()} | {"resize": True}
    overrides = [f"model.assumed={json.dumps(assumed)}", f"model.options={json.dumps(options)}"]
    caveat = "Still assumed, and another value would change these results: options.min_size"
    report = checked(*overrides)
    assert (report.failures, report.caveats) == ([], [f"{caveat}."])
    short = ["model.assumed={options.box_detections_per_img: 2}", "model.options.box_detections_per_img=2"]
    assert "options.box_detections_per_img" in checked(*short).caveats[0]
    # With no images, nothing can be ruled out.
    output = cli("verify", CONFIG, "--onnx", copy_of("ranged") / "model.onnx", overrides=overrides)
    assert f"{caveat}, options.max_size, options.box_nms_thresh" in output
    assert output.endswith("Verification passed, within the limits named above: it matches your own code.\n")


class Changed:
    """Scores guesses by real detections on images that were changed so as to need another setting."""

    def __init__(self, change, **options):
        self.model, self.names = example_model(**options), find_images(IMAGES).names
        self.fit = Fit(self.model, [change(read_tensor(IMAGES / name)) for name in self.names], Stage())
        self.contract = static_model(self.model, "any").contract

    def score(self, guesses):
        scores = []
        for results in self.fit.detections(guesses).values():
            scorecard = Scorecard(read_annotations(ANNOTATIONS), self.contract)
            for name, found in zip(self.names, results, strict=True):
                scorecard.add(name, (192, 256), found)
            scores.append(scorecard.map())
        return scores


MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]


@pytest.mark.parametrize(
    ("change", "count"),
    [(lambda image: (image - MEAN) / STD, 0), (lambda image: image * STD + MEAN, 2)],
    ids=["none", "twice"],
)
@pytest.mark.slow
def test_labels_settle_the_normalisation_and_the_ratios(change, count):
    changed = Changed(change)
    finding = search_labelled(changed.fit, replace(TRUTH, ratios=((1.0, 2.0, 4.0),) * 3), changed.score)
    assert (finding.guess.normalisations, finding.guess.ratios[0][1]) == (count, 1.0)
    assert {"normalisations", "ratios"} <= finding.clear
    assert not finding.guess.bgr
    assert changed.score([finding.guess])[0] > 0.95


@pytest.mark.slow
def test_init_calls_a_size_from_images_estimated_for_a_factory(tmp_path):
    mistaken = "\ndef mine():\n    return build(min_size=800, max_size=1333)\n"
    (tmp_path / "mine.py").write_text((EXAMPLE / "model.py").read_text() + mistaken)
    words = ["--factory", f"{tmp_path / 'mine.py'}:mine", "--images", IMAGES, "--annotations", ANNOTATIONS]
    assert "with an mAP of 0.9" in cli("init", EXAMPLE / "weights.pth", *words, "--out", tmp_path / "m.yaml")
    text = (tmp_path / "m.yaml").read_text()
    assert "factory: mine.py:mine  # read" in text or "factory: 'mine.py:mine'  # read" in text
    assert re.search(r"(min_size|resize): \w+  # estimated", text)
    assert "# measured" not in text
    assert (
        prepare(frcnn2trt.load_config(tmp_path / "m.yaml"), QUIET).static.contract.resize.resized((192, 256))[0] <= 224
    )
