"""Oracles in rational arithmetic on the stored floats."""

import math
from fractions import Fraction

import numpy as np

rational = np.frompyfunc(Fraction, 1, 1)


def _integers(values):
    """Return Python integers and one denominator, which multiply faster than fractions."""
    ratios = [value.as_integer_ratio() for value in np.ravel(values).astype(float).tolist()]
    common = max(denominator for _, denominator in ratios)
    numerators = [numerator * (common // denominator) for numerator, denominator in ratios]
    return np.array(numerators, dtype=object).reshape(np.shape(values)), common


def moments(X, y, weights=None, centre=True):
    """Return the weight sum, the means and the centred products of `[X y]`."""
    Z, z_unit = _integers(np.column_stack([X, y]))
    w, w_unit = _integers(np.ones(len(Z)) if weights is None else weights)
    total = Fraction(w.sum(), w_unit)
    means = rational(w @ Z) / (z_unit * w.sum()) * centre
    products = rational((Z.T * w) @ Z) / (z_unit**2 * w_unit)
    return total, means, products - total * np.outer(means, means)


def solve(matrix, right):
    """Return some solution of a consistent, positive semi-definite system."""
    system = rational(np.column_stack([matrix, right]))
    # Rows of coprime integers need far fewer greatest common divisors than rows of fractions.
    for row in system:
        common = math.lcm(*(value.denominator for value in row))
        row[:] = [value.numerator * (common // value.denominator) for value in row]
    for j, pivot_row in enumerate(system):
        if not pivot_row[j]:
            pivot_row[j] = 1
            continue
        for i in {*np.flatnonzero(system[:, j])} - {j}:
            row = pivot_row[j] * system[i] - system[i, j] * pivot_row
            system[i] = row // (math.gcd(*row) or 1)
    solution = rational(system[:, len(system) :]) / system.diagonal()[:, None]
    return solution.reshape(np.shape(right))


def least_squares(X, y, weights=None, fit_intercept=True, penalty=0):
    """Return the shortest least-squares coefficients and the intercept, as floats."""
    coef, intercept = _least_squares(X, y, weights, fit_intercept, penalty)
    return coef.astype(float), float(intercept)


def left_out_error(X, y, weights, row, fit_intercept, penalty):
    """Return a row's error under the fit to all other rows."""
    others = weights * (np.arange(len(y)) != row)
    coef, intercept = _least_squares(X, y, others, fit_intercept, penalty)
    return float(Fraction(y[row]) - rational(X[row]) @ coef - intercept)


def _least_squares(X, y, weights, fit_intercept, penalty):
    _, means, products = moments(X, y, weights, fit_intercept)
    p = len(means) - 1
    gram = products[:p, :p] + np.diag(rational(np.broadcast_to(penalty, p).astype(float)))
    coef = solve(gram, products[:p, p])
    if not coef.all():  # `solve` gives a dependent column zero, so `gram` may be singular.
        coef = gram @ solve(gram @ gram, products[:p, p])
    return coef, means[p] - means[:p] @ coef


def assert_fit(model, X, y, weights=None, digits=10, penalty=0):
    """Compare a fitted model with the exact solution, in standardised units."""
    coef, intercept = least_squares(X, y, weights, model.fit_intercept, penalty)
    X, y = np.asarray(X, float), np.asarray(y, float)
    if weights is not None:
        X, y = X[weights > 0], y[weights > 0]
    deviation = np.ptp if model.fit_intercept else lambda a, axis: np.abs(a).max(axis)
    sizes = deviation(X, axis=0)
    margin = 10.0**-digits * max(np.abs(coef * sizes).max(), deviation(y, axis=0))
    np.testing.assert_allclose(model.coef_ * sizes, coef * sizes, rtol=0, atol=margin)
    offsets = np.abs(X).max(axis=0) / np.where(sizes > 0, sizes, np.inf)
    assert abs(model.intercept_ - intercept) <= margin * (1 + offsets.sum()) + 1e-15 * abs(
        intercept
    )
