"""Every supported input format gives the same result as a contiguous float64 array."""

import decimal
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr

import fastlin as fl
from fastlin.inputs import Schema, as_table


def to_unaligned(X):
    buffer = np.zeros(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    buffer[:] = X
    return buffer


def to_read_only(X):
    X = X.copy()
    X.setflags(write=False)
    return X


def to_named_columns(X):
    return {f"x{j}": column for j, column in enumerate(X.T.copy())}


def mix_dtypes(X):
    dtypes = ["f8", "i8", "f4", "u1", "i2"]
    return {
        name: a.astype(dtypes[j % 5]) for j, (name, a) in enumerate(to_named_columns(X).items())
    }


def to_polars_chunks(X):
    frame = pl.DataFrame(mix_dtypes(X))
    return pl.concat([frame[:77], frame[77:]], rechunk=False)


FORMS = {
    "fortran": np.asfortranarray,
    "every other column": lambda X: X.repeat(2, axis=1)[:, ::2],
    "every other row": lambda X: X.repeat(2, axis=0)[::2],
    "part of a wider array": lambda X: np.pad(X, [(0, 0), (1, 2)], constant_values=np.nan)[:, 1:-2],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": to_unaligned,
    "read-only": to_read_only,
    "read-only big-endian": lambda X: to_read_only(X.astype(">f8")),
    **{
        f"{dtype} {order}": lambda X, dtype=dtype, order=order: X.astype(dtype, order)
        for dtype in ["f4", "f2", "g", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", ">i4"]
        for order in "CF"
    },
    "unmasked": np.ma.masked_invalid,
    "pandas": lambda X: pd.DataFrame(X).add_prefix("x"),
    "pandas mixed": lambda X: pd.DataFrame(mix_dtypes(X)),
    "pandas nullable": lambda X: pd.DataFrame(mix_dtypes(X)).convert_dtypes(),
    "pandas arrow": lambda X: pd.DataFrame(mix_dtypes(X)).convert_dtypes(dtype_backend="pyarrow"),
    "polars": lambda X: pl.DataFrame(mix_dtypes(X)),
    "polars chunked": to_polars_chunks,
    "arrow": lambda X: pa.table(mix_dtypes(X)),
    "arrow chunked": lambda X: pa.Table.from_batches(pa.table(mix_dtypes(X)).to_batches(77)),
    "arrow batch": lambda X: pa.record_batch(mix_dtypes(X)),
    "records": lambda X: pd.DataFrame(mix_dtypes(X)).to_records(index=False),
}
SLOW_FORMS = {
    "lists": np.ndarray.tolist,
    "objects": lambda X: X.astype(object),
    "decimals": lambda X: pd.DataFrame(to_named_columns(X)).map(decimal.Decimal),
    "polars decimals": lambda X: pl.DataFrame(to_named_columns(X)).cast(pl.Decimal(9, 2)),
    "pandas sparse": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
    "polars Int128": lambda X: pl.DataFrame(to_named_columns(X)).cast(pl.Int128),
    **{
        f"arrow {kind}": lambda X, kind=kind: pa.table(
            {name: pa.array(column).cast(kind) for name, column in to_named_columns(X).items()}
        )
        for kind in [pa.decimal128(9, 2), pa.decimal256(40, 2)]
    },
}


def make_integer_problem(n, p):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 100, (n, p)).astype(float)
    return X, X @ rng.standard_normal(p) + 30 * rng.standard_normal(n)


def assert_same_fit(X, converted, y):
    reference, model = fl.LinearRegression().fit(X, y), fl.LinearRegression().fit(converted, y)
    np.testing.assert_array_equal(model.coef_, reference.coef_)
    assert model.intercept_ == reference.intercept_
    np.testing.assert_allclose(
        model.predict(converted), X @ reference.coef_ + reference.intercept_, atol=1e-11
    )


@pytest.mark.parametrize("shape", [(203, 1), (203, 2), (203, 7), (30_001, 19)])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits(form, shape):
    X, y = make_integer_problem(*shape)
    assert_same_fit(X, FORMS[form](X), y)


@pytest.mark.parametrize("p", [3, 12])
@pytest.mark.parametrize("form", SLOW_FORMS)
def test_python_objects_give_the_same_bits(form, p):
    X, y = make_integer_problem(100, p)
    assert_same_fit(X, SLOW_FORMS[form](X), y)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_more_columns_than_rows(form):
    X, y = make_integer_problem(80, 130)
    model = fl.LinearRegression().fit(converted := FORMS[form](X), y)
    np.testing.assert_allclose(model.coef_, fl.LinearRegression().fit(X, y).coef_, atol=1e-11)
    np.testing.assert_allclose(model.predict(converted), y, atol=1e-9)


@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, pd.DataFrame, pl.DataFrame])
def test_booleans_match_floats(rng, wrap):
    X, y = rng.random((500, 6)) < 0.3, rng.standard_normal(500)
    assert_same_fit(X.astype(float), wrap(X), y)


def randomise_true_bytes(masks, rng):
    return (masks * rng.integers(1, 256, masks.shape)).astype(np.uint8).view(bool)


@pytest.mark.parametrize("shape", [(203, 1), (203, 7), (30_001, 19), (20, 45)])
@pytest.mark.parametrize(
    "wrap", [np.asarray, np.asfortranarray, FORMS["every other column"], scipy.sparse.csr_array]
)
def test_any_nonzero_byte_is_true(rng, wrap, shape):
    masks = [rng.random(size) < 0.6 for size in (shape, shape[0], shape[0])]
    X, y, weights = (randomise_true_bytes(mask, rng) for mask in masks)
    reference = [np.where(mask, 1.0, 0.0) for mask in masks]
    expected = fl.Ridge().fit(*reference).predict(reference[0])
    model = fl.Ridge(tol=1e-12).fit(wrap(X), y, weights)
    np.testing.assert_allclose(model.predict(wrap(X)), expected, atol=1e-8)
    assert fl.mean_absolute_error(y, reference[1], sample_weight=weights) == 0


INT64_COLUMNS = {
    "arrow chunked": lambda v, dtype: pa.chunked_array([v[:2], v[2:]], dtype.lower()),
    "polars": lambda v, dtype: pl.Series(v, dtype=getattr(pl, dtype)),
    "pandas": lambda v, dtype: pd.Series(pd.array(v, dtype)),
    "pandas arrow": lambda v, dtype: pd.Series(pd.array(v, f"{dtype.lower()}[pyarrow]")),
}


@pytest.mark.parametrize(("dtype", "start"), [("Int64", -(2**62) + 1), ("UInt64", 2**63 + 1)])
@pytest.mark.parametrize("form", INT64_COLUMNS)
def test_large_integers_are_rounded(form, dtype, start):
    values = [start + i * 10**12 for i in range(5)]
    table = as_table(INT64_COLUMNS[form]([*values, None], dtype), "y")
    expected = np.array([*map(float, values), np.nan])
    for rows in slice(None), slice(1, 4), slice(0, 6, 2), np.array([5, 0, 3]):
        np.testing.assert_array_equal(table.read(rows)[:, 0], expected[rows])


def test_memory_mapped_array_gives_the_same_bits(tmp_path):
    X, y = make_integer_problem(50_000, 5)
    np.save(tmp_path / "X.npy", X)
    assert_same_fit(X, np.load(tmp_path / "X.npy", mmap_mode="r"), y)


@pytest.mark.parametrize("wrap", [list, pd.Series, pl.Series, pa.array, lambda a: a.astype(">f8")])
def test_forms_of_y_and_weights(problem, rng, wrap):
    X, y = problem
    weights = rng.random(len(y))
    model = fl.LinearRegression().fit(X, wrap(y), wrap(weights))
    np.testing.assert_array_equal(model.coef_, fl.LinearRegression().fit(X, y, weights).coef_)


def test_y_as_a_column_keeps_its_shape(problem):
    X, y = problem
    model = fl.LinearRegression().fit(X, y[:, None])
    assert (model.coef_.shape, model.intercept_.shape) == ((1, 2), (1,))
    np.testing.assert_array_equal(model.predict(X).T, [fl.LinearRegression().fit(X, y).predict(X)])


ARRAY_FORMS = ["fortran", "f4 C", "i8 F", "read-only big-endian"]


@pytest.mark.parametrize("form", [*ARRAY_FORMS, "pandas", "pandas mixed", "pandas nullable"])
def test_fit_does_not_copy_the_input(form):
    X, y = make_integer_problem(400_000, 20)
    converted, model = FORMS[form](X), fl.LinearRegression(n_jobs=2)
    model.fit(converted, y, np.abs(y))
    weights = np.abs(y)
    tracemalloc.start()
    model.fit(converted, y, weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_feature_names_are_stored_and_validated(problem, frame):
    X, y = problem
    X = frame({"age": X[:, 0], "size": X[:, 1]})
    model = fl.LinearRegression().fit(X, y)
    assert list(model.feature_names_in_) == ["age", "size"]
    with pytest.raises(ValueError, match="size stands where age stood"):
        model.predict(X[["size", "age"]])
    with pytest.raises(ValueError, match="now missing:\n- size"):
        model.score(X[["age"]], y)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        model.predict(X.to_numpy())
    assert not hasattr(model.fit(X.to_numpy(), y), "feature_names_in_")


@pytest.mark.parametrize(
    "convert",
    [
        pa.Table.from_pandas,
        pa.RecordBatch.from_pandas,
        lambda frame: frame.to_records(index=False),
        lambda frame: np.asarray(frame.to_records(index=False)),
        xr.DataArray,
    ],
)
def test_names_are_read_from_every_table_type(rng, convert):
    X = pd.DataFrame(rng.random((9, 2)), columns=["age", "size"])
    moments = fl.Moments.from_data(convert(X), X @ [2, -1])
    model = fl.LinearRegression().fit_moments(moments)
    assert list(model.feature_names_in_) == ["age", "size"]
    np.testing.assert_allclose(model.coef_, [2, -1])
    reordered = fl.Moments.from_data(convert(X[["size", "age"]]), X @ [2, -1]) + moments
    np.testing.assert_allclose(model.fit_moments(reordered).coef_, [-1, 2])


def test_labels_that_are_not_names_are_only_checked_for_order():
    for fitted in None, (1, 0), (0, 7):
        Schema(2, fitted).check_features(2, (1, 0), "Ridge")
    with pytest.raises(ValueError, match=r"1 stands where 0 stood.*to_numpy"):
        Schema(2, (0, 1)).check_features(2, (1, 0), "Ridge")
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        Schema(2, ("a", "b")).check_features(2, (1, 0), "Ridge")


@pytest.mark.parametrize("labels", [[0, 1], [("a", 1), ("a", 2)]])
@pytest.mark.parametrize("cls", [fl.LinearRegression, fl.RidgeCV, fl.GradientDescentRegressor])
def test_reordered_unnamed_columns_raise(rng, cls, labels):
    X, Y = (pd.DataFrame(rng.random((30, 2)), columns=pd.Index(labels)) for _ in "XY")
    model = cls().fit(X, Y)
    assert not hasattr(model, "feature_names_in_")
    for same in X.to_numpy(), X.set_axis([5, 0], axis=1):
        np.testing.assert_allclose(model.predict(same), model.predict(X))
    with pytest.raises(ValueError, match="X has the fitted columns in another order"):
        model.predict(X.iloc[:, ::-1])
    with pytest.raises(ValueError, match="y has the fitted columns in another order"):
        model.score(X, Y.iloc[:, ::-1])
    with pytest.raises(ValueError, match="another order"):
        fl.Moments.from_data(X, Y) + fl.Moments.from_data(X.iloc[:, ::-1], Y)


def test_xarray_has_names_and_an_index_only_where_it_has_coordinates():
    X, y = xr.DataArray(np.eye(3)), xr.DataArray([1, 2, 4], {"t": [5, 6, 7]}, name="price")
    moments = fl.Moments.from_data(X, y)
    assert (moments.feature_names, moments.target_names) == (None, ("price",))
    with pytest.raises(ValueError, match="y and sample_weight have the same index labels"):
        fl.Moments.from_data(X, y, y[::-1])


def make_X_with(value, dtype=float, n=5):
    X = np.arange(n * 3.0).reshape(n, 3).astype(dtype)
    X[n - 2, 1] = value
    return X


Y = np.arange(5.0)
DAYS = pd.date_range("2020-01-01", periods=5)
BAD_INPUTS = [
    ((make_X_with(np.nan), Y), "X contains NaN.* row 3, column 1"),
    ((make_X_with(-np.inf, "f4"), Y), "X contains infinity at row 3, column 1"),
    ((make_X_with(np.nan, n=300_000), np.arange(300_000)), "row 299998, column 1"),
    ((make_X_with(np.nan), Y, [1, 0, 1, 1, 1]), "row 3, column 1"),
    ((make_X_with(None, object), Y), "NaN.* row 3, column 1"),
    ((make_X_with("12", object), Y), "'12' at row 3, column 1. That is text"),
    ((make_X_with("n/a", object).tolist(), Y), "'n/a' at row 3, column 1"),
    ((make_X_with(1j, complex), Y), "complex"),
    ((make_X_with(1, str), Y), "X holds text"),
    ((np.ma.masked_equal(make_X_with(-9), -9), Y), "masked value at row 3, column 1"),
    ((scipy.sparse.csc_array(make_X_with(np.inf)), Y), "infinity at row 3, column 1"),
    ((pd.DataFrame({"a": Y, "when": DAYS}), Y), "'when' of X holds dates"),
    ((pd.DataFrame({"a": Y, "when": DAYS.tz_localize("UTC")}), Y), "'when' of X holds dates"),
    ((pd.DataFrame({"a": Y, "when": DAYS.date}), Y), "'when' of X holds dates"),
    ((pd.DataFrame({"a": Y, "zip": list("12345")}), Y), "'zip'.* text"),
    ((make_X_with(0), pd.Series(Y, dtype="category", name="a")), "'a' of y holds categories"),
    ((pd.DataFrame({"a": Y, "b": pd.array([1, 2, None, 4, 5])}), Y), "row 2, column 'b'"),
    ((pl.DataFrame({"a": Y, "b": [1, 2, None, 4, 5]}), Y), "row 2, column 'b'"),
    ((pl.DataFrame({"a": Y, "b": [True, None, True, False, True]}), Y), "row 1, column 'b'"),
    ((pl.DataFrame({"a": Y, "when": DAYS}), Y), "'when' of X holds dates"),
    ((pl.DataFrame({"a": Y, "zip": list("12345")}), Y), "'zip' of X holds numbers as text"),
    ((pl.LazyFrame({"a": Y}), Y), "fit_batches"),
    ((pd.DataFrame(make_X_with(0), columns=[*"aba"]), Y), "X has 2 columns named 'a'"),
    ((pd.DataFrame(make_X_with(0), columns=[1, "b", "1"]), Y), "X has 2 columns named '1'"),
    ((pd.DataFrame(make_X_with(0), columns=[0, 0, 0]), Y), "X has 3 columns named 0"),
    ((make_X_with(0), pa.table([Y, [None, *Y[1:]]], ["a", "a"])), "y has 2 columns named 'a'"),
    ((pa.record_batch([Y, Y], ["b", "b"]), Y), "X has 2 columns named 'b'"),
    ((pa.table(pd.DataFrame({"a": Y}, [3, 1, 4, 2, 9])), Y), "of X is a stored pandas index"),
    ((pa.table({"a": Y, "zip": list("12345")}), Y), "Column 'zip' of X holds numbers as text"),
    ((np.zeros(5, [("a", "f8"), ("b", "M8[s]")]), Y), "Column 'b' of X holds dates"),
    ((np.zeros(5, [("a", "f8", 2)]), Y), "one number for each row"),
    (({"a": Y}, Y), "X is a dict, which has no rows"),
    (([[1, 2], [3]], [1, 2]), "X is not rectangular"),
    ((Y, Y), "X must be 2-D"),
    ((np.ones((5, 2, 2)), Y), "X must have 1 or 2 dimensions"),
    ((np.ones((0, 3)), []), "X has no rows"),
    ((pd.DataFrame({"a": []}), []), "X has no rows"),
    ((np.ones((5, 0)), Y), "X has no columns"),
    ((make_X_with(0), Y[:4]), "X has 5 rows, but y has 4"),
    ((make_X_with(0), None), "y is missing"),
    ((make_X_with(0), [0, 1, np.inf, 3, 4]), r"y contains infinity at row 2\.$"),
    ((make_X_with(0), DAYS.to_numpy()), "y holds dates"),
    ((make_X_with(0), Y, [1, 1, -1e-300, 1, 1]), "sample_weight is negative at row 2"),
    ((make_X_with(0, n=99_999), np.ones(99_999), np.arange(99_999) - 1), "negative at row 0"),
    ((make_X_with(0), Y, np.zeros(5)), "sample_weight is zero for every row"),
    ((make_X_with(0), Y, [1, np.nan, 1, 1, 1]), "sample_weight contains NaN.* row 1"),
    ((make_X_with(0), Y, [1, np.inf, 1, 1, 1]), "sample_weight contains infinity at row 1"),
    ((make_X_with(0), Y, [1, 1]), "sample_weight has 2"),
    ((make_X_with(0) * 1e300, Y, np.full(5, 1e300)), "beyond the range of float64"),
    ((make_X_with(0) * 1e-300, Y * 1e300), "coefficients lie beyond the range"),
    ((np.broadcast_to(1.0, (10**4, 10**4)), np.broadcast_to(1.0, (10**4, 10**5))), "fewer targets"),
]


@pytest.mark.parametrize(
    ("arguments", "message"), BAD_INPUTS, ids=[message for _, message in BAD_INPUTS]
)
def test_invalid_input_raises_and_does_not_modify_the_model(arguments, message):
    model = fl.LinearRegression().fit(pd.DataFrame({"z": [1, 2, 4]}), [1, 2, 3])
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())


@pytest.mark.parametrize(("p", "k"), [(3, 1), (3, 9), (150, 1)])
@pytest.mark.parametrize("wrap", [np.asarray, scipy.sparse.csr_array])
def test_predict_reports_infinity_in_a_column_with_zero_coefficient(rng, p, k, wrap):
    X = rng.standard_normal((5000, p))
    X[:, 1] = 0
    model = fl.LinearRegression().fit(X, rng.standard_normal((5000, k)))
    X[4321, 1] = np.inf
    with pytest.raises(ValueError, match="infinity at row 4321, column 1"):
        model.predict(wrap(X))
