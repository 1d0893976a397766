"""From a source to the examples that a detector scores."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from .. import hardware
from ..data.batches import read_batches, read_whole
from ..data.mismatch import check_colour
from ..data.repeats import digest, digests
from ..data.source import Shape, Source
from ..errors import NadsError
from ..views.observer import Examples, InputSpec, Observer
from ..views.optics import resized
from ..views.patches import PatchObserver
from .scoring import Observed
from .spec import PHOTO, InspectionSpec


class ViewReader(nn.Module):
    """Reads all items at one shape."""

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.spec, self.observer = spec, Observer(spec)
        self.shape: Shape = spec.shape
        self.batch_size = spec.batch_size

    def forward(self, items: Tensor) -> Examples:
        return self.observer(items)

    def digests(self, source: Source) -> Iterator[bytes | NadsError]:
        return digests(source, self.shape)

    def observe(self, source: Source) -> Iterator[Observed]:
        for indices, items, errors in read_batches(source, self.shape, self.batch_size):
            with hardware.full_float32():
                examples = self(items.to(hardware.device()))
            yield Observed(indices, examples, errors)


class PhotoReader(nn.Module):
    """Reads each photo in its own proportions."""

    batch_size = 1

    def __init__(self, spec: InputSpec, inspection: InspectionSpec) -> None:
        super().__init__()
        self.optics, self.wanted = inspection.optics, inspection.wanted
        self.observer = PatchObserver(spec.load_backbone(), self.optics, inspection.layers)
        self.shape: Shape = (3, *self.optics.typical)

    def forward(self, items: Tensor) -> Examples:
        """A batch is taken for photos of the typical size, and resized if it is not."""
        typical = self.optics.typical
        items = resized(items, self.optics.read_size(typical))
        return {PHOTO: self.observer(items, typical, self.wanted)}

    def digests(self, source: Source) -> Iterator[bytes | NadsError]:
        return read_whole(source, lambda pixels: digest(check_colour(pixels, source.reading)))

    def observe(self, source: Source) -> Iterator[Observed]:
        photos = read_whole(source, lambda own: self.optics.read(check_colour(own, source.reading)))
        for index, photo in enumerate(photos):
            errors = {}
            if isinstance(photo, NadsError):
                errors[index], photo = str(photo), self.optics.read(np.zeros((2, 2, 1), np.uint8))
            looks = self.observer(photo.batch(), photo.size, self.wanted)
            yield Observed(range(index, index + 1), {PHOTO: looks}, errors, [photo.size])


Reader = ViewReader | PhotoReader


def reader_for(spec: InputSpec, inspection: InspectionSpec | None) -> Reader:
    return ViewReader(spec) if inspection is None else PhotoReader(spec, inspection)
