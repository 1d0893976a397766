"""Pictures that mark a part of a photo: a defect's mask, or the region to look at."""

import base64
import io
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from ..errors import NadsError
from .decoding import decode_file, palette_indices

_FOLDERS = {"mask", "masks", "ground_truth", "groundtruth"}
_ENDINGS = ("_mask", "-mask", ".mask", "_gt", "_label")
_LOSSY = (".jpg", ".jpeg")
_MAX_LABEL = 32  # a mask with no higher value numbers its defects, and is no grey picture
_MAX_REGION_SIDE = 1024


def read_mask(path: Path) -> np.ndarray:
    """True where its palette's index is not 0, or else where it is white and not transparent."""
    pixels = _decoded(path)
    labels = _labels(path, pixels)
    return _white(pixels) if labels is None else labels > 0


def _decoded(path: Path) -> np.ndarray:
    try:
        return decode_file(path)
    except (NadsError, OSError, ValueError) as error:
        raise NadsError(f"Cannot read the mask {path}: {error}") from error


def _labels(path: Path, pixels: np.ndarray) -> np.ndarray | None:
    """A labelling tool's indices, with 0 for the background. A paint program's mean nothing."""
    if (indices := palette_indices(path)) is None:
        return None
    is_zero, brightness = indices == 0, pixels[..., :3].max(2)
    is_grey = (brightness == pixels[..., :3].min(2)).all()
    if not is_zero.any() and np.ptp(indices):
        return None
    if is_grey and len(np.unique(indices)) > _MAX_LABEL:  # soft edges
        return None
    if pixels.shape[2] == 4 and np.ptp(pixels[..., 3]):
        return None if pixels[is_zero, 3].any() else indices
    is_on_black = not brightness.all() and (brightness[is_zero].any() or not is_zero.any())
    return None if is_on_black and (is_grey or is_zero.mean() <= 0.5) else indices


def _white(pixels: np.ndarray) -> np.ndarray:
    pixels = pixels.astype(np.float32)
    values = pixels[..., :3].max(2)
    if pixels.shape[2] == 4 and np.ptp(alpha := pixels[..., 3]):
        values = values * (alpha > alpha.max() / 2) if np.ptp(values) else alpha
    is_numbered = values.max() <= _MAX_LABEL and (values == values.round()).all()
    return values > (0 if is_numbered else values.max() / 2)


def stretched(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return np.asarray(Image.fromarray(mask).resize((size[1], size[0]), Image.Resampling.NEAREST))


def masks_among(root: Path, names: list[str]) -> dict[str, str | None]:
    """The files that are masks by their name and by their looks, each with its photo if known."""
    photos: dict[str, list[str]] = {}
    for name in names:
        photos.setdefault(name.rpartition(".")[0], []).append(name)
    found: dict[str, str | None] = {}
    for name in names:
        stem = name.rpartition(".")[0]
        bare = next((stem[: -len(end)] for end in _ENDINGS if stem.lower().endswith(end)), stem)
        others = [other for other in photos.get(bare, ()) if other != name and other not in found]
        is_twin = bool(others) and (bare != stem or not name.lower().endswith(_LOSSY))
        is_filed = not _FOLDERS.isdisjoint(PurePosixPath(name.lower()).parts[:-1])
        if (is_twin or is_filed) and _has_two_tones(root / name):
            found[name] = others[0] if others else None
    return found


def _has_two_tones(path: Path) -> bool:
    try:
        labels = _labels(path, pixels := decode_file(path))
    except Exception:  # it stays an item, and reading it will say what is wrong
        return False
    if labels is not None and (labels == 0).mean() > 0.8:
        return True
    pixels = pixels[..., :3].max(2)
    return pixels.max() <= _MAX_LABEL or ((pixels == 0) | (pixels == pixels.max())).mean() > 0.8


def packed_region(path: Path) -> str:
    """As text, for a detector to keep."""
    image = Image.fromarray(_white(_decoded(path)))
    image.thumbnail((_MAX_REGION_SIDE, _MAX_REGION_SIDE), Image.Resampling.NEAREST)
    if image.getbbox() is None:
        raise NadsError(f"The region {path} is all black. Paint what to look at in white.")
    image.save(content := io.BytesIO(), "png")
    return base64.b64encode(content.getvalue()).decode()


@lru_cache(maxsize=4)
def region_at(packed: str, size: tuple[int, ...] | None = None) -> np.ndarray:
    region = np.asarray(Image.open(io.BytesIO(base64.b64decode(packed)), formats=["png"]))
    return region if size is None else stretched(region, size)


def confined(images: np.ndarray, packed: str | None) -> np.ndarray:
    """uint8 images `(..., H, W, C)`, black outside the region, so that nothing there counts."""
    if packed is None:
        return images
    black = np.array([0, 0, 0, 255][: images.shape[-1]], np.uint8)
    return np.where(region_at(packed, images.shape[-3:-1])[..., None], images, black)
