"""Each method through `minimize`, against its equations."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes, make_classification

import thinwire
from tests import transcription
from tests.transcription import EXPONENTS, algorithm_1
from thinwire import seeds
from thinwire.layout import Layout
from thinwire.problems.networks import build
from thinwire.problems.oracle import Sampler
from thinwire.runs.loop import Run
from thinwire.runs.settings import Settings

SIZES = [11, 10, 10]
SHARDS = np.array_split(np.arange(31), 3)
COMMON = {"workers": 3, "split": "contiguous", "steps": 50}


def solve(method, **settings):
    settings = {"compressor": "topk:0.25:exact", "lr": 1.0, **COMMON, **settings}
    return thinwire.minimize(transcription.problem(), method, **settings).x.numpy()


def position(t):
    return seeds.generator(0, "position", t + 1).random()


def batches(size):
    sampler = Sampler(SIZES, range(3), size, 0, False)
    return (sampler.batch(number).rows() for number in itertools.count())


@pytest.mark.parametrize("batch", [None, 4])
@pytest.mark.parametrize("method", EXPONENTS)
def test_equals_its_equations(method, batch, path):
    expected = algorithm_1(method, SHARDS, position=position, batches=batch and batches(batch))
    np.testing.assert_allclose(solve(method, batch=batch), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("method", "ours", "theirs"),
    [
        ("hes-exact", {"position": 0}, {"position": lambda t: 0}),
        ("hes", {"eta": 0.2, "lr": 0.3}, {"eta": lambda t: 0.2, "gamma": lambda t: 0.3 * (t + 1) ** (-2 / 3)}),
        ("hes", {"weight_decay": 0.1}, {"decay": 0.1}),
        ("hes", {"hessian_every": 4}, {"every": 4}),
        ("hes", {"p": 0, "lr": 0.1, "decay": "linear"}, {"gamma": lambda t: 0.1 * (1 - t / 50)}),
    ],
)
def test_options(method, ours, theirs, path):
    np.testing.assert_allclose(solve(method, **ours), algorithm_1(method, SHARDS, **theirs), atol=1e-9)


def test_schedules_by_epoch():
    """An epoch is 3 steps. η is 1 in the first, and (2/(e + 2))^q after epoch e."""
    expected = algorithm_1(
        "hes",
        SHARDS,
        gamma=lambda t: 0.2 * (t // 3 + 1) ** (-2 / 3),
        eta=lambda t: 1 if t + 1 < 3 else (2 / ((t + 1) // 3 - 1 + 2)) ** (2 / 3),
        batches=batches(4),
    )
    np.testing.assert_allclose(solve("hes", batch=4, lr=0.2, schedule="epoch"), expected, atol=1e-9)


def test_sync_sgd(path):
    ours = solve("sync-sgd", compressor=None, lr=0.1, momentum=0.9, decay="cosine", weight_decay=0.01)
    expected = transcription.sgd(gamma=lambda t: 0.05 * (1 + math.cos(math.pi * t / 50)), momentum=0.9, decay=0.01)
    np.testing.assert_allclose(ours, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("method", "settings", "dense"),
    [
        ("hes", {"compressor": "topk:0.01"}, False),
        ("hes", {"compressor": "topk:0.01", "lr": 1.0}, True),
        ("hes", {"compressor": "topk:0.1"}, True),
        ("hes", {"compressor": "topk:0.1", "lr": 1.0, "start": "compressed"}, False),
        ("ef21-sgdm", {"compressor": "topk:0.01"}, True),
    ],
)
def test_the_first_message_is_dense_unless_it_is_left_to_us_and_pays(method, settings, dense):
    row = thinwire.minimize(transcription.problem(), method, steps=1, **settings).history[-1]
    assert (row["bytes_up"] == 20 * 8) == dense


def test_the_ledger_counts_the_packed_messages():
    row = thinwire.minimize(transcription.problem(), "hes", compressor="topk:0.25", **COMMON).history[-1]
    dense, message = 20 * 8, len(thinwire.compressor("topk:0.25").encode(torch.ones(20).double())) + 8
    assert row["rounds"] == 2 * 50
    assert row["bytes_up"] == 3 * (dense + 49 * message)
    assert row["bytes_wire"] == 2 * 2 * dense + 49 * 3 * 2 * message
    assert (row["gradients"], row["hessian_products"]) == (50 * 31, 48 * 31)


@settings(max_examples=15)
@given(st.sampled_from(list(EXPONENTS)), st.floats(0.01, 3), st.integers(1, 8), st.integers(0, 99))
def test_the_descent_lemma_holds_at_every_step(method, lr, batch, seed):
    """f(x⁺) ≤ f(x) − γ‖∇f‖ + 2γ‖g − ∇f‖ + Lγ²/2."""
    run = Run(transcription.problem(), SIZES, Settings.of(method=method, lr=lr, batch=batch, seed=seed, steps=15))
    smoothness = np.linalg.norm(transcription.A, 2) ** 2 / 31 + 0.2
    points = [transcription.X0]

    def check(run):
        x, new = points[-1], run.method.x.numpy().copy()
        f, f_new = (transcription.loss(*map(torch.tensor, (z, transcription.A, transcription.B))) for z in (x, new))
        true, gamma = transcription.gradient(x, np.arange(31)), np.linalg.norm(new - x)
        error = np.linalg.norm(run.method.g.numpy() - true)
        assert f_new <= f - gamma * np.linalg.norm(true) + 2 * gamma * error + smoothness * gamma**2 / 2 + 1e-12
        points.append(new)

    run.finish(check)
    assert len(points) == 16


class Logistic(thinwire.problems.Problem):
    """The paper's non-convex logistic problem, in closed form so that 200,000 steps are quick."""

    def __init__(self, seed):
        X, y = make_classification(1000, 20, random_state=seed)
        self.signed, self.rows = X * (2 * y - 1)[:, None], 1000
        self.x0, self.layout = torch.ones(20, dtype=torch.float64), Layout(((20,),))

    def select(self, rows):
        raise NotImplementedError

    def to(self, device):
        return self

    def score(self, x):
        raise NotImplementedError

    def derivatives(self, x, batch, direction=None):
        a, x = self.signed.reshape(10, 100, 20) if batch.index is None else self.signed[batch.index], x.numpy()
        wrong = 1 / (1 + np.exp(a @ x))[..., None]
        gradient = 8 * x / (1 + x**2) ** 2 - (wrong * a).mean(1)
        if direction is None:
            return thinwire.problems.Derivatives(torch.zeros(10).double(), torch.from_numpy(gradient))
        u = direction.numpy()
        product = (wrong * (1 - wrong) * (a @ u)[..., None] * a).mean(1) + 8 * (1 - 3 * x**2) / (1 + x**2) ** 3 * u
        return thinwire.problems.Derivatives(torch.zeros(10).double(), *map(torch.from_numpy, (gradient, product)))


@pytest.mark.parametrize(
    ("method", "expected"), [("ef21-nsgdm", 0.21), ("igt", 0.048), ("hes-exact", 0.038), ("hes", 0.038), ("mvr", 0.038)]
)
def test_the_logistic_figures(method, expected):
    """The mean ‖∇f‖ over steps 5,000 to 10,000, as an independent NumPy transcription found it."""
    setup = {"compressor": "topk:0.1:exact", "workers": 10, "split": "contiguous", "batch": 1, "replacement": True}
    means = []
    for seed in range(3):
        result = thinwire.minimize(
            Logistic(seed), method, lr=1.0, steps=10_000, initial_batches="all", log_every=25, seed=seed, **setup
        )
        means.append(np.mean([row["grad_norm"] for row in result.history if row["step"] >= 5000]))
    assert np.median(means) == pytest.approx(expected, rel=0.25)


def least_squares_error(X, y):
    ones = np.c_[X, np.ones(len(X))]
    return np.mean((ones @ np.linalg.lstsq(ones, y)[0] - y) ** 2)


@pytest.mark.parametrize(
    ("standardised", "scale", "batch"),
    [(False, 1, None), (False, 1, 32), (True, 1, 32), (True, 1e3, 32), (True, 1e-4, None)],
)
def test_default_settings_fit_unscaled_diabetes_targets(standardised, scale, batch):
    X, y = load_diabetes(return_X_y=True)
    X, y = X / X.std(0) if standardised else X, y * scale
    problem = thinwire.problems.Function(
        lambda x, a, b: (a @ x[1:] + x[0] - b).square().mean(), torch.zeros(11).double(), (X, y)
    )
    result = thinwire.minimize(problem, workers=4, batch=batch, steps=batch and 1000)
    assert result.history[-1]["loss"] <= 1.05 * least_squares_error(X, y)


def test_the_step_size_shrinks_back_on_a_low_noise_regression():
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 20))
    y = X @ random.normal(size=20) * 30 + random.normal(size=400) / 10
    result = thinwire.minimize(thinwire.problems.LeastSquares(X, y), "hes", workers=4, batch=32, steps=1000)
    assert 2 * result.history[-1]["loss"] <= 1.05 * least_squares_error(X, y)


def test_a_classifier_keeps_the_papers_step_size():
    X, y = make_classification(2000, 30, n_informative=20, n_classes=5, random_state=0)
    problem = thinwire.problems.Network(build("mlp", (30,), 5), X / X.std(0), y)
    found, fixed = (thinwire.minimize(problem, steps=200, lr=lr).x for lr in (None, 1.0))
    assert torch.equal(found, fixed)


def bowl(distance):
    """½‖x‖² from this far away, where a step of length γ makes the gradient γ/distance − 1 times as steep."""
    x0 = torch.full((400,), distance / 20, dtype=torch.float64)
    return thinwire.problems.Function(lambda x, a: a.mean() * x.square().sum() / 2, x0, (torch.ones(4),))


@pytest.mark.parametrize("method", ["hes", "mvr", "ef21-nsgdm"])
@pytest.mark.parametrize(
    ("distance", "returns", "length"), [(1 / 5, 0, 1), (1 / 21, 1, 1 / 20), (1 / 672, 2, 1 / 32 / 20)]
)
def test_a_first_step_that_overshoots_tenfold_is_taken_back(method, distance, returns, length):
    problem = bowl(distance)
    x = thinwire.minimize(problem, method, compressor="none", workers=2, steps=2 * returns + 1).x
    torch.testing.assert_close(x, problem.x0 * (1 - length / distance), rtol=0, atol=1e-6 * length)


@pytest.mark.parametrize("settings", [{}, {"start": "compressed"}, {"exchange": "flat"}, {"participation": 0.5}])
def test_after_a_return_the_run_is_that_of_the_shorter_step(settings):
    settings = {"compressor": "topk:0.25:exact", "workers": 2, "start": "dense", **settings}
    found = thinwire.minimize(bowl(1 / 100), steps=12, **settings).x
    torch.testing.assert_close(found, thinwire.minimize(bowl(1 / 100), steps=10, lr=1 / 32, **settings).x)


def test_a_gradient_that_steepens_downhill_keeps_the_first_step():
    hilltop = thinwire.problems.Function(lambda x, a: -(a * x).square().mean(), torch.tensor([0.01]), (torch.ones(2),))
    assert torch.equal(*(thinwire.minimize(hilltop, steps=4, lr=lr).x for lr in (None, 1.0)))


def test_a_zero_gradient_does_not_move(path):
    problem = thinwire.problems.Function(lambda x, a: (x * a).square().mean(), torch.zeros(3), (torch.ones(4, 3),))
    result = thinwire.minimize(problem, "hes", workers=2, steps=40)
    assert result.status == "finished"
    assert not result.x.any()


def test_a_loss_that_blows_up_but_stays_finite_has_diverged():
    problem = thinwire.problems.Function(lambda x, a: (x * a).square().mean(), torch.ones(1), (torch.ones(2),))
    result = thinwire.minimize(problem, "sync-sgd", lr=1.5, steps=30)
    assert (result.status, result.history[-1]["loss"]) == ("diverged", 4.0**30)
