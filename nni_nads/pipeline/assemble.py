"""The last stage: join the members into a calibrated detector."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch

from .. import hardware
from ..data.source import Source
from ..detection.calibration import calibration_of
from ..detection.ensemble import Ensemble
from ..detection.fitted import FittedDetector
from ..detection.readers import ViewReader
from ..detection.scorer import FittedScore, Scorer
from ..detection.scoring import Scored, score_batches
from ..detection.spec import WHOLE, DetectorSpec, EnsembleSpec, Term, now
from ..detection.storage import read_tensors
from ..detection.whole import WholeEnsemble
from ..files import read_json
from ..progress import Watcher
from ..scores import Evidence, planned_scores
from .cache import cached_batches
from .plan import Plan, space_sizes
from .run import Run
from .search import learned_distribution
from .suspects import gallery_of, suspicious_rows
from .whole import whole_ensemble

_SMOOTHING = 0.5  # a defect spans neighbouring positions, and noise does not
# Flows over pixels rank small images poorly, but see the light and noise that descriptions ignore.
_PIXELS_HANDICAP = 4.0


def assemble(run: Run, plan: Plan, source: Source, watch: Watcher) -> FittedDetector:
    ensembles = {view: _ensemble(run, plan, view) for view in plan.views}
    default = _default_terms(plan)
    scores = {view: _fitted_scores(run, plan, view, own) for view, own in ensembles.items()}
    whole = whole_ensemble(run, plan).to(hardware.device()) if plan.whole else None
    if whole is not None:
        scores[WHOLE] = _fitted_scores(run, plan, whole.spec.view, whole)
    scorer = Scorer(ensembles, scores, default, whole=whole, region=plan.input.reading.region)

    def score(rows: Sequence[int], task: str, **keep: bool) -> Scored:
        return score_batches(
            scorer, cached_batches(run, plan, rows), len(rows), watch, task, **keep
        )

    scored = score(range(len(plan.items)), "calibrate", embeddings=True)
    rows = suspicious_rows(plan, scored, default)
    suspects, seen = [plan.items[row] for row in rows], score(rows, "suspects", heat=True)
    gallery, shown = gallery_of(source, plan.training, torch.cat(scored.embeddings), suspects, seen)

    held_out, names = scored.of(plan.rows("calibration")), source.subset(plan.calibration).names
    calibration = calibration_of(held_out, names, run.settings.false_alarm_rate)
    specs = {view: ensemble.spec for view, ensemble in ensembles.items()}
    parts = {"ensembles": specs, "whole": whole and whole.spec, "default": default}
    spec = detector_spec(run, plan, **calibration, **parts, **shown)
    return FittedDetector(spec, ViewReader(plan.input), scorer, gallery)


def detector_spec(run: Run, plan: Plan, **parts: Any) -> DetectorSpec:
    return DetectorSpec(
        version=version("nni-nads"),
        fitted=now(),
        settings={k: v for k, v in run.settings.given().items() if k != "out"},
        input=plan.input,
        false_alarm_rate=run.settings.false_alarm_rate,
        seen=plan.seen,
        calibration_keys=plan.calibration_keys,
        **parts,
    )


def _default_terms(plan: Plan) -> list[Term]:
    views = plan.input.views
    terms = [Term(view=name, score=s) for name, view in views.items() for s in view.default_scores]
    if plan.whole:
        handicap = _PIXELS_HANDICAP if "pixels" in views else 0.0
        flows = [term.model_copy(update={"handicap": handicap}) for term in terms]
        return [Term(view=WHOLE, score="peak"), *flows]
    return terms or [Term(view=name, score="likelihood") for name in views]


def _ensemble(run: Run, plan: Plan, name: str) -> Ensemble:
    settings, view = plan.views[name], plan.input.views[name]
    distribution = learned_distribution(run, name)
    architectures = [read_json(run.result(stage, name))["architecture"] for stage in run.members]
    log_weights = torch.stack([distribution.log_prob(a) for a in architectures])  # equation 5
    if settings.weighting == "uniform":
        log_weights.zero_()
    spec = EnsembleSpec(
        space=settings.space,
        sizes=space_sizes(settings),
        architectures=architectures,
        weights=log_weights.softmax(0).tolist(),
        distribution=distribution.to_json(),
        smoothing=_SMOOTHING,
        scores=planned_scores(settings, view.form),
    )
    states = [read_tensors(run.weights(stage, name)) for stage in run.members]
    noise = torch.rand(view.shape, generator=torch.Generator().manual_seed(0))
    bfloat16 = hardware.uses_bfloat16(plan.input.precision)
    return Ensemble(spec, view, states, noise, bfloat16).to(hardware.device())


@torch.no_grad()
def _fitted_scores(
    run: Run, plan: Plan, view: str, ensemble: Ensemble | WholeEnsemble
) -> dict[str, FittedScore]:
    batches = cached_batches(run, plan, plan.rows("validation"))
    normal = Evidence.join([ensemble(batch.examples[view]) for batch in batches])
    return {name: FittedScore.fit(score, normal) for name, score in ensemble.spec.scores.items()}
