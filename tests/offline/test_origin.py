"""Models as `quantize` and `eval` are given them: adapters, revisions, custom code, and ~."""

import json
import shutil

import huggingface_hub
import models
import peft
import pytest
import torch
import transformers
from reference import error
from samples import json_of, tensors_of
from typer.testing import CliRunner

import fp4kit
from fp4kit.cli import app
from fp4kit.offline.solver import Solver
from fp4kit.plugin import load_tokenizer
from fp4kit.plugin.hub.adapter import attach_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXT = "".join(f"{number} cubed is {number**3}. " for number in range(40))
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        print("built")
"""


def run(*arguments):
    command = [*map(str, arguments), "--device", "cpu"]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def scores(tmp_path, *arguments):
    (tmp_path / "text.txt").write_text(TEXT)
    sizes = ["--windows", 2, "--window-length", 32]
    return json.loads(run("eval", *arguments, "--text", tmp_path / "text.txt", *sizes, "--json"))


def perplexity(model):
    ids = torch.tensor(models.byte_tokenizer().encode(TEXT)[:64]).view(2, 32)
    return pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)


def train(model, tmp_path, **settings):
    """Saves a random adapter for the model in `dense`, and gives peft's model with it."""
    model.name_or_path = str(tmp_path / "dense")
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"]} | settings)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    return model


def assert_is_quantized(folder, dense):
    fp4kit.patch_model(dense, "nvfp4")
    assert error(models.logits(fp4kit.load(folder)), models.logits(dense)) < 1e-4


@pytest.mark.parametrize("place", ["alone", "apart", "beside"])
def test_an_adapter_is_merged_before_quantizing(place, save, tmp_path):
    tuned = train(save(models.causal_lm()), tmp_path)
    dense, adapter = tmp_path / "dense", tmp_path / "adapter"
    if place != "alone":
        with json_of(adapter / "adapter_config.json") as config:
            config["base_model_name_or_path"] = "/moved/away"
    if place == "beside":
        shutil.copytree(adapter, dense, dirs_exist_ok=True)
    named = {"alone": [adapter], "apart": [dense, "--adapter", adapter], "beside": [dense]}[place]
    found = scores(tmp_path, *named, "--format", "nvfp4")
    assert found["reference_perplexity"] == perplexity(tuned)
    with pytest.warns(UserWarning, match="merges an adapter, so it holds the whole model"):
        run("quantize", *named, tmp_path / "out")
    assert_is_quantized(tmp_path / "out", tuned.merge_and_unload())
    assert not list((tmp_path / "out").glob("adapter*"))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"target_modules": ["lm_head", "v_proj"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head", "norm"]},
    ],
    ids=str,
)
def test_the_merged_model_is_the_one_that_was_trained(settings, save, quantize, tmp_path):
    tuned = train(save(models.causal_lm(tie_word_embeddings=True)), tmp_path, **settings)
    quantize(adapter=tmp_path / "adapter", rotate="fused", skip=["*"])
    assert error(models.logits(fp4kit.load(tmp_path / "out")), models.logits(tuned)) < 1e-4


def test_an_adapter_brings_its_tokens_and_keeps_the_tie(save, quantize, tmp_path):
    model, tokenizer = save(models.causal_lm(tie_word_embeddings=True)), models.byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    model.resize_token_embeddings(257, mean_resizing=False)
    tuned = train(model, tmp_path)
    report = quantize(adapter=tmp_path / "adapter")
    assert (report.recipe["model"], report.recipe["adapter"]) == ("dense", "adapter")
    assert load_tokenizer(tmp_path / "out").encode("<new>") == [256]
    assert fp4kit.load(tmp_path / "out").config.tie_word_embeddings
    assert_is_quantized(tmp_path / "out", tuned.merge_and_unload())


def test_an_adapter_makes_a_classifier_of_the_model(save, quantize, tmp_path):
    save(models.causal_lm(pad_token_id=0, tie_word_embeddings=True))
    kind = transformers.LlamaForSequenceClassification
    classifier = kind.from_pretrained(tmp_path / "dense", num_labels=3)
    tuned = train(classifier, tmp_path, task_type="SEQ_CLS")
    (tmp_path / "dense" / "README.md").write_text("---\npipeline_tag: text-generation\n---\n")
    quantize(adapter=tmp_path / "adapter")
    assert_is_quantized(tmp_path / "out", tuned.merge_and_unload())
    assert "pipeline_tag: text-classification" in (tmp_path / "out" / "README.md").read_text()


def test_an_adapter_does_not_cross_a_fused_rotation(save, quantize, tmp_path):
    adapter, rotated = tmp_path / "adapter", tmp_path / "rotated"
    train(save(models.causal_lm()), tmp_path)
    quantize(out="rotated", rotate="fused")
    with pytest.raises(ValueError, match=r"dense, which is not rotated\. It would be noise"):
        attach_adapter(fp4kit.load(rotated), adapter)

    tuned = peft.get_peft_model(fp4kit.load(rotated), peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained(adapter)
    with pytest.raises(ValueError, match=r"rotated by --rotate fused with seed 0\. It would"):
        quantize(adapter=adapter)
    quantize(out="other", rotate="fused", seed=1)
    with pytest.raises(ValueError, match="with seed 1"):
        attach_adapter(fp4kit.load(tmp_path / "other"), adapter)
    copy = shutil.copytree(rotated, tmp_path / "copy")
    assert (
        error(models.logits(attach_adapter(fp4kit.load(copy), adapter)), models.logits(tuned))
        < 1e-5
    )
    shutil.rmtree(rotated)
    with pytest.warns(UserWarning, match="only if it was trained on that checkpoint"):
        attach_adapter(fp4kit.load(copy), adapter)


def test_an_adapter_is_merged_into_an_fp8_model(save, quantize, tmp_path):
    save(models.causal_lm())
    quantize("fp8", out="fp8")
    tuned = train(fp4kit.dequantize_model(fp4kit.load(tmp_path / "fp8")), tmp_path)
    with pytest.warns(UserWarning) as caught:
        run("quantize", tmp_path / "fp8", tmp_path / "out", "--adapter", tmp_path / "adapter")
    assert not [each for each in caught if "expanded" in str(each.message)]
    assert_is_quantized(tmp_path / "out", tuned.merge_and_unload())


def test_a_run_with_another_chat_template_draws_afresh(save, quantize, tmp_path, monkeypatch):
    save(models.causal_lm(num_hidden_layers=1))
    options = {"self_calibrate": True, "windows": 8, "window_length": 16, "measure_kl": False}
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(fp4kit.QuantizationReport, "save")
        quantize(**options)
    (tmp_path / "dense" / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert quantize(**options).layers == quantize(out="unbroken", **options).layers


def test_a_run_with_a_newer_adapter_starts_afresh(save, quantize, tmp_path, monkeypatch):
    train(save(models.causal_lm()), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(fp4kit.QuantizationReport, "save")  # the last step
        quantize(adapter=tmp_path / "adapter")
    tuned = train(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense"), tmp_path)
    quantize(adapter=tmp_path / "adapter")
    assert_is_quantized(tmp_path / "out", tuned.merge_and_unload())


def test_what_cannot_be_merged_is_refused(save, quantize, tmp_path, monkeypatch):
    save(models.causal_lm())
    quantize(out="packed")
    monkeypatch.delattr(Solver, "solve")
    train(fp4kit.load(tmp_path / "dense"), tmp_path)
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    with pytest.raises(ValueError, match="dense is the model itself"):
        fp4kit.quantize_model(adapter, tmp_path / "dense", overwrite=True)
    with pytest.raises(ValueError, match="only one can be merged"):
        fp4kit.quantize_model(adapter, out, adapter=adapter)
    with pytest.raises(FileNotFoundError, match="packed is no adapter"):
        quantize(adapter=tmp_path / "packed")
    with json_of(adapter / "adapter_config.json") as config:
        config["base_model_name_or_path"] = str(tmp_path / "packed")
    with pytest.raises(ValueError, match=r"original, dense, with .*adapter as the adapter"):
        fp4kit.quantize_model(adapter, out)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """some/model, in a hub cache that is offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "models--some--model" / "refs").mkdir(parents=True)
    return tmp_path / "models--some--model"


@pytest.mark.parametrize("command", ["generate", "eval", "quantize"])
def test_an_adapter_meets_the_rotation_of_the_revision(
    command, repository, save, quantize, tmp_path
):
    train(save(models.causal_lm()), tmp_path)
    for branch, commit, rotate in (("main", "a" * 40, "none"), ("turned", "b" * 40, "fused")):
        quantize("fp8", out=repository / "snapshots" / commit, rotate=rotate)
        (repository / "refs" / branch).write_text(commit)
    (tmp_path / "text.txt").write_text(TEXT)
    arguments = {
        "generate": ["Hello", "--max-new-tokens", 1],
        "eval": ["--text", tmp_path / "text.txt", "--windows", 2, "--window-length", 32],
        "quantize": [tmp_path / "out", "--overwrite"],
    }[command]

    def use(branch, **settings):
        with json_of(tmp_path / "adapter" / "adapter_config.json") as config:
            config.update(settings)
        flags = ["--revision", branch, "--adapter", tmp_path / "adapter"]
        run(command, "some/model", *arguments, *flags)

    use("main")
    with pytest.raises(ValueError, match="noise on some/model@turned, which is rotated"):
        use("turned")
    with pytest.warns(UserWarning, match="only if it was trained on that checkpoint"):
        use("turned", base_model_name_or_path="some/model")
    use("turned", revision="turned")
    with pytest.raises(ValueError, match="trained on some/model@turned, which is rotated"):
        use("main")


def test_a_revision_chooses_the_weights_and_the_tokenizer(repository, tmp_path):
    for branch, commit in (("main", "a" * 40), ("second", "b" * 40)):
        model = models.causal_lm(initializer_range=0.2, num_hidden_layers=len(branch) // 3)
        model.save_pretrained(repository / "snapshots" / commit)
        models.byte_tokenizer(branch).save_pretrained(repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    found = scores(tmp_path, "some/model", "--revision", "second", "--format", "nvfp4")
    assert found["reference_perplexity"] == perplexity(model)
    run("quantize", "some/model", tmp_path / "out", "--revision", "second")
    assert_is_quantized(tmp_path / "out", model)
    assert found["perplexity"] == perplexity(model)
    assert load_tokenizer(tmp_path / "out").chat_template == "second"
    assert "some/model@second" in (tmp_path / "out" / "README.md").read_text()
    with pytest.raises(ValueError, match="is the model itself"):
        run("quantize", "some/model", repository / "snapshots" / ("a" * 40), "--overwrite")


def test_a_models_own_code_runs_only_if_trusted(save, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    model, dense = save(models.causal_lm()), tmp_path / "dense"
    (dense / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    with json_of(dense / "config.json") as config:
        config.update(model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    with pytest.raises(ValueError, match=r"trust.remote.code"):
        run("quantize", dense, tmp_path / "out")
    run("quantize", dense, tmp_path / "out", "--trust-remote-code")
    shutil.rmtree(dense)
    fp4kit.patch_model(model, "nvfp4")
    found = scores(tmp_path, tmp_path / "out", "--trust-remote-code")
    assert found["perplexity"] == perplexity(model)


def test_every_path_may_start_at_home(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tuned = train(save(models.causal_lm()), tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    length = ["--window-length", 32]
    run("quantize", "~/dense", "~/out", "--adapter=~/adapter", "--calibration=~/text.txt", *length)
    options = ["--text=~/text.txt", "--reference=~/adapter", "--windows", 2, *length, "--json"]
    found = json.loads(run("eval", "~/out", *options))
    assert found["reference_perplexity"] == perplexity(tuned)
    assert found["perplexity"] == perplexity(fp4kit.load(tmp_path / "out"))
    with pytest.raises(ValueError, match="is the model itself"):
        run("quantize", "~/dense", "~/dense", "--overwrite")


@pytest.mark.parametrize("build", [models.causal_lm, models.moe])
def test_an_fp8_model_is_quantized_from_its_decoded_weights(build, save, quantize, tmp_path):
    save(build())
    dense, decoded = tmp_path / "dense", tmp_path / "decoded"
    shutil.copytree(dense, decoded)
    with tensors_of(dense) as stored, tensors_of(decoded) as wanted:
        for key in [key for key in stored if key.endswith("_proj.weight")]:
            scale = stored[f"{key}_scale"] = stored[key].abs().amax(1, keepdim=True) / 448
            stored[key] = (stored[key] / scale).to(torch.float8_e4m3fn)
            wanted[key] = stored[key].float() * scale
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
    with json_of(dense / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"all": {"targets": ["re:.*_proj$"], "weights": weights}},
        }
    quantize()
    assert_is_quantized(
        tmp_path / "out", transformers.AutoModelForCausalLM.from_pretrained(decoded)
    )


def test_block_fp8_is_quantized_from_its_decoded_weights(save, quantize, tmp_path, monkeypatch):
    model = save(models.causal_lm(hidden_size=128, intermediate_size=384, num_hidden_layers=1))
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_unexpected", ["^mtp"])
    with tensors_of(tmp_path / "dense") as stored:
        stored["mtp.fc.weight"] = torch.ones(128, 128).to(torch.float8_e4m3fn)
        stored["mtp.fc.weight_scale_inv"] = torch.full((1, 1), 3.0)
        for key in [key for key in stored if key.endswith("_proj.weight")]:
            rows, columns = stored[key].shape
            # Blocks of unlike sizes, so that a scale in the wrong place shows.
            scales = stored[f"{key}_scale_inv"] = torch.rand(-(-rows // 128), columns // 128) / 2000
            stored[key] = (stored[key] * 4000).to(torch.float8_e4m3fn)
            spread = torch.kron(scales, torch.ones(128, 128))[:rows]
            model.get_parameter(key).data = stored[key].float() * spread
    with json_of(tmp_path / "dense" / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert not quantize().notices
    with tensors_of(tmp_path / "out") as written:
        assert (written["mtp.fc.weight"].float() * written["mtp.fc.weight_scale"]).eq(3).all()
    assert_is_quantized(tmp_path / "out", model)
    fp4kit.load(tmp_path / "dense", "nvfp4").save_pretrained(tmp_path / "loaded")
    assert error(models.logits(fp4kit.load(tmp_path / "loaded")), models.logits(model)) < 1e-4


def llama4():
    sizes = {"head_dim": 16, "intermediate_size_mlp": 96, "initializer_range": 0.08}
    return models.causal_lm("llama4_text", num_hidden_layers=1, num_local_experts=4, **sizes)


def test_llama4s_experts_are_packed_and_calibrated(save, quantize, tmp_path):
    model, ids = save(llama4()), torch.randint(256, (16, 32))
    skip = ["self_attn", "shared_expert"]
    report = quantize(calibration=ids, skip=skip)
    quantize(out="plain", skip=skip)
    assert [each.method for each in report.layers] == ["gptq"] * 8
    found = [fp4kit.load(tmp_path / out) for out in ("out", "plain")]
    assert isinstance(found[0].model.layers[0].feed_forward.experts, fp4kit.FP4Experts)
    calibrated, plain = (error(each(ids).logits, model(ids).logits) for each in found)
    assert calibrated < 0.9 * plain < 0.1


def test_a_stack_of_fp8_experts_is_decoded(save, quantize, tmp_path):
    """As ModelOpt stores Llama 4's: [E, K, N], with one scale."""
    model = save(llama4())
    shutil.copytree(tmp_path / "dense", tmp_path / "decoded")
    with tensors_of(tmp_path / "dense") as stored, tensors_of(tmp_path / "decoded") as wanted:
        for key in [key for key in stored if ".experts." in key]:
            scale = stored[f"{key}_weight_scale"] = stored[key].abs().max() / 448
            stored[key] = (stored[key] / scale).to(torch.float8_e4m3fn)
            wanted[key] = stored[key].float() * scale
    with json_of(tmp_path / "dense" / "config.json") as config:
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    quantize()
    fp4kit.quantize_model(tmp_path / "decoded", tmp_path / "wanted", device="cpu", progress=False)
    found, wanted = (models.logits(fp4kit.load(tmp_path / out)) for out in ("out", "wanted"))
    assert found.equal(wanted) and error(found, models.logits(model)) < 0.5
