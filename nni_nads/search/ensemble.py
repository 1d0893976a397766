"""The ensemble that `NADS.ensemble` returns, and how it is saved and loaded."""

import copy
import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from lightning_utilities import apply_to_collection
from pydantic import BaseModel, Field, NonNegativeInt
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from ..common.files import locked, named_if_damaged, read_versioned, write_bytes, write_json
from ..errors import NadsError
from .distribution import Architecture
from .host import Lightning, LightningModule, ModelSpace
from .likelihood import Kind, refuse_raw_pixels
from .predictions import PREDICTIONS, Prediction
from .retraining import without_model
from .supernet import Mutation, Supernet

FORMAT, RECORD_FILE = 1, "ensemble.json"


class _Member(BaseModel):
    architecture: dict[str, Any]  # for people to read; JSON cannot hold every candidate
    candidates: dict[str, NonNegativeInt]  # the index of each chosen candidate


class _Record(BaseModel):
    """The contents of a saved ensemble's JSON file."""

    format: int
    kind: Kind
    evaluator: str | None  # the user's Lightning module, if a prediction runs through it
    inputs: NonNegativeInt = 1  # the tensors in a member's input
    members: list[_Member] = Field(min_length=1)
    weights_sha256: str = Field(pattern="^[0-9a-f]{64}$")

    @property
    def weights_file(self) -> str:
        """The name includes the hash, so that replacing the JSON switches weights atomically."""
        return f"weights-{self.weights_sha256[:16]}.safetensors"


class Ensemble(nn.Module):
    """Trained models, drawn from the searched distribution, that predict with an uncertainty.

    Get one from `NADS.ensemble` or `Ensemble.load`. It is a torch module, so `to("cuda")` moves it.

    Args:
        modules: The trained Lightning modules, each of which holds one member as its `model`.
        architectures: The choices that each member was built with.
        values: The candidates of each choice of the space, by label.
        kind: "classifier", "regressor" or "density". By default it is a classifier if the modules'
            `criterion` is a `CrossEntropyLoss`, and else a density.
        inputs: The number of tensors in a model's input, which tells a pair of inputs from an
            input with its label.

    Attributes:
        members: The trained models.
        architectures: Each member's architecture, as `{label: candidate}`.

    Example:
        >>> import torch
        >>> from nni.nas.evaluator.pytorch import DataLoader, Lightning, Trainer
        >>> from nni.nas.experiment import NasExperiment
        >>> from nni_nads import NADS, DensityEstimation
        >>> from search_spaces.features import VectorSpace
        >>> loader = DataLoader(torch.randn(32, 4), batch_size=16, shuffle=True)
        >>> trainer = Trainer(
        ...     max_epochs=1, logger=False, enable_checkpointing=False,
        ...     enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> evaluator = Lightning(DensityEstimation(), trainer, loader, loader)
        >>> experiment = NasExperiment(VectorSpace((4,), depth=1), evaluator, strategy := NADS())
        >>> _ = experiment.run()
        >>> experiment.stop()
        >>> ensemble = strategy.ensemble(members=2)
        >>> len(ensemble.members), len(ensemble.architectures[0])
        (2, 5)
    """

    def __init__(
        self,
        modules: Sequence[LightningModule],
        architectures: Sequence[Architecture],
        values: Mapping[str, Sequence[Any]],
        kind: Kind | None = None,
        inputs: int = 1,
    ) -> None:
        super().__init__()
        is_classifier = isinstance(getattr(modules[0], "criterion", None), nn.CrossEntropyLoss)
        self.kind: Kind = kind or ("classifier" if is_classifier else "density")
        # NNI's Lightning modules and ours only call the model, so they can be dropped here.
        self._method = "log_likelihood" if self.kind == "density" else "forward"
        package = getattr(getattr(modules[0], self._method, None), "__module__", "nni")
        self._calls_models_directly = package.split(".")[0] in (
            "nni",
            "nni_nads",
            "pytorch_lightning",
        )
        self.predictors = nn.ModuleList(
            m.model if self._calls_models_directly else m for m in modules
        )
        self.members: list[nn.Module] = [module.model for module in modules]
        self.architectures, self._values, self._inputs = list(architectures), values, inputs
        called = getattr(
            self.predictors[0], "forward" if self._calls_models_directly else self._method
        )
        self._arguments = sum(
            p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
            for p in inspect.signature(called).parameters.values()
        )
        self.eval()

    def __len__(self) -> int:
        return len(self.members)

    def forward(self, batch: Any) -> Tensor:
        """Run every member on one batch.

        Args:
            batch: What a member takes, on the ensemble's device; a tuple if it takes several.

        Returns:
            Each member's log-likelihoods in nats, of shape (members, batch); a classifier's logits,
            of shape (members, batch, classes); or a regressor's outputs.

        Example:
            >>> ensemble(torch.zeros(3, 4)).shape
            torch.Size([2, 3])
        """
        args = batch if self._arguments > 1 else [batch]
        if self._calls_models_directly:
            if self.kind == "density":
                refuse_raw_pixels(batch)
            return torch.stack([model(*args) for model in self.predictors])
        return torch.stack([getattr(module, self._method)(*args) for module in self.predictors])

    @torch.no_grad()
    def predict(self, x: Any, batch_size: int = 256) -> Prediction:
        """Combine the members' outputs into a prediction and an uncertainty for each example.

        Args:
            x: A tensor or an array of shape (examples, ...), a data loader, or one batch of a
                loader.
            batch_size: The most examples to run at once.

        Returns:
            For densities, a `DensityPrediction` with `log_likelihood`, `waic` and `uncertainty`,
            each of shape (examples,). For classifiers, a `ClassPrediction` with `probabilities` of
            shape (examples, classes), `uncertainty` and `disagreement`. For regressors, a
            `RegressionPrediction` with `mean` and `uncertainty`. All are on the CPU.

        Example:
            >>> usual, unusual = ensemble.predict(torch.tensor([[0.0] * 4, [9.0] * 4])).waic
            >>> bool(unusual < usual)
            True
        """
        if batch_size < 1:
            raise NadsError(f"batch_size must be at least 1, not {batch_size}.")
        self.eval()
        outputs = [self(self._moved(batch)).cpu() for batch in self._batches(x, batch_size)]
        if not outputs:
            raise NadsError("There is nothing to predict: the data has no examples.")
        joined = torch.cat(outputs, 1)
        joined = joined.to(torch.promote_types(joined.dtype, torch.float32))
        return PREDICTIONS[self.kind].of(joined)

    def _batches(self, x: Any, size: int) -> Iterator[Any]:
        takes_labels = self.kind == "density" and not self._calls_models_directly
        for batch in x if isinstance(x, DataLoader) else [x]:
            batch = apply_to_collection(batch, np.ndarray, lambda a: torch.tensor(a.copy()))
            if isinstance(batch, list | tuple) and not takes_labels:
                batch = self._without_label(batch, isinstance(x, DataLoader))
            if not isinstance(batch, Tensor):
                yield batch
            elif len(batch):
                yield from batch.split(size)

    def _without_label(self, batch: Sequence[Any], is_from_loader: bool) -> Any:
        if self._arguments > 1:
            return batch[: self._arguments]
        if len(batch) > 1 and len(tree_leaves(batch)) == self._inputs:
            return batch
        if is_from_loader or (len(batch) in (1, 2) and torch.is_tensor(tree_leaves(batch[0])[0])):
            return batch[0]
        raise NadsError("predict takes a tensor, an array or a loader, not a list.")

    def _moved(self, batch: Any) -> Any:
        weight = next((p for p in self.parameters() if p.is_floating_point()), torch.zeros(()))
        return apply_to_collection(
            batch, Tensor, lambda x: x.to(weight if x.is_floating_point() else weight.device)
        )

    def save(self, folder: Path | str) -> None:
        """Write the architectures as JSON and the weights as safetensors, with no code.

        Args:
            folder: Where to write. It is created if need be, and an ensemble in it is replaced.

        Example:
            >>> from pathlib import Path
            >>> ensemble.save("ensemble")
            >>> Path("ensemble/ensemble.json").exists()
            True
        """
        folder = Path(folder)
        tensors = self.predictors.state_dict().items()
        content = safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in tensors})
        members = [
            _Member(
                architecture={label: _readable(value) for label, value in architecture.items()},
                candidates={k: list(self._values[k]).index(v) for k, v in architecture.items()},
            )
            for architecture in self.architectures
        ]
        record = _Record(
            format=FORMAT,
            kind=self.kind,
            evaluator=None if self._calls_models_directly else type(self.predictors[0]).__name__,
            inputs=self._inputs,
            members=members,
            weights_sha256=hashlib.sha256(content).hexdigest(),
        )
        with locked(folder, "ensemble", wait=True):
            # Reading it refuses a file of that name that is not ours.
            replaced = _read_record(folder) if (folder / RECORD_FILE).exists() else record
            write_bytes(folder / record.weights_file, content)
            write_json(folder / RECORD_FILE, record.model_dump())
            if replaced.weights_file != record.weights_file:
                (folder / replaced.weights_file).unlink(missing_ok=True)

    @classmethod
    def load(
        cls,
        folder: Path | str,
        space: ModelSpace,
        evaluator: Lightning | LightningModule | None = None,
    ) -> "Ensemble":
        """Read an ensemble that `save` wrote.

        Args:
            folder: The folder that was given to `save`.
            space: A new model space, built with the same arguments as the one that was searched.
            evaluator: The search's evaluator or its Lightning module. It is needed only if
                predictions run through a module that you wrote.

        Returns:
            The ensemble, on the CPU.

        Example:
            >>> ensemble.save("ensemble")
            >>> loaded = Ensemble.load("ensemble", VectorSpace((4,), depth=1))
            >>> loaded.architectures == ensemble.architectures
            True
        """
        folder = Path(folder)
        record = _read_record(folder)
        if record.evaluator is not None and evaluator is None:
            raise NadsError(f"{folder} predicts through {record.evaluator}. Pass it as evaluator.")
        tensors = _read_tensors(folder, record)
        template = (
            getattr(evaluator, "module", evaluator) if record.evaluator else LightningModule()
        )
        with torch.random.fork_rng([]):
            supernet = Supernet(copy.deepcopy(space), Mutation().mutate_model)
            architectures = [_architecture(m, supernet.values, folder) for m in record.members]
            modules = [without_model(template) for _ in architectures]
            for module, architecture in zip(modules, architectures, strict=True):
                module.set_model(supernet.inheriting(architecture))
        ensemble = cls(modules, architectures, supernet.values, record.kind, record.inputs)
        try:
            ensemble.predictors.cpu().load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            raise NadsError(f"{folder} was saved from another model space. {error}") from None
        return ensemble


def _read_record(folder: Path) -> _Record:
    with named_if_damaged(folder / RECORD_FILE):
        return _Record.model_validate(read_versioned(folder / RECORD_FILE, FORMAT))


def _read_tensors(folder: Path, record: _Record) -> dict[str, Tensor]:
    path = folder / record.weights_file
    try:
        content = path.read_bytes()
    except OSError as error:
        raise NadsError(f"Cannot read {path}: {error.strerror}.") from error
    if hashlib.sha256(content).hexdigest() != record.weights_sha256:
        raise NadsError(f"{path} is damaged: its hash is not the one in {RECORD_FILE}.")
    return safetensors.torch.load(content)


def _readable(value: Any) -> Any:
    """Convert a candidate to JSON values, with a class or a function replaced by its name."""
    return json.loads(json.dumps(value, default=lambda v: getattr(v, "__name__", type(v).__name__)))


def _architecture(
    member: _Member, values: Mapping[str, Sequence[Any]], folder: Path
) -> Architecture:
    """Look up a stored member's candidates in the space, and refuse a space that differs."""
    for label in [*values, *member.candidates]:
        options, place = values.get(label, ()), member.candidates.get(label)
        known = place is not None and place < len(options)
        if not known or _readable(options[place or 0]) != member.architecture.get(label):
            raise NadsError(
                f"{folder} was saved from another model space: they differ in the choice {label!r}."
            )
    return {label: options[member.candidates[label]] for label, options in values.items()}
