import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import threadpoolctl
import tqdm

import fastlin as fl
from fastlin.parallel import pool, threads
from fastlin.parallel.blas import serial_blas


@pytest.fixture(autouse=True)
def _hide_threads_of_earlier_tests(monkeypatch):
    """Dask, for example, leaves idle threads running."""
    list_threads = threading.enumerate
    earlier = {*list_threads()} - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda: [*{*list_threads()} - earlier])
    with serial_blas:
        pass  # Loads every library.


def get_bits(model, X):
    return model.coef_.tobytes(), model.intercept_.tobytes(), model.predict(X).tobytes()


@pytest.mark.parametrize("shape", [(400_000, 3), (20_000, 130), (3000, 800), (150, 5000)])
@pytest.mark.parametrize("dependent", [False, True])
def test_same_bits_for_any_thread_count(rng, shape, dependent):
    X, y = rng.standard_normal(shape), rng.standard_normal((shape[0], 5))
    X[:, 0] = X[:, 1] if dependent else X[:, 0]
    results = set()
    for n_jobs in 1, 2, 5:
        with threadpoolctl.threadpool_limits(n_jobs):
            results.add(get_bits(fl.LinearRegression(n_jobs=n_jobs).fit(X, y), X))
    assert len(results) == 1


def test_same_bits_for_any_thread_count_on_sparse_data(rng):
    X, y = scipy.sparse.random_array((100_000, 80), density=0.03, rng=rng), rng.random(100_000)
    assert len({get_bits(fl.LinearRegression(n_jobs=k).fit(X, y), X) for k in (1, 2, 5)}) == 1


def test_concurrent_fits_agree_and_restore_the_blas_limit(rng):
    X, y = rng.standard_normal((20_000, 70)), rng.standard_normal(20_000)
    with threadpoolctl.threadpool_limits(3), ThreadPoolExecutor(8) as callers:
        before = threadpoolctl.threadpool_info()
        results = callers.map(lambda _: get_bits(fl.LinearRegression().fit(X, y), X), range(24))
        assert len(set(results)) == 1
        assert threadpoolctl.threadpool_info() == before


@pytest.mark.parametrize(
    ("name", "value"), [("OMP_NUM_THREADS", "1,4"), ("NUMBA_NUM_THREADS", "1")]
)
def test_the_environment_limits_the_default(monkeypatch, name, value):
    monkeypatch.setitem(os.environ, name, value)
    assert [threads.count_threads(k) for k in (None, -1, -2, 3)] == [1, 1, 1, 3]


def test_error_in_any_thread_propagates_to_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.run_tasks(lambda k: 1 / k, range(-50, 50), 4)


def test_each_task_runs_once_when_threads_switch_often():
    original_interval, done = sys.getswitchinterval(), []
    sys.setswitchinterval(1e-6)
    try:
        threads.run_tasks(
            lambda first: threads.run_tasks(done.append, range(first, first + 100), 3),
            range(0, 10_000, 100),
            4,
        )
    finally:
        sys.setswitchinterval(original_interval)
    assert sorted(done) == [*range(10_000)]


def test_caller_runs_the_tasks_if_no_thread_can_start(monkeypatch):
    def fail_to_start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(pool, "_pool", pool._Pool())
    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    assert threads.run_tasks(abs, range(-3, 0), 3) == [3, 2, 1]
    assert pool.submit(threading.get_ident).result() == threading.get_ident()


def test_idle_worker_references_no_data():
    data, freed = np.ones(3), threading.Event()
    weakref.finalize(data, freed.set)
    assert pool.submit(data.sum).result() == 3
    del data
    assert freed.wait(10)


def get_blas_limits():
    libraries = threadpoolctl.threadpool_info()
    return {library["num_threads"] for library in libraries if library["user_api"] == "blas"}


class TestBlasLimit:
    @pytest.fixture(autouse=True)
    def _set_two_blas_threads(self):
        """Set from a thread that ends, so that none is left with threadpoolctl's ownership."""

        def set_counts(counts):
            with ThreadPoolExecutor(1) as setter:
                setter.submit(threadpoolctl.threadpool_limits, counts, "blas").result()

        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        if {library.get("threading_layer") for library in libraries} != {"pthreads"}:
            pytest.skip("needs a BLAS with one count for the whole process")
        set_counts(2)
        yield
        set_counts(libraries)

    def test_ends_with_the_outermost_context_even_after_an_error(self):
        def raise_in_nested_context():
            with serial_blas:
                with serial_blas:
                    assert get_blas_limits() == {1}
                assert get_blas_limits() == {1}
                raise KeyError

        with pytest.raises(KeyError):
            raise_in_nested_context()
        assert get_blas_limits() == {2}

    def test_applies_to_pool_workers(self):
        both_started = threading.Barrier(2)

        def get_task_limits(_):
            both_started.wait(10)
            return get_blas_limits()

        assert threads.run_tasks(get_task_limits, range(2), 2) == [{1}, {1}]
        assert threads.run_tasks(get_task_limits, range(2), 2, uses_blas=False) == [{2}, {2}]
        assert get_blas_limits() == {2}

    def test_applies_while_pool_and_tqdm_threads_exist(self, monkeypatch):
        monkeypatch.setattr(pool, "_pool", pool._Pool())
        pool.submit(int).result()
        monitor = tqdm.TMonitor(tqdm.tqdm, 100)
        with serial_blas:
            limits = get_blas_limits()
        monitor.exit()
        assert limits == {1}

    @pytest.mark.parametrize("order", ["abab", "abba", "baab", "baba"])
    def test_interleaves_with_an_external_limit(self, order):
        def enter_context(make_context):
            with make_context():
                yield

        internal = enter_context(lambda: serial_blas)
        external = enter_context(lambda: threadpoolctl.threadpool_limits(1))
        with ThreadPoolExecutor(1) as other:
            other.submit(int).result()
            for step in order:
                next(internal, None) if step == "a" else other.submit(next, external, None).result()
        assert get_blas_limits() == {2}

    def test_does_not_change_the_count_of_another_thread(self):
        with ThreadPoolExecutor(1) as other:
            before = other.submit(get_blas_limits).result()
            with serial_blas:
                assert other.submit(get_blas_limits).result() == before

    def test_preserves_ownership_of_a_user_limit(self):
        with threadpoolctl.threadpool_limits(3, "blas"):
            with serial_blas:
                pass
            with ThreadPoolExecutor(1) as other:
                other.submit(threadpoolctl.threadpool_limits, 1, "blas").result()
            assert get_blas_limits() == {3}
