"""The ProBO loop (algorithm 1 of the paper) as an ask-and-tell `Optimizer`, and `minimize`."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import InitVar, dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ..errors import NadsError
from .acquisitions import ACQUISITIONS
from .best_point import best_row
from .catalog import build_model
from .errors import NoFeasiblePointError, SearchError
from .evolution import rank_candidates
from .exploration import grid, sobol, walk
from .fitted import FittedPosterior
from .monte_carlo import MCAcquisition, draw
from .observations import Observation, observe
from .protocol import Data, Model, Posterior, has_normal_noise, moments, split_seed
from .space import Parameters, Points, Space

_logger = logging.getLogger(__name__)

_SIGNS = {"minimize": 1.0, "maximize": -1.0}
_MOMENT_DRAWS = 256
_STARTS = 4  # observed points to search around
_SOBOL_BLOCKS, _LAST_SOBOL_BLOCKS = 16, 240  # of 64 points: before the walks, and after them
_RETRIES = 2  # of a model that fails, each with another seed

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """The outcome of an optimisation: the recommended point, and all evaluations.

    The best observed value may be noise, so the recommended point is the one with the best
    posterior mean among the best quarter of the observed values.

    Args:
        fitted: What becomes the attribute `posterior`.

    Attributes:
        best_parameters: The recommended point.
        best_value: The value that was observed there.
        estimate: The model's posterior mean there.
        observations: All evaluations in order, each with `parameters`, `value` and `state`.
        posterior: The model's `FittedPosterior`. A pickle or a copy of the result lacks it.

    Example:
        >>> space = {"layers": {"_type": "choice", "_value": [1, 2, 3]}}
        >>> result = minimize(lambda p: abs(p["layers"] - 2), space, seed=0)
        >>> result.best_parameters, result.best_value, len(result.observations)
        ({'layers': 2}, 0.0, 3)
    """

    best_parameters: Parameters
    best_value: float
    estimate: float
    observations: list[Observation] = field(repr=False)
    # No field, and left out of pickles, since a model may hold functions that cannot be stored.
    fitted: InitVar[FittedPosterior]

    def __post_init__(self, fitted: FittedPosterior) -> None:
        self.posterior: FittedPosterior
        object.__setattr__(self, "posterior", fitted)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "posterior"}


class Optimizer:
    """Bayesian optimisation for a loop that you run yourself, with `ask` and `tell`.

    Args:
        space: An NNI search space, as a dict of `{"_type": ..., "_value": ...}` entries.
        model: A `Model`, the name of a built-in one, or an import path `module.attribute`.
        acquisition: "ei" (expected improvement), "pi" (probability of improvement), "lcb" (lower
            confidence bound), "quantile" or "ts" (Thompson sampling).
        optimize_mode: "minimize" or "maximize".
        initial: The number of results to gather at Sobol' points before the model is used. The
            default is 2 d + 2 for d parameters, and at most 10.
        fidelities: Increasing numbers of Monte Carlo draws for a candidate, or one fixed number.
        feasible: A function of the parameters that returns whether they may be suggested.
        log_dir: A folder for TensorBoard's plots.
        seed: The same seed and the same history give the same suggestion.

    Example:
        >>> optimizer = Optimizer({"x": {"_type": "uniform", "_value": [-1, 1]}}, seed=0)
        >>> for _ in range(10):
        ...     parameters = optimizer.ask()
        ...     optimizer.tell(parameters, parameters["x"] ** 2)
        >>> optimizer.result().best_value < 0.01
        True
    """

    def __init__(
        self,
        space: Mapping[str, Any],
        *,
        model: Model | str = "gp",
        acquisition: str = "ei",
        optimize_mode: str = "minimize",
        initial: int | None = None,
        fidelities: Sequence[int] | int = (32, 1024),
        feasible: Callable[[Parameters], bool] | None = None,
        log_dir: str | Path | None = None,
        seed: int | None = None,
    ) -> None:
        self._space = Space(space)
        self._acquisition = _look_up("acquisition", acquisition, ACQUISITIONS)
        self._sign = _look_up("optimize_mode", optimize_mode, _SIGNS)
        default_initial = min(2 * len(self._space.axes) + 2, 10)
        self._initial = _count("initial", default_initial if initial is None else initial, least=1)
        counts = fidelities if isinstance(fidelities, Sequence) else [fidelities]
        self._fidelities = [_count("fidelities", count, least=1) for count in counts]
        if not counts or any(low >= high for low, high in pairwise(self._fidelities)):
            raise NadsError(f"fidelities must rise, like [32, 1024], not {fidelities!r}.")
        entropy = np.random.SeedSequence().entropy if seed is None else seed
        self._seed = _count("seed", entropy, least=0)
        self._feasible = feasible or (lambda parameters: True)
        self._model = build_model(model)
        for name in getattr(self._model, "reads", ()):  # refuse a misspelt name before any trial
            self._space.index(name)

        # The matrices are small, and NumPy's idle threads would fight torch's for the cores.
        self._one_blas_thread = partial(ThreadpoolController().limit, limits=1, user_api="blas")

        self._plots = None
        if log_dir is not None:
            from .plots import TensorBoardPlots  # TensorBoard and matplotlib take seconds to import

            self._plots = TensorBoardPlots(Path(log_dir), self._space, self._sign)

        self.observations: list[Observation] = []
        self.pending: list[Parameters] = []
        """The points that were asked for and have no result yet. Remove one to abandon it."""
        self.gen_calls = 0

    def ask(self, context: Parameters | None = None) -> Parameters | None:
        """Suggest the next point to evaluate. Points that are asked for together spread out.

        Args:
            context: Values for parameters that are given rather than chosen, such as the task.

        Returns:
            The parameters by name, or None once a finite space has no new point left.

        Raises:
            SearchError: If the model fails, or no new feasible point is found.

        Example:
            >>> -1 <= optimizer.ask()["x"] <= 1
            True
        """
        data, pending = self._data(), self._space.encode(self.pending)
        fixed = self._fixed_by(context)
        ranked: Any = ()
        if len(data.y) >= self._initial and not np.isnan(data.y).all():
            ranked = self._with_model(partial(self._rank, data, pending, fixed))

        seen = _keys(data.x, pending)
        for u in chain(ranked, self._explore(data.x, fixed)):
            if _key(u) not in seen and self._feasible(parameters := self._space.decode(u)):
                self.pending.append(deepcopy(parameters))
                return parameters
            seen.add(_key(u))
        return None

    def tell(self, parameters: Parameters, metric: Any) -> None:
        """Record a result, whether or not its point was asked for.

        Args:
            parameters: The point that was evaluated.
            metric: A number; None, NaN or an infinity for a failed run; or a dict with the number
                under "default" and the run's state under "state".

        Example:
            >>> optimizer.tell({"x": 0.9}, {"state": "timeout"})
            >>> optimizer.observations[-1]
            Observation(parameters={'x': 0.9}, value=nan, state='timeout')
        """
        self._space.encode([parameters])  # refuses a point outside the space
        self.observations.append(observe(deepcopy(parameters), metric))
        if parameters in self.pending:
            self.pending.remove(parameters)
        if self._plots:
            self._plots.add_results(self.observations)

    def result(self, context: Parameters | None = None) -> Result:
        """Recommend the best of the points that were evaluated.

        Args:
            context: If given, only points with these parameter values are considered.

        Returns:
            A `Result` with the best parameters, their value, all observations and the posterior.

        Example:
            >>> abs(optimizer.result().best_parameters["x"]) < 0.1
            True
        """
        data = self._data()
        in_context = self._points(data.x.positions, self._fixed_by(context)).positions
        eligible = np.isclose(in_context, data.x.positions).all(axis=1) & ~np.isnan(data.y)
        if not eligible.any():
            raise NadsError("There is no result yet: no evaluation has given a value.")
        mean, variance = self._with_model(
            lambda seed: _posterior_moments(self._model.inf(data, seed), data.x, data.y, seed)
        )
        best = best_row(data.y, mean, variance, eligible, has_normal_noise(self._model))
        chosen = self.observations[best]
        estimate = float(self._sign * mean[best])
        infer = partial(self._model.inf, replace(data, is_for_search=False), self._step_seed())
        fitted, seen = FittedPosterior(infer, self._space, self._sign), list(self.observations)
        return Result(deepcopy(chosen.parameters), chosen.value, estimate, seen, fitted)

    def _set_history(self, observations: list[Observation], pending: list[Parameters]) -> list[str]:
        """Replace the history with NNI's. Return a reason for each trial outside the space."""
        reasons = []

        def is_inside(parameters: Parameters) -> bool:
            try:
                self._space.encode([parameters])
            except NadsError as error:
                reasons.append(str(error))
                return False
            return True

        known = len(self.observations)
        self.observations = [seen for seen in observations if is_inside(seen.parameters)]
        self.pending = list(filter(is_inside, pending))
        if self._plots and len(self.observations) > known:
            self._plots.add_results(self.observations)
        return reasons

    def _with_model(self, work: Callable[[int], T]) -> T:
        """Run `work(seed)`, and retry with other seeds, since a sampler may fail by chance."""
        errors: list[Exception] = []
        for seed in [self._step_seed(), *split_seed(self._step_seed(), _RETRIES)]:
            try:
                with self._one_blas_thread():
                    outcome = work(seed)
            except Exception as error:  # a user's model may raise anything
                errors.append(error)
                continue
            if errors:
                _logger.warning("The model failed, and then ran with another seed: %r", errors[0])
            return outcome
        raise SearchError(
            f"ProBO stopped after {len(self.observations)} evaluations, since the model failed: "
            f"{errors[0]!r}",
            self.observations,
        ) from errors[0]

    def _rank(self, data: Data, pending: Points, fixed: np.ndarray, seed: int) -> np.ndarray:
        """Fit the model, and return candidate positions, the best acquisition first."""
        inf_seed, moment_seed, draw_seed, search_seed = split_seed(seed, 4)
        posterior = self._model.inf(data, inf_seed)

        # The incumbent is a posterior mean, since the best value seen may be noise or an outlier.
        known, has_value = self._points(data.x.positions, fixed), ~np.isnan(data.y)
        mean = _posterior_moments(posterior, known, data.y, moment_seed)[0][has_value]
        starts = known.positions[has_value][np.argsort(mean)[:_STARTS]]

        def search(is_allowed: Callable[[np.ndarray], bool]) -> tuple[np.ndarray, MCAcquisition]:
            acquisition = MCAcquisition(
                posterior,
                self._acquisition,
                self._fidelities,
                incumbent=np.nanmin(mean),
                failure=np.nanmax(mean),
                pending=pending,
                seed=draw_seed,
            )
            tried = _keys(data.x, pending)

            def admit(u: np.ndarray) -> Points:
                x = self._points(u, fixed)
                fresh = {
                    key: i for i, row in enumerate(x.positions) if (key := _key(row)) not in tried
                }
                tried.update(fresh)
                return x.take(
                    np.array([i for i in fresh.values() if is_allowed(x.positions[i])], int)
                )

            rng = np.random.default_rng(search_seed)
            ranked = rank_candidates(acquisition, self._space, admit, starts, rng)
            self.gen_calls += acquisition.gen_calls
            return ranked, acquisition

        # `feasible` may be slow, so it is asked of all candidates only if the best is not feasible.
        ranked, acquisition = search(lambda u: True)
        if len(ranked) and not self._is_feasible(ranked[0]):
            ranked, acquisition = search(self._is_feasible)
        if self._plots and len(ranked):
            self._plots.add_suggestion(len(data.y) + len(pending), data, acquisition, ranked[0])
        return ranked

    def _explore(self, known: Points, fixed: np.ndarray) -> Iterator[np.ndarray]:
        """Yield candidates without the model, ending only once a finite space is fully listed."""
        axes, rng = len(self._space.axes), np.random.default_rng(self._step_seed())
        blocks = sobol(axes, self._seed)  # one fixed sequence: `ask` skips the points it has used
        for block in islice(blocks, _SOBOL_BLOCKS):
            yield from self._points(block, fixed).positions

        def snapped(u: np.ndarray) -> np.ndarray:
            return self._points(u[None], fixed).positions[0]

        # A region too small to hit by chance is entered at a known point, a corner or the centre.
        starts = [*rng.permutation(known.positions)[:_STARTS]]
        for start in starts + [np.full(axes, position) for position in (0.0, 1.0, 0.5)]:
            yield from map(snapped, walk(start, lambda u: self._is_feasible(snapped(u)), rng))

        if (every_point := grid(self._space, fixed)) is not None:
            yield from every_point
            return
        for block in islice(blocks, _LAST_SOBOL_BLOCKS):
            yield from self._points(block, fixed).positions
        raise NoFeasiblePointError(
            f"ProBO stopped after {len(self.observations)} evaluations, since it finds no new "
            "feasible point. Narrow the space to the feasible region, or tell it a result there.",
            self.observations,
        )

    def _is_feasible(self, u: np.ndarray) -> bool:
        return self._feasible(self._space.decode(u))

    def _fixed_by(self, context: Parameters | None) -> np.ndarray:
        """Return, for each axis, the position that `context` fixes, or NaN if it is free."""
        fixed = np.full(len(self._space.axes), np.nan)
        for name, value in (context or {}).items():
            fixed[self._space.index(name)] = self._space.position(name, value)
        return fixed

    def _points(self, u: np.ndarray, fixed: np.ndarray) -> Points:
        return self._space.points(np.where(np.isnan(fixed), u, fixed))

    def _data(self) -> Data:
        return Data(
            x=self._space.encode(seen.parameters for seen in self.observations),
            y=self._sign * np.array([seen.value for seen in self.observations]),
            state=np.array([seen.state for seen in self.observations]),
        )

    def _step_seed(self) -> int:
        step = [self._seed, len(self.observations), len(self.pending)]
        return int(np.random.default_rng(step).integers(2**31))


def minimize(
    f: Callable[[Parameters], Any],
    space: Mapping[str, Any],
    evaluations: int = 50,
    *,
    catch: type[Exception] | tuple[type[Exception], ...] = (),
    **options: Any,
) -> Result:
    """Minimise a function over an NNI search space by Bayesian optimisation.

    Args:
        f: The objective. It takes a dict of parameters, and returns a metric as for
            `Optimizer.tell`.
        space: An NNI search space, as a dict of `{"_type": ..., "_value": ...}` entries.
        evaluations: The number of calls of `f`, or fewer if the space has fewer points.
        catch: The exceptions of `f` that count as a failed run. Others propagate.
        **options: The arguments of `Optimizer`, such as `model` and `seed`.

    Returns:
        A `Result` with the best parameters, their value, all observations and the posterior.

    Raises:
        SearchError: If the model fails, or no new feasible point is found. Its `observations` are
            the evaluations made until then.

    Example:
        >>> space = {"x": {"_type": "uniform", "_value": [-1, 1]}}
        >>> minimize(lambda p: p["x"] ** 2, space, evaluations=10, seed=0).best_value < 0.01
        True
    """
    _count("evaluations", evaluations, least=1)
    optimizer = Optimizer(space, **options)
    for _ in range(evaluations):
        parameters = optimizer.ask()
        if parameters is None:
            break
        try:
            metric = f(deepcopy(parameters))
        except catch:
            metric = math.nan
        optimizer.tell(parameters, metric)
    return optimizer.result()


def _posterior_moments(
    posterior: Posterior, x: Points, y: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the model's mean and variance at the evaluated points `x`, whose results were `y`."""
    post_seed, gen_seed = split_seed(seed, 2)
    z = posterior.post(_MOMENT_DRAWS, post_seed)
    mean, variance = moments(draw(posterior, x, z, _MOMENT_DRAWS, gen_seed))
    if not np.isnan(mean[~np.isnan(y)]).all():
        return mean, variance
    if not np.isnan(y).any():
        raise NadsError("The model draws nothing but NaN.")
    return y, np.zeros_like(y)  # among many failures, it may rightly expect even these to fail


def _key(u: np.ndarray) -> bytes:
    """Return a hashable key for a position, rounded so that decoding and encoding keep it."""
    return u.astype(np.float32).tobytes()


def _keys(*batches: Points) -> set[bytes]:
    return {_key(u) for x in batches for u in x.positions}


def _look_up(name: str, given: str, known: Mapping[str, Any]) -> Any:
    if not isinstance(given, str) or given not in known:
        raise NadsError(f"{name} must be one of {', '.join(known)}, not {given!r}.")
    return known[given]


def _count(name: str, given: Any, least: int) -> int:
    if not isinstance(given, Integral) or int(given) < least:
        raise NadsError(f"{name} takes whole numbers from {least} up, not {given!r}.")
    return int(given)
