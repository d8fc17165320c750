"""A script that runs every kernel on irregular shapes, and collects the values in `results`."""

import numpy as np
import pyarrow.dataset
import scipy.sparse

import fastlin as fl
from fastlin.kernels.linalg.tridiagonal import compute_inverse_forms
from fastlin.kernels.runtime.packing import copy_rows, describe_array

rng, results = np.random.default_rng(0), []
for n, p in (37, 2), (5003, 13), (1500, 61), (9, 30):
    X = rng.integers(-99, 99, (n, p))
    y, weights = X[:, 0] + rng.standard_normal(n), rng.uniform(0.5, 2, n)
    for rows in X, X.astype("f4", "F"), X[:, [0, *range(p)]], scipy.sparse.csr_array(X * (X > 90)):
        model = fl.LinearRegression().fit(rows, y, weights)
        results += [model.coef_, model.score(rows, y), fl.ElasticNet(0.1).fit(rows, y).coef_]
    results.append(fl.LinearRegression().fit(X, X[:, 1]).coef_)
    for robust in fl.HuberRegressor(), fl.QuantileRegressor(alpha=0.01):
        results += [robust.fit(X, y).coef_, robust.fit(rows, y, weights).coef_]
    for rate, size, shuffle in ("auto", 3, True), (1e-7, 9, False), (1e-7, None, False):
        options = {"batch_size": size, "shuffle": shuffle, "max_iter": 9, "tol": None}
        descent = fl.GradientDescentRegressor(rate, random_state=0, **options)
        results.append(descent.fit(X, y, weights).loss_curve_[0])
        results.append(descent.set_params(momentum=0.5, alpha=9).fit(rows, y).loss_curve_[0])
    if n > p:
        model, groups = fl.LinearRegression().fit(X, y), np.arange(n) % 3
        results.append(model.summary(X, y, cov_type="HC3").stderr)
        results.append(model.summary(X, y, cov_type="cluster", groups=groups).stderr)
        results.append(fl.RidgeCV(cv=3).fit(X, y).cv_curve_.mean)
        results.append(fl.fit_groups(X[:, :7], y, groups).stderr)
        results.append(fl.fit_rolling(X[:, :7], y, 30, half_life=9).stderr[-5:])
        rolling = fl.fit_rolling(X[:, :2], y, 900, 9, times=np.arange(n), groups=groups)
        results.append(rolling.coef[-5:])
X, y, weights = rng.random((1301, 117)), rng.random(1301), rng.random(1301)
for rows in X, X.astype("f4", "F"), X[:, :3], X[:, ::2]:
    results.append(fl.LinearRegression().fit(rows, y, weights).predict(rows)[-9:])
results.append(fl.Ridge(missing="impute").fit(np.where(X < 0.1, np.nan, X)[:, :19], y).coef_)
results.append(fl.simple_linear_regression(X[:, 0], y, weights))
X = rng.standard_normal((1301, 499))
results.append(fl.RidgeCV().fit(X * np.arange(1, 500) ** 2, y).cv_curve_.mean)
X = rng.random((37, 1031))
for rows in X, np.asfortranarray(X):
    results.append(fl.GradientDescentRegressor(1e-4, max_iter=3, tol=None).fit(rows, X[:, 0]).coef_)
worker, year = np.divmod(np.arange(9001), 6)
steps = (rng.random(9001) < 0.2) * rng.integers(-3, 4, 9001)
data = {"y": rng.random(9001), "x": rng.random(9001), "worker": worker, "year": year}
data |= {"firm": worker // 3 + steps, "w": rng.uniform(0.5, 2, 9001)}
options = {"weights": "w", "cov_type": "cluster", "groups": ["worker", "firm"]}
fit = fl.ols("y ~ poly(x, 9) | worker + firm + year", data, **options)
results += [fit.params, fit.stderr]
batches = pyarrow.dataset.dataset(pyarrow.table(data | {"firm": data["firm"].astype(str)}))
results.append(fl.ols("y ~ x | worker + firm", batches, **options).stderr)
results.append(fl.ols("y ~ x + C(firm % 23) | worker", data, weights="w").params)
# An age adds a null vector. The plants form a chain beside a dense core, which is not eliminated.
plant = np.where(worker < 700, worker // 2 + year % 2, rng.integers(400, 700, 9001))
data |= {"age": year + worker % 7, "plant": plant}
results += [fl.ols(f"y ~ x | worker + {f}", data).stderr for f in ("year + age", "plant")]
X = np.column_stack([worker, data["firm"], year, np.arange(9001) % 101, data["x"]])
results.append(fl.Ridge(categorical_features=[0, 1, 2, 3]).fit(X, data["y"]).score(X, data["y"]))
table = pyarrow.table({"x": rng.random(17001), "y": rng.random(17001), "g": np.arange(17001) % 3})
results += [group.cross_products for group in fl.Moments.by_group(table, "g", target="y").values()]
X, descent = scipy.sparse.eye_array(9, 99, format="csr"), fl.GradientDescentRegressor(0.1)
results.append(descent.set_params(shuffle=False).partial_fit(X, y[:9]).partial_fit(X, y[:9]).coef_)
X = rng.random((13, 11))
results.append(compute_inverse_forms(1 + rng.random(13), rng.random(12), X))
results.append(copy_rows(np.array([describe_array(X)]), range(2, 13), 11))
results = np.hstack([*map(np.ravel, results)])
