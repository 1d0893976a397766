"""A detector as pure torch functions from raw items to verdicts, which the ONNX export traces.

Images are `(n, H, W, C)`, as a camera gives them. A verdict is a list of tensors: the scores, the
p-values, the heat maps if the detector has any, and the outlier flags.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ..data.masks import region_at
from ..detection.fitted import FittedDetector
from ..detection.scorer import RawScores
from ..inspection.alignment import on_photo
from ..inspection.heat import resampled
from ..inspection.member import Maps, Member
from ..inspection.reading import Batch, Features
from ..inspection.tiling import Span, Tile, kept_positions, stitch
from .resizing import length_of, pillow_lengths

_LUMA = (19595 / 2**16, 38470 / 2**16, 7471 / 2**16)  # Pillow's; the sums are exact


class Served(nn.Module):
    def __init__(self, detector: FittedDetector, score: str) -> None:
        super().__init__()
        detector = detector.portable()  # the serving machine is unknown
        self.extraction, self.scorer = detector.extraction.cpu(), detector.scorer.cpu()
        self.spec, self.wanted, self.score = detector.spec.input, detector.spec.wanted, score
        self.tiling = detector.spec.tiling
        self.thresholds, self.threshold = detector.thresholds, detector.thresholds.threshold(score)
        self.channels = 1 if self.spec.reading.grey or self.spec.shape[0] == 1 else 3
        region = self.spec.reading.region
        self.region = torch.tensor(region_at(region)) if region else None

    def score_rows(self, rows: Tensor) -> list[Tensor]:
        rows = self.spec.reading.converted(rows)
        return self._verdict(self._predict(rows), rows)

    def read(self, images: Tensor) -> list[Tensor]:
        """Return the images as uint8 `(n, C, H, W)`, and the lengths that they must be resized to.

        This mirrors the conversions that `nni_nads.data` makes with NumPy and Pillow.
        """
        colours = torch.arange(3) * (torch.tensor(images.shape[3]) > 1)  # never a fourth channel
        pixels = images.permute(0, 3, 1, 2).index_select(1, colours)
        if levels := self.spec.reading.levels:
            scaled = (pixels - levels.low) * (255 / (levels.high - levels.low))
            pixels = scaled.clamp(0, 255).round().to(torch.uint8)
        if self.channels == 1:
            luma = (pixels * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
            pixels = (luma + 0.5).to(torch.uint8)
        if self.region is not None:
            pixels = torch.where(_stretched(self.region, pixels.shape[2:]), pixels, 0)
        size = torch.tensor(pixels.shape[2:])
        if (tiling := self.tiling) is None:
            return [pixels, *pillow_lengths(size, torch.tensor(self.spec.shape[1:]))]
        sizes = [tiling.stride * tiling.grid(size, scale) for scale in self.wanted]
        return [
            pixels,
            *(lengths[axis] for lengths in (tiling.read_size(size), *sizes) for axis in (1, 0)),
        ]

    def score_images(self, images: Tensor, transposed: Tensor) -> list[Tensor]:
        """Return the verdict on `images`, given their resized and transposed pixels."""
        return self._verdict(self._predict(transposed.mT.expand(-1, *self.spec.shape)), images)

    # A tiled photo is scored in steps, so that the backbone can see one tile at a time.

    def aligned(self, pixels: Tensor) -> list[Tensor]:
        """Return the photo cropped and rotated to its part, and the affine pose of that crop."""
        assert self.tiling is not None
        if self.tiling.alignment is None:
            return [pixels.clone(), torch.eye(2, 3)]
        return list(self.tiling.aligned(pixels))

    def cut(self, pixels: Tensor) -> list[Tensor]:
        """Cut a resized photo into tiles. Return them, their places, and their tops and lefts."""
        tiling = self.tiling
        assert tiling is not None
        grid = torch.tensor(pixels.shape[2:]) // tiling.stride
        lengths, (tops, lefts) = tiling.layout(grid)
        rows, columns = map(length_of, lengths)

        def covered(starts: Tensor, length: int) -> Tensor:
            """Return the tiles' pixel indices `(tiles, length, stride)` along one axis."""
            patches = starts[:, None] + torch.arange(length)
            return tiling.stride * patches[..., None] + torch.arange(tiling.stride)

        tiles = pixels[0][:, covered(tops, rows)][..., covered(lefts, columns)]
        tiles = tiles.permute(1, 4, 0, 2, 3, 5, 6).flatten(0, 1).expand(-1, 3, -1, -1, -1, -1)
        # A place is a tile's top and left, and the height and width of the photo's grid.
        places = torch.stack(torch.broadcast_tensors(tops[:, None], lefts, *grid), 2).flatten(0, 1)
        return [tiles, places, tops, lefts]

    def maps_of_tile(self, scale: int, tile: Tensor, place: Tensor) -> list[Tensor]:
        """Score a tile `(1, 3, rows, stride, columns, stride)` as `(1, maps, rows, columns)`.

        That input shape tells the tracer that the tile's sides are whole numbers of patches. At the
        first member's scale, the tile's embedding is returned too.
        """
        (_, _, rows, stride, columns, _), (top, left, height, width) = tile.shape, place[0]
        spans: Any = [(top, rows, height), (left, columns, width)]  # with tensors for numbers
        pixels = tile.reshape(1, 3, rows * stride, columns * stride)
        grids = self.extraction(pixels, self.wanted[scale])
        features = Features(Tile(scale, *map(Span._make, spans)), grids)
        outputs = [m(features) for m in self.scorer.members if m.spec.scale == scale]
        maps = torch.stack([x for output in outputs for x in output if x is not None], dim=1)
        return [maps, *self.scorer.describe(features)]

    def stitched(self, maps: Tensor, tops: Tensor, lefts: Tensor) -> list[Tensor]:
        """Stitch the maps of all tiles into the photo's, of shape `(maps, rows, columns)`."""
        kept = [
            kept_positions(starts, length, length_of(starts[-1] + length))
            for starts, length in zip((tops, lefts), maps.shape[2:], strict=True)
        ]
        return [stitch(maps.unflatten(0, (tops.shape[0], lefts.shape[0])), *kept)]

    def score_maps(
        self, photo: Tensor, pose: Tensor, descriptions: Tensor, *maps: Tensor
    ) -> list[Tensor]:
        """Return the verdict on a photo, given its tiles' embeddings and each scale's maps."""
        left = {scale: iter(x.split(1)) for scale, x in zip(self.wanted, maps, strict=True)}
        outputs = [Maps(*islice(left[m.spec.scale], _count_maps(m))) for m in self.scorer.members]
        description = descriptions.mean(0, keepdim=True)
        found = self.scorer.joined({}, outputs, description)
        if self.tiling and self.tiling.alignment and found.heat is not None:
            found = found._replace(heat=on_photo(found.heat.float(), pose))
        return self._verdict(found, photo)

    def count_maps(self, scale: int) -> int:
        return sum(_count_maps(m) for m in self.scorer.members if m.spec.scale == scale)

    def _predict(self, items: Tensor) -> RawScores:
        return self.scorer(Batch.of_items(range(0), self.extraction(items, self.wanted[0])))

    def _verdict(self, found: RawScores, items: Tensor) -> list[Tensor]:
        raw = found.scores[self.score]
        scores = self.thresholds.scores(raw, found.kind, found.figures, self.score)
        if items.is_floating_point():  # NaN makes an item unreadable
            scores = torch.where(items.isfinite().flatten(1).all(1), scores, math.inf)
        limit = scores.new_tensor(self.threshold)  # a plain number would be rounded to float32
        p_values, is_outlier = self.thresholds.p_values(scores, self.score), scores > limit
        if found.heat is None:
            return [scores, p_values, is_outlier]
        heat = resampled(found.heat.float(), size := items.shape[1:3])
        if self.region is not None:
            heat = torch.where(_stretched(self.region, size), heat, heat.amin((1, 2), keepdim=True))
        return [scores, p_values, heat, is_outlier]


def _count_maps(member: Member) -> int:
    """Return how many maps a member gives: two if `nads update` has corrected it, else one."""
    return 1 if member.accepted is None else 2


def _stretched(mask: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a mask by nearest neighbours, summing the steps as Pillow does so that ties agree."""
    for axis, length in enumerate(size):
        step = torch.tensor(mask.shape[axis]).double() / torch.tensor(length)
        centres = torch.cat([step[None] / 2, step.expand(length)]).cumsum(0)[:-1]
        mask = mask.index_select(axis, centres.long())
    return mask
