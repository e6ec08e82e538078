import decoding
import pytest

import fp4kit
from fp4kit.runtime.drafts import habits


@pytest.fixture
def optimize(any_device, monkeypatch):
    """Moves a model to the device and gives it the fast loop, which a CPU only simulates."""
    monkeypatch.setattr(habits, "ROUNDS", 1)
    monkeypatch.setattr(habits, "STEPS", 4)
    is_gpu = any_device.type == "cuda"
    function = fp4kit.optimize_decode if is_gpu else decoding.simulate_on_cpu(monkeypatch)
    return lambda model, **options: function(model.to(any_device), **options)
