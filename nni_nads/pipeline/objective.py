"""Whether a run searches for defects, or for likelihood as the paper does."""

import logging

import numpy as np
import torch.nn.functional as F

from .. import presets
from ..backbones.backbone import Backbone
from ..data.source import Source
from ..errors import NadsError
from .inputs import is_photo, open_backbone
from .run import Run
from .splits import fewest_items

log = logging.getLogger(__name__)

_MIN_SIDE = 64  # a smaller image shows no small defects
_MAX_ROW_LENGTH = 2048  # each density decomposes a square matrix of this side
_COMPARED = 16
# The cosine of a photo's vector with that of its nearest among 16. With DINOv2 the median is 0.74
# or more on inspection sets, and 0.53 or less within a class of everyday photos.
_ONE_PRODUCT = 0.62


def searches_whole_items(run: Run, source: Source) -> bool:
    """Small images and rows have no patches to speak of, so each is described as a whole."""
    settings = run.settings
    if settings.features != "auto" or settings.smallest_defect or _obstacle(run):
        return False
    if settings.preset == "paper" and not _asked_by(run):
        return False
    if len(source.shape) == 1:
        return source.shape[0] <= _MAX_ROW_LENGTH
    is_few = len(source) < fewest_items(settings.false_alarm_rate)
    return not (is_photo(source.shape) or is_few or settings.objective == "defects")


def backbone_for_defects(run: Run, source: Source) -> Backbone | None:
    """The backbone to search photos for defects with, or None if that is not the way."""
    if searches_whole_items(run, source):
        return None
    settings, asked = run.settings, _asked_by(run)
    obstacle = _obstacle(run) or ("the data is rows of numbers" if len(source.shape) == 1 else None)
    if asked and obstacle:
        raise NadsError(f"{asked} needs the search for defects, but {obstacle}.")
    is_few = len(source) < fewest_items(settings.false_alarm_rate)  # for any other way
    if not asked:
        is_small = min(source.shape[1:], default=0) < _MIN_SIDE and not is_few
        if obstacle or is_small or settings.preset == "paper":
            return None

    name = presets.DEFAULT_BACKBONE if settings.features == "auto" else settings.features
    backbone = open_backbone(name, settings)
    if not asked and not is_few and _is_varied(source, backbone):
        log.info(
            "These photos vary too much to show one product, so whole photos are modelled by "
            "likelihood. To search for small defects all the same, pass --objective defects."
        )
        return None
    return backbone


def _asked_by(run: Run) -> str | None:
    settings = run.settings
    requests = {
        "`objective`": settings.objective == "defects",
        "`defects`": run.defects is not None,
        "`smallest_defect`": settings.smallest_defect is not None,
        "The strategy fixed": settings.strategy == "fixed",
        "The space defects": settings.space == "defects",
    }
    return next((name for name, is_made in requests.items() if is_made), None)


def _obstacle(run: Run) -> str | None:
    settings = run.settings
    obstacles = {
        "the objective is likelihood": settings.objective == "likelihood",
        "`features` asks for pixels": settings.features == "none"
        or settings.features.rpartition("+")[2] == "pixels",
        "`views` is set": bool(settings.views),
        "`space` is set": "space" in settings.model_fields_set and settings.space != "defects",
    }
    return next((cause for cause, holds in obstacles.items() if holds), None)


def _is_varied(source: Source, backbone: Backbone) -> bool:
    chosen = np.random.default_rng(0).permutation(len(source))[:_COMPARED]
    images, errors = source.read(chosen, (3, presets.BACKBONE_SIDE, presets.BACKBONE_SIDE))
    images = images[[i not in errors for i in range(len(images))]]
    if len(images) < 2:
        return False
    vectors = F.normalize(backbone(images, [None])[0])
    return (vectors @ vectors.T).fill_diagonal_(-1).amax(1).median().item() < _ONE_PRODUCT
