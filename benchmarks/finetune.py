"""Fine-tuning distilgpt2 on 2 ranks at Top-1%, beside dense AdamW: how far the validation loss falls.

python -m benchmarks.finetune TEXT_FILE [CONTENDER[:LR] ...]
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import thinwire
from thinwire.cluster.group import join
from thinwire.cluster.launch import launch

MODEL, STEPS, SHAPE, VALIDATION_ROWS = "distilbert/distilgpt2", 100, (2, 128), 32
HOOKS = {"hook": "topk:0.01", "hook-tensor": "topk:0.01:tensor"}
# Without a rate, hes starts from 1. AdamW's own default is 1e-3.
RUNS = [
    *(f"dense:{lr}" for lr in (7e-5, 1.5e-4, 3e-4)),
    *(f"local-steps:{lr}" for lr in (1.5e-4, 3e-4)),
    *(f"hook:{lr}" for lr in (1e-4, 1.5e-4, 3e-4, 1e-3)),
    *(f"hook-tensor:{lr}" for lr in (2e-4, 3e-4)),
    "hes:0.15",
    "hes",
]


def fall(text, run):
    """The validation loss before and after, and the bytes that this rank sent."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    group = join(timeout=3600)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // SHAPE[1] * SHAPE[1]].view(-1, SHAPE[1])
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    validation = rows[:VALIDATION_ROWS].chunk(group.size)[group.rank]
    batches = rows[VALIDATION_ROWS:][: STEPS * group.size * SHAPE[0]].view(STEPS, group.size, *SHAPE)[:, group.rank]
    model = wrapped = AutoModelForCausalLM.from_pretrained(MODEL)
    torch.manual_seed(group.rank)

    @torch.no_grad()
    def validate():
        model.eval()
        losses = torch.stack([model(part, labels=part).loss for part in validation.split(2)])
        model.train()
        return group.sum_(losses.mean()).item() / group.size

    name, _, rate = run.partition(":")
    lr = {"lr": float(rate)} if rate else {}
    if name == "dense" or name in HOOKS:
        wrapped = DistributedDataParallel(model, process_group=group.handle, gradient_as_bucket_view=True)
        opt, backward = torch.optim.AdamW(model.parameters(), fused=True, **lr), torch.Tensor.backward
        if name != "dense":
            counted, hook = thinwire.ddp_hook(HOOKS[name], timeout=3600)
            wrapped.register_comm_hook(counted, hook)
    elif name == "local-steps":
        opt = counted = thinwire.LocalSteps(torch.optim.AdamW(model.parameters(), fused=True, **lr), timeout=3600)
        backward = torch.Tensor.backward
    else:
        opt = counted = thinwire.Optimizer(model, name, "topk:0.01", timeout=3600, **lr)
        backward = opt.backward
    before = validate()
    for batch in batches:
        opt.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = wrapped(batch, labels=batch).loss
        backward(loss)
        opt.step()
    if name == "local-steps":
        opt.synchronize()
    after = validate()
    dist.barrier(group.handle)
    dense = STEPS * sum(p.nbytes for p in model.parameters())
    return before, after, dense if name == "dense" else counted.traffic.bytes_up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="at least 56,000 tokens")
    parser.add_argument("runs", nargs="*", default=RUNS)
    arguments = parser.parse_args()
    text, best = arguments.text.read_text(encoding="utf-8")[:400_000], 0.0
    for run in arguments.runs:
        before, after, sent = launch(partial(fall, text, run), 2)[0]
        best = max(best, before - after) if run.startswith("dense") else best
        share = f"{(before - after) / best:5.0%} of the best dense fall" if best else ""
        print(f"{run:17} {before:.4f} -> {after:.4f}  {sent / 1e6:8,.0f} MB a rank  {share}", flush=True)


if __name__ == "__main__":
    main()
