"""Looks up ProBO's classes and models by name, importing their optional packages only then."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import NadsError

if TYPE_CHECKING:
    from .protocol import Model

MODELS = {
    "gp": "GaussianProcess",
    "switching": "Switching",
    "denoising": "Denoising",
    "basin": "Basin",
    "warp": "Warp",
    "ensemble": "Ensemble",
}

MODULES = {
    "Basin": ".models.basin",
    "Data": ".protocol",
    "Denoising": ".models.denoising",
    "Ensemble": ".models.ensemble",
    "FittedPosterior": ".fitted",
    "GaussianProcess": ".models.gp",
    "Model": ".protocol",
    "NumPyroModel": ".models.numpyro_model",
    "Optimizer": ".optimizer",
    "Parametric": ".models.parametric",
    "Points": ".space",
    "Posterior": ".protocol",
    "ProBOStrategy": ".strategy",
    "ProBOTuner": ".tuner",
    "PyroModel": ".models.pyro_model",
    "Result": ".optimizer",
    "ScalarModel": ".models.scalar",
    "SearchError": ".errors",
    "Switching": ".models.switching",
    "Warp": ".models.warp",
    "minimize": ".optimizer",
}

_INSTALLED_BY = {
    "gpytorch": "'nni-nads[probo]'",
    "pyro": "'nni-nads[probo]'",
    "jax": "numpyro",
    "numpyro": "numpyro",
    "nni": "nni",
}


def load(name: str) -> Any:
    """Import the public object `name`, or raise an error that says what to install for it."""
    try:
        return getattr(import_module(MODULES[name], __package__), name)
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in _INSTALLED_BY:
            raise
        raise NadsError(
            f"ProBO's {name} needs {missing}: run pip install {_INSTALLED_BY[missing]}"
        ) from error


def is_installed(name: str) -> bool:
    """Return whether the optional packages that the public object `name` needs are installed."""
    try:
        load(name)
    except NadsError:
        return False
    return True


def build_model(model: "Model | str", /, **arguments: Any) -> "Model":
    """Return a model, given one, a built-in name, or the import path of a model or its factory."""
    found: Any = _find(model) if isinstance(model, str) else model
    if isinstance(found, type) or (callable(found) and not hasattr(found, "inf")):
        try:
            found = found(**arguments)
        except TypeError as error:
            raise NadsError(
                f"Cannot make a model from {model!r}: {error}. "
                "A Pyro or NumPyro function must be wrapped in PyroModel or NumPyroModel."
            ) from error
    elif arguments:
        raise NadsError(f"The model {model!r} is already built, so it takes no arguments.")
    if not hasattr(found, "inf"):
        raise NadsError(f"A model needs a method inf(data, seed), and {found!r} has none.")
    return found


def _find(name: str) -> Any:
    if name in MODELS:
        return load(MODELS[name])
    module, _, attribute = name.rpartition(".")
    if not module:
        raise NadsError(f"Unknown model {name!r}: give {', '.join(MODELS)} or module.attribute.")
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise NadsError(f"Cannot import the model {name!r}: {error}.") from error
