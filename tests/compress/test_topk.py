import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import thinwire
from thinwire import kernels
from thinwire.compress import Key, sparse
from thinwire.compress.topk_select import Selector
from thinwire.layout import Layout

VECTORS = {
    "random": lambda d: torch.randn(d),
    "all tied": lambda d: torch.ones(d) * (1 - 2 * (torch.arange(d) % 2)),
    "few levels": lambda d: torch.randint(-3, 4, (d,)).float(),
    "ascending": lambda d: torch.randn(d).abs().sort().values,
    "descending": lambda d: -torch.randn(d).abs().sort(descending=True).values,
    "sparse": lambda d: torch.randn(d) * (torch.rand(d) < 0.003),
    "zero": lambda d: torch.zeros(d),
    "heavy-tailed": lambda d: torch.empty(d).cauchy_() ** 3,
    "periodic": lambda d: torch.randn(d) * torch.where(torch.arange(d) % 32 == 5, 100, 1),
    "subnormal": lambda d: torch.randn(d) * 1e-42,
}


def assert_keeps_the_largest(vector, decoded, k):
    """Which of several tied entries are kept is free."""
    kept = decoded != 0
    assert torch.equal(decoded[kept], vector[kept])
    expected = vector.abs().topk(k).values
    assert torch.equal(decoded[kept].abs().sort(descending=True).values, expected[expected != 0])


@pytest.mark.parametrize("kind", VECTORS)
@pytest.mark.parametrize(("d", "ratio"), [(1, 0.1), (1000, 0.1), (1000, 1), (70_001, 0.01), (70_001, 0.1)])
def test_equals_torch_topk(kind, d, ratio, path):
    torch.manual_seed(0)
    vector, codec = VECTORS[kind](d), thinwire.compressor(f"topk:{ratio}:exact")
    assert_keeps_the_largest(vector, codec.decode(codec.encode(vector), like=vector), max(1, int(ratio * d)))


@pytest.mark.parametrize("kind", VECTORS)
def test_threads_change_nothing(kind, three_threads):
    torch.manual_seed(0)
    vector, codec = VECTORS[kind](1_000_003), thinwire.compressor("topk:0.1:exact")
    message = codec.encode(vector)
    assert_keeps_the_largest(vector, codec.decode(message, like=vector), 100_000)
    torch.set_num_threads(1)
    assert torch.equal(codec.encode(vector), message)


@given(st.data(), st.sampled_from([32, 64]))
def test_any_floats_are_chosen_as_a_stable_sort_would(data, width):
    entries = data.draw(st.lists(st.floats(width=width, allow_nan=False), min_size=1, max_size=200))
    row, k = np.array(entries, f"float{width}"), data.draw(st.integers(1, len(entries)))
    indices, _ = Selector([(0, len(row), k)]).select(row[None], None)
    assert indices[0].tolist() == sorted(np.argsort(-abs(row), kind="stable")[:k])


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_a_misleading_sample_changes_nothing(factor):
    vector = torch.randn(100_000)
    vector[Selector([(0, 100_000, 10_000)])._sample(100_000)] *= factor
    codec = thinwire.compressor("topk:0.1:exact")
    assert_keeps_the_largest(vector, codec.decode(codec.encode(vector), like=vector), 10_000)


@pytest.mark.parametrize(("ratio", "bits"), [(0.1, 22), (0.01, 25)])
def test_bits_on_the_wire(ratio, bits):
    x = torch.zeros(1_000_000, requires_grad=True)
    opt = thinwire.Optimizer([x], "ef21-nsgdm", f"topk:{ratio}", start="dense")
    for _ in range(2):
        x.grad = torch.randn(1_000_000)
        opt.step()
    with_headers = opt.traffic.bytes_up - x.nbytes
    assert len(thinwire.compressor(f"topk:{ratio}").encode(x.grad)) <= with_headers <= bits * ratio * 1e6 / 8


@given(st.integers(1, 3000), st.floats(0.001, 1), st.sampled_from(["", ":exact"]), st.booleans())
def test_both_paths_write_and_read_the_same_bytes(d, ratio, variant, double):
    torch.manual_seed(d)
    vector = (torch.randperm(d) + 1 - d / 3.1).to(torch.float64 if double else torch.float32)
    codec = thinwire.compressor(f"topk:{ratio}{variant}")
    message = codec.encode(vector)
    decoded = codec.decode(message, like=vector)
    kept = decoded != 0
    assert torch.equal(decoded[kept], vector[kept] if variant else vector[kept].bfloat16().to(vector.dtype))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "runs_kernels", lambda tensor: False)
        assert torch.equal(codec.encode(vector), message)
        assert torch.equal(codec.decode(message, like=vector), decoded)


@pytest.mark.parametrize("width", [1, 2])
@given(d=st.integers(1, 1500), ratio=st.floats(0.01, 1), double=st.booleans())
def test_short_codes_stand_for_the_mean_of_their_class(width, d, ratio, double):
    torch.manual_seed(d)
    vector, codec = (
        torch.randn(d, dtype=torch.float64 if double else None),
        thinwire.compressor(f"topk:{ratio}:{width}bit"),
    )
    expected = torch.zeros_like(vector)
    for group in vector.abs().topk(sparse.kept(codec.ratio, d)).indices.sort().values.split(128):
        values = vector[group].double()
        large = values.abs() > (values.abs().mean() if width == 2 else torch.inf)
        for members in (sign & size for sign in (values < 0, values > 0) for size in (large, ~large)):
            expected[group[members]] = values[members].mean().to(vector.dtype).bfloat16().to(vector.dtype)
    message = codec.encode(vector)
    assert torch.equal(codec.decode(message, like=vector), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "runs_kernels", lambda tensor: False)
        assert torch.equal(codec.encode(vector), message)
        assert torch.equal(codec.decode(message, like=vector), expected)


@pytest.mark.parametrize(("variant", "bits"), [("1bit", 9), ("2bit", 10.25)])
def test_short_codes_keep_zeros_at_zero(variant, bits, path):
    vector, codec = VECTORS["sparse"](200_000), thinwire.compressor(f"topk:0.02:{variant}")
    message = codec.encode(vector)
    decoded = codec.decode(message, like=vector)
    assert not decoded[vector == 0].any()
    assert (decoded - vector).norm() < 0.85 * vector.norm()
    assert 8 * len(message) <= bits * 4000


def test_per_tensor(path):
    layout, vector = Layout(((5, 8), (0,), (), (40_000,))), torch.randn(40_041)
    codec = thinwire.compressor("topk:0.1:exact:tensor")
    decoded = codec.decode(codec.encode(vector, layout=layout), like=vector, layout=layout)
    for ours, whole, k in zip(layout.views(decoded), layout.views(vector), (4, 0, 1, 4000), strict=True):
        assert_keeps_the_largest(whole.flatten(), ours.flatten(), k)


def test_many_rows_are_each_their_own(path):
    stack, minus = torch.randn(2, 300, 500)
    codec = thinwire.compressor("topk:0.1:exact").bind(Layout(((500,),)), stack)
    messages, key, decoded = torch.empty(300, codec.size, dtype=torch.uint8), Key(0, range(300), 0), 0 * stack
    codec.encode(stack, minus, key, messages)
    codec.add(messages, key, decoded)
    for row, residual in zip(decoded, stack - minus, strict=True):
        assert_keeps_the_largest(residual, row, 50)


@given(st.integers(1, 400), st.floats(0.01, 1), st.integers(0, 2**32), st.sampled_from([0.02, 0.5, 1]))
def test_any_bytes_stay_in_bounds(d, ratio, seed, density):
    codec = thinwire.compressor(f"topk:{ratio}").bind(Layout(((d,),)), torch.zeros(1))
    noise = np.packbits(np.random.default_rng(seed).random(8 * codec.size) < density)
    fenced = torch.zeros(3 * d)
    codec.add(torch.from_numpy(noise)[None], Key(0, [0], 0), fenced[None, d : 2 * d])
    assert not fenced[:d].any()
    assert not fenced[2 * d :].any()


@pytest.mark.parametrize(
    "spec", ["topk:0", "topk:1.5", "topk:-1", "topk:nan", "topk:ten", "topk:0.1:fast", "topk:0.1:1bit:exact", "tpok", 3]
)
def test_bad_specs_are_refused(spec):
    with pytest.raises(thinwire.InputError):
        thinwire.compressor(spec)


def test_a_message_of_the_wrong_size_is_refused():
    codec = thinwire.compressor("topk:0.1")
    with pytest.raises(thinwire.InputError, match="Decode with"):
        codec.decode(codec.encode(torch.randn(1000)), like=torch.empty(2000))


@pytest.mark.parametrize("kind", VECTORS)
def test_a_few_entries_of_several_short_rows(kind):
    torch.manual_seed(0)
    stack = torch.stack([VECTORS[kind](5003), torch.randn(5003), VECTORS["sparse"](5003)]).numpy()
    indices, _ = Selector([(0, 5003, 70)]).select(stack, None)
    np.testing.assert_array_equal(indices, np.sort(np.argsort(-abs(stack), kind="stable")[:, :70]))
