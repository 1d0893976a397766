"""From a backbone's name to a folder with its configuration and its safetensors weights."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import NadsError
from ..files import atomic, read_json

__all__ = ["copy_model", "is_timm", "model_folder", "revision_of"]

ALIASES = {"dinov2-small": "facebook/dinov2-small", "resnet18": "timm/resnet18.a1_in1k"}
# Nothing else is fetched, so neither code nor a pickle ever arrives.
FILES = ["config.json", "preprocessor_config.json", "model.safetensors*", "model-*.safetensors"]


def model_folder(name: str, revision: str | None = None) -> Path:
    """The folder `name`, or the hub model of that name: from the cache, else downloaded."""
    folder = Path(name).expanduser()
    if name in ALIASES or not folder.is_dir():
        folder = _fetch(_repository(name), revision)
    if not (folder / "config.json").is_file():
        raise NadsError(f"The backbone {name} has no config.json.")
    if not _has_weights(folder):
        raise NadsError(
            f"The backbone {name} has no model.safetensors. "
            "Pickled weights (.bin, .pt, .pth) are never loaded."
        )
    return folder


def copy_model(source: Path, target: Path) -> None:
    """Its config.json comes last, so that it marks a whole copy."""
    for pattern in reversed(FILES) if source.resolve() != target.resolve() else ():
        for path in source.glob(pattern):
            with atomic(target / path.name) as draft:
                shutil.copyfile(path, draft)


def revision_of(folder: Path) -> str | None:
    """The hub's cache names each snapshot by its commit."""
    return folder.name if folder.parent.name == "snapshots" else None


def is_timm(folder: Path) -> bool:
    """Whether timm saved this model; transformers writes `architectures`, in the plural."""
    return "architecture" in read_json(folder / "config.json")


def _repository(name: str) -> str:
    name = ALIASES.get(name, name)
    if name.startswith((".", "~")) or Path(name).is_absolute() or name.count("/") > 1:
        raise NadsError(f"There is no backbone folder {name}.")
    if "/" in name:
        return name

    import timm

    with suppress(RuntimeError):  # a known architecture with an unknown tag
        if (weights := timm.get_pretrained_cfg(name)) and weights.hf_hub_id:
            return str(weights.hf_hub_id)
    raise NadsError(
        f"Unknown backbone {name!r}. Give {', '.join(ALIASES)}, the name of a pretrained "
        "timm model, a hub name such as google/vit-base-patch16-224, or a folder."
    )


def _fetch(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import (
        GatedRepoError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    download = partial(snapshot_download, repository, revision=revision, allow_patterns=FILES)
    with suppress(OSError, ValueError):
        cached = Path(download(local_files_only=True))
        if _has_weights(cached) and (
            is_timm(cached) or (cached / "preprocessor_config.json").is_file()
        ):
            return cached
    try:
        with _quiet_download():
            return Path(download())
    except GatedRepoError as error:
        raise NadsError(
            f"The backbone {repository} is gated. Accept its terms on its page of the Hugging "
            "Face hub, and then log in with `hf auth login`, or set HF_TOKEN."
        ) from error
    except (RepositoryNotFoundError, RevisionNotFoundError) as error:
        raise NadsError(
            f"Cannot fetch the backbone {repository}: the hub has no such model or revision. "
            "Check the name; for a private model, log in with `hf auth login`."
        ) from error
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = str(error).strip().partition("\n")[0]
        raise NadsError(
            f"Cannot fetch the backbone {repository}: {cause}\n"
            "Check the name and the network, or give a folder that holds the model."
        ) from error


def _has_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    files = read_json(index)["weight_map"].values() if index.is_file() else ["model.safetensors"]
    return all(file.endswith(".safetensors") and (folder / file).is_file() for file in files)


@contextmanager
def _quiet_download() -> Iterator[None]:
    """Hide progress bars, and the harmless tracebacks of the old filelock that NNI pins."""
    from huggingface_hub import utils

    report, had_bars = sys.unraisablehook, not utils.are_progress_bars_disabled()

    def report_unless_filelock(unraisable: Any) -> None:
        if "_lock_file_fd" not in str(unraisable.exc_value):
            report(unraisable)

    sys.unraisablehook = report_unless_filelock
    utils.disable_progress_bars()
    try:
        yield
    finally:
        sys.unraisablehook = report
        if had_bars:
            utils.enable_progress_bars()
