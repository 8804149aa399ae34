"""The estimators beside scikit-learn's fastest solver at the same objective, to one part in a million."""

import time
from functools import partial

import numpy as np
from sklearn import linear_model

import thinwire
from benchmarks.linear_sets import GAP, objective
from benchmarks.linear_speed import loosest, stopwatch
from benchmarks.sweep import inputs
from benchmarks.sweep.row import Row
from benchmarks.timing import race


def quickest(call):
    """Quick calls are repeated, and the first may load kernels."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < 0.3 and len(times) < 20):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def logistic(what, X, y, solvers, C=1.0):
    # Scaling the rows by √C is the same problem at C = 1, for which the peers' clocks are written.
    X = X if C == 1 else X * C**0.5
    model = thinwire.LogisticRegression()
    ours = quickest(partial(model.fit, X, y))
    goal = objective(model, X.astype(np.float64), y) * (1 + GAP)
    peers, limit = {}, 10.0
    for solver in solvers:
        if solver == "liblinear" or ours < 0.02:
            found, _ = loosest(solver, X, y, goal, limit)
            fits = [linear_model.LogisticRegression(max_iter=2000, **settings).fit for settings in found]
            peers[solver] = min((quickest(partial(fit, X, y)) for fit in fits), default=np.inf)
        else:
            peers[solver] = stopwatch(solver, X, y, goal, limit)
            if peers[solver] < min(limit, 1):  # a second chance, as ours has
                peers[solver] = min(peers[solver], stopwatch(solver, X, y, goal, limit))
        limit = min(limit, peers[solver])
    solver = min(peers, key=peers.get)
    return Row(f"`LogisticRegression`, {what}", ours, solver + ", given up" * (peers[solver] > limit), limit)


def dense():
    every = ["newton-cholesky", "lbfgs", "newton-cg"]
    yield logistic("400 × 12", *inputs.dense(400, 12, 2), [*every, "liblinear"])
    yield logistic("tall, 1,000,000 × 6", *inputs.dense(1_000_000, 6, 2), every)
    yield logistic("20,000 × 300, 4 classes", *inputs.dense(20_000, 300, 4), every[::-1])
    yield logistic("10,000 × 40, 150 classes", *inputs.dense(10_000, 40, 150), ["newton-cg", "lbfgs"])


def sparse():
    for rows, width, classes, C in (
        (500, 5000, 2, 1),
        (8000, 200_000, 2, 1000),
        (3000, 30_000, 8, 1000),
    ):
        solvers = ["newton-cg", "lbfgs", *["liblinear"] * (classes == 2)]
        what = f"sparse, {rows:,} × {width:,}, {classes} classes, C = {C:,}"
        X, y = inputs.documents(rows, width, 50, classes)
        yield (row := logistic(what, X, y, solvers, C))
        if C > 1 and classes == 2:
            shared = thinwire.LogisticRegression(C, workers=4)
            yield row._replace(what=f"{row.what}, 4 workers", ours=quickest(partial(shared.fit, X, y)))


def ridge():
    sets = {
        "400 × 12": inputs.dense(400, 12, 2),
        "tall, 1,000,000 × 6": inputs.dense(1_000_000, 6, 2),
        "20,000 × 500, float32": inputs.dense(20_000, 500, 2, np.float32),
        "sparse, 8,000 × 200,000": inputs.documents(8000, 200_000, 50, 2),
    }
    for what, (X, y) in sets.items():
        y = y.astype(X.dtype)

        def loss(model, X=X, y=y):
            return np.square(model.predict(X) - y, dtype=float).sum() + np.square(model.coef_, dtype=float).sum()

        model = thinwire.Ridge()
        ours, goal, peers = quickest(partial(model.fit, X, y)), loss(model) * (1 + GAP), {}
        for solver in ["cholesky"] if isinstance(X, np.ndarray) else ["sparse_cg", "lsqr"]:
            tried = (linear_model.Ridge(solver=solver, tol=10 ** (-power / 2)) for power in range(4, 21))
            peers[solver] = quickest(partial(next(peer for peer in tried if loss(peer.fit(X, y)) <= goal).fit, X, y))
        yield Row(f"`Ridge`, {what}", ours, min(peers, key=peers.get), min(peers.values()))


def cross_validation():
    X, y = inputs.dense(20_000, 30, 2)
    values = [0.001, 0.01, 0.1, 1.0, 10.0]
    peer = linear_model.LogisticRegressionCV(Cs=values, solver="newton-cholesky", scoring="neg_log_loss")
    ours, theirs = (quickest(partial(model.fit, X, y)) for model in (thinwire.LogisticRegression(values), peer))
    yield Row("`LogisticRegression`, 5 values of C by 5 folds", ours, "LogisticRegressionCV", theirs)


def prediction():
    for classes in (2, 20):
        X, y = inputs.dense(200_000, 30, classes)
        models = {"ours": thinwire.LogisticRegression(), "theirs": linear_model.LogisticRegression()}
        for rows in (1, len(X)):
            calls = {
                name: partial(model.fit(X[:2000], y[:2000]).predict_proba, X[:rows]) for name, model in models.items()
            }
            times = race(calls, rounds=5, calls=100 if rows == 1 else 1)
            what = f"`predict_proba`, {rows:,} × 30, {classes} classes"
            yield Row(what, times["ours"], "scikit-learn", times["theirs"])


CASES = [dense, sparse, ridge, cross_validation, prediction]
