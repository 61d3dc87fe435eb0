"""Recording a verification in its folder. Weaker evidence never replaces stronger."""

from frcnn2trt.artefact.folder import Source
from frcnn2trt.artefact.verdict import StoredFailure, Verdict, verdict_of, write_verdict
from frcnn2trt.base.errors import Frcnn2TrtError, counted
from frcnn2trt.judge.failures import FailureKind, is_engine
from frcnn2trt.verify.evidence import Evidence
from frcnn2trt.verify.report import ENGINE, ONNX, Proof, Report

_IMAGES = "images"
_ANNOTATIONS = "annotations"
_EXPECTED = "expected"
_BASELINE = "baseline"
_CONFIG = "config"  # the eager model was run
_HOW_TO_GIVE = {_CONFIG: "its config", ENGINE: "a GPU that runs the engine"}
_ABOUT_ACCURACY = (FailureKind.MAP_DROP, FailureKind.MAP_LOW, FailureKind.CLASS_DROP)
_ABOUT_BASELINE = (FailureKind.WORKING_SCORE, FailureKind.BASELINE_MASKS, FailureKind.BASELINE_KEYPOINTS)


def record_verdict(report: Report, source: Source, evidence: Evidence) -> None:
    """An earlier failure stands until a run has the evidence that found it, on as many images."""
    if source.folder is None or source.artefacts is None:
        return
    manifest = source.artefacts.manifest
    earlier = verdict_of(source)
    given = _evidence_given(report, evidence)
    kinds = {each.kind for each in report.failures}
    standing = (
        [each for each in earlier.failures if not _is_retried(each, earlier, given, report.images)] if earlier else []
    )
    # The built-in images are nothing like the user's, and a run that compares nothing shows nothing.
    if earlier and (FailureKind.NOTHING_COMPARED in kinds or (_IMAGES in earlier.evidence and _IMAGES not in given)):
        report.notes.append("The folder keeps its earlier verdict, which rests on more than this run does.")
        report.caveats += [_still_stands(each, earlier) for each in earlier.failures[:1]]
        return
    if standing and earlier:
        report.caveats.append(_still_stands(standing[0], earlier))
    failures = standing + [
        StoredFailure(
            **each.details(), needs=sorted(given & _bearing_on(each.kind, each.artefact)), images=report.images
        )
        for each in report.failures
        if each.kind != FailureKind.NO_ENGINE  # that is no fault of the folder's
    ]
    proofs = [report.proof, *([Proof(earlier.proof)] if earlier and earlier.proof and earlier.passed else [])]
    scales = [each for each in (report.smallest_scale, earlier and earlier.smallest_scale) if each]
    ran_engine = manifest.engine.sha256 if manifest.engine and ENGINE in given else None
    verdict = Verdict(
        graph_sha256=manifest.graph.sha256,
        engine_sha256=ran_engine or (earlier.engine_sha256 if earlier else None),
        passed=not failures,
        images=max(report.images, earlier.images if earlier else 0),
        failures=list({each.message: each for each in failures}.values()),
        evidence=sorted(given.union(earlier.evidence if earlier else ())),
        proof=max(proofs, key=list(Proof).index).value,
        slimming=report.slimming or (earlier.slimming if earlier else None),
        smallest_scale=min(scales, default=None),
    )
    try:
        write_verdict(source.folder, verdict)
    except Frcnn2TrtError as error:  # a read-only folder can still be verified
        report.notes.append(f"The verdict is not recorded in the folder. {error}")


def _evidence_given(report: Report, evidence: Evidence) -> set[str]:
    given = {
        _IMAGES: evidence.images is not None,
        _ANNOTATIONS: evidence.has_ground_truth,
        _EXPECTED: report.expected is not None,
        _BASELINE: report.baseline is not None,
        _CONFIG: report.reference != ONNX,
        ENGINE: ENGINE in report.artefacts,
    }
    return {name for name, is_given in given.items() if is_given}


def _bearing_on(kind: str, artefact: str | None) -> set[str]:
    """The evidence that can have had a part in a failure."""
    if kind == FailureKind.NOTHING_COMPARED:
        return set()
    needs = {_IMAGES, ENGINE} if is_engine(artefact) else {_IMAGES}
    if kind in _ABOUT_ACCURACY or kind in _ABOUT_BASELINE:
        return needs | {_ANNOTATIONS, _BASELINE}
    if kind == FailureKind.EXPECTED:
        return needs | {_EXPECTED} | (set() if artefact else {_CONFIG})
    return needs if is_engine(artefact) else needs | {_CONFIG}


def _needs(failure: StoredFailure) -> set[str]:
    """Format 2 did not say whether a baseline was given."""
    return _bearing_on(failure.kind, failure.artefact) - {_BASELINE} if failure.needs is None else set(failure.needs)


def _is_retried(failure: StoredFailure, verdict: Verdict, given: set[str], images: int) -> bool:
    needs = _needs(failure)
    return needs <= given and (_IMAGES not in needs or images >= (failure.images or verdict.images))


def _still_stands(failure: StoredFailure, verdict: Verdict) -> str:
    needs = [_HOW_TO_GIVE.get(name, f"--{name}") for name in sorted(_needs(failure))]
    retry = f" To clear it, verify with {' and '.join(needs)}" if needs else ""
    count = f", on {counted(failure.images or verdict.images, 'image')} or more" if _IMAGES in _needs(failure) else ""
    return (
        f"This folder failed an earlier verification, which stands. {failure.message}{retry}{count}{'.' * bool(retry)}"
    )
