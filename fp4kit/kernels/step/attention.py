"""Attention of new tokens over a paged cache. csrc/attention/task.cuh draws a page."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from ..cuda.gpu import Gpu
from ..cuda.kernel import ACTIVATIONS
from .launch import gpu_of, launch
from .residual import Norm

HEAD_SIZES = (*range(16, 257, 16), 512)
PAGE_TOKENS = 64
SHORT_CACHE = 512  # keys, up to which reading them many times costs less than two more launches
_TILE_KEYS, _BLOCK_HEADS, _MOST_WARPS, _MOST_SPLITS = 16, 8, 12, 64
_PROMPT_WARPS = 4
_MOST_WHOLE_VALUES, _SLICE_VALUES = 256, 128  # a warp's registers hold the sums of no wider head


class Rope(NamedTuple):
    frequencies: Tensor  # float32, one for each pair of the features that it rotates: the first
    scaling: float = 1.0


class Attention(NamedTuple):
    """A layer's heads, and what it adds to plain attention."""

    query_heads: int
    kv_heads: int
    size: int
    scaling: float
    rope: Rope | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None  # with the same epsilon and offset
    sinks: Tensor | None = None
    cap: float | None = None  # a soft one, on the scores
    is_gated: bool = False  # each query is followed by gates, whose sigmoids weigh its result
    keys_as_values: bool = False  # the values are the keys, before their norm and rope
    value_epsilon: float | None = None  # that of a norm without weights on the values, if any
    latent_size: int = 0  # in latent attention, a value is that many of its key's features

    @property
    def group(self) -> int:
        return self.query_heads // self.kv_heads

    @property
    def planes(self) -> int:
        return 1 if self.latent_size else 2

    @property
    def value_size(self) -> int:
        return self.latent_size or self.size

    def is_one_launch(self, tokens: int, has_short_cache: bool = False) -> bool:
        """For so many a sequence. Every eight queries read the cache, so a long one allows few."""
        is_few = tokens == 1 or tokens * (1 if has_short_cache else self.group) <= 2 * _BLOCK_HEADS
        return is_few and self.size <= _MOST_WHOLE_VALUES and not self.latent_size

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the queries, keys and values that lie side by side in [tokens, features]."""
        first, width = self.query_heads * self.size * (1 + self.is_gated), self.kv_heads * self.size
        keys = qkv[:, first : first + width]
        return qkv[:, :first], keys, keys if self.keys_as_values else qkv[:, first + width :]


class Sequences(NamedTuple):
    """Where the batch stands, in int64. None of it may come from the launch just before."""

    positions: Tensor  # [tokens], for the rope
    starts: Tensor  # [tokens]: the oldest key that each may see, rising within a sequence
    offsets: Tensor  # [sequences + 1], of each one's new tokens
    lengths: Tensor  # [sequences], the new tokens included
    pages: Tensor  # [most pages, sequences]: their addresses
    # [tokens]: a bit for each of its sequence's new tokens that it may see, if those are a tree.
    # Each sequence then has equally many, 32 at most, and the first has the least start.
    ancestors: Tensor | None = None


Inputs = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each [tokens, features]


def attend(
    qkv: Inputs,
    heads: Attention,
    at: Sequences,
    layer: int,
    arrivals: Tensor,
    has_short_cache: bool = False,
) -> Tensor:
    """Rotates q and k, stores k and v, and attends, for one new token a sequence or a tree.

    Args:
        layer: its place within a page.
        arrivals: int32 zeros [sequences, 2 * query heads], which it leaves as zeros. Layers may
            share them, but streams may not.
        has_short_cache: a hint that the sequences have at most SHORT_CACHE keys in all.
    """
    gpu, tokens = gpu_of(qkv[0]), len(qkv[0]) // len(at.lengths)
    fits = tokens <= 2 * _block(gpu, heads.size, tokens)[0]
    if not (fits and heads.is_one_launch(tokens, has_short_cache)):
        return attend_prompt(qkv, heads, at, layer, is_decode=True)
    output, task = new_task(qkv, heads, at, layer)
    variant = attend_variant(gpu, output.dtype, heads, tokens)
    launch_attend(variant, task, heads, arrivals, tokens)
    return output


def launch_attend(
    variant: Variant, task: dict[str, Any], heads: Attention, arrivals: Tensor, tokens: int = 1
) -> None:
    output = task["output"]
    gpu, batch = gpu_of(output), len(output) // tokens
    head_blocks = heads.kv_heads * -(-tokens * heads.group // _BLOCK_HEADS)
    splits = max(1, min(gpu.sms // (batch * head_blocks), _MOST_SPLITS))
    partials = _new_partials(output, heads, splits)
    argument = pack("attend", **task, partials=partials, arrivals=arrivals)
    warps, shared_bytes = _block(gpu, heads.size, tokens)
    launch(variant, output, (splits, head_blocks, batch), 32 * warps, argument, shared_bytes)


def attend_prompt(
    qkv: Inputs, heads: Attention, at: Sequences, layer: int, is_decode: bool = False
) -> Tensor:
    """The same for any number of new tokens a sequence. It overwrites the queries."""
    output, task = new_task(qkv, heads, at, layer)
    launch_by_head("store_prompt", task, heads)
    attend_stored(output, task, heads, is_decode)
    return output


def launch_by_head(kernel: str, task: dict[str, Any], heads: Attention) -> None:
    queries = task["queries"]["data"]
    gpu, tokens = gpu_of(queries), len(queries)
    # A warp for each head while they all fit on the GPU. Beyond that, heads share their sines.
    turns = -(-(heads.query_heads + heads.kv_heads) // _PROMPT_WARPS)
    grid = (tokens, min(turns, -(-12 * gpu.sms // tokens)), 1)
    variant = prompt_variant(kernel, gpu.arch, queries.dtype, heads)
    launch(variant, queries, grid, 32 * _PROMPT_WARPS, pack(kernel, **task))


def attend_stored(output: Tensor, task: dict[str, Any], heads: Attention, is_decode: bool) -> None:
    """The softmax, once the queries are ready and the cache holds the new tokens."""
    gpu, tokens, threads = gpu_of(output), len(output), 32 * _PROMPT_WARPS
    slices, rows = heads.value_size // _slice_values(heads), 16 * _PROMPT_WARPS
    splits, sequences, is_tree = 1, task["sequences"], task["ancestors"] is not None
    if is_decode or is_tree:  # there are few rows, so blocks split the keys too
        row_blocks = -(-tokens // sequences * heads.group // rows)
        busy = sequences * heads.kv_heads * slices * row_blocks
        splits = max(1, min(gpu.sms // busy, _MOST_SPLITS))
    partials = _new_partials(output, heads, splits) if splits > 1 else None
    argument = pack("attend_prompt", **task, partials=partials, splits=splits)
    grid = (heads.kv_heads * slices, tokens * heads.group // rows + sequences, splits)
    variant = prompt_variant("attend_prompt", gpu.arch, output.dtype, heads, splits > 1, is_tree)
    launch(variant, output, grid, threads, argument)
    if splits > 1:
        variant = prompt_variant("merge_splits", gpu.arch, output.dtype, heads)
        threads = min(threads, 32 * -(-heads.value_size // 128))  # each takes four features
        launch(variant, output, (heads.query_heads, tokens, 1), threads, argument)


def attend_variant(
    gpu: Gpu, dtype: torch.dtype, heads: Attention, tokens: int = 1, **layout: int
) -> Variant:
    warps, shared_bytes = _block(gpu, heads.size, tokens)
    macros = {"new_tokens": tokens, "warps": warps, "shared_bytes": shared_bytes}
    return Variant.of("attend", gpu.arch, **_macros(dtype, heads) | layout, **macros)


def prompt_variant(
    kernel: str,
    arch: str,
    dtype: torch.dtype,
    heads: Attention,
    is_split: bool = False,
    is_tree: bool = False,
) -> Variant:
    block = {"warps": _PROMPT_WARPS, "slice_values": _slice_values(heads), "split": int(is_split)}
    return Variant.of(kernel, arch, **_macros(dtype, heads), **block, tree=int(is_tree))


def _macros(dtype: torch.dtype, heads: Attention) -> dict[str, object]:
    return {
        "activation": ACTIVATIONS[dtype],
        "head_dim": heads.size,
        "latent_dim": heads.latent_size,
        "group": heads.group,
        "page_tokens": PAGE_TOKENS,
        "pool_key_stride": 0,
        "capped": int(bool(heads.cap)),
        "gated": int(heads.is_gated),
        "normed_values": int(heads.value_epsilon is not None),
    }


def _slice_values(heads: Attention) -> int:
    return heads.value_size if heads.value_size <= _MOST_WHOLE_VALUES else _SLICE_VALUES


def _new_partials(output: Tensor, heads: Attention, splits: int) -> Tensor:
    shape = (len(output), heads.query_heads, splits, heads.value_size + 4)
    return output.new_empty(shape, dtype=torch.float)


def _block(gpu: Gpu, size: int, tokens: int) -> tuple[int, int]:
    """Warps and shared memory: half an SM's, so that the GEMMs before and after fit beside it."""
    row = 2 * (size + 8)
    tile, token = 2 * _TILE_KEYS * row, (_BLOCK_HEADS + 2 * tokens) * row
    fitting = (gpu.shared_budget(2) - token) // tile
    warps = min(_MOST_WARPS, fitting)
    return warps, warps * tile + token


def new_task(
    qkv: Inputs, heads: Attention, at: Sequences, layer: int
) -> tuple[Tensor, dict[str, Any]]:
    """An output, and the fields of a Task."""
    output = qkv[0].new_empty(len(qkv[0]), heads.query_heads * heads.value_size)
    pages = {"sequences": len(at.lengths), "page_stride": at.pages.stride(0), "layer": layer}
    return output, {**head_fields(qkv, heads), **at._asdict(), **pages, "output": output}


def head_fields(qkv: Inputs, heads: Attention) -> dict[str, Any]:
    """Those of a Task that do not depend on the cache."""
    task: dict[str, Any] = {
        name: {"data": each, "stride": each.stride(0)}
        for name, each in zip(("queries", "keys", "values"), qkv, strict=True)
    }
    if rope := heads.rope:
        task |= {"frequencies": rope.frequencies, "rotated_pairs": len(rope.frequencies)}
        task["rope_scaling"] = rope.scaling
    if heads.key_norm:
        task |= {"epsilon": heads.key_norm.epsilon, "norm_offset": heads.key_norm.offset}
    return task | {
        "query_norm": heads.query_norm and heads.query_norm.weight,
        "key_norm": heads.key_norm and heads.key_norm.weight,
        "sinks": heads.sinks,
        "kv_heads": heads.kv_heads,
        "scaling": heads.scaling,
        "cap": heads.cap or 0,
        "value_epsilon": heads.value_epsilon or 0,
    }
