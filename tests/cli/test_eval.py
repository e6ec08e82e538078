"""What `eval` reads, and what it prints when it has no score."""

import json

import models
import pytest
import samples
import torch
import transformers
from typer.testing import CliRunner

from fp4kit.cli import app
from fp4kit.kernels.backend import Backend

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.fixture
def model(tmp_path):
    model = models.causal_lm(initializer_range=0.2)
    model.save_pretrained(tmp_path)
    models.byte_tokenizer(TEMPLATE).save_pretrained(tmp_path)
    return model


@pytest.fixture
def score(tmp_path):
    def score(content="Some text to score, twice over.", name="text.txt", *options):
        (tmp_path / name).write_text(content)
        command = ["eval", tmp_path, "--text", tmp_path / name, "--json", "--device", "cpu"]
        command += ["--windows", 2, "--window-length", 12, *options]
        result = CliRunner().invoke(app, list(map(str, command)))
        printed = json.loads(result.stdout, parse_constant=pytest.fail)
        assert result.exit_code == ("error" in printed)
        return printed

    return score


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("chat.jsonl", '{"messages": [{"role": "user", "content": "What is two and two?"}]}', []),
        ("chat.log", '{"conversations": [{"from": "human", "value": "What is two and two?"}]}', []),
        ("table.csv", "topic;line\nsums;<user>What is two and two?\n", ["--column", "line"]),
    ],
)
def test_the_data_is_scored_and_not_its_syntax(name, content, options, model, score):
    ids = torch.tensor(models.byte_tokenizer().encode("<user>What is two and tw")).view(2, 12)
    wanted = model(ids, labels=ids).loss.exp().item()
    assert score(content, name, *options)["perplexity"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.nan, "model.norm.weight holds NaN"),
        (torch.inf, "model.norm.weight holds NaN or infinity"),
        (1e4, "too large for a perplexity"),
        (3e38, "its activations overflow torch.float32"),
    ],
)
def test_a_damaged_model_gets_an_error_in_json(value, cause, model, score, tmp_path):
    with samples.tensors_of(tmp_path) as tensors:
        tensors["model.norm.weight"] = torch.full((64,), value)
    assert cause in score()["error"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Short.", "the text has 6 tokens"),
        ("[" * 100_000 + "]" * 100_000, "line 1, is nested too deeply"),
        (json.dumps([*range(23), 256]), "token id 256 is outside"),
    ],
    ids=["short", "deep", "ids"],
)
def test_bad_data_gets_an_error_in_json(content, cause, model, score):
    assert cause in score(content)["error"]


def test_a_model_that_sees_the_token_to_predict_is_refused(model, score, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 256}
    masked = transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    for other in (masked, models.t5()):
        other.save_pretrained(tmp_path)
        assert f"is a {type(other).__name__}, but perplexity" in score()["error"]


def test_windows_too_short_to_be_rounded_are_refused(model, score):
    options = ("--format", "nvfp4", "--activations", "fp8", "--window-length", "64")
    assert "from 65 tokens on" in score("Some text.", "text.txt", *options)["error"]


def test_w4a8_is_scored_only_if_it_rounded_something(model, score, monkeypatch):
    arguments = ("Some text. " * 20, "text.txt", "--format", "nvfp4", "--window-length", "65")
    assert score(*arguments, "--activations", "fp8")["kl"] != score(*arguments)["kl"]
    monkeypatch.setattr(Backend, "rounds_to_fp8", lambda *_: False)  # as on a GPU, for small layers
    assert "rounded nothing" in score(*arguments, "--activations", "fp8")["error"]
