"""Every node is named `stage/...`, so that profiles, INT8 and diagnoses can tell the stages apart."""

STAGES = ("preprocess", "backbone", "proposals", "pooling", "box_head", "detections")


def stage_of(name: str) -> str | None:
    prefix = name.partition("/")[0]
    return prefix if prefix in STAGES else None
