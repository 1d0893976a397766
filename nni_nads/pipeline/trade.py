"""What each member of a finished detector costs in time, and adds in detection."""

from collections.abc import Sequence
from functools import partial

from sklearn.metrics import roc_auc_score

from ..data.source import Source
from ..detection.member import Member, outputs_of
from ..detection.spec import Trade, wanted_by
from .cache import FeatureCache
from .latency import REPEATS, milliseconds
from .members import Trained
from .objective import Labels


def trades(trained: Sequence[Trained], cache: FeatureCache, photo: Source) -> list[Trade]:
    """Of the cheapest member alone, then with the next one, and so on up to all of them."""
    if len(trained) < 2 or not cache.plan.validation:
        return []
    labels, extraction = Labels.of(cache.listing()), cache.extraction

    def work(own: Trained) -> tuple[bool, int, float]:
        extractor = extraction.spec.extractors[own.member.spec.extractor]
        depth = extractor.layer.depth if extractor.layer else 0
        return extractor.uses_backbone, own.member.spec.scale, depth

    def look(members: Sequence[Member]) -> None:
        for batch in extraction.batches(photo, wanted_by(own.spec for own in members)):
            outputs_of(members, batch.features)

    found, members, maps = [], [], []
    for member, by_name in sorted(trained, key=work):
        members.append(member)
        maps.append([by_name[entry.name] for entry in labels.entries])
        auroc = roc_auc_score(labels.signs, labels.peaks(maps, [own.spec for own in members]))
        taken = milliseconds([partial(look, members)] * REPEATS)
        found.append(Trade(added=str(member.spec), milliseconds=taken, auroc=auroc))
    return found
