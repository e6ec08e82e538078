"""When a launch takes our attention kernel, and when vLLM's layer. No kernel runs here."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm_engines import import_vllm, messages

from fp4kit.kernels.step import Attention
from fp4kit.runtime.batch import Batch
from fp4kit.runtime.ops import Flow

HEADS, TOKENS = Attention(4, 2, 32, 1.0, None), 3
OURS, THEIRS = ["attend_pooled"], ["rotate_heads", "layer"]


def launched(changes):
    """The calls, and the log. Without changes, it is a decode step's graph."""
    import_vllm()
    from vllm.config import CUDAGraphMode
    from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionMetadata

    from fp4kit.plugin.vllm import attention

    usual = {"mode": "FULL", "longest": 1, "sequences": TOKENS, "dtype": torch.bfloat16}
    case = SimpleNamespace(**usual | {"backend": None, "is_watched": False} | changes)
    lengths, slots = torch.ones(case.sequences).int(), torch.arange(TOKENS)
    batch = FlashAttentionMetadata(TOKENS, case.longest, None, 1, lengths, lengths[:, None], slots)
    calls, names = mock.Mock(), ("attend_pooled", "prepare_pooled", "rotate_heads")
    calls.layer.attn_backend.get_name = lambda: case.backend or FlashAttentionBackend.get_name()
    found = (batch, calls.layer, torch.empty(2, 2, 16, 64, dtype=case.dtype), slots)
    context = SimpleNamespace(cudagraph_runtime_mode=CUDAGraphMode[case.mode])
    flow = Flow(Batch(*[slots] * 7, False), HEADS.query_heads)
    flow.x = torch.zeros(TOKENS, 8 * HEADS.size, dtype=torch.bfloat16)
    with (
        messages() as log,
        mock.patch.multiple(
            attention,
            get_forward_context=lambda: context,
            get_attention_context=lambda _: found,
            **{name: getattr(calls, name) for name in names},
        ),
    ):
        attention.AttendInEngine(HEADS, calls.layer, case.is_watched).launch(flow)
    return [name for name, *_ in calls.mock_calls], " ".join(log)


@pytest.mark.parametrize(
    ("changes", "calls", "cause"),
    [
        ({}, OURS, None),
        ({"mode": "NONE"}, ["prepare_pooled", *THEIRS], None),
        ({"mode": "PIECEWISE"}, THEIRS, None),  # which is replayed on batches of other kinds
        ({"longest": 2}, THEIRS, None),
        ({"sequences": 2}, THEIRS, None),
        ({"dtype": torch.uint8}, THEIRS, "of torch.uint8"),
        ({"backend": "FLASHINFER"}, THEIRS, "that of FLASHINFER"),
        ({"is_watched": True}, THEIRS, "a KV connector is on"),
    ],
)
def test_only_a_decode_steps_graph_takes_our_kernel(one_rank, changes, calls, cause):
    ((found, log),) = one_rank(launched, changes)
    assert found == calls
    assert cause in log if cause else not log
