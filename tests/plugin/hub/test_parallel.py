"""Two ranks against one process. What runs on the ranks comes before the test that calls it."""

import re
from pathlib import Path

import models
import pytest
import samples
import torch
import torch.distributed as dist
import transformers
from ranks import Ranks
from reference import assert_same_bytes, error, random_weight
from samples import Q_PROJ, config_of, tensors_of
from transformers.distributed import DistributedConfig

import fp4kit
from fp4kit.plugin.layers.build import holders
from fp4kit.plugin.parallel.shard import ALL, Shard
from fp4kit.plugin.patch.expanding import packed_form

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
LLAMA, MOE, QUIP = "ct-nvfp4a16-llama", "ct-nvfp4a16-qwen3moe", "ct-nvfp4a16-quip-llama"
DOWN_PROJ = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


def load(folder, **options):
    return fp4kit.load(folder, dtype=torch.float32, **options)


def whole_and_split(folder, **options):
    return load(folder, **options), load(folder, tp_plan="auto", **options)


def saved(model, folder):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):  # they start as zeros, which could be added twice
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder


def packed_bytes(model):
    forms = ((name, packed_form(module)) for name, module in model.named_modules())
    weights = ((name, *each) for name, form in forms if form for each in holders(form).items())
    return {f"{name}.{leaf}": m.packed.untyped_storage().nbytes() for name, leaf, m in weights}


def agree(folder, options):
    """Also once they are dense again. Returns the share of each packed module that the rank has."""
    whole, split = whole_and_split(folder, **options)
    wanted, held = models.logits(whole), packed_bytes(split)
    assert error(models.logits(split), wanted) < 1e-5
    assert error(models.logits(fp4kit.dequantize_model(split)), wanted) < 1e-5
    return {name: size / packed_bytes(whole)[name] for name, size in held.items()}


def are_halves(shares):
    """A rank with half of the columns still has every row's global scale."""
    return shares and all(0.5 <= share < 0.56 for share in shares.values())


def sample_error(name, dtype):
    return samples.logit_error(
        fp4kit.load(samples.FOLDER / name, None, dtype, tp_plan="auto"), name
    )


@pytest.mark.parametrize("name", samples.NAMES)
def test_every_sample_gives_its_logits_from_half_of_its_bytes(ranks, name):
    assert max(ranks(sample_error, name, "float32")) < 1e-4
    count = len(packed_bytes(load(samples.FOLDER / name)))
    for shares in ranks(agree, samples.FOLDER / name, {}):
        assert len(shares) == count and are_halves(shares)


@pytest.mark.parametrize("name", [QUIP, MOE])
def test_bfloat16(ranks, name):
    assert max(ranks(sample_error, name, "bfloat16")) < 0.03


def latent_attention():
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    rest = {"v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    return models.causal_lm("deepseek_v3", moe_intermediate_size=32, **sizes | experts | rest)


FAMILIES = {
    "biases": lambda: models.causal_lm(attention_bias=True, mlp_bias=True),
    "a tied head": lambda: models.causal_lm("qwen3", head_dim=16, tie_word_embeddings=True),
    "gathered outputs and split inputs": lambda: models.causal_lm("phi3"),
    "a shared expert": lambda: models.moe("qwen2_moe"),
    "an odd number of experts": lambda: models.moe("mixtral", num_local_experts=3),
    "stacked experts with biases": lambda: models.moe("gpt_oss"),
    "latent attention": latent_attention,
}


def gradients_agree(folder):
    found = []
    for model in whole_and_split(folder, format="nvfp4"):
        x = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
        model(inputs_embeds=x).logits.sin().sum().backward()
        found.append(x.grad)
    assert error(*found) < 1e-5


def second_gradients_agree(name):
    found = []
    for model in whole_and_split(samples.FOLDER / name):
        x = torch.randn(1, 5, 128, generator=torch.Generator().manual_seed(0)).requires_grad_()
        loss = model.model.layers[0].mlp(x).sin().sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        found += torch.autograd.grad(gradient.square().sum(), x)
    assert error(*found) < 1e-5


def test_a_gradient_of_a_gradient(ranks):
    ranks(second_gradients_agree, LLAMA)


def whole_weights_are_refused():
    import peft

    for settings in ({"use_dora": True}, {"modules_to_save": ["down_proj"]}):
        model = load(samples.FOLDER / LLAMA, tp_plan="auto")
        with pytest.raises(NotImplementedError, match="split over several ranks"):
            peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **settings))


def test_a_shard_does_not_pass_for_the_whole_weight(ranks):
    ranks(whole_weights_are_refused)


@pytest.mark.parametrize("family", FAMILIES)
def test_quantizing_shards_gives_the_same_model_and_gradients(ranks, family, tmp_path):
    first, second = ranks(agree, saved(FAMILIES[family](), tmp_path), {"format": "nvfp4"})
    assert min(first.values()) <= 0.5 and first.keys() == second.keys()
    ranks(gradients_agree, tmp_path)


@pytest.mark.parametrize("family", ["biases", "stacked experts with biases"])
def test_saved_biases(ranks, family, tmp_path):
    load(saved(FAMILIES[family](), tmp_path), format="nvfp4").save_pretrained(tmp_path / "fp4")
    ranks(agree, tmp_path / "fp4", {})


@pytest.mark.filterwarnings("ignore:fp4kit")
@pytest.mark.parametrize(("format", "width"), [("fp8", 96), ("mxfp8", 96), ("mxfp8", 128)])
def test_fp8_stays_packed_unless_its_blocks_are_cut(ranks, format, width, tmp_path):
    model = models.moe(
        "qwen2_moe",
        shared_expert_intermediate_size=width,
        mlp_only_layers=[0],
        intermediate_size=width,
    )
    fp4kit.patch_model(model, format)
    for shares in ranks(agree, saved(model, tmp_path), {}):
        assert shares["model.layers.1.mlp.experts.down_proj"] == 0.5
        is_cut = (format, width) == ("mxfp8", 96)
        assert ("model.layers.0.mlp.down_proj.weight" not in shares) == is_cut


@pytest.mark.parametrize("rows", [272, 264])
def test_block_fp8_stays_packed_if_the_ranks_cut_it_between_runs_of_8_rows(
    ranks: Ranks, rows: int, tmp_path: Path
) -> None:
    model = models.causal_lm(hidden_size=256, intermediate_size=rows)
    fp4kit.patch_model(model, {"up_proj": "fp8"})
    with tensors_of(saved(model, tmp_path)) as tensors:
        tensors |= {key: torch.rand(3, 2) / 4096 for key in tensors if key.endswith("weight_scale")}
    with config_of(tmp_path) as config:
        (group,) = config["config_groups"].values()
        group["weights"] |= {"strategy": "block", "block_structure": [128, 128]}
    for shares in ranks(agree, tmp_path, {}):
        assert list(shares.values()) == ([0.5, 0.5] if rows == 272 else [])


def test_an_fp4_head_with_an_odd_vocabulary(ranks, tmp_path):
    model = models.causal_lm(vocab_size=257, tie_word_embeddings=True, intermediate_size=128)
    fp4kit.patch_model(model, "mxfp4", skip=[])
    shares = ranks(agree, saved(model, tmp_path), {})
    assert [round(257 * each["lm_head.weight"]) for each in shares] == [128, 129]


def dense_bytes(folder):
    model = load(folder, tp_plan="auto", format="nvfp4", skip=["experts"])
    return model.model.layers[0].mlp.experts.down_proj.to_local().numel()


def test_transformers_splits_the_experts_that_stay_dense(ranks, tmp_path):
    ranks(agree, saved(models.moe(), tmp_path), {"format": "nvfp4", "skip": ["layers.0.mlp"]})
    assert ranks(dense_bytes, tmp_path) == [4 * 64 * 96 // 2] * 2


def with_transforms(source, folder, targets, block):
    """Any matrices will do, since one process is the reference."""
    model = load(source)
    model.save_pretrained(folder)
    with tensors_of(folder) as tensors, config_of(folder) as config:
        entries = [{"targets": [targets], "location": side} for side in ("input", "output")]
        scheme = {"type": "random-hadamard", "head_dim": block, "apply": entries}
        config["transform_config"] = {"config_groups": {"r": scheme}}
        owner = next(key for key in tensors if re.match(targets[3:], key)).rpartition(".")[0]
        tensors[f"{owner}.r_input.weight"] = torch.randn(block, block)
    return folder


@pytest.mark.parametrize("skip", [None, ["mlp"]])
def test_transforms_on_both_sides_of_layers_with_biases(ranks, skip, tmp_path):
    model = FAMILIES["biases"]()
    saved(model, tmp_path / "dense")
    fp4kit.patch_model(model, "nvfp4", skip)
    model.save_pretrained(tmp_path / "fp4")
    ranks(agree, with_transforms(tmp_path / "fp4", tmp_path / "rotated", "re:.*_proj", 16), {})


def test_a_factor_for_each_input(ranks, tmp_path):
    folder = samples.copy("modelopt-nvfp4-llama", tmp_path)
    with tensors_of(folder) as tensors:
        for name, width in ((Q_PROJ, 128), (DOWN_PROJ, 256)):
            tensors[f"{name}.pre_quant_scale"] = torch.rand(width) + 0.5
    ranks(agree, folder, {})


def generates_the_same(name):
    whole, split = whole_and_split(samples.FOLDER / name)
    prompt = samples.expected(name)["input_ids"]
    for options in ({}, {"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static"}):
        options = {"max_new_tokens": 6, "do_sample": False} | options
        torch.manual_seed(0)
        wanted = whole.generate(prompt, **options)
        own_state = torch.manual_seed(dist.get_rank()).get_state()
        assert torch.equal(split.generate(prompt, **options), wanted), options
        assert dist.get_rank() == 0 or torch.equal(torch.get_rng_state(), own_state)


@pytest.mark.parametrize("name", [LLAMA, MOE, "gptoss-mxfp4"])
def test_generate_gives_one_text_whatever_the_seeds_of_the_ranks(ranks, name):
    ranks(generates_the_same, name)


def adapters_agree(folder):
    from peft import LoraConfig, PeftModel, get_peft_model

    whole, split = whole_and_split(samples.FOLDER / LLAMA)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(whole, config)
    adapted.save_pretrained(own := folder / str(dist.get_rank()))
    assert error(models.logits(adapted), models.logits(split)) > 0.01
    assert (
        error(models.logits(PeftModel.from_pretrained(split, own)), models.logits(adapted)) < 1e-5
    )


def test_a_lora_adapter(ranks, tmp_path):
    ranks(adapters_agree, tmp_path)


def other_ways_in(folder):
    wanted = models.logits(load(folder, format="nvfp4"))
    attention = {f"model.layers.*.self_attn.{each}_proj": "colwise_gather_output" for each in "qkv"}
    plan = attention | {"model.layers.*.self_attn.o_proj": "rowwise_split_input"}
    model = load(folder, format="nvfp4", tp_plan=plan)
    assert model.get_submodule(Q_PROJ)(torch.ones(64)).shape == (64,)
    assert error(models.logits(model), wanted) < 1e-5
    for experts in (False, True):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            quantization_config=fp4kit.FP4Config("nvfp4"),
            distributed_config=DistributedConfig(tp_size=2, enable_expert_parallel=experts),
        )
        assert model.model.layers[0].mlp.experts.num_experts == 2
        assert error(models.logits(model), wanted) < 1e-5


def test_a_plan_of_the_users_and_plain_from_pretrained(ranks, tmp_path):
    ranks(other_ways_in, saved(models.moe(), tmp_path))


def is_refused(folder, options, cause):
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        load(folder, **{"tp_plan": "auto"} | options)


NVFP4 = {"format": "nvfp4"}


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({}, {"format": "mxfp4"}, f"{DOWN_PROJ}: 2 ranks would cut one of its 3 mxfp4 blocks"),
        ({"num_key_value_heads": 1}, NVFP4, "k_proj: 2 ranks would cut one of its 1 key/value"),
        ({"num_key_value_heads": 1}, {}, "k_proj: 2 ranks would cut one of its 1 key/value"),
        ({"tie_word_embeddings": True}, NVFP4 | {"skip": []}, "lm_head cannot be quantized"),
        ({}, NVFP4 | {"tp_plan": {Q_PROJ.replace("0", "*"): "packed_rowwise"}}, "q_proj.*packed"),
        ({}, {"tp_plan": None, "distributed_config": DistributedConfig(fsdp_size=2)}, "fsdp_size"),
    ],
)
def test_splits_that_are_refused(ranks, settings, options, cause, tmp_path):
    ranks(is_refused, saved(models.causal_lm(**settings), tmp_path), options, cause)


def test_a_transform_that_spans_ranks_is_refused(ranks, tmp_path):
    folder = with_transforms(samples.FOLDER / LLAMA, tmp_path, "re:.*o_proj", 128)
    ranks(is_refused, folder, {}, "o_proj: a rank's 64 input features .* block of 128")


def test_a_family_without_a_plan_is_refused(ranks, tmp_path):
    ranks(is_refused, saved(models.t5(), tmp_path), NVFP4, "T5.* has no tp_plan")


@pytest.mark.parametrize("key", ["lm_head.weight", f"{DOWN_PROJ}.weight_scale"])
def test_a_tensor_of_the_wrong_shape_is_still_refused(ranks, key, tmp_path):
    folder = samples.copy(LLAMA, tmp_path)
    with tensors_of(folder) as tensors:
        tensors[key] = torch.cat([tensors[key]] * 2)
    ranks(is_refused, folder, {}, key)


def is_neither_saved_nor_patched(folder):
    model = load(samples.FOLDER / LLAMA, tp_plan="auto")
    for _ in ("packed", "dense"):
        for part in (model, model.model):
            with pytest.raises(NotImplementedError, match="split over 2 ranks"):
                part.save_pretrained(folder / "out")
        fp4kit.dequantize_model(model)
    assert not (folder / "out").exists()
    for each in (model, load(folder, tp_plan="auto")):
        with pytest.raises(ValueError, match=f"{Q_PROJ} is split over several ranks"):
            fp4kit.patch_model(each, "nvfp4")
        assert not packed_bytes(each)


def test_saving_and_patching_a_split_model_are_refused(ranks, tmp_path):
    ranks(is_neither_saved_nor_patched, saved(models.causal_lm(), tmp_path))


def test_tp_plan_outside_torchrun(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(RuntimeError, match="torchrun"):
        load(samples.FOLDER / LLAMA, tp_plan="auto")
    with pytest.raises(ValueError, match="leave out device_map"):
        load(samples.FOLDER / LLAMA, tp_plan="auto", device_map="auto")
    with pytest.raises(ValueError, match="not 'colwise'"):
        load(samples.FOLDER / LLAMA, tp_plan="colwise")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert samples.logit_error(load(samples.FOLDER / LLAMA, tp_plan="auto"), LLAMA) < 1e-4


def test_a_matrix_for_each_block_is_cut_with_the_columns():
    values, weight = torch.randn(6, 16, 16), random_weight("nvfp4", 8, 96)
    shard = Shard(ALL, slice(32, 64), ALL)
    assert torch.equal(shard.of_transform(values, "input"), values[2:4])
    wanted = fp4kit.FP4Tensor(weight.codes[:, 16:32], weight.scales[:, 2:4], weight.global_scale)
    assert_same_bytes(shard.of_weight(weight), wanted)
