"""The sizes of the graphs for prompts, by vLLM's own resolution of a config, as on a GPU."""

from types import SimpleNamespace

import models
import pytest
from vllm_engines import import_vllm

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
THEIRS = [1, 2, 4, *range(8, 129, 8)]  # for 64 requests
OURS = [160, 192, 224, *range(256, 2049, 128)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = models.causal_lm(head_dim=32, max_position_embeddings=4096)
    fp4kit.patch_model(model, "nvfp4", method="nearest")
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


def resolved(folder, settings=None, **compilation):
    import_vllm()
    from vllm.config import CompilationConfig
    from vllm.engine.arg_utils import EngineArgs

    settings = {"max_num_seqs": 64, "max_num_batched_tokens": 8192} | (settings or {})
    config = EngineArgs(str(folder), skip_tokenizer_init=True, **settings).create_engine_config()
    usual = {"mode": 0, "cudagraph_mode": "FULL_AND_PIECEWISE", "use_breakable_cudagraph": True}
    config.compilation_config = CompilationConfig(**usual | compilation)
    config._set_cudagraph_sizes()
    return config


def sizes(folder, settings, compilation):
    """For prompts and for decode steps. The engine resolves the config again, to the same."""
    config = resolved(folder, settings, **compilation)
    found = config.compilation_config
    first = repr(found)
    config._set_cudagraph_sizes()
    assert repr(found) == first
    prompts = found.prefill_cudagraph_capture_token_sizes
    return prompts, found.decode_cudagraph_capture_request_sizes


@pytest.mark.parametrize(
    ("settings", "compilation", "wanted"),
    [
        ({}, {}, THEIRS + OURS),
        ({"max_num_batched_tokens": 300}, {}, [*THEIRS, 160, 192, 224, 256, 300]),
        ({"max_model_len": 4}, {}, [*THEIRS, 160, 192, 224, 256]),
        ({}, {"max_cudagraph_capture_size": 128}, THEIRS),
        ({}, {"cudagraph_capture_sizes": THEIRS}, THEIRS),
        ({}, {"prefill_cudagraph_capture_token_sizes": [64]}, [64]),
        ({}, {"cudagraph_mode": "FULL"}, THEIRS),
        ({}, {"use_breakable_cudagraph": False}, THEIRS),
        ({"enable_lora": True}, {}, THEIRS),
    ],
)
def test_the_step_adds_sizes_unless_the_user_chose(one_rank, folder, settings, compilation, wanted):
    ((prompts, requests),) = one_rank(sizes, folder, settings, compilation)
    assert prompts == wanted and requests == [size for size in THEIRS if size <= 64]


def most_with_fixed_splits(folder, settings, mode):
    config = resolved(folder, settings, cudagraph_mode=mode)
    from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend

    from fp4kit.plugin.vllm.graphs import free_prompt_splits

    compilation = config.compilation_config
    builder = SimpleNamespace(max_cudagraph_size=compilation.max_cudagraph_capture_size)
    groups = [[SimpleNamespace(backend=FlashAttentionBackend, metadata_builders=[builder])]]
    free_prompt_splits(
        SimpleNamespace(vllm_config=config, compilation_config=compilation, attn_groups=groups)
    )
    return builder.max_cudagraph_size


@pytest.mark.parametrize(
    ("settings", "mode", "most"),
    [
        ({}, "FULL_AND_PIECEWISE", 64),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "FULL_AND_PIECEWISE",
            3 * 64,
        ),
        ({}, "FULL", 128),
    ],
)
def test_only_whole_graphs_keep_fixed_splits(one_rank, folder, settings, mode, most):
    assert one_rank(most_with_fixed_splits, folder, settings, mode) == [most]
