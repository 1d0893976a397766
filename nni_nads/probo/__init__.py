"""ProBO: Bayesian optimisation with any probabilistic model.

The method is that of Neiswanger, Kandasamy, Póczos, Schneider and Xing (2019). Start with
`minimize`; docs/probo.md is the guide.
"""

# The imports below are for type checkers; `load` makes the real ones.
# ruff: noqa: F401

from typing import TYPE_CHECKING, Any

from .catalog import MODULES, is_installed, load

if TYPE_CHECKING:
    from .errors import SearchError
    from .fitted import FittedPosterior
    from .models.basin import Basin
    from .models.denoising import Denoising
    from .models.ensemble import Ensemble
    from .models.gp import GaussianProcess
    from .models.numpyro_model import NumPyroModel
    from .models.parametric import Parametric
    from .models.pyro_model import PyroModel
    from .models.scalar import ScalarModel
    from .models.switching import Switching
    from .models.warp import Warp
    from .optimizer import Optimizer, Result, minimize
    from .protocol import Data, Model, Posterior
    from .space import Points
    from .strategy import ProBOStrategy
    from .tuner import ProBOTuner


def __getattr__(name: str) -> Any:
    if name == "__all__":  # so that `import *` leaves out what needs a missing extra
        return list(filter(is_installed, MODULES))
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return load(name)
