"""Modules that a release had under another name. Importing the old name gives the new module's contents."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "artefact.source": "artefact.folder",
    "base.ownership": "base.files",
    "base.processes": "base.errors",
    "data.dataset": "data.annotations",
    "engine.trtexec": "engine.profile",
    "experiment.engine_profile": "measure.profiles",
    "experiment.find_settings": "autoconfig.estimate",
    "experiment.host_cost": "measure.host_cost",
    "experiment.onnx_profile": "measure.profiles",
    "experiment.operations": "measure.plan",
    "experiment.plan": "measure.plan",
    "experiment.ties": "experiment.gpu_check",
    "experiment.timing": "measure.timing",
    "experiment.tuning": "optimize.tuning",
    "experiment.tuning.choices": "optimize.tuning.choices",
    "experiment.tuning.finalists": "optimize.tuning.finalists",
    "experiment.tuning.result": "optimize.tuning.result",
    "experiment.tuning.run": "optimize.tuning.run",
    "experiment.tuning.search": "optimize.tuning.search",
    "experiment.tuning.sweep": "optimize.tuning.sweep",
    "experiment.tuning.tuned_config": "optimize.tuning.result",
    "experiment.tuning.uncertainty": "judge.accuracy",
    "exporter.size_branches": "exporter.fingerprint",
    "model.adjust": "model.torchvision.adjust",
    "model.architectures": "model.torchvision.architectures",
    "model.classifiers": "model.torchvision.architectures",
    "model.draft": "autoconfig.draft",
    "model.factory": "model.torchvision.factory",
    "model.fit": "autoconfig.fit",
    "model.foreign": "model.checkpoint.contents",
    "model.heads": "model.torchvision.architectures",
    "model.old_pickles": "model.torchvision.support",
    "model.recognise": "autoconfig.recognise",
    "model.recorded": "autoconfig.recorded",
    "model.search": "autoconfig.search",
    "model.settings_found": "autoconfig.fit",
    "model.starter": "autoconfig.starter",
    "model.support": "model.torchvision.support",
    "model.unpickle": "model.checkpoint.unpickle",
    "model.user_code": "model.torchvision.factory",
    "model.weights": "model.checkpoint.weights",
    "rules.operators": "rules.checks",
    "runtime.plugin_emulation": "runtime.onnx_runner",
    "runtime.prediction": "runtime.predict.images",
    "runtime.thresholds": "runtime.inputs",
    "runtime.video_prediction": "runtime.predict.video",
    "spec.classes": "spec.contract",
    "static.copying": "static.layers",
    "static.geometry": "static.ops",
    "static.proposal_levels": "model.torchvision.adjust",
    "static.ranking": "static.ops",
    "static.rpn_head": "static.proposals",
    "static.settings": "static.description",
    "verify.accuracy": "judge.accuracy",
    "verify.agreement": "judge.agreement",
    "verify.assumptions": "autoconfig.check",
    "verify.baseline": "proof.accuracy",
    "verify.clipping": "verify.instruments",
    "verify.diagnose": "verify.stage_errors",
    "verify.drift": "judge.tally",
    "verify.evidence": "proof.evidence",
    "verify.failures": "judge.failures",
    "verify.half_rounding": "verify.instruments",
    "verify.judge_agreement": "judge.checks",
    "verify.matching": "judge.matching",
    "verify.page": "report.page",
    "verify.report": "report.report",
    "verify.summary": "report.tables",
    "verify.tally": "judge.tally",
    "verify.tolerances": "judge.tolerances",
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "frcnn2trt" and inner in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(f"frcnn2trt.{MOVED[module.__name__.partition('.')[2]]}")
        vars(module).update({name: value for name, value in vars(new).items() if not name.startswith("__")})


def keep_old_names() -> None:
    """The finder comes last, so it is asked only for modules that do not exist."""
    sys.meta_path.append(_MovedModules())
