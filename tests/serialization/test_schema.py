"""Pickles hold only the names in `fastlin.serialization`, wherever the code lives."""

import pickle
import pickletools
import pkgutil
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import fastlin as fl
from fastlin.serialization import aliases, schema

PUBLIC_NAMES = sorted({*fl.__all__} - {"plot"})


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_names_pickle_as_attributes_of_the_package(name):
    operations = pickletools.genops(pickle.dumps(getattr(fl, name), protocol=2))
    assert [argument for op, argument, _ in operations if op.name == "GLOBAL"] == [
        f"fastlin {name}"
    ]


@pytest.mark.parametrize(("module", "name"), aliases.ALIASES)
def test_every_stored_path_resolves(module, name):
    """This fails if a new module takes a stored path and lacks the stored name."""
    assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))


def test_aliases_shadow_no_real_module():
    for module in pkgutil.walk_packages(fl.__path__, "fastlin."):
        __import__(module.name)
        assert sys.modules[module.name].__file__.endswith(".py")


def test_other_missing_modules_still_raise():
    with pytest.raises(ModuleNotFoundError):
        __import__("fastlin.solvers.least")


def test_the_schema_lists_every_private_attribute_of_estimators(problem):
    X, y = problem
    models = [
        fl.LinearRegression().fit(X, y),
        fl.LinearRegression().fit(X.T[:, :9], y[:2]),
        fl.Ridge().partial_fit(X, y),
        fl.Ridge().fit(pd.DataFrame({"c": pd.Categorical([0, 1], [0, 1, 2])}), y[:2]),
        fl.LassoCV(standardize=True).fit(X, y),
        fl.Lasso().fit(X, y).compact(),
        fl.QuantileRegressor().fit(X, y),
        fl.GradientDescentRegressor().partial_fit(scipy.sparse.csr_array(X), y),
    ]
    private_keys = {key for model in models for key in model.__getstate__() if key[0] == "_"}
    expected = {*schema.ESTIMATOR.stored_keys.values(), schema.VERSION_KEY, schema.RELEASE_KEY}
    assert private_keys == expected


def test_a_record_separates_attributes_from_stored_keys():
    record = schema.Record(imag="b", real="a")
    assert record.to_dict({"real": 1, "other": 2}) == {"a": 1, "other": 2}
    assert record.from_dict({"a": 1, "other": 2}) == {"real": 1, "other": 2}
    assert record.from_tuple(record.to_tuple(1 + 2j)) == {"imag": 2, "real": 1}


def test_a_curve_pickles_on_its_own(problem):
    curve = fl.RidgeCV().fit(*problem).cv_curve_
    content = pickle.dumps(curve)
    assert aliases.CURVE_MODULE.encode() in content
    np.testing.assert_array_equal(pickle.loads(content).mean, curve.mean)


def test_a_later_schema_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "VERSION", 99)
        content = pickle.dumps(fl.Ridge())
    with pytest.raises(ValueError, match=r"schema version 99.*Upgrade"):
        pickle.loads(content)
