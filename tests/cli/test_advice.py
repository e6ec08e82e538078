"""Where a new user is stopped, the message names the next step, and that step works."""

import json
import re
from pathlib import Path

import models
import peft
import pytest
from typer.testing import CliRunner

import fp4kit
from fp4kit.cli import app, serve

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
SMALL = ["--windows", "2", "--window-length", "32"]


def run(*words):
    result = CliRunner().invoke(app, [*words, "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.causal_lm(num_hidden_layers=1).save_pretrained("dense")
    models.byte_tokenizer().save_pretrained("dense")
    run("quantize", "dense", "packed", "--no-measure-kl")
    peft.get_peft_model(fp4kit.load("./packed"), peft.LoraConfig()).save_pretrained("lora")


def test_eval_needs_no_text_and_says_how_to_get_the_kl():
    result = run("eval", "packed", *SMALL)
    assert re.search(r"over 62 tokens of Python [\d.]+'s manual", result.stdout)
    advised = run("eval", "packed", *SMALL, *result.stderr.split()[-2:])
    assert "KL from the reference" in advised.stdout and "--reference" not in advised.stderr


def test_eval_advises_no_reference_for_a_dense_or_adapted_model():
    for model in ("dense", "lora"):
        assert "--reference" not in run("eval", model, *SMALL).stderr


def test_a_column_needs_its_text():
    with pytest.raises(ValueError, match="part of --text"):
        run("eval", "dense", "--column", "body")


@pytest.mark.parametrize(
    "report",
    [None, "{", "[]", "{}", *(json.dumps({"recipe": {"model": x}}) for x in (3, "a; b", "-x"))],
)
def test_advice_does_without_a_sound_report(report):
    path = Path("packed/quantization_report.json")
    path.write_text(report) if report else path.unlink()
    assert run("eval", "packed", *SMALL).stderr.endswith("--reference ORIGINAL\n")
    with pytest.raises(ValueError, match=r"start from its dense original$"):
        run("quantize", "packed", "merged")


@pytest.mark.parametrize("words", [["lora"], ["packed", "--adapter", "lora"]])
def test_a_merge_into_fp4_weights_names_the_original(words):
    with pytest.raises(ValueError, match=r"original, dense, with lora as the adapter \(--adapter"):
        run("quantize", *words, "merged")
    run("quantize", "dense", "merged", "--adapter", "lora", "--no-measure-kl")
    with pytest.raises(ValueError, match=r"original$"):  # which `dense` alone is not
        run("quantize", "merged", "again")


def test_an_adapter_that_has_lost_its_base_names_the_flag(monkeypatch):
    monkeypatch.chdir("dense")
    with pytest.raises(FileNotFoundError, match=r"working folder.*--adapter \.\./lora$"):
        run("generate", "../lora", "Hi")
    run("generate", "../packed", "Hi", "--adapter", "../lora", "--max-new-tokens", "2")


def test_missing_packages_come_with_the_command_that_installs_them(monkeypatch):
    monkeypatch.setattr(serve, "find_spec", lambda name: name == "openai")
    with pytest.raises(ValueError, match=r"pip install fastapi uvicorn$"):
        run("serve", "packed")
