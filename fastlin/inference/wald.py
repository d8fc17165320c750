"""Wald's test of the linear restrictions `R b = q`, which are given as text or as a matrix.

F = (Rb - q)ᵀ (R V Rᵀ)⁻¹ (Rb - q) / rank(R),  for parameters b with covariance V
"""

import difflib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.sparse import csr_array

from fastlin.kernels.runtime.jit import Floats, Ints
from fastlin.linalg.cholesky import factor_cholesky, solve_definite
from fastlin.linalg.scale import Scale, invert_nonzero
from fastlin.parallel.blas import serial_blas
from fastlin.serialization.pickling import public

# Correlations are rounded to float64, so a smaller eigenvalue is treated as zero.
_MIN_EIGENVALUE = 1e-13
# A restriction this close to a combination of others is treated as that combination, typed with
# rounded numbers.
_REDUNDANCY_RTOL = 1e-12
# A restriction r can be tested if `r @ null` is zero, to this relative tolerance, for each null
# vector. It is loose because a dependence may hold only to float32's precision.
_ESTIMABILITY_RTOL = 1e-6
# A combination has no robust variance if more than this fraction of its classical variance lies in
# directions that one cluster or row alone determines.
MAX_OMITTED_FRACTION = 1e-8
_MAX_SPARSE_DENSITY = 0.01  # Restrictions with fewer non-zeros are multiplied as a CSR matrix.
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_OPERATOR = re.compile(r"\s*(==?|[-+*/,]|\Z)")
_SPACE = re.compile(r"\s*")
_SIGN = re.compile(r"([-+]?)\s*")


@public
class WaldTest(NamedTuple):
    """F, its degrees of freedom, and the probability of a larger F if the restrictions hold."""

    f_value: float
    df_num: int
    """The number of independent restrictions."""
    df_denom: int
    p_value: float


class Uncertainty(NamedTuple):
    """A covariance in a form that cannot overflow, and that also covers dependent terms."""

    stderr: Floats
    correlations: Floats
    null_space: Floats
    """Each row is a change to the parameters that leaves the fit unchanged."""
    basis: Floats | None = None
    """If given, `stderr` and `correlations` are those of whitened coordinates, which each row
    combines into one parameter."""

    @classmethod
    def from_covariance(cls, covariance: Floats, units: Scale, null_space: Floats) -> "Uncertainty":
        """Convert the covariance of any one least-squares solution, which is in `units`."""
        stderr = np.sqrt(np.abs(covariance.diagonal()))  # A two-way variance may be negative.
        scale = invert_nonzero(stderr)
        return cls(units.to_user(stderr), covariance * scale * scale[:, None], null_space)

    def standardize(self, matrix: Any) -> tuple[Any, Floats, Any]:
        """Return `matrix * stderr` over its rows' 1-norms, those norms, and the columns it has."""
        is_used = (matrix != 0).sum(axis=0) > 0
        weights = matrix[:, is_used] * self.stderr[is_used]
        norms = abs(weights).sum(axis=1)
        with np.errstate(invalid="ignore"):
            return weights * invert_nonzero(norms)[:, None], norms, is_used

    def compute_f_value(self, matrix: Floats, violations: Floats) -> float:
        """Return F for `violations = Rb - q`, or NaN unless `R V Rᵀ` is positive definite."""
        from scipy.linalg import solve_triangular

        with serial_blas:
            if self.basis is not None:  # Whitened, the rows of R may be nearly parallel.
                orthonormal, upper = np.linalg.qr((matrix @ self.basis).T)
                violations = solve_triangular(upper, violations, "T", check_finite=False)
                matrix = orthonormal.T
            weights, norms, is_used = self.standardize(matrix)
            if not (np.isfinite(norms) & (norms > 0)).all():
                return math.nan
            if np.count_nonzero(weights) < _MAX_SPARSE_DENSITY * weights.size:
                weights = csr_array(weights)
            covariance = weights @ (weights @ self.correlations[np.ix_(is_used, is_used)]).T
            if factor_cholesky(covariance.copy(), _MIN_EIGENVALUE) is None:
                return math.nan
            violations = violations / norms
            return float((solve_definite(covariance, violations[None]) * violations).mean())


class LinearCombinations(NamedTuple):
    """Estimates and tests of linear combinations of one summary's parameters."""

    params: Floats
    terms: list[str]
    uncertainty: Uncertainty
    df: int
    omitted_directions: Floats | None
    unrepaired_correlations: Floats | None

    def test_restrictions(self, rows: Floats) -> WaldTest:
        """Test the restrictions `rows = [R q]`."""
        with serial_blas:
            rows = rows[_find_independent_rows(rows)]
        self.require_estimable(rows[:, :-1], "test these restrictions")
        if not (test := self._test_rows(rows)):
            raise ValueError(
                "These restrictions have no Wald test, as some combination of them has no variance "
                "above zero. That happens with more restrictions than the clusters can support, "
                "and in a perfect fit. Test fewer, or use another cov_type."
            )
        return test

    def test_zero(self, indices: list[int]) -> WaldTest:
        """Test that all estimable combinations of some parameters are zero. F may be NaN."""
        from scipy.linalg import null_space

        null_vectors, basis = self.uncertainty.null_space[:, indices], np.eye(len(indices))
        if (is_dependent := null_vectors.any(axis=0)).any():
            # Neither a term's units nor a null vector's length should decide the rank.
            null_vectors = null_vectors[:, is_dependent]
            null_vectors *= invert_nonzero(np.abs(null_vectors).max(axis=1))[:, None]
            scale = 1 / np.abs(null_vectors).max(axis=0)
            with serial_blas:
                estimable = null_space(null_vectors * scale, _ESTIMABILITY_RTOL).T * scale
                basis = np.vstack([basis[~is_dependent], estimable @ basis[is_dependent]])
        rows = np.zeros((len(basis), len(self.terms) + 1))
        rows[:, indices] = basis
        test = self._test_rows(rows) if len(rows) else None
        return test or WaldTest(math.nan, len(rows), self.df, math.nan)

    def compute_stderr(self, matrix: Any) -> Floats:
        """Return the standard errors of `matrix @ params`, or NaN for none. It may be sparse."""
        uncertainty, is_valid = self.uncertainty, ~self._has_omitted_variance(matrix)
        with serial_blas:
            matrix = matrix if uncertainty.basis is None else matrix @ uncertainty.basis
        weights, norms, is_used = uncertainty.standardize(matrix)
        # The repaired covariance comes last, so that `variances` ends as its values.
        for correlations in self.unrepaired_correlations, uncertainty.correlations:
            if correlations is not None:
                with serial_blas:
                    products = weights @ correlations[np.ix_(is_used, is_used)]
                variances = (weights * products).sum(axis=1)
                is_valid &= (variances > _MIN_EIGENVALUE) | (norms == 0)
        return norms * np.sqrt(np.where(is_valid, variances, np.nan))

    def require_estimable(self, matrix: Floats, action: str) -> None:
        """Raise unless all least-squares solutions agree on `matrix @ params`."""
        null_space = self.uncertainty.null_space
        with serial_blas:
            tolerances = _ESTIMABILITY_RTOL * (np.abs(matrix) @ np.abs(null_space.T))
            is_violated = (np.abs(matrix @ null_space.T) > tolerances).any(axis=0)
        if is_violated.any():
            names = [self.terms[j] for j in np.flatnonzero(null_space[is_violated.argmax()])]
            raise ValueError(
                f"The data cannot {action}, as the terms {names} are linearly dependent. Drop one "
                "of those columns, or use what all solutions agree on, such as a difference of "
                "two levels."
            )

    def _test_rows(self, rows: Floats) -> WaldTest | None:
        """Test independent, estimable restrictions. Return None if their covariance is singular.

        F is NaN if `R b` varies in a direction that the covariance omits, or if its covariance was
        indefinite before a repair, which leaves eigenvalues arbitrarily close to zero.
        """
        matrix, values = rows[:, :-1], rows[:, -1]
        is_undefined = self._has_omitted_variance(matrix).any()
        if self.unrepaired_correlations is not None:
            unrepaired = self.uncertainty._replace(correlations=self.unrepaired_correlations)
            is_undefined |= math.isnan(unrepaired.compute_f_value(matrix, values))
        if is_undefined:
            return WaldTest(math.nan, len(rows), self.df, math.nan)
        with serial_blas:
            f_value = self.uncertainty.compute_f_value(matrix, matrix @ self.params - values)
        p_value = float(special.fdtrc(len(rows), self.df, f_value))
        return None if math.isnan(f_value) else WaldTest(f_value, len(rows), self.df, p_value)

    def _has_omitted_variance(self, matrix: Any) -> np.ndarray:
        if (directions := self.omitted_directions) is None:
            return np.zeros(matrix.shape[0], bool)
        with serial_blas:
            limits = _ESTIMABILITY_RTOL * (abs(matrix) @ np.abs(directions).max(axis=0))
            if (basis := self.uncertainty.basis) is not None:
                whitened_norms = np.hypot.reduce(matrix @ basis, axis=1)
                limits = np.minimum(limits, math.sqrt(MAX_OMITTED_FRACTION) * whitened_norms)
            return (np.abs(directions @ matrix.T) > limits).any(axis=0)


def _find_independent_rows(rows: Floats) -> Ints:
    """Return the indices of restrictions that imply all others. Raise on a contradiction."""
    from scipy.linalg import qr, solve_triangular

    if not rows[:, :-1].any():
        raise ValueError("restrictions must restrict at least one term.")
    # Neither the units of a term nor a multiple of a restriction should decide the rank.
    rows = rows * invert_nonzero(np.abs(rows).max(axis=0))
    norms = np.abs(rows[:, :-1]).max(axis=1, keepdims=True)
    rows = rows / np.where(norms > 0, norms, 1)
    upper, order = qr(rows[:, :-1].T, mode="r", pivoting=True)
    rank = np.count_nonzero(np.abs(upper.diagonal()) > _REDUNDANCY_RTOL)
    multipliers = solve_triangular(upper[:rank, :rank], upper[:rank, rank:])
    independent, implied = np.split(rows[order, -1], [rank])
    tolerance = _REDUNDANCY_RTOL * np.abs(rows[:, -1]).max()
    if (np.abs(independent @ multipliers - implied) > tolerance).any():
        raise ValueError("restrictions contradict each other: no parameters satisfy them all.")
    return np.sort(order[:rank])


class _Operand(NamedTuple):
    """A number, or a name with its sign, and the operator that follows."""

    factor: float
    name: str | None
    operator: str


class _Names:
    """The names of terms and factors, indexed so that a lookup does not scan them."""

    def __init__(
        self, terms: list[str], short_terms: list[str], factors: dict[str, list[int]]
    ) -> None:
        self.n_terms, self.factors = len(terms), factors
        self.term_indices: dict[str, list[int]] = {}
        for index, term in enumerate(terms):
            for name in dict.fromkeys([term, short_terms[index]]):
                self.term_indices.setdefault(name, []).append(index)
        self.names, self._by_key = [*self.term_indices | factors], dict[str, list[str]]()
        for name in self.names:
            self._by_key.setdefault(_normalise_code(name), []).append(name)
        self._key_lengths = {*map(len, self._by_key)}

    def find_candidates(self, text: str, start: int) -> list[str]:
        """Return a superset of the names at `start` of `text`, with or without backticks."""
        size = max(self._key_lengths, default=0) + 1
        stop = start + size
        while len(window := _normalise_code(text[start:stop])) < size and stop < len(text):
            stop += size
        keys = {window[first:][:length] for first in (0, 1) for length in self._key_lengths}
        return [name for key in keys for name in self._by_key.get(key, ())]


def _normalise_code(text: str) -> str:
    return text.replace(" ", "").replace('"', "'")


def read_restrictions(
    restrictions: Any,
    values: Any,
    terms: list[str],
    short_terms: list[str],
    factor_terms: dict[str, list[int]],
) -> Floats:
    """Return `[matrix values]`, with a row for each restriction. Text may use either name."""
    texts = [restrictions] if isinstance(restrictions, str) else restrictions
    if isinstance(texts, list | tuple) and texts and all(isinstance(t, str) for t in texts):
        if values is not None:
            raise ValueError('values goes with a matrix. In text, write them out, as in "a = 1".')
        names = _Names(terms, short_terms, factor_terms)
        with np.errstate(all="ignore"):
            rows = np.array([row for text in texts for row in _parse_text(text, names)])
    else:
        rows = _read_matrix(restrictions, 0 if values is None else values, terms)
    if not np.isfinite(rows).all():
        raise ValueError("restrictions and values must contain only finite numbers.")
    return rows.reshape(-1, len(terms) + 1)


def _read_matrix(restrictions: Any, values: Any, terms: list[str]) -> Floats:
    labels = [*getattr(restrictions, "columns", getattr(restrictions, "keys", list)())]
    if labels != terms and any(isinstance(label, str) for label in labels):
        raise ValueError(f"restrictions is labelled {labels}, but must follow the terms, {terms}.")
    message = (
        'restrictions must be text such as "a = b", or a matrix with a column for each of the '
        f"{len(terms)} terms (any intercept first). values is one number, or one for each row."
    )
    try:
        matrix = np.atleast_2d(np.asarray(restrictions, float))
        rows = np.column_stack([matrix, np.broadcast_to(np.asarray(values, float), len(matrix))])
    except (TypeError, ValueError):
        raise ValueError(message) from None
    if matrix.shape[1] != len(terms):
        raise ValueError(message)
    return rows


def _parse_text(text: str, names: _Names) -> Iterator[Floats]:
    for restriction in _split_after(_tokenize(text, names), ",", ""):
        name = restriction[0].name
        if len(restriction) == 1 and name in names.factors:
            if name in names.term_indices:
                raise ValueError(f"{name!r} names both a term and a column. Pass a matrix.")
            yield from (np.eye(1, names.n_terms + 1, index)[0] for index in names.factors[name])
            continue
        sides = [_parse_sum(side, names) for side in _split_after(restriction, "=", "==")]
        for left, right in itertools.pairwise(sides if len(sides) > 1 else [*sides, 0 * sides[0]]):
            yield np.append((left - right)[:-1], right[-1] - left[-1])


def _split_after(operands: list[_Operand], *operators: str) -> Iterator[list[_Operand]]:
    """Split `operands` after each of `operators`."""
    ends = [k + 1 for k, operand in enumerate(operands[:-1]) if operand.operator in operators]
    return (operands[a:b] for a, b in itertools.pairwise([0, *ends, len(operands)]))


def _parse_sum(operands: list[_Operand], names: _Names) -> Floats:
    """Return the coefficient of each term in a sum of products, followed by its constant."""
    side, operator = np.zeros(names.n_terms + 1), "+"
    for product in _split_after(operands, "+", "-"):
        multiplier, index = np.float64(-1 if operator == "-" else 1), None
        for factor, name, next_operator in product:
            if name is not None:
                if index is not None or operator == "/":
                    raise ValueError(
                        f"restrictions must be linear, but multiplies or divides by {name!r}."
                    )
                index = _find_term_index(name, names)
            multiplier = multiplier / factor if operator == "/" else multiplier * factor
            operator = next_operator
        side[-1 if index is None else index] += multiplier
    return side


def _find_term_index(name: str, names: _Names) -> int:
    if not (indices := names.term_indices.get(name)):
        raise ValueError(
            f"{name!r} is a categorical column, so in restrictions it must stand alone, which "
            "tests all its levels. In an equation, name a level's term."
        )
    if len(indices) > 1:
        raise ValueError(f"Several terms are called {name!r}. Pass restrictions as a matrix.")
    return indices[0]


def _tokenize(text: str, names: _Names) -> list[_Operand]:
    """Split text into operands and operators, or raise unless it has exactly one parse.

    A term's name may itself contain numbers or operators, so every parse is tried.
    """
    # For each index at which an operand can start, the parses of the text before it. A parse is a
    # linked list, `(earlier operands, last operand)`, so extending it copies nothing.
    prefixes: dict[int, list[Any]] = {0: [None]}
    parses: list[Any] = []
    while prefixes:
        start = min(prefixes)
        candidates = prefixes.pop(start)[:2]  # Two are enough to detect ambiguity.
        for factor, name, end in _match_operands(text, start, names):
            if match := _OPERATOR.match(text, end):
                extended = prefixes.setdefault(match.end(), []) if match[1] else parses
                extended += [(prefix, _Operand(factor, name, match[1])) for prefix in candidates]
    if len(parses) > 1:
        raise ValueError(
            f"restrictions {text!r} can be read in two ways, as a term's name looks like a number "
            "or an expression. Put names in backticks, as in `a-b`, and write a number that is "
            "also a name in another form, such as 1.0."
        )
    if not parses:
        remainder = text[start:].strip()
        nearest = difflib.get_close_matches(re.split("[=,]", remainder)[0], names.names, 5, 0)
        raise ValueError(
            f'restrictions must be like "a = b, 2*c - d = 1", but no term or number stands alone '
            f"at {repr(remainder) if remainder else 'its end'}. The nearest names are {nearest}. "
            "A reference level has no term, as it is 0."
        )
    operands, parse = [], parses[0]
    while parse:
        parse, operand = parse
        operands.append(operand)
    return operands[::-1]


def _match_operands(text: str, start: int, names: _Names) -> set[tuple[float, str | None, int]]:
    """Return the factor, any name and the end of each operand that matches at `start`."""
    space = _SPACE.match(text, start)
    sign = space and _SIGN.match(text, space.end())
    assert space
    assert sign
    matches: set[tuple[float, str | None, int]] = set()
    factor = -1.0 if sign[1] == "-" else 1.0
    if number := _NUMBER.match(text, sign.end()):
        matches.add((factor * float(number[0]), None, number.end()))
    for multiplier, first in (1.0, space.end()), (factor, sign.end()):
        for name in names.find_candidates(text, first):
            for spelling in name, f"`{name}`":
                if spelling and text.startswith(spelling, first):
                    matches.add((multiplier, name, first + len(spelling)))
            if "(" in name and (end := _match_code(text, first, name)):
                matches.add((multiplier, name, end))
    return matches


def _match_code(text: str, start: int, name: str) -> int | None:
    """Return where a formula's term ends in text. Its code may have other spaces and quotes."""
    for expected in _normalise_code(name):
        while text[start : start + 1] == " ":
            start += 1
        if text[start : start + 1].replace('"', "'") != expected:
            return None
        start += 1
    return start
