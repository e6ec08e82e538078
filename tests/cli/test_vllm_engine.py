"""What `serve --engine vllm` hands to vLLM. tests/plugin/vllm starts the real one."""

import codecs
import json
import os
import shutil
from pathlib import Path

import models
import peft
import pytest
from reference import error
from typer.testing import CliRunner

import fp4kit
from fp4kit.cli import app, model_cache, vllm_engine

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")


@pytest.fixture(autouse=True)
def dense(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FP4KIT_CACHE_DIR", "cache")
    model = models.causal_lm(num_hidden_layers=1)
    model.save_pretrained("dense"), models.byte_tokenizer().save_pretrained("dense")
    return model


@pytest.fixture
def packed():
    fp4kit.load("dense", "nvfp4", method="nearest").save_pretrained("packed")


@pytest.fixture
def start(monkeypatch):
    """Returns the model and the flags that vLLM gets, and keeps its environment."""

    def execute(program, command, environment):
        start.environment, start.words = environment, command[command.index("serve") + 1 :]
        config = Path(start.words[0], "config.json")
        start.config = config.read_bytes() if config.exists() else None

    def start(*words):
        app(["serve", *words, "--engine", "vllm"], standalone_mode=False)
        return start.words

    monkeypatch.setattr(vllm_engine, "find_spec", lambda name: True)
    monkeypatch.setattr(vllm_engine, "version", lambda name: "0.35.0+cpu")
    monkeypatch.setattr(os, "execve", execute)
    return start


def test_our_flags_are_mapped_and_others_passed_on(start, packed, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    monkeypatch.setenv("FP4KIT_VLLM", "0")
    theirs = ["-tp", "2", "-cc.mode=0", "--hf-overrides", '{"a": "b c; $(d)"}', "--enforce-eager"]
    ours = ["--api-key", "sesame", "--served-model-name", "-x y", "--trust-remote-code"]
    assert start("packed", *theirs[:3], *ours, "--dtype", "float16", *theirs[3:]) == [
        *("packed", "--host=127.0.0.1", "--port=8000", "--served-model-name=-x y"),
        *("--dtype=float16", "--trust-remote-code", *theirs),
    ]
    wanted = {"FP4KIT_VLLM": "1", "VLLM_API_KEY": "sesame", "VLLM_PLUGINS": "another,fp4kit"}
    assert wanted.items() <= start.environment.items()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dense --tensor-parallel-size 2", "No such option or argument: --tensor-parallel-size"),
        ("--prot 80 dense", "No such option or argument: --prot"),
        ("dense packed", "No such option or argument: packed"),
        ("--engine vllm -tp 2 dense", "Put MODEL before"),
        ("dense --engine vllm --no-open-media", "--no-open-media is not for"),
        ("dense --engine vllm --device cpu", "--device is not for"),
        ("dense --engine sglang", "sglang"),
    ],
)
def test_flags_that_an_engine_would_not_heed_are_refused(words, message):
    result = CliRunner().invoke(app, ["serve", *words.split()], env={"COLUMNS": "200"})
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(
    ("lost", "advice"), [("find_spec", r"\.\[vllm\]"), ("entry_points", "fp4kit is installed")]
)
def test_what_is_not_installed_is_named_before_any_work(lost, advice, start, monkeypatch):
    monkeypatch.setattr(vllm_engine, lost, lambda *_, **__: None)
    with pytest.raises(ValueError, match=advice):
        start("dense", "--format", "nvfp4")
    assert not Path("cache").exists()


@pytest.mark.parametrize("version", ["0.35.0", "0.35.0+cu130"])
def test_a_build_for_gpus_is_refused_without_one(version, start, monkeypatch):
    monkeypatch.setattr(vllm_engine, "version", lambda name: version)
    monkeypatch.setattr(vllm_engine.torch.accelerator, "is_available", lambda: False)
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    with pytest.raises(ValueError, match="needs a GPU, and there is none"):
        start("dense", "--format", "nvfp4")
    assert not Path("cache").exists()


def test_warnings(start, packed):
    with pytest.warns(UserWarning, match="no FP4 layers.*--format"):
        start("dense")
    with pytest.warns(UserWarning, match="leaves some routes open"):
        start("packed", "--host", "0.0.0.0", "--api-key", "sesame")


def test_advice_on_calibration_names_the_command_that_takes_it(start, recwarn, capsys):
    start("dense", "--format", "nvfp4")
    assert "fp4kit quantize --self-calibrate" in capsys.readouterr().err
    assert not any("--self-calibrate" in str(each.message) for each in recwarn)


def test_vllm_reads_plain_utf8(start, packed):
    plain = Path("packed/config.json").read_bytes()
    Path("packed/config.json").write_bytes(codecs.BOM_UTF8 + plain)
    assert "--served-model-name=packed" in start("packed")
    assert start.config == plain


def assert_holds(checkpoint, source, format="nvfp4"):
    found, wanted = fp4kit.load(checkpoint), fp4kit.load(source, format)
    assert error(models.logits(found), models.logits(wanted)) < 1e-5


def test_a_dense_model_is_quantized_once_for_each_state_of_its_files(start, monkeypatch):
    first, *flags = start("dense", "--format", "nvfp4")
    assert "--served-model-name=dense" in flags
    assert_holds(first, "dense")
    with monkeypatch.context() as patch:
        patch.delattr(model_cache, "quantize_model")
        assert start(str(Path("dense").resolve()), "--format", "nvfp4")[0] == first

    other = start("dense", "--format", "mxfp4", "--fp4-head")[0]
    assert_holds(other, "dense", {"*": "mxfp4", "lm_head": "mxfp4"})

    weights = Path("dense/model.safetensors")
    before = weights.stat()
    models.causal_lm(num_hidden_layers=1).save_pretrained("new")
    weights.write_bytes(Path("new/model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.stat().st_size == before.st_size
    assert_holds(start("dense", "--format", "nvfp4")[0], "dense")
    assert not Path(first).exists() and Path(other).exists()


def test_a_branch_on_the_hub_that_moves(start, tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for commit in ("a" * 40, "b" * 40):
        models.causal_lm(num_hidden_layers=1).save_pretrained("dense")
        shutil.copytree("dense", repository / "snapshots" / commit)
        (repository / "refs" / "next").write_text(commit)
        checkpoint, *flags = start("someone/tiny", "--revision", "next", "--format", "nvfp4")
        assert_holds(checkpoint, "dense")
        assert "--revision=next" not in flags
    with pytest.warns(UserWarning, match="no FP4 layers"):
        assert {"someone/tiny", "--revision=next"} < {*start("someone/tiny", "--revision", "next")}


def save_adapter(base, settings):
    adapted = peft.get_peft_model(fp4kit.load(base), settings)
    adapted.save_pretrained("lora")
    return adapted


def test_an_adapter_goes_to_vllms_lora(start, packed):
    save_adapter("packed", peft.LoraConfig(r=4, rank_pattern={"v_proj": 20}))
    for words in (["packed", "--adapter", "lora"], ["lora"]):
        with pytest.warns(UserWarning, match=f"lists '{words[0]}-base' first"):
            model, *flags = start(*words)
        module = json.dumps({"name": words[0], "path": "lora"})
        wanted = {"--enable-lora", "--max-lora-rank=32", f"--lora-modules={module}"}
        assert model == "packed" and wanted | {f"--served-model-name={words[0]}-base"} < {*flags}
    assert "--tokenizer=lora" not in flags
    models.byte_tokenizer().save_pretrained("lora")
    assert "--tokenizer=lora" in start("lora")

    save_adapter("dense", peft.IA3Config())
    with pytest.raises(ValueError, match=r"IA3 adapter.*--format"):
        start("packed", "--adapter", "lora")


def test_with_a_format_each_state_of_an_adapter_is_merged(start):
    for words in (["dense", "--adapter", "lora"], ["lora"]):
        adapted = save_adapter("dense", peft.LoraConfig(lora_alpha=32, init_lora_weights=False))
        adapted.merge_and_unload().save_pretrained("merged")
        checkpoint, *flags = start(*words, "--format", "nvfp4")
        assert_holds(checkpoint, "merged")
        assert "--enable-lora" not in flags
