"""The detector on camera frames, and on whatever else callers pass."""

import warnings

import numpy as np
import pytest
import torch
from support import (
    SIZE,
    assert_same_detections,
    example_model,
    frames,
    pictures,
    torchvision_detections,
    wrapper_detector,
)

import frcnn2trt
from frcnn2trt.runtime.feed import make_feed


@pytest.mark.parametrize("color", ["rgb", "bgr"])
@pytest.mark.parametrize(
    ("variant", "size"), [("ranged", SIZE), ("camera", SIZE), ("any", (1080, 1920)), ("any", (97, 133))]
)
def test_frames_give_torchvisions_detections_as_arrays(exported, variant, size, color):
    given = [frame[..., ::-1] if color == "bgr" else frame for frame in frames(2, size)]
    found = frcnn2trt.load(exported(variant), color=color)(given)
    assert_same_detections(found, torchvision_detections(example_model(), pictures(2, size)))
    assert [values.dtype for values in found[0].values()] == [np.float32, np.int64, np.float32]


def test_a_frame_in_the_graphs_own_format_is_not_copied(exported):
    (frame,) = frames(1)
    assert np.shares_memory(
        make_feed([frame], frcnn2trt.load(exported("camera")).contract, color="bgr")["images"], frame
    )


@pytest.mark.parametrize("variant", ["ranged", "any"])
def test_any_iterable_will_do(exported, variant):
    def camera():
        buffer = np.empty((*SIZE, 3), np.uint8)
        for frame in frames(3):
            buffer[:] = frame
            yield buffer

    detector, expected = frcnn2trt.load(exported(variant)), torchvision_detections(example_model(), pictures(3))
    detector.batch_size = 4
    for images in (
        camera(),
        iter(pictures(3)),
        np.stack(frames(3)),
        torch.stack(pictures(3)),
        np.stack(frames(3)) / 255,
    ):
        assert_same_detections(detector(images), expected)
    assert detector(iter([])) == []


def test_min_score_is_one_number_or_by_class(exported):
    detector, model = frcnn2trt.load(exported("ranged")), example_model()
    expected = torchvision_detections(model, pictures(6))
    for min_score, by_label in ((0.999, [1, 0.999, 0.999, 0.999]), ({"square": 1.0}, [1, 0, 1, 0])):
        kept = [each["scores"] >= torch.tensor(by_label)[each["labels"]] for each in expected]
        assert not all(each.all() for each in kept)
        wanted = [
            {key: values[keep] for key, values in each.items()} for each, keep in zip(expected, kept, strict=True)
        ]
        assert_same_detections(detector(frames(6), min_score=min_score), wanted)
    for min_score, message in (({"sqare": 0.5}, "Did you mean square"), (50, "from 0 to 1")):
        with pytest.raises(frcnn2trt.InputError, match=message):
            detector(frames(1), min_score=min_score)


def test_floats_up_to_255_get_a_warning(exported):
    for images in ([pictures(1)[0] * 255], [frames(1)[0].astype(np.float32)]):
        with pytest.warns(UserWarning, match="Divide them by 255"):
            frcnn2trt.load(exported("ranged"))(images)


@pytest.mark.parametrize("frame_type", ["float32", "uint8"])
def test_a_model_that_takes_0_to_255_gets_that_in_silence(frame_type):
    model = example_model(image_mean=[123.7, 116.3, 103.5], image_std=[58.4, 57.1, 57.4])
    detector, bright = wrapper_detector(model, input={"dtype": frame_type}), [pictures(1)[0] * 255]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for images in (bright, frames(1)):
            assert_same_detections(detector(images), torchvision_detections(model, bright))


def test_on_a_cpu_a_long_list_runs_in_the_smallest_batches(exported):
    detector, sizes = frcnn2trt.load(exported("ranged"), "onnx"), []
    run = detector.runner.session.run
    detector.runner.session.run = lambda names, feed, options: (sizes.append(len(feed["images"])), run(names, feed))[1]
    assert len(detector(frames(5))) == 5
    assert sizes == [1] * 5


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (frames(1)[0], r"Pass \[frame\]"),
        ([None], "cv2.imread"),
        ([frames(1)[0].astype(int)], "got int64"),
        ("a.jpg", "got a str"),
    ],
    ids=["bare frame", "unread", "int64", "path"],
)
def test_wrong_frames_are_explained(exported, images, message):
    with pytest.raises(frcnn2trt.InputError, match=message):
        frcnn2trt.load(exported("ranged"))(images)
