"""A checkpoint holds all that a run needs, and a folder knows which run it holds."""

from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.failures import outcome, small_run
from tests.runs.test_invariants import SIZES, network
from thinwire.cli import main
from thinwire.methods.table import METHODS
from thinwire.problems import Softmax
from thinwire.runs import checkpoint
from thinwire.runs.loop import Run
from thinwire.runs.settings import Settings


def started(method):
    if method == "network":  # with dropout and BatchNorm
        return Run(network(), SIZES, Settings.of(method="hes", steps=70, batch=4))
    random = np.random.default_rng(0)
    problem = Softmax(random.normal(size=(90, 12)) * np.arange(1, 13), random.integers(4, size=90), l2=1e-3)
    if "shards" in METHODS[method].needs:
        return Run(problem, [20, 40, 30], Settings.of(method=method, steps=5))
    return Run(problem, [20, 40, 30], Settings.of(method=method, steps=70, batch=4, log_every=10))


@pytest.mark.parametrize("method", [*METHODS, "network"])
def test_every_method_resumes_bit_for_bit(method, tmp_path):
    unbroken = started(method)
    stops = (1, 2) if unbroken.plan.steps == 5 else (1, 37)
    expected = unbroken.finish(lambda run: run.step in stops and checkpoint.save(run, tmp_path / str(run.step)))
    assert unbroken.step > stops[-1]
    for step in stops:
        resumed = started(method)
        checkpoint.restore(resumed, tmp_path / str(step))
        assert resumed.step == step
        found = resumed.finish()
        torch.testing.assert_close(found.tensors, expected.tensors, rtol=0, atol=0)
        assert [row | {"seconds": 0} for row in found.history] == [row | {"seconds": 0} for row in expected.history]


def thinwire(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["run", *map(str, arguments)])
    return ended.value.code


@pytest.fixture
def arguments(tmp_path):
    return [*small_run(tmp_path), "--steps", 12, "--out", tmp_path / "out"]


def test_other_data_is_refused(arguments, tmp_path, capsys):
    assert thinwire(*arguments) == 0
    arrays = dict(np.load(tmp_path / "data.npz"))
    arrays["X"][7, 3] += 1
    np.savez(tmp_path / "data.npz", **arrays)
    assert thinwire(*arguments, "--resume") == 2
    assert "holds another run: data" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["metrics.jsonl", ".summary.json.partial"])
def test_a_full_disk_ends_with_one_message_and_a_resume_mends_the_rows(name, arguments, tmp_path, monkeypatch, capsys):
    real = Path.open

    def open_on_a_full_disk(path, mode="r", *others, **keywords):
        if path.name == name and not any(tmp_path.glob("out/checkpoint/step-[03]-*")):
            with real(path, mode) as file:
                file.write('{"step": 1')
            raise OSError(28, "No space left on device")
        return real(path, mode, *others, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_a_full_disk)
        assert thinwire(*arguments) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert thinwire(*arguments, "--resume") == 0
    assert thinwire(*arguments, "--out", tmp_path / "whole") == 0
    assert outcome(tmp_path / "out") == outcome(tmp_path / "whole")
