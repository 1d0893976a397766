"""`Detector`, the scikit-learn interface to fitting and scoring."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .data.layouts import open_normal, open_photos
from .data.reader import open_data
from .data.source import Source
from .detection import conformal
from .detection.fitted import Explanation, FittedDetector
from .detection.operating_point import set_rate
from .detection.verdicts import Inspection, inspect
from .errors import NadsError
from .settings import Settings

log = logging.getLogger(__name__)


class Detector(OutlierMixin, BaseEstimator):
    """Learns what normal images or rows of numbers are like, and flags new ones that differ.

    Wherever a method takes items `X`, it accepts a folder, a file or a data set's name; an array or
    a tensor; a list of paths, arrays or PIL images; or a torch `Dataset`. As in scikit-learn, -1
    marks an outlier and a lower score is more unusual. An unreadable item gives a warning and
    counts as an outlier.

    Args:
        preset: The training budget: "quick", "standard" or "paper".
        features: The name of a pretrained backbone, "none" for pixels, or "auto".
        false_alarm_rate: The share of new normal items that `predict` flags.
        seed: The seed of the splits, the search and the training.
        out: The run folder. With one, an interrupted `fit` resumes; without, no files are kept.
        **settings: Any other key of docs/settings.md, such as `members` or `smallest_defect`.

    Attributes:
        metrics_: After `fit`, the contents of the run's metrics.json.

    Example:
        >>> import numpy as np
        >>> normal = np.random.default_rng(0).normal(size=(200, 4))
        >>> new = np.array([[0.0, 0.0, 0.0, 0.0], [9.0, 9.0, 9.0, 9.0]])
        >>> detector = Detector(members=2, search_steps=2, member_steps=2).fit(normal)
        >>> detector.predict(new)
        array([ 1, -1])
    """

    def __init__(
        self,
        preset: str = "quick",
        *,
        features: str = "auto",
        false_alarm_rate: float = 0.05,
        seed: int = 0,
        out: str | Path | None = None,
        **settings: Any,
    ) -> None:
        self.preset = preset
        self.features = features
        self.false_alarm_rate = false_alarm_rate
        self.seed = seed
        self.out = out
        self.__dict__.update(settings)
        self._others = tuple(settings)  # with any misspelt one, for `fit` to refuse

    def __getattr__(self, name: str) -> Any:
        """Return the default of a setting that was not given."""
        if name in Settings.model_fields:
            return Settings.model_fields[name].default
        return object.__getattribute__(self, name)  # raises a property's `NotFittedError` again

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, as scikit-learn's `clone` needs them.

        Args:
            deep: Unused, since a detector holds no other estimator.

        Returns:
            The named arguments and every other setting that was given, by name.

        Example:
            >>> Detector(members=3).get_params()["members"]
            3
        """
        names = {*self._others, *Settings.model_fields}
        return super().get_params(deep) | {k: v for k, v in vars(self).items() if k in names}

    def set_params(self, **params: Any) -> "Detector":
        """Change settings. A new `false_alarm_rate` applies at once, without another `fit`.

        Args:
            **params: Settings by name. An unknown name raises `NadsError`.

        Returns:
            This detector.

        Example:
            >>> Detector().set_params(false_alarm_rate=0.01).false_alarm_rate
            0.01
        """
        Settings.parse(dict.fromkeys(params))  # the names; as in scikit-learn, `fit` checks values
        self.__dict__.update(params)
        return self

    def fit(self, X: Any, y: None = None) -> "Detector":
        """Train the detector on normal items, and set its threshold on some that it held out.

        Args:
            X: The normal items, such as a folder of photos or an array of shape (n, columns).
            y: Ignored; scikit-learn's pipelines pass it.

        Returns:
            This detector.

        Example:
            >>> Detector(members=1, search_steps=1, member_steps=1).fit(normal).n_features_in_
            4
        """
        with ExitStack() as stack:
            values = self.get_params()
            values["out"] = self.out or stack.enter_context(tempfile.TemporaryDirectory())
            values["data"] = X if isinstance(X, str | Path) else None
            named = isinstance(values.get("defects"), str | Path)
            defects = None if named else values.pop("defects", None)
            settings = Settings.parse(values).anchored(Path.cwd())
            source = open_normal(X, settings.exclude)

            from .pipeline.stages import fit  # imported late, since scoring does not need it
            from .run.folder import Run

            run = Run(settings, defects)
            self.metrics_ = fit(run, source)
            self._adopt(FittedDetector.load(run.detector))
        return self

    @classmethod
    def load(cls, path: str | Path) -> "Detector":
        """Read a fitted detector from disk. This imports neither NNI nor Lightning.

        Args:
            path: A run folder, or a folder that `save` wrote.

        Returns:
            The detector, ready to score.

        Example:
            >>> detector.save("detector")
            >>> Detector.load("detector").predict(new)
            array([ 1, -1])
        """
        ensemble = FittedDetector.load(path)
        settings = {
            k: v
            for k, v in ensemble.spec.settings.items()
            if k not in ("data", "inliers", "outliers", "defects", "exclude", "trust", "recall")
        }
        settings["false_alarm_rate"] = ensemble.spec.false_alarm_rate
        detector = cls(**settings)
        detector._adopt(ensemble)
        return detector

    def save(
        self, folder: str | Path, *, with_backbone: bool = False, with_gallery: bool = False
    ) -> None:
        """Write what scoring needs, by default without any picture, name or path of the data.

        Args:
            folder: Where to write the detector.
            with_backbone: Whether to include the backbone's weights, so that it loads without a
                network.
            with_gallery: Whether to include the normal items that `explain` and the report show as
                nearest neighbours.

        Example:
            >>> from pathlib import Path
            >>> detector.save("detector")
            >>> Path("detector/detector.json").exists()
            True
        """
        self._with_current_rate().save(Path(folder), with_backbone, with_gallery)

    def export(self, path: str | Path, score: str = "default") -> None:
        """Write an ONNX file that ONNX Runtime can serve without this package.

        It needs the extra `onnx`. docs/serving.md lists the file's inputs and outputs.

        Args:
            path: The file to write.
            score: The name of the score to export.

        Example:
            >>> import onnxruntime
            >>> detector.export("detector.onnx", score="waic")
            >>> session = onnxruntime.InferenceSession("detector.onnx")
            >>> session.run(["score"], {"rows": new.astype("float32")})[0].shape
            (2,)
        """
        from .serving.export import export

        export(self._with_current_rate(), Path(path), score)

    def score_samples(self, X: Any, score: str = "default") -> np.ndarray:
        """Score each item, with scikit-learn's sign: lower is more unusual.

        Args:
            X: The n items to score.
            score: The name of a score, such as "default", "waic" or "likelihood".

        Returns:
            Minus the outlier score of each item, of shape (n,).

        Example:
            >>> usual, unusual = detector.score_samples(new)
            >>> bool(unusual < usual)
            True
        """
        self._fitted.calibration(score)  # refuses an unknown name before the work
        return -self._fitted.score(self._opened(X)).scores[score]

    def log_likelihoods(self, X: Any) -> dict[str, np.ndarray]:
        """Compute each flow's log-density of each item, in nats.

        Pixels count as values from 0 to 1, so the result may be positive. For D values of 8 bits,
        the bits per dimension are 8 - nats / (D ln 2).

        Args:
            X: The n items to score.

        Returns:
            An array of shape (n, members) for each ensemble of flows, by the name of what it
            models, such as "pixels" or "vector". An unreadable item has minus infinity.

        Example:
            >>> detector.log_likelihoods(new)["vector"].shape
            (2, 2)
        """
        if not (names := self._fitted.spec.flows):
            raise NadsError("This detector has no flows. Fit it with objective='likelihood'.")
        scored = self._fitted.score(self._opened(X))
        found = {name: scored.log_likelihoods[name].numpy() for name in names}
        for values in found.values():
            values[list(scored.errors)] = -np.inf
        return found

    @property
    def offset_(self) -> float:
        """The threshold on `score_samples`, below which an item is an outlier.

        Example:
            >>> detector.score_samples(new) < detector.offset_
            array([False,  True])
        """
        return -self._fitted.threshold(rate=self._rate)

    def decision_function(self, X: Any) -> np.ndarray:
        """Measure how far each item's score lies on the normal side of the threshold.

        Args:
            X: The n items to score.

        Returns:
            `score_samples(X) - offset_`, of shape (n,). It is negative for outliers.

        Example:
            >>> detector.decision_function(new) < 0
            array([False,  True])
        """
        return -self.offset_ + self.score_samples(X)

    def predict(self, X: Any, *, false_discovery_rate: float | None = None) -> np.ndarray:
        """Decide which items are outliers.

        Args:
            X: The n items to judge.
            false_discovery_rate: If given, it replaces the threshold: items are flagged so that at
                most this share of the flagged ones is expected to be normal.

        Returns:
            -1 for an outlier and 1 for a normal item, of shape (n,).

        Example:
            >>> detector.predict(new)
            array([ 1, -1])
        """
        if false_discovery_rate is not None:
            return np.where(conformal.discoveries(self.p_values(X), false_discovery_rate), -1, 1)
        return np.where(self.decision_function(X) < 0, -1, 1)

    def p_values(self, X: Any, score: str = "default") -> np.ndarray:
        """Compute, for each item, the chance that a normal item is at least as unusual.

        Args:
            X: The n items to score.
            score: The name of the score to compare by.

        Returns:
            Conformal p-values in (0, 1], of shape (n,).

        Example:
            >>> detector.p_values(new) < 0.05
            array([False,  True])
        """
        return self._fitted.p_values(-self.score_samples(X, score), score)

    def explain(self, X: Any, neighbours: int = 3) -> Explanation:
        """Show where each item is unusual, and which normal items are most like it.

        Args:
            X: The n items to explain.
            neighbours: The number of normal items to find for each.

        Returns:
            A named tuple. `heat` holds anomaly maps of shape (n, height, width), in standard
            deviations above normal items, or None for rows. `nearest` lists the names of each
            item's neighbours.

        Example:
            >>> [len(names) for names in detector.explain(new, neighbours=3).nearest]
            [3, 3]
        """
        return self._fitted.explain(self._opened(X), neighbours)

    def inspect(self, X: Any) -> Inspection:
        """Compute each item's score, verdict and defect locations in one pass.

        Args:
            X: The n items to inspect.

        Returns:
            A named tuple. `score` (higher is more unusual), `p_value`, `outlier` and `kind` (of
            product, counted from 1) have shape (n,). `heat` and `mask` have shape (n, height,
            width) in the photos' own pixels, or are lists if the sizes differ. `boxes` holds an
            array of shape (defects, 4) for each photo: left, top, right and bottom. Those three are
            None for rows. `cause` says why an item is flagged where no mask shows it.

        Example:
            >>> detector.inspect(new).outlier
            array([False,  True])
        """
        return inspect(self._fitted, self._opened(X), self._rate)

    def calibrate(self, X: Any = None, *, add: bool = False, defects: Any = None) -> "Detector":
        """Set the threshold and the p-values again from new items, without training.

        Args:
            X: Normal items that the detector was not trained on.
            add: Whether to add them to the present calibration items, or to replace those.
            defects: Known defective items. With them, the threshold is set to flag the share of
                defects that the setting `recall` names.

        Returns:
            This detector.

        Example:
            >>> later = np.random.default_rng(1).normal(size=(100, 4))
            >>> detector.calibrate(later, add=True).predict(new)
            array([ 1, -1])
        """
        from .updating.recalibrate import Request

        normal, bad = (
            None if data is None else open_photos(self._opened(data)).source
            for data in (X, defects)
        )
        rate, recall = (self._rate, None) if bad is None else (None, self.recall)
        trust = Settings.parse({"trust": self.trust}).trust
        log.info(Request(normal, rate, add, recall, bad, trust).apply(self._fitted)[0])
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "ensemble_")

    @property
    def _fitted(self) -> FittedDetector:
        check_is_fitted(self)
        return self.ensemble_

    def _with_current_rate(self) -> FittedDetector:
        set_rate(self._fitted, self._rate)
        return self._fitted

    @property
    def _rate(self) -> float:
        if self.recall and self._fitted.spec.recall:
            return self._fitted.spec.false_alarm_rate
        return Settings.parse({"false_alarm_rate": self.false_alarm_rate}).false_alarm_rate

    def _adopt(self, ensemble: FittedDetector) -> None:
        self.ensemble_, spec = ensemble, ensemble.spec.input
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        if len(spec.shape) == 1:
            self.n_features_in_ = spec.shape[0]
        if spec.reading.columns:
            self.feature_names_in_ = np.array(spec.reading.columns, object)

    def _opened(self, X: Any) -> Source:
        source = open_data(X)
        if hasattr(self, "n_features_in_") and getattr(X, "ndim", None) == 2:
            try:
                validate_data(self, X, reset=False, skip_check_array=True)  # the columns' names
            except ValueError as error:
                raise NadsError(str(error)) from None
        return source
