"""A build of each kernel that a step has besides its GEMMs, at real sizes."""

import torch
from ragged import random_latent, random_recurrence

from fp4kit.kernels import PackedWeight
from fp4kit.kernels.step import (
    attention,
    dots,
    drafts,
    experts,
    latent,
    pool,
    ranking,
    recurrent,
    residual,
    router,
    sampling,
    shortlist,
)


def step_variants(gpu, dtype=torch.bfloat16):
    arch, heads = gpu.arch, attention.Attention(32, 8, 128, 1.0, None)
    gated = attention.Attention(12, 1, 256, 1.0, None, cap=50, is_gated=True, value_epsilon=0.1)
    wide = random_latent(20, 512, 32, 64, 16, dtype, "cpu").heads
    rule = router.Router(8, True, True, groups=8, top_groups=4)
    choice = router.Choice(rule, torch.empty(1, 256), None, None, dtype)
    stack = PackedWeight(None, "mma", "nvfp4", 256 * 2048, 768)
    return [
        attention.attend_variant(gpu, dtype, heads),
        attention.attend_variant(gpu, torch.float16, gated),
        attention.attend_variant(gpu, dtype, heads, 4),
        pool.pooled_variant(gpu, heads, torch.empty(2, 16, 8, 256, dtype=dtype).transpose(1, 2)),
        attention.prompt_variant("rotate_heads", arch, dtype, gated),
        attention.prompt_variant("store_prompt", arch, dtype, gated),
        attention.prompt_variant("attend_prompt", arch, dtype, heads),
        attention.prompt_variant("attend_prompt", arch, dtype, wide, is_split=True, is_tree=True),
        *(attention.prompt_variant(n, arch, dtype, wide) for n in ("store_latent", "merge_splits")),
        latent.per_head_variant(arch, dtype, 512),
        *recurrent.recurrent_variants(
            arch, dtype, random_recurrence(True, 16, 2, 128, 128, dtype, "cpu")[0]
        ),
        dots.dot_rows_variant(arch, dtype, 14336, 3),
        router.choose_experts_variant(arch, choice),
        experts.experts_up_variant(arch, stack, choice, True),
        experts.experts_down_variant(arch, stack, choice),
        experts.experts_up_variant(arch, stack._replace(format="block-fp8"), choice, True),
        experts.experts_down_variant(arch, stack._replace(format="fp8"), choice),
        residual.normalize_variant(arch, dtype, 5120),
        ranking.rank_classes_variant(arch, dtype),
        sampling.sample_variant(arch),
        *shortlist.shortlist_variants(arch, dtype),
        *(drafts.draft_variant(name, arch) for name in ("draft", "rank", "accept", "compact")),
    ]
