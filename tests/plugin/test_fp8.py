"""An FP8 layer does all that a dense one with its values does, and stays packed while it can."""

import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import accelerate
import models
import peft
import pytest
import torch
from reference import error
from torch import nn
from torch.nn.utils import prune

import fp4kit
from fp4kit.kernels.cpu.library import library_path
from fp4kit.plugin.patch.expanding import packed_weights

pytestmark = pytest.mark.filterwarnings("error:fp4kit")
IDS = torch.arange(24).view(2, 12)
DOWN = "model.layers.0.mlp.down_proj"


def pair(family="llama"):
    """A model in FP8, and a dense one with the same values."""
    torch.manual_seed(0)
    model = models.causal_lm(family)
    fp4kit.patch_model(model, "fp8")
    return model, fp4kit.dequantize_model(copy.deepcopy(model))


def count_packed(model):
    return len(list(packed_weights(model)))


def expands(cause=""):
    return pytest.warns(UserWarning, match=f"expanded an FP8 layer, because .*{cause}")


def assert_same(model, dense):
    with torch.no_grad():
        assert error(model(IDS).logits, dense(IDS).logits) < 1e-5


def storage_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    return sum({(s := each.untyped_storage()).data_ptr(): s.nbytes() for each in tensors}.values())


def test_it_takes_a_byte_a_weight_and_says_so():
    before = storage_bytes()
    model = nn.Sequential(nn.Linear(1024, 512, bias=False))
    report = fp4kit.patch_model(model, "fp8")
    assert storage_bytes() - before == report.bytes_after == 512 * (1024 + 8)
    assert repr(model[0]).startswith("Linear(") and "format=fp8" in repr(model[0])


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_what_leaves_it_packed(family):
    original = models.causal_lm(family)
    model, dense = pair(family)
    count = count_packed(model)
    assert count and not any(isinstance(each, fp4kit.FP4Linear) for each in model.modules())
    assert 0 < error(models.logits(dense), models.logits(original)) < 0.1
    assert list(map(type, dense.modules())) == list(map(type, original.modules()))

    assert_same(model, dense)
    assert model(IDS).logits.requires_grad
    assert model.generate(IDS, max_new_tokens=3).equal(dense.generate(IDS, max_new_tokens=3))
    assert model.num_parameters() == dense.num_parameters()
    state, wanted = model.state_dict(), dense.state_dict()
    assert list(state) == list(wanted) and all(state[key].equal(wanted[key]) for key in state)
    model.load_state_dict(wanted)
    torch.save(model, file := io.BytesIO())
    for again in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert count_packed(again) == count
        assert_same(again, dense)
        assert_same(fp4kit.dequantize_model(again), dense)
    assert {each.dtype for each in model.to("cpu").half().parameters()} == {torch.float16}
    assert error(models.logits(model), models.logits(dense)) < 0.02
    assert count_packed(model) == count


def scale_in_place(layer):
    with torch.no_grad():
        layer.weight.mul_(2)


USES = {
    "reading": lambda layer: layer.weight.detach().numpy(),
    "as an operand": lambda layer: torch.cat([torch.ones(1, layer.in_features), layer.weight]),
    "copying it alone": lambda layer: copy.deepcopy(layer.weight),
    "a shallow copy": lambda layer: copy.copy(layer.weight).data.mul_(2),
    "quantizing it": lambda layer: fp4kit.NVFP4Linear.from_linear(layer),
    "sharing it": lambda layer: layer.share_memory(),
    "vmap": lambda layer: torch.vmap(layer)(torch.ones(2, layer.in_features)),
    "writing": scale_in_place,
    "writing to its data": lambda layer: layer.weight.data[:5].zero_(),
    "new data": lambda layer: setattr(layer.weight, "data", torch.ones(layer.weight.shape) / 99),
    "a new parameter": lambda layer: setattr(
        layer, "weight", nn.Parameter(torch.zeros(layer.weight.shape))
    ),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "a parametrization": nn.utils.parametrizations.weight_norm,
}


@pytest.mark.parametrize("use", USES)
def test_a_use_of_its_weight_expands_that_layer_alone(use):
    model, dense = pair()
    count = count_packed(model)
    with expands("its weight"):
        USES[use](model.get_submodule(DOWN))
    USES[use](dense.get_submodule(DOWN))
    assert count_packed(model) == count - 1
    assert_same(model, dense)


def test_a_weight_that_is_swapped_for_one_call():
    model, dense = pair()
    swap = {f"{DOWN}.weight": torch.zeros_like(model.get_parameter(f"{DOWN}.weight"))}
    found = torch.func.functional_call(model, swap, IDS).logits
    assert error(found, torch.func.functional_call(dense, swap, IDS).logits) < 1e-5
    assert_same(model, dense)


@pytest.mark.parametrize("holds", [False, True])
@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy, lambda model: model.float()])
def test_a_write_to_its_state_dict_reaches_it(holds, then):
    model, dense = pair()
    states = [each.state_dict() for each in (model, dense)]
    for state in states:
        state[f"{DOWN}.weight"][:9].mul_(30)
    if not holds:
        del states, state
    with expands():
        assert_same(model := then(model), dense)
    assert count_packed(model) == 13


def test_a_state_dict_that_is_dropped_leaves_nothing_behind():
    model, _ = pair()
    before = storage_bytes()
    model.state_dict()
    assert storage_bytes() == before


def test_a_shallow_copy_shares_its_weight():
    layer, x = pair()[0].get_submodule(DOWN), torch.randn(2, 96)
    other, before = copy.copy(layer), layer(x).detach()
    with expands():
        other.weight.data.mul_(2)
        assert error(other(x), 2 * before) < 1e-5 and error(layer(x), 2 * before) < 1e-5


def test_two_weights_cannot_be_swapped_unseen():
    mlp = pair()[0].model.layers[0].mlp
    with pytest.raises(RuntimeError, match="Cannot swap"):
        torch.utils.swap_tensors(mlp.gate_proj.weight, mlp.up_proj.weight)


def test_threads_may_expand_it_together():
    model = nn.Sequential(nn.Linear(2048, 512))
    fp4kit.patch_model(model, "fp8")
    wanted = model.state_dict()["0.weight"].sum()
    with expands(), ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: model[0].weight.sum().item(), range(4))) == {wanted.item()}


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_layer_that_is_used_twice(create_graph):
    model, dense = (each.model.layers[0].self_attn.o_proj for each in pair())
    x = torch.randn(3, 64)

    def gradient(layer):
        return torch.autograd.grad(layer(layer(x)).sum(), layer.weight, create_graph=create_graph)[
            0
        ]

    with expands():
        assert error(gradient(model), gradient(dense)) < 1e-5


def test_it_exports():
    model, dense = (each.model.layers[0].mlp for each in pair())
    x = torch.randn(3, 64)
    with expands():
        exported = torch.export.export(model, (x,), strict=False).module()
        assert error(exported(x), dense(x)) < 1e-5 and error(model(x), dense(x)) < 1e-5


@pytest.mark.parametrize("assign", [False, True])
def test_another_models_state_dict_loads(assign):
    (model, _), other = pair("qwen3_moe"), models.causal_lm("qwen3_moe")
    with expands("another weight"):
        model.load_state_dict(other.state_dict(), assign=assign)
    assert_same(model, other)


def test_a_state_dict_that_does_not_fit_is_refused():
    model, dense = pair()
    state = dense.state_dict()
    del state[f"{DOWN}.weight"]
    with pytest.raises(RuntimeError, match=f'Missing key.s. in state_dict: "{DOWN}.weight". '):
        model.load_state_dict(state)
    with expands(), pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(state | {f"{DOWN}.weight": torch.ones(3)})


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("mode", ["eval", "train", "checkpointing"])
def test_an_optimizer_that_was_built_first_trains_it(family, mode):
    def step(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model.train(mode != "eval")
        if mode == "checkpointing":
            model.gradient_checkpointing_enable()
        model(IDS, labels=IDS, use_cache=False).loss.backward()
        optimizer.step()

    model, dense = pair(family)
    with expands("trained"):
        step(model)
    step(dense)
    for found, wanted in zip(model.parameters(), dense.parameters(), strict=True):
        assert type(found) is nn.Parameter and error(found.grad, wanted.grad) < 1e-4
    assert_same(model.eval(), dense.eval())


def test_a_lora_trains_over_it_and_merging_expands_it():
    def trained(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config).train()
        model(IDS, labels=IDS).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return model.eval()

    model, dense = map(trained, pair())
    assert count_packed(model) == 14
    assert_same(model, dense)
    with expands():
        model = model.merge_and_unload()
    assert_same(model, dense)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_offloading_expands_it(family, tmp_path):
    model, dense = pair(family)
    with expands():
        accelerate.disk_offload(model, tmp_path, "cpu")
    assert_same(model, dense)


def test_a_device_hook_leaves_it_packed():
    model, dense = pair()
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert_same(model, dense)
    assert count_packed(model) == 14


def test_a_move_to_a_device_without_its_kernel_expands_it():
    model, _ = pair()
    with expands("no FP8 kernel on meta"):
        model.to("meta")
    assert {(type(each), each.is_meta) for each in model.parameters()} == {(nn.Parameter, True)}


@pytest.mark.gpu
@pytest.mark.skipif(library_path() is None, reason="only the C kernel keeps it packed on a CPU")
def test_a_move_to_a_gpu_and_back_leaves_it_packed():
    model, dense = pair("qwen3_moe")
    count = count_packed(model)
    with torch.no_grad(), pytest.warns(UserWarning, match="float32 activations"):
        assert error(model.cuda()(IDS.cuda()).logits, dense(IDS).logits) < 1e-4
    assert_same(model.cpu(), dense)
    assert count_packed(model) == count > 0


def test_it_can_be_quantized_further_but_not_to_fp8_again():
    model, dense = pair()
    assert set(fp4kit.patch_model(model, {"down_proj": "mxfp8"}).skipped.values()) >= {
        "already FP8"
    }
    with expands():
        report = fp4kit.patch_model(model, "nvfp4")
    assert report.replaced == fp4kit.patch_model(dense, "nvfp4").replaced
    assert_same(model, dense)


def test_a_mapping_mixes_it_with_fp4_and_w4a4_leaves_it_alone():
    model = models.causal_lm()
    formats = {"down_proj": "fp8", "o_proj": "mxfp8", "lm_head": "fp8", "*": "nvfp4"}
    fp4kit.patch_model(model, formats, activations="fp4")
    found = {(each.spec.name, each.activations) for each in packed_weights(model)}
    assert found == {("fp8", None), ("mxfp8", None), ("nvfp4", "fp4")}


def test_it_compiles_whole():
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU())
    fp4kit.patch_model(model, "fp8")
    x = torch.randn(3, 64)
    with torch.no_grad():
        assert torch.compile(model, backend="aot_eager", fullgraph=True)(x).equal(model(x))
    assert count_packed(model) == 1


def test_compiled_code_that_reads_or_trains_its_weight_gets_the_values():
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8)).eval()
    fp4kit.patch_model(model, "fp8")
    dense, x = fp4kit.dequantize_model(copy.deepcopy(model)), torch.randn(3, 64)
    with expands():
        y = torch.compile(lambda x: model[1](x @ model[0].weight.T), backend="aot_eager")(x)
        y.sum().backward()
    dense[1](x @ dense[0].weight.T).sum().backward()
    for found, wanted in zip(model, dense, strict=True):
        assert error(found.weight.grad, wanted.weight.grad) < 1e-5
