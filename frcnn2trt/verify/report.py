"""The result of a verification."""

import dataclasses
import json
from dataclasses import dataclass, field

from frcnn2trt.verify.accuracy import Accuracy
from frcnn2trt.verify.budgets import Budget
from frcnn2trt.verify.clipping import MAX_CLIPPED
from frcnn2trt.verify.diagnose import Diagnosis
from frcnn2trt.verify.matching import Tolerance
from frcnn2trt.verify.page import render_page
from frcnn2trt.verify.tally import Tally

REFERENCE = "torchvision"


@dataclass
class Report:
    precision: str
    tolerance: Tolerance
    classes: list[str]
    artefacts: dict[str, Tally]  # "onnx", and "engine" if it ran
    why_no_engine: str | None
    budgets: list[Budget]
    notes: list[str]
    images: int = 0
    reference_detections: int = 0
    fp16_peak: tuple[str, float] | None = None  # the layer and its largest magnitude
    int8_clipping: tuple[str, float] | None = None  # the activation that loses most to its range, and that share
    accuracy: dict[str, Accuracy] = field(default_factory=dict)  # of torchvision and of each artefact
    failures: list[str] = field(default_factory=list)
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
        tallies, limit = self.artefacts.values(), self.tolerance
        total = max(self.reference_detections, 1)
        rows = [
            ["", *self.artefacts, "tolerance"],
            ["matched", *(f"{each.matched:,} ({each.matched / total:.2%})" for each in tallies), ""],
            ["outside tolerance", *(f"{each.outside_tolerance:,}" for each in tallies), ""],
            ["missing", *(f"{each.missing:,}" for each in tallies), ""],
            ["extra", *(f"{each.extra:,}" for each in tallies), ""],
            ["unmatched", *(f"{each.unmatched:,}" for each in tallies), f"{self.unmatched_allowed:,}"],
            [
                "worst matched box",
                *(f"{each.worst_box_error:.2g} px" for each in tallies),
                f"{limit.box_px:g} px or {limit.box_share * 100:g}% of its side",
            ],
            ["worst matched score", *(f"{each.worst_score_error:.2g}" for each in tallies), f"{limit.score:g}"],
        ]
        if limit.rounded:
            rows.insert(5, ["tipped at the score threshold", *(f"{each.borderline:,}" for each in tallies), ""])
        if any(each.outside_tolerance for each in tallies):
            rows.append(["worst box of any pair", *(f"{each.worst_paired_box_error:.2g} px" for each in tallies), ""])
            rows.append(["worst score of any pair", *(f"{each.worst_paired_score_error:.2g}" for each in tallies), ""])
        return rows

    def accuracy_table(self) -> list[list[str]]:
        sides = self.accuracy.values()
        if not sides:
            return []
        return [
            ["", *self.accuracy],
            ["mAP", *(f"{side.map:.3f}" for side in sides)],
            ["mAP50", *(f"{side.map50:.3f}" for side in sides)],
            *(
                [f"AP {name}", *(f"{side.per_class[name]:.3f}" for side in sides)]
                for name in self.accuracy[REFERENCE].per_class
            ),
        ]

    def facts(self) -> list[str]:
        """What ran, and how close it came to each limit."""
        facts = [f"{name}: {tally.runtime}." for name, tally in self.artefacts.items()]
        if self.why_no_engine:
            facts.append(f"Only the ONNX file was run, not an engine, because {self.why_no_engine}.")
        facts.append("Budgets used: " + ", ".join(f"{b.name} {b.used} of {b.available}" for b in self.budgets) + ".")
        if self.fp16_peak:
            facts.append(f"Largest FP16 activation: {self.fp16_peak[1]:.4g} of 65504, in {self.fp16_peak[0]}.")
        if self.int8_clipping:
            name, share = self.int8_clipping
            facts.append(f"Worst INT8 clipping: {share:.1%} of the signal, of {MAX_CLIPPED:.0%} allowed, at {name}.")
        return facts

    def to_html(self) -> str:
        return render_page(self)

    def to_json(self) -> str:
        tallies = {name: dataclasses.replace(tally, worst=[]) for name, tally in self.artefacts.items()}
        data = dataclasses.asdict(dataclasses.replace(self, artefacts=tallies))
        for tally in data["artefacts"].values():
            del tally["worst"]
        return json.dumps({"passed": self.passed, "unmatched_allowed": self.unmatched_allowed, **data}, indent=2) + "\n"
