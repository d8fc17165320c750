"""Small panels, and references that expand absorbed effects into dummies."""

import numpy as np
import pandas as pd


def make_panel(design="mixed", n_workers=60, n_years=5, seed=0):
    """Return a frame with two features correlated with the effects, weights, and three factors."""
    rng = np.random.default_rng(seed)
    n_rows, n_firms = n_workers * n_years, n_workers // 3
    worker, year = np.divmod(np.arange(n_rows), n_years)
    moves = (rng.random((n_workers, n_years)) < 0.15) * rng.integers(-3, 4, (n_workers, n_years))
    moves[:, 0] = rng.integers(n_firms, size=n_workers)
    firm = {
        "mixed": rng.integers(n_firms, size=n_rows),
        "local": moves.cumsum(axis=1).ravel() % n_firms,
        "ring": np.arange(n_rows) % (n_years * n_firms + 1),
    }[design]
    effect = rng.standard_normal(n_workers)[worker] + rng.standard_normal(firm.max() + 1)[firm]
    a, b, noise = rng.standard_normal((3, n_rows))
    columns = {
        "y": a - 2 * b + effect + year / 3 + noise,
        "a": a + effect,
        "b": b - effect,
        "w": rng.uniform(0.2, 5, n_rows),
    }
    frame = pd.DataFrame(columns | {"worker": worker, "firm": firm, "year": year})
    return frame.iloc[rng.permutation(n_rows)].reset_index(drop=True)


def drop_singletons(frame, factors):
    while True:
        is_repeated = np.all([frame.duplicated(name, keep=False) for name in factors], axis=0)
        if is_repeated.all():
            return frame
        frame = frame[is_repeated]


def build_dummies(frame, factors):
    return np.hstack([pd.get_dummies(frame[name]).to_numpy(float) for name in factors])


def make_instrumented_panel():
    """Add two endogenous regressors, three instruments, an outcome, clusters and counts."""
    frame, rng = make_panel(), np.random.default_rng(1)
    z1, z2, z3, u1, u2, noise = rng.standard_normal((6, len(frame)))
    e1, e2 = z1 + z2 + frame["b"] / 3 + u1, z2 - z3 + frame["a"] / 2 + u2
    columns = {"z1": z1, "z2": z2 + 5, "z3": z3, "e1": e1, "e2": e2, "y2": e1 + u2 + noise}
    columns |= {"region": rng.integers(25, size=len(frame)), "n": rng.choice(4, len(frame))}
    return frame.assign(**columns, y=frame["y"] + e1 - e2 + u1 + u2)


def compute_sandwich(frame, X, residuals, weights, options):
    """Return the covariance for the `options` of `ols`, from a kernel over all pairs of rows."""
    (n, k), cov_type = X.shape, options.get("cov_type")
    bread, scores = np.linalg.inv(X.T * weights @ X), X * (weights * residuals)[:, None]
    if not cov_type:
        return bread * (weights @ residuals**2) / (n - k)
    kernel = np.eye(n) * (n / (n - k) if cov_type == "HC1" else 1)
    if "groups" in options:
        groups = frame[options["groups"]].to_numpy()
        kernel, G = groups[:, None] == groups, len({*groups})
    if cov_type == "cluster":
        kernel = kernel * (G / (G - 1) * (n - 1) / (n - k))
    if "time" in options:
        time = frame[options["time"]].to_numpy()
        bartlett = np.maximum(1 - np.abs(time[:, None] - time) / (options["maxlags"] + 1), 0)
        kernel = bartlett if cov_type == "DK" else bartlett * kernel
    return bread @ scores.T @ kernel @ scores @ bread
