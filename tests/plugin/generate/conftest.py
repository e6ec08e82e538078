import decoding
import pytest
from decoding import lively, twins_of

import fp4kit
from fp4kit.runtime.drafts import Speculation, habits


@pytest.fixture
def optimize(any_device, monkeypatch):
    """Moves a model to the device and gives it the fast loop, which a CPU only simulates."""
    monkeypatch.setattr(habits, "ROUNDS", 1)
    monkeypatch.setattr(habits, "STEPS", 4)
    is_gpu = any_device.type == "cuda"
    function = fp4kit.optimize_decode if is_gpu else decoding.simulate_on_cpu(monkeypatch)
    return lambda model, **options: function(model.to(any_device), **options)


@pytest.fixture
def tally(monkeypatch):
    """The tokens and the steps of each run."""
    runs, close = [], Speculation.close
    monkeypatch.setattr(
        Speculation, "close", lambda run, used: runs.append((used, run.steps)) or close(run, used)
    )
    return runs


@pytest.fixture
def twins(optimize, any_device):
    """With a few likely tokens, so that drafts are often right, and often not."""

    def make(**settings):
        model = lively(**{"intermediate_size": 128} | settings)
        model.lm_head.weight.data[6:] *= 0.2
        return twins_of(model, lambda fast: optimize(fast, speculate=True), any_device)

    return make
