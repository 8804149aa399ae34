"""`newton` and `lbfgs` reach the true minimum, on awkward data too."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from sklearn.datasets import load_digits

import thinwire
from thinwire.methods.newton.curvature import base
from thinwire.problems import Function, LeastSquares, Softmax
from thinwire.runs.loop import Run
from thinwire.runs.settings import Settings

FORMS = ["full", "blocks", "diagonal"]


def data(rows=300, features=6, classes=3, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features))
    return X, (X @ random.normal(size=(features, classes)) + 2 * random.gumbel(size=(rows, classes))).argmax(1)


def minimum(Z, y, l2, scales=1.0, intercept=True):
    """By SciPy, for the features Z × scales + any offsets, solved in the well-scaled Z."""
    A, classes = np.hstack([Z, np.full((len(Z), 1), float(intercept))]), y.max() + 1
    penalty = np.append(l2 / np.broadcast_to(scales, Z.shape[1]) ** 2, 0)[:, None]
    units = 1 / np.sqrt(1 + penalty)
    free = np.ones(classes) if classes > 2 else np.array([0.0, 1.0])

    def objective(flat):
        W = flat.reshape(-1, classes) * units * free
        scores = A @ W
        loss = (logsumexp(scores, 1) - scores[np.arange(len(y)), y]).mean() + (penalty * W * W).sum() / 2
        gradient = A.T @ (softmax(scores, 1) - np.eye(classes)[y]) / len(y) + penalty * W
        return loss, (gradient * units * free).ravel()

    return scipy.optimize.minimize(objective, np.zeros(A.shape[1] * classes), jac=True, tol=1e-10).fun


def reached(result, expected, gap=1e-6):
    assert result.status == "converged"
    assert result.history[-1]["loss"] == pytest.approx(expected, rel=gap)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    classes=st.integers(2, 5),
    form=st.sampled_from(FORMS),
    l2=st.sampled_from([0.0, 1e-4, 1.0]),
    split=st.sampled_from(["iid", "label:1", "dirichlet:0.1"]),
    workers=st.sampled_from([1, 7, 300]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_form_split_and_scale_reaches_scipys_minimum(seed, classes, form, l2, split, workers, flags):
    sparse, intercept, scaled = flags
    Z, y = data(classes=classes, seed=seed)
    scales = np.logspace(-3, 6, 6) if scaled else 1.0
    X = scipy.sparse.csr_array(Z * scales) if sparse else Z * scales
    result = thinwire.minimize(Softmax(X, y, l2, intercept), workers=workers, split=split, hessian=form)
    reached(result, minimum(Z, y, l2, scales, intercept))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("classes", [2, 3])
def test_features_near_a_million_beside_features_near_a_thousandth(form, classes):
    Z, y = data(classes=classes)
    scales = np.array([1, 1e5, 1e-3, 1e-3, 1, 1])
    X = Z * scales + [1e6, 1e6, 1e-3, 0, 2020, 0]
    reached(thinwire.minimize(Softmax(X, y, 1e-8), workers=4, hessian=form), minimum(Z, y, 1e-8, scales))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_duplicate_constant_and_empty_columns_need_no_penalty(form, dtype):
    Z, y = data()
    X = np.hstack([Z, Z[:, :2], np.full((300, 1), 3.7), np.zeros((300, 1))]).astype(dtype)
    result = thinwire.minimize(Softmax(X, y), workers=4, hessian=form)
    reached(result, minimum(Z, y, 0.0))
    assert result.x.abs().max() < 100


@pytest.mark.parametrize(("method", "options"), [("lbfgs", {}), *(("newton", {"hessian": f}) for f in FORMS)])
@pytest.mark.parametrize("classes", [2, 3])
def test_separable_data_gets_a_finite_answer_and_a_status(method, options, classes):
    X = data()[0]
    problem = Softmax(X, X[:, :classes].argmax(1))
    result = thinwire.minimize(problem, method, workers=3, **options)
    assert result.status == "separable" and "l2" in result.advice
    assert result.x.isfinite().all() and problem.score(result.x)["accuracy"] == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_least_squares_equals_lstsq(form, noise):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 8)) * np.logspace(-2, 3, 8)
    y = X @ random.normal(size=(8, 2)) + 50 + noise * random.normal(size=(200, 2))
    result = thinwire.minimize(LeastSquares(X, y), workers=5, hessian=form)
    A = np.hstack([X, np.ones((200, 1))])
    assert result.status == "converged"
    np.testing.assert_allclose(A @ result.x.view(9, 2).numpy(), A @ np.linalg.lstsq(A, y)[0], atol=1e-3)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", ["binary", "softmax", "reference", "squares"])
def test_the_compiled_sweep_takes_the_plain_paths_steps(kind, sparse):
    X, y = data(features=19, classes=2 if kind == "binary" else 3)
    X[np.abs(X) < 0.5] = 0
    common = {"l2": 0.01, "sample_weight": np.linspace(0, 2, 300)}
    X = scipy.sparse.csr_array(X) if sparse else X
    problem = (
        LeastSquares(X, np.eye(3)[y], **common)
        if kind == "squares"
        else Softmax(X, y, reference=kind == "reference", **common)
    )
    fast, plain = (thinwire.minimize(problem, steps=2, workers=3, fused=fused) for fused in (True, False))
    torch.testing.assert_close(fast.x, plain.x)
    assert fast.history[-1]["bytes_up"] == plain.history[-1]["bytes_up"]


def test_a_sample_that_misses_rare_features_does_no_harm():
    Z, y = data(rows=4000, features=110, classes=2)
    Z[:, 60:] *= np.random.default_rng(1).random((4000, 50)) < 0.003
    result = thinwire.minimize(Softmax(Z * 1000, y, 1.0), hessian="blocks")
    reached(result, thinwire.minimize(Softmax(Z * 1000, y, 1.0), hessian="full").history[-1]["loss"])
    assert result.history[-1]["rounds"] < 100


@pytest.mark.parametrize("split", ["iid", "label:1"])
def test_newton_needs_far_fewer_rounds_than_lbfgs(split):
    X, y = load_digits(return_X_y=True)
    problem = Softmax(X / 16, y, l2=1 / len(y))
    ours, lbfgs = (thinwire.minimize(problem, m, workers=8, split=split) for m in ("newton", "lbfgs"))
    reached(lbfgs, ours.history[-1]["loss"], 1e-5)
    assert 4 * ours.history[-1]["rounds"] < lbfgs.history[-1]["rounds"]


@pytest.mark.parametrize(("method", "size"), [("newton", 6), ("newton", 70), ("lbfgs", 6)])
def test_rosenbrocks_valley_is_followed_to_its_end(method, size):
    def loss(x, ones):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() * ones.mean()

    result = thinwire.minimize(Function(loss, torch.zeros(size).double(), (torch.ones(2),)), method, tol=1e-7)
    assert result.status == "converged"
    np.testing.assert_allclose(result.x, 1, atol=1e-6)


def test_lbfgs_is_as_quick_as_scipys():
    X, y = data(features=20)
    problem = Softmax(X * np.logspace(-1, 1, 20), y, l2=1e-3)
    whole, calls = thinwire.problems.Batch([300]), []

    def objective(x):
        loss, gradient, _ = problem.derivatives(torch.from_numpy(x), whole)
        calls.append(loss.item())
        return loss.item(), gradient[0].numpy()

    best = scipy.optimize.minimize(objective, problem.x0.numpy(), jac=True, method="L-BFGS-B", tol=1e-14).fun
    theirs = next(count for count, loss in enumerate(calls, 1) if loss < best * (1 + 1e-6))
    history = thinwire.minimize(problem, "lbfgs").history
    assert next(row["rounds"] / 2 for row in history if row["loss"] < best * (1 + 1e-6)) <= 1.15 * theirs


@pytest.mark.parametrize("long", [1, 1000])
@pytest.mark.parametrize("memory", [1, 2, 5])
def test_each_direction_is_that_of_the_dense_bfgs_update_of_the_pairs_kept(memory, long, monkeypatch):
    monkeypatch.setattr("thinwire.methods.newton.lbfgs.LONG", long)
    X, y = data()
    run = Run(Softmax(X * np.logspace(-1, 1, 6), y, 1e-3), [300], Settings.of(method="lbfgs", memory=memory))
    method, remember, pairs = run.method, run.method.remember, []
    monkeypatch.setattr(method, "remember", lambda size, pairing: remember(size, pairing * (method.iteration != 7)))
    gradient = run.problem.derivatives(method.x, run.oracle.whole).gradient[0]
    for step in range(20):
        x = method.x.clone()
        if step == 13:
            method.keep(1)
            pairs = pairs[-1:]
        method.step(run.oracle)
        pairs = pairs[max(0, len(pairs) - memory + 1) :]
        if step != 7:
            pairs.append(((method.x - x).numpy(), (method.gradient - gradient).numpy()))
        gradient, unit = method.gradient.clone(), np.eye(len(x))
        inverse = unit * (np.dot(*pairs[-1]) / (pairs[-1][1] @ pairs[-1][1]) if pairs else 1 / gradient.norm().item())
        for move, change in pairs:
            mix = unit - np.outer(move, change) / (move @ change)
            inverse = mix @ inverse @ mix.T + np.outer(move, move) / (move @ change)
        np.testing.assert_allclose(method.moves[method.slot], -inverse @ gradient.numpy(), atol=1e-9)


@pytest.mark.parametrize("split", ["iid", "contiguous"])
def test_least_squares_blocks_hold_all_rows_so_that_one_step_solves_it(split):
    X, y = data(rows=3000, features=300)
    A = np.hstack([X, np.ones((3000, 1))])
    exact = np.linalg.solve(A.T @ A / 3000 + np.diag([0.01] * 300 + [0]), A.T @ y / 3000)
    result = thinwire.minimize(LeastSquares(X, y, 0.01), workers=3, split=split, steps=1)
    np.testing.assert_allclose(result.x, exact, atol=1e-4)


def test_least_squares_takes_the_steps_of_preconditioned_cg_at_two_rounds_each():
    X, y = data(features=12)
    X = (X + 0.3 * np.roll(X, 1, axis=1)) * np.logspace(-1, 1, 12)
    H, iterates = X.T @ X / 300 + 0.01 * np.eye(12), []
    scipy.sparse.linalg.cg(H, X.T @ y / 300, M=np.diag(1 / H.diagonal()), callback=lambda x: iterates.append(x.copy()))
    problem = LeastSquares(X, y, 0.01, intercept=False)
    for steps in (1, 2, 3):
        result = thinwire.minimize(problem, workers=2, hessian="diagonal", steps=steps)
        x, last = iterates[steps - 1], result.history[-1]
        np.testing.assert_allclose(result.x, x, atol=1e-10)
        assert last["loss"] == pytest.approx(np.square(X @ x - y).mean() / 2 + 0.005 * x @ x, rel=1e-12)
        assert last["rounds"] == 2 + 2 * steps


def test_a_constant_diagonal_is_sent_once():
    X, y = data()
    history = thinwire.minimize(LeastSquares(X, y), workers=2, hessian="diagonal").history
    assert len(history) > 3 and history[-1]["hessian_products"] == 2 * 300


@pytest.mark.parametrize("form", FORMS)
def test_a_tolerance_is_met_if_it_can_be_and_reported_if_not(form):
    problem = Softmax(*data(), l2=0.01)
    met, impossible = (thinwire.minimize(problem, tol=tol, hessian=form) for tol in (1e-13, 1e-30))
    assert met.status == "converged" and met.history[-1]["grad_norm"] <= 1e-13
    assert impossible.status == "stalled" and len(impossible.history) < 200


@pytest.mark.parametrize("form", ["blocks", "diagonal"])
@pytest.mark.parametrize("memory", [1, 3])
def test_a_failed_search_and_a_refused_pair_leave_nothing_overwritten_in_use(form, memory, monkeypatch):
    Z, y = data()
    scales = np.logspace(-3, 6, 6)
    run = Run(Softmax(Z * scales, y, 1e-4), [300], Settings.of(hessian=form, memory=memory))
    method, search, remember, failures = run.method, run.method.search, run.method.remember, []

    def failing(*arguments):
        found = search(*arguments)
        if method.iteration == 3 and not failures:
            failures.append(method.due())
            return None
        assert method.iteration > 5 or found[0] > 0.05
        return found

    monkeypatch.setattr(method, "search", failing)
    monkeypatch.setattr(method, "remember", lambda size, pairing: remember(size, pairing * (method.iteration != 7)))
    reached(run.finish(), minimum(Z, y, 1e-4, scales))
    assert failures == [True]


def test_working_in_pieces_changes_no_step(monkeypatch):
    problem = Softmax(*data(rows=30, features=40), l2=0.01)
    whole = thinwire.minimize(problem, steps=5, hessian="diagonal")
    monkeypatch.setattr(base, "PIECE", 20)
    torch.testing.assert_close(thinwire.minimize(problem, steps=5, hessian="diagonal").x, whole.x)


def test_a_wide_model_resumes_bit_for_bit_once_its_pairs_have_wrapped_around():
    X = scipy.sparse.random_array((200, 70_000), density=0.003, format="csr", rng=0)
    problem = Softmax(X, np.arange(200) % 4, l2=1e-4)
    unbroken, resumed = (Run(problem, [200], Settings.of(tol=0.0, memory=2)) for _ in range(2))
    for _ in range(5):
        unbroken.method.step(unbroken.oracle)
    resumed.method.restore(unbroken.method.state(unbroken.method.replicated))
    for _ in range(5):
        assert unbroken.method.step(unbroken.oracle) == resumed.method.step(resumed.oracle)
    assert torch.equal(unbroken.method.x, resumed.method.x)


def test_forms_that_cannot_serve_are_refused():
    with pytest.raises(thinwire.InputError, match="needs a linear model"):
        thinwire.minimize(Function(lambda x, b: x @ x, torch.ones(2), (torch.ones(2),)), "newton", hessian="blocks")
    with pytest.raises(thinwire.InputError, match="too large"):
        thinwire.minimize(Softmax(scipy.sparse.eye_array(2, 50_000), [0, 1]), hessian="full")
