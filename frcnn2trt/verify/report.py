"""The result of a verification. It needs no torch."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from frcnn2trt.verify import summary
from frcnn2trt.verify.failures import Failure
from frcnn2trt.verify.page import render_page
from frcnn2trt.verify.tally import Tally
from frcnn2trt.verify.tolerances import Tolerance

if TYPE_CHECKING:
    from frcnn2trt.verify.accuracy import Accuracy

REFERENCE, BASELINE = "torchvision", "baseline"


@dataclass
class Budget:
    name: str
    available: int
    limit: int  # of the setting; 0 where there is none to raise
    used: int = 0

    @property
    def exceeded(self) -> bool:
        return self.used > self.available

    @property
    def advice(self) -> str:
        value = self.used | 1 if self.name.endswith("rounds") else self.used
        fix = f"Set {self.name}: {value} or more" if value <= self.limit else "Raise the model's box_score_thresh"
        return f"A budget is exceeded: {self.name} is {self.available}, and these images need {self.used}. {fix}."


@dataclass(frozen=True)
class Diagnosis:
    stage: str | None
    message: str


@dataclass
class Report:
    precision: str
    tolerance: Tolerance
    classes: list[str]
    artefacts: dict[str, Tally]  # "onnx"; in FP16 "onnx_rounded"; and "engine" if it ran
    why_no_engine: str | None
    budgets: list[Budget]
    notes: list[str]
    images: int = 0
    reference_detections: int = 0
    fp16_peak: tuple[str, float] | None = None  # the layer and its largest magnitude
    int8_clipping: tuple[str, float] | None = None  # the activation that loses most to its range, and that share
    accuracy: dict[str, "Accuracy"] = field(default_factory=dict)  # of any baseline, torchvision and each artefact
    failures: list[Failure] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # what even a pass does not show
    diagnosis: Diagnosis | None = None

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def unmatched_allowed(self) -> int:
        return self.tolerance.unmatched_allowed(self.reference_detections)

    def class_name(self, label: int) -> str:
        return self.classes[label] if 0 <= label < len(self.classes) else f"label {label}"

    def agreement_table(self) -> list[list[str]]:
        """A heading row and the figures, for the terminal and the page alike."""
        return summary.agreement_table(self.artefacts, self.tolerance)

    def accuracy_table(self) -> list[list[str]]:
        return summary.accuracy_table(self.accuracy)

    def facts(self) -> list[str]:
        """What ran, and how close it came to each limit."""
        facts = [f"{name}: {tally.runtime}." for name, tally in self.artefacts.items()]
        if self.why_no_engine:
            facts.append(f"Only the ONNX file was run, not an engine, because {self.why_no_engine}.")
        if BASELINE in self.accuracy:
            facts.append("Accuracy against the baseline decides the verdict. The matching of boxes does not.")
        facts.append("Budgets used: " + ", ".join(f"{b.name} {b.used} of {b.available}" for b in self.budgets) + ".")
        return facts + summary.range_facts(self.fp16_peak, self.int8_clipping)

    def to_html(self) -> str:
        return render_page(self)

    def to_json(self) -> str:
        tallies = {name: dataclasses.replace(tally, worst=[]) for name, tally in self.artefacts.items()}
        data = dataclasses.asdict(dataclasses.replace(self, artefacts=tallies))
        for tally in data["artefacts"].values():
            del tally["worst"]
        head = {"passed": self.passed, "unmatched_allowed": self.unmatched_allowed}
        return (
            json.dumps(head | data | {"failure_details": [each.details() for each in self.failures]}, indent=2) + "\n"
        )
