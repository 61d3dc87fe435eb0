"""Asks the real detectron2. Run it with detectron2's Python."""

import pickle
import shutil
import tempfile
from pathlib import Path

import detectron2
import inside
from detectron2.config import get_cfg
from detectron2.data import MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model

EXAMPLE = inside.EXAMPLES / "detectron2"
GAINS = {"conv3.norm": 0.2, "anchor_deltas": 0.2, "cls_score": 3.0}


def load(path, weights=""):
    config = get_cfg()
    config.merge_from_file(str(path))
    config.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", str(weights)])
    return config


def detections(predictor, image):
    found = predictor(image)["instances"]
    results = {"boxes": found.pred_boxes.tensor, "scores": found.scores, "labels": found.pred_classes}
    results |= {key: found.get(f"pred_{key}") for key in ("masks", "keypoints") if found.has(f"pred_{key}")}
    return inside.arrays(results)


def zoo():
    return Path(detectron2.__file__).parent / "model_zoo" / "configs"


def record(folder):
    """The example's predictions: DefaultPredictor's in recording.npz, and the evaluator's in results.json."""
    config = load(EXAMPLE / "config.yaml", EXAMPLE / "model_final.pth")
    predictor = DefaultPredictor(config)

    def predict(image):
        resized = predictor.aug.get_transform(image).apply_image(image)
        return detections(predictor, image) | {"resized": resized}

    inside.save_recording(folder / "recording.npz", predict)
    register_coco_instances("shapes", {}, str(inside.ANNOTATIONS), str(inside.IMAGES))
    MetadataCatalog.get("shapes").set(keypoint_names=["a", "b", "c"], keypoint_flip_map=[])
    with tempfile.TemporaryDirectory() as scratch:
        evaluator = COCOEvaluator("shapes", tasks=["bbox"], output_dir=scratch)
        inference_on_dataset(predictor.model, build_detection_test_loader(config, "shapes"), evaluator)
        shutil.copy(Path(scratch, "coco_instances_results.json"), folder / "results.json")


def weights(*paths):
    """For each config, all its values as YAML, and its weights' shapes."""
    inside.skip_initialisation()
    return {path: (load(path).dump(), inside.shapes_of(build_model(load(path)))) for path in paths}


def stages(path):
    """Seed a model, save it beside its config in the zoo's format, and give what each stage computes."""
    predictor = DefaultPredictor(load(path))
    model, image = predictor.model, inside.images()["shapes_1"]
    inside.seed_weights(model, lambda: predictor(image), GAINS)
    saved = {"model": inside.arrays(model.state_dict()), "__author__": "Detectron2 Model Zoo"}
    path.with_suffix(".pkl").write_bytes(pickle.dumps(saved, protocol=2))
    heads = model.roi_heads
    seen = inside.watch({"backbone": model.backbone, "pooler": heads.box_pooler, "predictor": heads.box_predictor})
    found = detections(predictor, image)
    return inside.arrays(
        {
            "batch": seen["backbone"][0][0],
            "features": list(seen["backbone"][1].values()),
            "proposals": seen["pooler"][0][1][0].tensor,
            "pooled": seen["pooler"][1],
            "predictions": seen["predictor"][1],
            "detections": found,
        }
    )


if __name__ == "__main__":
    inside.main(zoo, record, weights, stages)
