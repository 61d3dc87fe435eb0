"""A file's categories as a model's labels."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from frcnn2trt import InputError
from frcnn2trt.data.annotations import Annotations, CocoFile
from frcnn2trt.data.labels import Category, map_predicted
from frcnn2trt.spec.contract import class_names

PARENT = {"id": 0, "name": "things", "supercategory": "none"}


def model(names=None, count=3, first_label=1):
    """Stands in for a contract."""
    classes = class_names(
        names and ["__background__"] * first_label + names, len(names or range(count)) + 1, first_label
    )
    return SimpleNamespace(classes=classes, names_by_label=dict(list(enumerate(classes))[first_label:]))


def labels(categories, contract, used=(), first=(), has_ids=True):
    listed = [{"id": each, "name": name, "supercategory": "things"} for each, name in categories.items()]
    boxes = [{"image_id": 1, "category_id": each, "bbox": [0, 0, 9, 9]} for each in used]
    file = CocoFile(images=[{"id": 1, "file_name": "a"}], annotations=boxes, categories=[*first, *listed])
    return Annotations(Path("labels.json"), file, has_ids).labels_by_category(contract).labels


@pytest.mark.parametrize(
    ("ids", "first_label", "first", "wanted"),
    [
        ([1, 2, 3], 1, [], [1, 2, 3]),
        ([0, 1, 2], 1, [], [1, 2, 3]),
        ([30, 4, 100], 1, [], [2, 1, 3]),
        (["10", "9", "11"], 1, [], [2, 1, 3]),
        ([3, 1], 1, [], [3, 1]),
        ([1, 2, 3], 0, [], [0, 1, 2]),
        ([0, 1], 0, [], [0, 1]),
        ([1, 2, 3], 1, [PARENT], [1, 2, 3]),
        ([1, 2, 3], 1, [{"id": 0, "name": "_background_"}], [1, 2, 3]),
        ([1, 2, 3], 0, [PARENT], [0, 1, 2]),
        ([1, 2], 0, [PARENT], [1, 2]),
    ],
)
def test_ids_number_an_unnamed_models_labels_whichever_have_boxes(ids, first_label, first, wanted):
    for used in ([], ids[1:], ids):
        found = labels(dict(zip(ids, "abc", strict=False)), model(first_label=first_label), used, first)
        assert [found[each] for each in ids] == wanted


@pytest.mark.parametrize(
    ("first_label", "first", "both"),
    [
        (1, [PARENT], r"\[a -> 1, b -> 2\] or as \[a -> 2, b -> 3\]"),
        (0, [], r"\[a -> 1, b -> 2\] or as \[a -> 0, b -> 1\]"),
    ],
)
def test_two_numberings_that_fit_are_both_shown(first_label, first, both):
    with pytest.raises(InputError, match=both):
        labels({1: "a", 2: "b"}, model(first_label=first_label), first=first)


def test_names_come_before_ids():
    assert labels({1: " Dog", 2: "cat", 3: "unused"}, model(["cat", "dog"]), used=[1, 2]) == {1: 2, 2: 1}
    assert labels({1: "a", 2: "A"}, model(["A", "a"])) == {1: 2, 2: 1}
    assert labels({1: "N/A", 2: "cat", 3: "N/A"}, model(["N/A", "cat", "N/A"])) == {1: 1, 2: 2, 3: 3}
    assert labels({1: "things"}, model(["things"]), first=[PARENT]) == {1: 1}
    assert labels({0: "0", 1: "1"}, model(["cat", "dog"]), used=[0]) == {0: 1, 1: 2}
    with pytest.raises(InputError, match=r"does not name: puppy \(2\)"):
        labels({1: "cat", 2: "puppy"}, model(["cat", "dog"]), used=[2])


def test_pascal_vocs_numbers_say_nothing():
    assert labels({1: "dog", 2: "cat"}, model(["cat", "dog"]), [1, 2], has_ids=False) == {1: 2, 2: 1}
    with pytest.raises(InputError, match="names and no numbers"):
        labels({1: "dog", 2: "cat"}, model(count=2), [1, 2], has_ids=False)


def test_a_results_file_shows_only_some_categories():
    def predicted(*categories):
        return map_predicted([Category(*each) for each in categories], model(["cat", "dog", "fox"]), "r.json").labels

    assert predicted([2], [3]) == {2: 2, 3: 3}
    assert predicted(["0"], ["1"]) == {"0": 1, "1": 2}
    assert predicted([7, "fox"], [9, "Cat"]) == {7: 3, 9: 1}
    assert predicted([1, "dog"], [2, "foxes"]) == {1: 2, 2: 3}
    with pytest.raises(InputError, match="1 is dog there and cat in the model"):
        predicted([1, "dog"], [2, "cat"], [3, "foxes"])
    with pytest.raises(InputError, match="pass its --annotations"):
        predicted([1], [17])
