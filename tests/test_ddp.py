"""The DDP hook in real processes."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire
from tests.support import in_processes
from thinwire.cluster.group import join
from thinwire.layout import flatten

SPEC = "topk:0.1:exact"


def fresh_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 30), nn.Tanh(), nn.Linear(30, 30), nn.Tanh(), nn.Linear(30, 1)).double()


def loss(model, step, rank):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(2 * step + rank)).double()
    return (model(x)[:, 0] - x[:, rank].sin()).square().mean()


def transcription(steps):
    """Error feedback over two workers, under AdamW."""
    model = fresh_model()
    opt, errors = torch.optim.AdamW(model.parameters(), 0.01), [0, 0]
    for step in steps:
        mean = 0
        for rank in range(2):
            wanted = errors[rank] + flatten(torch.autograd.grad(loss(model, step, rank), model.parameters()))
            sent = wanted * (wanted.abs() >= wanted.abs().topk(len(wanted) // 10).values[-1])
            errors[rank], mean = wanted - sent, mean + sent / 2
        for p, part in zip(model.parameters(), mean.split([p.numel() for p in model.parameters()]), strict=True):
            p.grad = part.view(p.shape)
        opt.step()
    return flatten(model.parameters())


class Training:
    def __init__(self, exchange="auto", **ddp):
        self.rank, self.model = join().rank, fresh_model()
        self.wrapped = DistributedDataParallel(self.model, **ddp)
        self.state, hook = thinwire.ddp_hook(SPEC, exchange=exchange)
        self.wrapped.register_comm_hook(self.state, hook)
        self.opt = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.parts = (self.model, self.opt, self.state)

    def run(self, steps, spoil=()):
        for step in steps:
            self.opt.zero_grad()
            with self.wrapped.no_sync():
                (loss(self.wrapped, step, self.rank) / 2).backward()
            (loss(self.wrapped, step, self.rank) * (math.nan if (step, self.rank) in spoil else 0.5)).backward()
            self.opt.step()
        return flatten(self.model.parameters()).detach()

    def save(self):
        file = io.BytesIO()
        torch.save([part.state_dict() for part in self.parts], file)
        return file.getvalue()

    def load(self, saved):
        for part, state in zip(self.parts, torch.load(io.BytesIO(saved), weights_only=True), strict=True):
            part.load_state_dict(copy.deepcopy(state))
        return self


def first_launch():
    # One bucket; many that are rebuilt after the first step; and many that are fixed.
    bucketings = [{}, {"bucket_cap_mb": 1e-4}, {"bucket_cap_mb": 1e-4, "find_unused_parameters": True}]
    endings = [Training(**ddp).run(range(30)) for ddp in bucketings]
    spoilt, halfway = Training(), Training()
    skipping = spoilt.run(range(30), spoil=[(0, 0), (9, 1)])
    halfway.run(range(15))
    return endings, skipping, spoilt.state.skipped, halfway.save(), halfway.state.traffic


def second_launch(saved):
    own = Training(bucket_cap_mb=1e-4, find_unused_parameters=True).load(saved[join().rank])
    from_rank_0 = Training().load(saved[0])
    flat, gathering = Training("flat"), Training("all-gather")
    flat.run(range(1))
    gathering.run(range(1))
    flat.load(gathering.save())
    with pytest.raises(thinwire.InputError, match="saved under the flat exchange"):
        gathering.load(flat.save())
    return own.run(range(15, 30)), from_rank_0.run(range(15, 30)), own.state.traffic


def test_the_hook():
    ranks = in_processes(first_launch, 2)
    unbroken = ranks[0][0][0]
    torch.testing.assert_close(unbroken, transcription(range(30)))
    for endings, skipping, skipped, _, traffic in ranks:
        assert all(torch.equal(ending, unbroken) for ending in endings)
        torch.testing.assert_close(skipping, transcription(step for step in range(30) if step not in (0, 9)))
        assert skipped == 2
        assert traffic.bytes_up == 15 * (len(thinwire.compressor(SPEC).encode(unbroken)) + 8)

    resumed = in_processes(second_launch, 2, [rank[3] for rank in ranks])
    for own, from_rank_0, total in resumed:
        assert torch.equal(own, unbroken)
        assert torch.equal(from_rank_0, resumed[0][1])
        assert (from_rank_0 - unbroken).norm() < 0.5 * (flatten(fresh_model().parameters()) - unbroken).norm()
        assert total.bytes_up == 2 * traffic.bytes_up
