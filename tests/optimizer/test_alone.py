"""The optimizer in one process."""

import copy
import gc
import io
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torch.nn.functional import cross_entropy

import thinwire
from tests import transcription
from tests.transcription import algorithm_1
from thinwire import InputError, Optimizer, RunError
from thinwire.layout import flatten
from thinwire.optimizer.hooks import Unfuser

A, B = torch.tensor(transcription.A), torch.tensor(transcription.B)
ALL = [np.arange(31)]
EXACT = {"compressor": "topk:0.25:exact", "lr": 1.0}


def pieces(sizes=(12, 8)):
    return [nn.Parameter(part.clone()) for part in torch.tensor(transcription.X0).split(sizes)]


def loss_of(parameters, rows=slice(None)):
    return transcription.loss(flatten(parameters), A[rows], B[rows])


def by_backward(opt, parameters):
    opt.zero_grad()
    opt.backward(loss_of(parameters))
    opt.step()


def by_closure(opt, parameters):
    def closure():
        opt.zero_grad()
        loss = loss_of(parameters)
        loss.backward()
        return loss

    assert opt.step(closure).ndim == 0


def by_accumulation(opt, parameters):
    opt.zero_grad(set_to_none=False)
    for rows in np.array_split(np.arange(31), 3):
        opt.backward(loss_of(parameters, rows) * len(rows) / 31)
    opt.step()


def by_two_losses_on_one_graph(opt, parameters):
    opt.zero_grad()
    loss = loss_of(parameters)
    with opt.capturing():
        (loss / 4).backward(retain_graph=True)
        torch.autograd.backward([loss], [torch.tensor(0.75).double()])
    opt.step()


def by_a_sum_divided_later(opt, parameters):
    opt.backward(loss_of(parameters) * math.nan)  # a batch that the user then drops, behind our back
    for parameter in parameters:
        parameter.grad = None
    opt.backward(7 * loss_of(parameters))
    for parameter in parameters:
        parameter.grad.data /= 7
    opt.step()
    opt.zero_grad()


def assert_at(parameters, expected, atol=1e-9):
    np.testing.assert_allclose(flatten(parameters).detach(), expected, atol=atol)


@pytest.mark.parametrize(
    ("method", "drive"),
    [
        *(
            ("hes", d)
            for d in (by_backward, by_closure, by_accumulation, by_two_losses_on_one_graph, by_a_sum_divided_later)
        ),
        ("ef21-nsgdm", by_backward),
        *((method, by_closure) for method in ("ef21-nsgdm", "mvr", "igt")),
    ],
)
def test_equals_its_equations(method, drive, path):
    parameters = pieces()
    opt = Optimizer(parameters, method, **EXACT)
    for _ in range(50):
        drive(opt, parameters)
    assert_at(parameters, algorithm_1(method, ALL))
    assert opt.traffic.rounds == 2 * 50


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"hessian_every": 4}, {"every": 4}),
        ({"weight_decay": 0.1}, {"decay": 0.1}),
        ({"normalise": "tensor", "compressor": "topk:0.25:exact:tensor"}, {"cuts": [12]}),
    ],
)
def test_options(ours, theirs, path):
    parameters = pieces()
    opt = Optimizer(parameters, **EXACT | ours)
    for _ in range(50):
        by_accumulation(opt, parameters)
    assert_at(parameters, algorithm_1("hes", ALL, **theirs))


def test_groups_and_a_scheduler(path):
    parameters = pieces()
    groups = [{"params": parameters[:1], "lr": 0.5, "weight_decay": 0.1}, {"params": parameters[1:]}]
    opt = Optimizer(groups, **EXACT)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 20, 0.5)
    for _ in range(50):
        by_backward(opt, parameters)
        scheduler.step()
    rates, decays = np.repeat([0.5, 1], [12, 8]), np.repeat([0.1, 0], [12, 8])
    expected = algorithm_1("hes", ALL, gamma=lambda t: rates * 0.5 ** (t // 20) * (t + 1) ** (-2 / 3), decay=decays)
    assert_at(parameters, expected)


def test_sync_sgd_equals_pytorchs():
    ours, theirs = pieces(), pieces()
    opt, reference = Optimizer(ours, "sync-sgd", lr=0.1, momentum=0.9), torch.optim.SGD(theirs, 0.1, 0.9)
    for _ in range(50):
        by_backward(opt, ours)
        by_closure(reference, theirs)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_grad_scaler_changes_nothing(unscale_first):
    parameters = [nn.Parameter(p.detach().float()) for p in pieces()]
    opt, scaler = Optimizer(parameters, **EXACT), torch.amp.GradScaler("cpu", 2.0**20, growth_interval=3)
    for _ in range(12):
        opt.zero_grad()
        opt.backward(scaler.scale(transcription.loss(flatten(parameters), A.float(), B.float())))
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
    assert_at(parameters, algorithm_1("hes", ALL, 12), atol=1e-4)


def classifier():
    torch.manual_seed(0)
    x = torch.randn(256, 1, 6, 6)
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(64, 2)]
    return nn.Sequential(*layers), x, (x[:, 0, 2, 2] > 0).long()


@pytest.mark.parametrize("precision", ["bf16 autocast", "fp16 autocast", "bf16 weights", "fp16 weights"])
def test_low_precision_trains_as_float32_does(precision):
    dtype = torch.bfloat16 if "bf16" in precision else torch.float16

    def final_loss(low):
        model, x, y = classifier()
        if low and "weights" in precision:
            model, x = model.to(dtype), x.to(dtype)
        opt = Optimizer(model)
        scaler = torch.amp.GradScaler("cpu", 2.0**20, enabled=low and precision == "fp16 autocast")
        while opt.traffic.rounds < 2 * (40 + opt.skipped):
            opt.zero_grad()
            with torch.autocast("cpu", dtype, enabled=low and "autocast" in precision):
                loss = cross_entropy(model(x[:64]).float(), y[:64])
            opt.backward(scaler.scale(loss))
            scaler.step(opt)
            scaler.update()
        assert (opt.skipped > 0) == scaler.is_enabled()
        assert opt.state_dict()["thinwire"]["replicated"]["g"].dtype == torch.float32
        return cross_entropy(model.eval()(x[:64]).float(), y[:64]).item()

    assert final_loss(low=True) <= 1.5 * final_loss(low=False) < 0.1


def test_steps_too_small_for_half_precision_add_up():
    x = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    opt = Optimizer([x], "ef21-nsgdm", lr=1e-3, p=0)
    for _ in range(100):
        x.grad = torch.ones_like(x)
        opt.step()
    assert x.item() == pytest.approx(0.9, abs=4e-3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.lstm, self.head = nn.Embedding(9, 4), nn.LSTM(4, 5, 2, dropout=0.2), nn.Linear(5, 9)

    def forward(self, tokens):
        return self.head(self.lstm(self.tokens(tokens))[0])


def stock_model(name):
    """The model, its input, and how to get scores from its output."""
    tokens = torch.randint(9, (8, 6))
    if name == "cnn":
        return classifier()[0], torch.randn(8, 1, 6, 6), lambda out: out
    if name == "lstm":
        return Recurrent(), tokens, lambda out: out
    if name.startswith("transformer"):
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1 * (name == "transformer"), batch_first=True)
        return nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoder(layer, 2)), tokens, lambda out: out
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=9, n_positions=6, n_embd=8, n_layer=2, n_head=2, initializer_range=0.3)
    return GPT2LMHeadModel(config), tokens, lambda out: out.logits


STOCK = ["cnn", "transformer", "transformer without dropout", "lstm", "gpt2"]


@pytest.mark.parametrize("name", STOCK)
def test_the_product_equals_finite_differences(name):
    """With dropout on, over two micro-batches."""
    torch.manual_seed(0)
    model, x, scores = stock_model(name)
    model, x = model.double().train(), x.double() if x.is_floating_point() else x
    opt = Optimizer(model, lr=0.1)

    def accumulate(model, backward):
        torch.manual_seed(1)
        model.zero_grad()
        for part in x.chunk(2):
            backward(scores(model(part)).log_softmax(-1)[..., 0].mean() / -2)
        return flatten(p.grad for p in model.parameters())

    for _ in range(3):
        before = flatten(model.parameters()).detach()
        accumulate(model, opt.backward)
        opt.step()
    here = flatten(model.parameters()).detach()
    accumulate(model, opt.backward)

    def gradient_at(point):
        twin = copy.deepcopy(model)
        nn.utils.vector_to_parameters(point, twin.parameters())
        return accumulate(twin, torch.Tensor.backward)

    nudge = 1e-6 * (here - before)
    expected = (gradient_at(here + nudge) - gradient_at(here - nudge)) / 2e-6
    assert (opt._oracle.product[0] - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("name", STOCK[1:])
def test_stock_models_train_under_the_defaults(name):
    torch.manual_seed(0)
    model, tokens, scores = stock_model(name)
    opt, losses = Optimizer(model), []
    for _ in range(40):
        opt.zero_grad()
        loss = cross_entropy(scores(model(tokens)).flatten(0, 1), tokens.flatten() % 3)
        opt.backward(loss)
        opt.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]


def test_fused_kernels_are_off_only_inside_the_forward_pass():
    """What a model on a GPU gets."""
    model, unfuser, seen = Recurrent(), Unfuser(), []
    assert list(unfuser.watch(model))
    model.lstm.register_forward_pre_hook(
        lambda *_: seen.append((torch.backends.cudnn.enabled, torch.backends.cuda.flash_sdp_enabled()))
    )
    for unfuser.wanted, subject in [(True, model), (False, model), (True, copy.deepcopy(model))]:
        subject(torch.zeros(2, 2, dtype=torch.long))
        assert torch.backends.cudnn.enabled
        assert torch.backends.cuda.flash_sdp_enabled()
    assert seen == [(False, False), (True, True), (True, True)]


def test_both_points_see_one_mask_and_statistics_move_once():
    model, x, y = classifier()
    twin, opt, masks = copy.deepcopy(model), Optimizer(model, "mvr"), []
    model[3].register_forward_hook(lambda layer, inputs, output: masks.append(layer.forward(torch.ones(99))))
    for _ in range(4):
        twin.load_state_dict(model.state_dict())
        twin(x)
        opt.step(lambda: cross_entropy(model(x), y).backward())
        torch.testing.assert_close(list(model.buffers()), list(twin.buffers()))
    assert len(masks) == 6
    assert torch.equal(masks[-1], masks[-2])
    assert not torch.equal(masks[-1], masks[-3])


def test_odd_parameters():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    model.scale, model.empty, model.unused = map(nn.Parameter, (torch.tensor(1.0), torch.ones(0), torch.ones(3)))
    model.turned = nn.Parameter(torch.ones(2, 3).T)
    frozen, opt, tokens = model[1].weight.clone(), Optimizer(model), torch.arange(9)
    assert len(opt.state_dict()["thinwire"]["replicated"]["g"]) == 36 + 9 + 1 + 3 + 6
    for _ in range(300):
        opt.zero_grad()
        loss = cross_entropy(model(tokens) * model.scale, tokens) + model.turned.square().sum() + model.empty.sum()
        opt.backward(loss)
        opt.step()
    assert loss < 0.5
    assert torch.equal(model[1].weight, frozen)
    assert model.unused.tolist() == [1, 1, 1]


def test_freezing_thawing_and_adding_parameters():
    first, second = parameters = pieces()
    opt = Optimizer([first], **EXACT)
    for moves in ([True, False], [True, True], [False, True]):
        if moves == [True, True]:
            opt.add_param_group({"params": [second]})
        first.requires_grad_(moves[0])
        before = [p.clone() for p in parameters]
        for _ in range(5):
            by_backward(opt, parameters)
        assert [not torch.equal(p, old) for p, old in zip(parameters, before, strict=True)] == moves


def test_parameters_of_another_optimizer_get_their_gradient():
    ours, theirs = parameters = pieces()
    opt = Optimizer([ours])
    for _ in range(4):
        theirs.grad, expected = None, torch.autograd.grad(loss_of(parameters), theirs)[0]
        by_backward(opt, parameters)
        torch.testing.assert_close(theirs.grad, expected)


def test_unused_embedding_rows_do_not_drift_under_signs():
    torch.manual_seed(0)
    table = nn.Embedding(64, 4)
    start, opt, drifts = table.weight.detach().clone(), Optimizer(table, compressor="sign", lr=1.0), []
    for step in range(1, 1601):
        opt.zero_grad()
        opt.backward((table(torch.randint(32, (16,))) - torch.randn(16, 4)).square().mean())
        opt.step()
        if step % 400 == 0:
            drifts.append((table.weight - start)[32:].norm().item())
    assert drifts[-1] <= 1.25 * drifts[0]


def test_a_bad_step_changes_nothing(path):
    (model, x, y), (twin, _, _) = classifier(), classifier()
    opt, unbroken = Optimizer(model), Optimizer(twin)
    for step in range(6):
        for subject, optimizer, inputs in [(model, opt, x * math.nan), (model, opt, x), (twin, unbroken, x)]:
            torch.manual_seed(step)
            optimizer.zero_grad()
            optimizer.backward(cross_entropy(subject(inputs), y))
            optimizer.step()
    assert opt.skipped == 6
    twin[1].num_batches_tracked += 6
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)


def test_many_bad_steps_end_the_run():
    parameters = pieces()
    opt = Optimizer(parameters)
    with pytest.raises(RunError, match="25 steps in a row had inf or NaN"):
        for _ in range(25):
            opt.backward(loss_of(parameters) * math.inf)
            opt.step()
    assert_at(parameters, transcription.X0, atol=0)


def test_no_graph_outlives_its_step():
    def tensors_alive():
        return sum(type(thing) in (torch.Tensor, nn.Parameter) for thing in gc.get_objects())

    model, x, y = classifier()
    opt, counts = Optimizer(model), []
    gc.collect()
    gc.disable()  # so that a cycle would count as a leak
    try:
        for step in range(1, 1001):
            opt.zero_grad()
            opt.backward(cross_entropy(model(x[: 128 if step % 20 == 0 else 4]), y[: 128 if step % 20 == 0 else 4]))
            opt.step()
            if step in (200, 1000):
                counts.append(tensors_alive())
    finally:
        gc.enable()
    assert counts[1] <= counts[0] + 32
    assert all(p.grad.grad_fn is None for p in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_loads_with_weights_only_and_resumes_exactly(dtype):
    def train(model, opt, steps):
        for step in steps:
            torch.manual_seed(step)
            opt.zero_grad()
            opt.backward(cross_entropy(model(x[:16].to(dtype)), y[:16]))
            opt.step()

    (model, x, y), fresh = classifier(), classifier()[0].to(dtype)
    opt, resumed, file = Optimizer(model.to(dtype), hessian_every=3), Optimizer(fresh, hessian_every=3), io.BytesIO()
    train(model, opt, range(40))
    torch.save((model.state_dict(), opt.state_dict()), file)
    train(model, opt, range(40, 70))
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(state)
    fresh.load_state_dict(weights)
    train(fresh, resumed, range(40, 70))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert resumed.traffic == opt.traffic


def test_the_model_saves_as_before(tmp_path):
    model, other = nn.Linear(3, 2), nn.Linear(3, 2)
    Optimizer(model)
    gc.collect()
    save_model(model, tmp_path / "model.safetensors")
    load_model(other, tmp_path / "model.safetensors")
    torch.testing.assert_close(other.state_dict(), model.state_dict())


def test_step_hooks_run():
    parameters, calls = pieces(), []
    opt = Optimizer(parameters)
    opt.register_step_post_hook(lambda *_: calls.append(1))
    by_backward(opt, parameters)
    assert calls == [1]


def plain_backward(method, also_ours=False):
    parameters = pieces()
    opt = Optimizer(parameters, method)
    if also_ours:
        opt.backward(loss_of(parameters))
    loss_of(parameters).backward()
    opt.step()


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: plain_backward("hes"), r"opt\.backward\(loss\)"),
        (lambda: plain_backward("hes", also_ours=True), r"opt\.backward\(loss\)"),
        (lambda: plain_backward("mvr"), r"opt\.step\(closure\)"),
        (lambda: Optimizer(pieces(), "hes-exact"), "thinwire.minimize"),
        (lambda: Optimizer(pieces(), "dingo"), "thinwire.minimize"),
        (lambda: Optimizer(pieces(), lr=-1), "lr must be"),
        (lambda: Optimizer(pieces(), schedule="epoch"), "steps_per_epoch"),
        (lambda: Optimizer(nn.ReLU()), "nothing to train"),
        (lambda: Optimizer(nn.LazyLinear(2)), "no values yet"),
        (lambda: Optimizer(pieces()).load_state_dict(Optimizer(pieces((10, 10))).state_dict()), "shape of parameter 0"),
        (lambda: Optimizer(pieces()).load_state_dict(torch.optim.SGD(pieces()).state_dict()), "another kind"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises(InputError, match=cause):
        misuse()


def test_the_defaults_reach_unscaled_targets():
    from sklearn.datasets import load_diabetes

    X, y = (torch.tensor(a).float() for a in load_diabetes(return_X_y=True))
    model = nn.Linear(10, 1)
    opt = thinwire.Optimizer(model)
    for rows in torch.randint(442, (1000, 64), generator=torch.Generator().manual_seed(0)):
        opt.zero_grad()
        opt.backward((model(X[rows])[:, 0] - y[rows]).square().mean())
        opt.step()
    ones = torch.cat([X, torch.ones(442, 1)], 1)
    best = (ones @ torch.linalg.lstsq(ones, y[:, None]).solution - y[:, None]).square().mean()
    assert (model(X)[:, 0] - y).square().mean() <= 1.05 * best


@pytest.mark.parametrize("method", ["hes", "ef21-nsgdm"])
def test_the_defaults_keep_a_trained_model_and_resume_during_the_first_step(method):
    x = 30 * torch.randn(256, 10, generator=torch.Generator().manual_seed(0))
    y = (x[:, :3] + 0.5 * x[:, 3:6].roll(1, 0)).argmax(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 3))
    adam = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(100):
        adam.zero_grad()
        cross_entropy(model(x), y).backward()
        adam.step()
    trained = cross_entropy(model(x), y).item()

    def train(model, opt, steps):
        for _ in range(steps):
            opt.zero_grad()
            opt.backward(cross_entropy(model(x), y))
            opt.step()
        return cross_entropy(model(x), y).item()

    fixed, opt = copy.deepcopy(model), Optimizer(model, method)
    assert train(fixed, Optimizer(fixed, method, lr=1), 12) > 1.1 * trained
    train(model, opt, 1)
    other = copy.deepcopy(model)
    resumed = Optimizer(other, method)
    resumed.load_state_dict(opt.state_dict())
    assert train(other, resumed, 11) == train(model, opt, 11) < trained
