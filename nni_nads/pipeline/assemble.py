"""The last stage: join the members into ensembles, and those into a calibrated detector."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from .. import hardware
from ..data.source import Source
from ..densities.base import Output
from ..detection.calibration import calibrate, screened
from ..detection.ensemble import Ensemble
from ..detection.fitted import FittedDetector
from ..detection.kinds import Kinds
from ..detection.member import outputs_of
from ..detection.operating_point import expectation, note_anomalies, set_recall, warn_if_useless
from ..detection.pooling import HOTTEST, moments_of
from ..detection.scorer import Scorer
from ..detection.scoring import Scored
from ..detection.screening import listed, tell_left_out
from ..detection.spec import (
    DetectorSpec,
    EnsembleSpec,
    HeatSpec,
    InspectionSpec,
    MemberSpec,
    Term,
    now,
    wanted_by,
)
from ..detection.words import in_words
from ..extractors.extraction import Batch
from ..extractors.frame import FRAME
from ..files import write_json
from ..progress import Watcher
from ..scores import Score, planned_scores
from .cache import Entry, FeatureCache
from .fitting import weighted
from .inputs import SEEN_SHARE
from .latency import tell_latency
from .members import Trained, label_bits, trained_member
from .objective import Labels
from .plan import PHOTO, WHOLE, Plan
from .run import ASSEMBLE
from .screening import Screening, fitted_kinds
from .search import chosen_scales, learned_distribution, screening
from .survey import known_defects
from .suspects import gallery_of
from .trade import trades

log = logging.getLogger(__name__)

# Flows over pixels rank small images poorly, but see the light and noise that descriptors ignore.
_PIXELS_OFFSET = 4.0
_MAX_HEAT_SIDE, _SURROUND, _CAP = 256, 8.0, 3.0
_MIN_FOR_TYPICALITY = 8  # normal items
_SMALL_DEFECT = 10  # pixels; a detector that misses larger ones says so, unless that was asked for


@torch.no_grad()
def assemble(cache: FeatureCache, source: Source, watch: Watcher) -> FittedDetector:
    run, plan, trained = cache.run, cache.plan, {}
    found = screening(cache, watch)
    for name, ensemble in plan.ensembles.items():
        own = trained[name] = [
            t for s in run.members if (t := trained_member(cache, s, name, watch))
        ]
        if plan.validation and not ensemble.is_of_flows:
            bits = label_bits(
                Labels.of(cache.listing()), [t.maps for t in own], [t.member.spec for t in own]
            )
            write_json(run.result(ASSEMBLE, name), {"label_bits": bits})
    assembly = Assembly(cache, trained, found, watch)
    detector, items = assembly.detector, assembly.references + plan.calibration
    scored = assembly.score(cache.entries(items), "calibrate", embeddings=True)
    assembly.calibrate(scored, source.names, lambda exact, own: exact.score(source.subset(own)))
    if run.settings.recall and (known := known_defects(run, plan.input.reading)):
        log.info(set_recall(detector, known, run.settings.recall, watch))
    detector.gallery = gallery_of(
        detector,
        source,
        assembly.good,
        items,
        scored,
        found.suspects,
        lambda own: assembly.score(cache.entries(own), "suspects", heat=True),
    )
    _tell(assembly, source)
    if inspection := detector.spec.inspection:
        tell_latency(detector, source.subset(assembly.good), run.settings.latency)
        inspection.trades = trades(trained[PHOTO], cache, source.subset(assembly.good[:1]))
    return detector


class Assembly:
    """A detector of trained members, which scores cached items as if it had never seen them."""

    def __init__(
        self,
        cache: FeatureCache,
        trained: Mapping[str, Sequence[Trained]],
        found: Screening,
        watch: Watcher,
    ) -> None:
        self.cache, self.found, self.watch, plan = cache, found, watch, cache.plan
        members = [own for each in trained.values() for own in each]
        self.maps = [] if plan.calibration else [own.maps for own in members]
        self.references = plan.references(chosen_scales(cache))
        self.good = [item for item in self.references if item not in found.suspects]
        self.by_kind = found.by_kind(self.good)
        ensembles = {name: self._ensemble(name, own) for name, own in trained.items()}
        scorer = Scorer(ensembles, _default_terms(plan, ensembles), plan.input.extractors)
        kinds = fitted_kinds(cache, members[0].member.spec, self.good, found)
        scorer.kinds = kinds.to(hardware.device())
        self.detector = FittedDetector(_spec(cache, scorer), cache.extraction, scorer, gallery=None)
        self.calibrating: list[int] = []
        if scorer.kind_count > 1:
            kinds.levels = self._levels(members) if self.maps else None
            self._level_heat(kinds)

    def score(self, entries: Sequence[Entry], task: str, **keep: bool) -> Scored:
        spec, count = self.detector.spec, sum(len(entry.items) for entry in entries)
        batches: Iterable[Batch] = self.cache.batches(entries, spec.wanted)
        if self.maps:
            first = spec.members[0]
            wanted = {first.scale: [first.extractor, *spec.input.extractors.keys() & {FRAME}]}
            batches = (
                batch._replace(maps=[own[entry.name].to(hardware.device()) for own in self.maps])
                for entry, batch in zip(entries, self.cache.batches(entries, wanted), strict=True)
            )
        return self.detector.score_batches(batches, count, self.watch, task, **keep)

    def calibrate(
        self,
        scored: Scored,
        names: Sequence[str],
        score_again: Callable[[FittedDetector, list[int]], Scored] | None,
    ) -> None:
        """Given the scores of the references, and then of any held-out items."""
        plan, detector, found = self.cache.plan, self.detector, self.found
        row_of = {item: row for row, item in enumerate(self.references + plan.calibration)}
        items = plan.calibration or self.good
        scored = scored.of([row_of[item] for item in items])
        is_trusted = np.isin(items, plan.trusted + found.variants)
        rows = screened(detector, scored, is_trusted, [names[i] for i in items])
        left_out = len(found.suspects) + len(items) - len(rows)
        self.calibrating = items = [items[row] for row in rows]
        # Rounding is not all that differs between cross-fitted scores and those of new photos.
        again = (
            (lambda exact: score_again(exact, items)) if score_again and plan.calibration else None
        )
        groups, rate = list(map(plan.group, items)), self.cache.run.settings.false_alarm_rate
        calibrate(detector, scored.of(rows), groups, rate, again, left_out)
        for name, entries in self.cache.listing().items():
            if entries and (name == "known" or (name == "synthetic" and plan.input.tiling)):
                note_anomalies(detector, name, self.score(entries, f"score {name}"))

    def _ensemble(self, name: str, trained: Sequence[Trained]) -> Ensemble:
        cache, plan, device = self.cache, self.cache.plan, hardware.device()
        members = [own.member for own in trained]
        count = len(plan.validation if plan.calibration else self.by_kind[0])
        spec = _ensemble_spec(cache, name, [own.spec for own in members], count, self.found)
        ensemble = Ensemble(spec, members).to(device)
        for flow in ensemble.flows:
            flow.is_bfloat16 = hardware.uses_bfloat16(plan.input.precision)
        if plan.calibration:
            batches = cache.batches(
                cache.entries(plan.validation or self.good), wanted_by(spec.members)
            )
            ensemble.fit([outputs_of(members, batch.features, batch.without) for batch in batches])
        else:
            entries = cache.entries(self.by_kind[0])  # any others are brought to its level
            ensemble.fit(
                [[Output(own.maps[e.name].to(device)) for own in trained] for e in entries]
            )
        return ensemble

    def _levels(self, trained: Sequence[Trained]) -> Tensor:
        """See `Kinds`. Each kind's maps get the centre and the unit of their member's `moments`."""
        levels = []
        for items in self.by_kind:
            entries = self.cache.entries(items)
            specs = weighted(self.cache, [own.member.spec for own in trained], items)
            for (member, maps), spec in zip(trained, specs, strict=True):
                own = moments_of([maps[e.name] for e in entries], spec.pooling, spec.weight)
                # The centre of the maps as they are, since levels apply before the pooling, and a
                # contrast takes most of it off. The unit of the pooled ones, which make the score.
                (centre, _), (_, unit) = member.moments.tolist()
                (own_centre, _), (_, own_unit) = own.tolist()
                levels.append([gain := unit / own_unit, centre - gain * own_centre])
        return torch.tensor(levels, device=hardware.device()).unflatten(0, (-1, len(trained)))

    def _level_heat(self, kinds: Kinds) -> None:
        """So that a good image of any kind has the same background and the same hottest place."""
        plan = self.cache.plan
        scored = self.score(
            self.cache.entries(plan.validation if plan.calibration else self.good), "kinds"
        )
        if "hottest" not in scored.figures:
            return
        levels = np.stack([scored.figures[name] for name in ("background", "hottest")], axis=1)
        first, *_ = medians = {
            k: np.median(levels[scored.kinds == k], 0) for k in np.unique(scored.kinds)
        }
        for kind, (low, high) in medians.items():
            gain = np.ptp(medians[first]) / max(high - low, 1e-6)
            kinds.heat[kind] = torch.tensor([gain, medians[first][0] - gain * low])


def _spec(cache: FeatureCache, scorer: Scorer) -> DetectorSpec:
    """Without a calibration."""
    settings, plan, inspection = cache.run.settings, cache.plan, None
    if plan.input.tiling:
        patch = plan.input.tiling.patch_pixels(max(member.spec.scale for member in scorer.members))
        inspection = InspectionSpec(smallest_defect=math.ceil(round(SEEN_SHARE * patch, 6)))
    return DetectorSpec(
        version=version("nni-nads"),
        fitted=now(),
        settings={key: value for key, value in settings.given().items() if key != "out"},
        recipe=plan.recipe,
        input=plan.input,
        ensembles={name: own.spec for name, own in scorer.ensembles.items()},
        inspection=inspection,
        default=scorer.terms["default"],
        false_alarm_rate=settings.false_alarm_rate,
        calibration={},
        cross_fitted=not plan.calibration,
        overlaps=bool(plan.overlapped),
        calibration_keys=plan.calibration_keys,
        seen=plan.seen,
    )


def _ensemble_spec(
    cache: FeatureCache, name: str, members: list[MemberSpec], normal_items: int, found: Screening
) -> EnsembleSpec:
    plan, own = cache.plan, cache.plan.ensembles[name]
    distribution = learned_distribution(cache.run, name)
    log_weights, heat = torch.zeros(len(members), dtype=torch.float64), None
    if own.is_of_flows and own.settings.weighting == "probability":  # equation 5
        log_weights = torch.stack(
            [distribution.log_prob(m.flow.architecture) for m in members if m.flow]
        )
    if plan.input.tiling:
        height, width = (min(side, _MAX_HEAT_SIDE) for side in plan.input.shape[1:])
        heat = HeatSpec(size=(height, width), surround=_SURROUND, cap=_CAP)
    return EnsembleSpec(
        members=members,
        weights=log_weights.softmax(0).tolist(),
        distribution=distribution.to_json(),
        hottest=1 if own.is_of_flows else HOTTEST,
        heat=heat,
        background=found.background,
        scores=_scores(cache, name, normal_items),
    )


def _scores(cache: FeatureCache, name: str, normal_items: int) -> dict[str, Score]:
    plan, settings = cache.plan, cache.run.settings
    if plan.ensembles[name].is_of_flows:
        return planned_scores(settings, plan.input.extractors[name].form)
    scores = planned_scores(settings, "photo")
    if normal_items < _MIN_FOR_TYPICALITY:
        del scores["typicality"]
    return {"peak": scores["peak"]} if name == WHOLE else scores  # the flows beside give the rest


def _default_terms(plan: Plan, ensembles: Mapping[str, Ensemble]) -> list[Term]:
    flows = {k: plan.input.extractors[k] for k, own in plan.ensembles.items() if own.is_of_flows}
    peaks = [Term(ensemble=name, score="peak") for name in plan.ensembles if name not in flows]
    searched = {m.extractor for own in peaks for m in ensembles[own.ensemble].spec.members}
    offset = min((plan.input.extractors[name].lead for name in searched), default=0.0)
    offset += _PIXELS_OFFSET if peaks and "pixels" in flows else 0.0
    terms = [
        Term(ensemble=k, score=s, offset=offset) for k in flows for s in flows[k].default_scores
    ]
    return peaks + terms or [Term(ensemble=name, score="likelihood") for name in flows]


def _tell(assembly: Assembly, source: Source) -> None:
    detector, found, names = assembly.detector, assembly.found, source.names
    spec, counts = detector.spec, np.bincount(detector.spec.calibration_kinds)
    if spec.inspection and spec.input.tiling:
        log.info("\n  ".join(["What it looks at:", *in_words(spec)]))
        (height, width), smallest = spec.input.tiling.typical, spec.inspection.smallest_defect
        seen = f"It sees defects from about {smallest:g} pixels across, on {width}x{height}."
        if smallest > _SMALL_DEFECT and assembly.cache.run.settings.smallest_defect is None:
            log.warning(f"{seen} For smaller ones, fit again with --smallest-defect PIXELS.")
        else:
            log.info(seen)
    if len(counts) > 1:
        example = dict(zip(spec.calibration_kinds[::-1], assembly.calibrating[::-1], strict=True))
        kinds = (f"  {k + 1}: {n:,} like {names[example[k]]}" for k, n in enumerate(counts))
        log.info("Each of these kinds is calibrated by itself:\n" + "\n".join(kinds))
    for items, what in ((found.spoilt, "the detector"), (found.odd_all_over, "the threshold")):
        tell_left_out([names[item] for item in items], len(assembly.references), what)
    if rare := [names[item] for item in found.variants if item not in assembly.cache.plan.trusted]:
        log.warning(
            f"{len(rare)} photos share something rare, and are kept as a good variant: "
            f"{listed(rare)}. If that is a defect, leave them out with --exclude."
        )
    log.log(logging.WARNING if spec.estimate else logging.INFO, expectation(detector))
    warn_if_useless(detector, [names[i] for i in assembly.calibrating], spec.calibration["default"])
