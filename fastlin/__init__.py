"""Linear regression on large data, at the speed of memory and right to the last digits."""

# joblib needs these, and they cannot be imported by a thread that outlives the script.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401

import lazy_loader

from fastlin.serialization import aliases as _aliases

__version__ = "0.3.0"

# Names load on first use, so that only those who use an estimator wait for scikit-learn.
_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_aliases.install_aliases()

_GLM_NAMES = {"glm", "GLM", "feglm", "fepois", "logit", "probit", "poisson", "LogisticRegression"}
_GLM_NAMES |= {"PoissonRegressor", "GammaRegressor", "TweedieRegressor"}


def __getattr__(name: str) -> object:
    if name in _GLM_NAMES:
        raise AttributeError(
            f"fastlin has no {name}, nor any generalised linear model. For a linear probability "
            'model, use ols("y ~ x", data, cov_type="HC1"). Otherwise use glum, statsmodels or, '
            "with absorbed effects, pyfixest."
        )
    return _load_attribute(name)
