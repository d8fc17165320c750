"""The locations of the repository, the stored fixtures and the public reference data."""

from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "data"
REFERENCE_DATA = ROOT.parent / "shared" / "data"


def read_real_data(name):
    """Return a public data set as a frame, or skip the test if it is absent."""
    if not (path := REFERENCE_DATA / "real" / f"{name}.csv").exists():
        pytest.skip(f"{path} is absent")
    return pd.read_csv(path)
