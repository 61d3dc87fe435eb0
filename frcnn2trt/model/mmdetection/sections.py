"""What every section of an MMDetection config has in common."""

from typing import Any

from frcnn2trt.model.imported.keys import Keys

OWN_SCOPES = ("mmdet", "mmcv", "mmengine", "torch")


def type_of(section: Keys, *allowed: str, what: str, default: str = "") -> str:
    """The class that a section names, which must be one of `allowed`. `what` names the feature that others ask for."""
    section.harmless("init_cfg", "pretrained")
    section.only("_scope_", *OWN_SCOPES, what="Another package's class of that name")
    name = section.read("type", Any, default)
    if isinstance(name, str) and name.partition(".")[0] in OWN_SCOPES:
        name = name.rpartition(".")[2]
    if name not in allowed:
        section.refuse("type", name, what, f"It must be {' or '.join(allowed)}.")
    return name


def first_set(section: Keys, *spellings: str) -> str:
    """Of a key's names in different releases, the one that this config uses. The first is today's."""
    return next((key for key in spellings if key in section), spellings[0])
