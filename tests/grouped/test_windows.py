"""The rows that a time-based window contains."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastlin as fl


def count_rows(window, times, **options):
    x = np.arange(len(times))
    return fl.fit_rolling(x, x, window, times=times, **options).n_samples.tolist()


def capped_counts(limit, n):
    return [min(row + 1, limit) for row in range(n)]


@pytest.mark.parametrize("frequency", ["MS", "ME", "BMS", "BME", "WOM-3FRI"])
def test_sixty_month_window_has_sixty_rows(frequency):
    times = pd.date_range("1960", periods=200, freq=frequency)
    month_windows = "60M", "60MS", "60ME", "60BME", "60mo", "60 Months"
    windows = *month_windows, "20QE", "20QS-NOV", "5Y", "4y12mo"
    offsets = pd.DateOffset(years=4, months=12), 5 * pd.DateOffset(years=1), pd.offsets.YearEnd(5)
    for window in *windows, *offsets, pd.offsets.BMonthEnd(60), np.timedelta64(5, "Y"):
        assert count_rows(window, times) == capped_counts(60, 200), window
    assert count_rows("1M", times) == count_rows("MS", times) == [1] * 200
    assert count_rows(f"{10**30}Y", times) == capped_counts(200, 200)
    assert count_rows("2M", times.repeat(2))[2:] == [3, 4] * 199


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t.to_period("M"),
        lambda t: pd.Series(t.to_period("M")),
        lambda t: list(t.to_period("M")),
        lambda t: t.to_numpy("M8[M]"),
        lambda t: t.to_numpy().astype(">M8[ns]"),
        lambda t: list(t.date),
        lambda t: pl.Series(list(t.date)),
        lambda t: pa.array(t.date),
        lambda t: pd.Series(t.date, dtype="date32[pyarrow]"),
        lambda t: pd.Series(t, dtype="category"),
        lambda t: t.to_frame(),
    ],
)
def test_date_types_give_the_same_windows(convert):
    times = convert(pd.date_range("1965", periods=99, freq="BME"))
    assert count_rows("2QE", times) == capped_counts(6, 99)
    assert count_rows("80D", times) == capped_counts(3, 99)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize(
    "convert",
    [
        pd.DatetimeIndex,
        pd.Series,
        pd.array,
        list,
        pl.Series,
        pa.array,
        lambda t: pl.DataFrame({"t": t}),
        lambda t: pd.Series(t, dtype=pd.ArrowDtype(pa.array(t).type)),
    ],
)
def test_months_use_local_time_and_days_are_24_hours(convert, zone):
    times = pd.date_range("2023-10-01", "2024-04-15", freq="5h", tz=zone)
    local = times.tz_localize(None)
    cutoffs = (local - pd.DateOffset(months=1)).where(
        local.day <= (local - pd.DateOffset(months=1)).days_in_month,
        local.to_period("M").to_timestamp() - pd.Timedelta(1, "us"),
    )
    rows = np.arange(1, len(times) + 1)
    assert count_rows("1M", convert(times)) == list(rows - local.searchsorted(cutoffs, "right"))
    assert count_rows("5D", convert(times)) == capped_counts(24, len(times))


@pytest.mark.parametrize("frequency", ["D", "7D"])
def test_series_starting_at_month_end_includes_its_first_row(frequency):
    assert count_rows("1M", pd.date_range("2020-01-31", periods=5, freq=frequency)) == [
        1,
        2,
        3,
        4,
        5,
    ]


@pytest.mark.parametrize("n_months", [1, 3, 12])
def test_daily_windows_start_on_the_same_day_in_each_group(rng, n_months):
    daily, monthly = pd.bdate_range("2019", "2021"), pd.date_range("2019", "2021", freq="BME")
    panel = pd.DataFrame({"t": daily.append(monthly), "g": [0] * len(daily) + [1] * len(monthly)})
    panel = panel.sort_values("t", kind="stable")
    actual = np.array(count_rows(f"{n_months}M", panel.t, groups=panel.g))
    cutoffs = daily - pd.DateOffset(months=n_months)
    expected = [((daily > a) & (daily <= b)).sum() for a, b in zip(cutoffs, daily, strict=True)]
    assert list(actual[panel.g == 0]) == expected
    assert list(actual[panel.g == 1]) == capped_counts(n_months, len(monthly))


@pytest.mark.parametrize(
    "text",
    [
        "2W",
        "7D",
        "1.5h",
        "1h30m",
        "5Min",
        "3 Days",
        "1 days, 06:05:01.5",
        "00:30:00",
        "60ms",
        "9ns",
    ],
)
def test_fixed_duration_strings_match_pandas(text):
    length = pd.Timedelta(text).as_unit("ns").value
    for unit in "M8[ns]", "m8[ns]":
        assert count_rows(text, np.array([0, length - 1, length]).astype(unit)) == [1, 2, 2]


@pytest.mark.parametrize(
    "window", [pd.DateOffset(weeks=1), pd.DateOffset(7), pd.offsets.Day(7), pd.offsets.Hour(168)]
)
def test_fixed_offsets(window):
    assert count_rows(window, pd.period_range("2020", periods=20, freq="D")) == capped_counts(7, 20)


@pytest.mark.parametrize(
    "window",
    [
        *["", "7", "0D", "-1D", "1.5M", "1M2D", "5B", "60Ms", "1SME", "P1M", "1e3s", "1,5D", "1D2"],
        pd.DateOffset(month=3),
        pd.DateOffset(months=-1),
        pd.offsets.MonthEnd(-1),
        pd.offsets.BDay(5),
        pd.NaT,
        np.timedelta64("NaT", "s"),
        datetime.timedelta(0),
    ],
    ids=repr,
)
def test_invalid_windows_raise(window):
    with pytest.raises(ValueError, match="window must be"):
        count_rows(window, np.arange(4).astype("M8[D]"))


def test_months_need_dates():
    with pytest.raises(ValueError, match="Pass dates"):
        count_rows("1M", np.arange(4).astype("m8[D]"))


@pytest.mark.parametrize(
    "times",
    [
        pd.PeriodIndex(["2020-01", None], freq="M"),
        pl.Series([datetime.date(2020, 1, 1), None]),
        pa.array([0, None], pa.timestamp("s", "UTC")),
        np.ma.array(np.arange(2).astype("M8[D]"), mask=[0, 1]),
    ],
    ids=lambda times: type(times).__name__,
)
def test_missing_time_raises_with_its_row(times):
    with pytest.raises(ValueError, match="missing value at row 1"):
        count_rows("1M", times)


def test_windows_need_no_pandas():
    script = """
import sys
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas)
import numpy as np, polars as pl, pyarrow as pa, fastlin as fl
days = np.arange(99).astype("M8[D]")
zoned = pl.Series(days).cast(pl.Datetime("us", "Asia/Tokyo"))
for times in days, pl.Series(days), pa.array(days), zoned, zoned.to_arrow():
    for window, limit in ("7D", 7), ("1M", 31):
        assert fl.fit_rolling(range(99), range(99), window, times=times).n_samples.max() == limit
"""
    subprocess.run([sys.executable, "-c", script], check=True)
