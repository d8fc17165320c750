from . import plot as plot
from .estimators.cross_validation import cross_val_score as cross_val_score
from .estimators.elastic_net import ElasticNet as ElasticNet
from .estimators.elastic_net import Lasso as Lasso
from .estimators.elastic_net_cv import ElasticNetCV as ElasticNetCV
from .estimators.elastic_net_cv import LassoCV as LassoCV
from .estimators.gradient_descent import GradientDescentRegressor as GradientDescentRegressor
from .estimators.line import Line as Line
from .estimators.line import simple_linear_regression as simple_linear_regression
from .estimators.linear_regression import LinearRegression as LinearRegression
from .estimators.loaded import from_json as from_json
from .estimators.ridge import Ridge as Ridge
from .estimators.ridge_cv import RidgeCV as RidgeCV
from .formulas.fitting import ols as ols
from .formulas.summary import FormulaSummary as FormulaSummary
from .grouped.fits import Fits as Fits
from .grouped.groups import fit_groups as fit_groups
from .grouped.rolling import fit_rolling as fit_rolling
from .inference.summary import Summary as Summary
from .inference.wald import WaldTest as WaldTest
from .model_selection.metrics import mean_absolute_error as mean_absolute_error
from .model_selection.metrics import mean_squared_error as mean_squared_error
from .model_selection.metrics import r2_score as r2_score
from .model_selection.metrics import root_mean_squared_error as root_mean_squared_error
from .moments import Moments as Moments

__version__: str
