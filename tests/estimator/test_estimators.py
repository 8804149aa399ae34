"""The estimators against scikit-learn's, alone and on real processes."""

import os
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tests.support import in_processes
from thinwire import InputError, LogisticRegression, Ridge
from thinwire.cluster.group import Group
from thinwire.estimator.narrowing import Narrowing

Exact = partial(linear_model.LogisticRegression, solver="newton-cholesky", tol=1e-12)
CHOICES = [1e-5, 0.1, 1e3]


def same_model(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours.coef_, theirs.coef_, rtol=tolerance, atol=tolerance, strict=True)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, rtol=tolerance, atol=tolerance)


def noisy():
    """Sorted by label, with a clear best value among CHOICES."""
    X, y = make_classification(150, 30, n_informative=4, n_classes=3, class_sep=1.5, random_state=0)
    return X[y.argsort()], np.array(["ant", "bee", "cricket"])[np.sort(y)]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [LogisticRegression, Ridge])
def test_scikit_learns_own_checks_pass(kind):
    check_estimator(kind())


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
@pytest.mark.parametrize("wrap", [np.asarray, scipy.sparse.csc_matrix, pd.DataFrame])
@pytest.mark.parametrize(
    "options", [{}, {"C": 0.01, "fit_intercept": False}, {"class_weight": "balanced"}, {"class_weight": {1: 5}}]
)
def test_logistic_regression_equals_scikit_learns(load, wrap, options):
    X, y = load(return_X_y=True)
    weights = np.random.default_rng(0).integers(4, size=len(y))
    ours, theirs = (
        LogisticRegression(workers=8, **options).fit(wrap(X), y, weights),
        Exact(**options).fit(X, y, weights),
    )
    same_model(ours, theirs)
    np.testing.assert_allclose(ours.predict_proba(wrap(X)), theirs.predict_proba(X), atol=1e-5)


def test_unscaled_float32_data_is_fitted_as_well_as_float64():
    X, y = load_breast_cancer(return_X_y=True)
    model = LogisticRegression().fit(X.astype(np.float32), y)
    assert model.coef_.dtype == np.float32
    np.testing.assert_allclose(model.coef_, Exact().fit(X, y).coef_, atol=1e-4)


@pytest.mark.parametrize("outputs", [None, 2])
@pytest.mark.parametrize("wrap", [np.asarray, scipy.sparse.csr_array])
def test_ridge_equals_scikit_learns(outputs, wrap):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    y, weights = y if outputs is None else np.c_[y, 1e6 - y], np.linspace(0, 2, len(y))
    same_model(Ridge(3.0, workers=5).fit(wrap(X), y, weights), linear_model.Ridge(3.0).fit(X, y, weights), 1e-5)


@pytest.mark.parametrize("method", ["dingo", "giant", "lbfgs"])
def test_other_methods_find_the_same_model(method):
    X, y = make_classification(400, 5, random_state=0)
    same_model(LogisticRegression(0.1, method=method, workers=4, tol=1e-8).fit(X, y), Exact(C=0.1).fit(X, y))


def test_a_grid_search_over_a_pipeline_scores_as_with_scikit_learn():
    searches = [
        GridSearchCV(make_pipeline(StandardScaler(), model), {"logisticregression__C": CHOICES}, scoring="neg_log_loss")
        for model in (LogisticRegression(workers=4), Exact())
    ]
    ours, theirs = (search.fit(*noisy()).cv_results_["mean_test_score"] for search in searches)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def test_cross_validation_with_a_fold_for_each_row_is_leave_one_out():
    X, y = (array[:30] for array in load_diabetes(return_X_y=True))
    ours = Ridge(CHOICES, cv=30, workers=3).fit(X, y)
    theirs = linear_model.RidgeCV(CHOICES, store_cv_results=True).fit(X, y)
    np.testing.assert_allclose(2 * ours.cv_losses_, theirs.cv_results_.mean(0), rtol=1e-5)
    assert ours.alpha_ == theirs.alpha_
    same_model(ours, theirs)


def on_a_rank():
    rank = int(os.environ["RANK"])
    X, y = noisy()
    own = slice(0, 40) if rank == 0 else slice(40, None)  # rank 0 has one class only
    frame = pd.DataFrame(X[own], columns=[f"c{column}" for column in range(30)])
    models = {
        "plain": LogisticRegression(class_weight="balanced", workers=5).fit(frame, y[own]),
        "chosen": LogisticRegression(CHOICES).fit(X[own], y[own]),
        "one row": Ridge().fit(*(a[:1] if rank == 0 else a[1:] for a in (X[:, 1:], X[:, 0]))),
        "alone": Ridge(distributed=False).fit(X[own, 1:], X[own, 0]),
    }
    faults = {
        "C is": lambda: LogisticRegression(1.0 + rank).fit(X, y),
        "columns is": lambda: LogisticRegression().fit(X[:, rank:], y),
        "column 0 is": lambda: LogisticRegression().fit(frame.iloc[:, :: 1 - 2 * rank], y[own]),
        "NaN": lambda: LogisticRegression().fit(X * (np.nan if rank else 1), y),
        "0 sample": lambda: LogisticRegression().fit(X[: 9 * rank], y[: 9 * rank]),
        "one kind": lambda: LogisticRegression().fit(X, y if rank else np.arange(150) % 2),
    }
    for words, fault in faults.items():
        with pytest.raises(InputError, match=words):
            fault()
    return models


def test_ranks_with_their_own_shards_get_one_model_and_one_error():
    first, second = in_processes(on_a_rank, 2)
    X, y = noisy()
    for name in ("plain", "chosen", "one row"):
        same_model(first[name], second[name], 0)
    same_model(first["plain"], Exact(class_weight="balanced").fit(X, y))
    assert first["plain"].classes_.tolist() == ["ant", "bee", "cricket"]
    assert first["chosen"].C_ == second["chosen"].C_ == 0.1
    same_model(first["chosen"], Exact(C=0.1).fit(X, y))
    same_model(first["one row"], linear_model.Ridge().fit(X[:, 1:], X[:, 0]))
    same_model(first["alone"], linear_model.Ridge().fit(X[:40, 1:], X[:40, 0]))


def test_sparse_data_is_never_made_dense():
    X = scipy.sparse.random_array((4000, 50_000), density=2e-4, format="csr", rng=0)
    y = np.arange(4000) % 2
    LogisticRegression(max_iter=50).fit(X, y)  # compiles
    tracemalloc.start()
    ours = LogisticRegression(workers=4).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # dense, it is 1,600 MB
    same_model(ours, linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(X, y), 1e-3)


def test_a_fit_that_does_not_converge_says_why():
    X, y = load_wine(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        assert LogisticRegression(max_iter=1).fit(X, y).n_iter_ == 1
    with pytest.warns(ConvergenceWarning, match="separated perfectly"):
        assert LogisticRegression(np.inf).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"C": 0}, "C must be"),
        ({"C": []}, "C must be"),
        ({"C": [1, 2], "cv": 1}, "cv must be"),
        ({"workers": 500}, "500 workers need"),
        ({"method": "newtn"}, "Did you mean 'newton'"),
        ({"class_weight": "even"}, "class_weight must be"),
        ({"class_weight": {7: 1}}, "the classes are"),
        ({"options": {"hesian": "full"}}, "Did you mean 'hessian'"),
        ({"options": {"processes": 2}}, "torchrun"),
        ({"split": "sorted"}, "Unknown split"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        LogisticRegression(**options).fit(*load_wine(return_X_y=True))


def wide():
    random = np.random.default_rng(0)
    X = scipy.sparse.random(60, 20_000, 0.001, "csr", rng=random, data_rvs=lambda size: random.normal(size=size))
    X = scipy.sparse.vstack([X, scipy.sparse.csr_matrix((1, 20_000))], "csr")
    X.data[:3] = 0
    return X, random.integers(3, size=61)


def wide_on_a_rank():
    X, y = wide()
    own = slice(0, 25) if os.environ["RANK"] == "0" else slice(25, None)
    model = LogisticRegression(tol=1e-10, workers=4).fit(X[own], y[own])
    X.data[-1] = np.nan  # on rank 1, in a column of its own
    with pytest.raises(InputError, match="1 NaN"):
        Ridge().fit(X[own], y[own])
    return model


def test_ranks_and_simulated_workers_agree_on_fewer_columns_and_send_only_those():
    X, y = wide()
    first, second = in_processes(wide_on_a_rank, 2)
    same_model(first, second, 0)
    same_model(first, linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(X, y))
    simulated = LogisticRegression(tol=1e-10, workers=4).fit(X, y)
    assert first.history_[-1]["bytes_wire"] == simulated.history_[-1]["bytes_wire"]
    columns = ((X.getnnz(axis=0) > 1).sum() + 61).item()
    start = LogisticRegression(tol=1e9, workers=4, options={"hessian": "diagonal"}).fit(X, y).history_[-1]
    # One all-reduce: the loss, the gradient, two counts and two moments.
    assert start["bytes_wire"] == 2 * (4 - 1) * 8 * (1 + 3 * (columns + 1) + 2 + 2 * (columns + 1))


def test_merging_adds_up_repeated_entries_and_survives_extreme_values():
    X = scipy.sparse.csr_matrix(([3e-200, 4e-200, 1, 2, 6, 8], [9000, 7, 5, 5, 11, 2], [0, 2, 6]), (2, 10_000))
    narrow, narrowing = Narrowing.of(X, [2], Group())
    np.testing.assert_allclose(narrow.toarray(), [[0, 5e-200, 0], [3, 0, 10]])
    np.testing.assert_allclose(narrowing.widen(narrow.toarray()), X.toarray())


def test_wide_sparse_data_with_empty_and_lone_columns_has_the_plain_optimum():
    X, y = wide()
    for ours, theirs in [
        (Ridge(tol=1e-10), linear_model.Ridge(solver="sparse_cg", tol=1e-12)),
        (LogisticRegression(tol=1e-10), linear_model.LogisticRegression(solver="newton-cg", tol=1e-10)),
    ]:
        np.testing.assert_allclose(ours.fit(X, y).coef_, theirs.fit(X, y).coef_, atol=1e-6)
        np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-6)
