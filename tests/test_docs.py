"""Every example, snippet and command in the docs runs, on a tiny model in the real one's place."""

import json
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import models
import peft
import pytest
import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from typer.testing import CliRunner

import fp4kit
from fp4kit.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SPLIT = ROOT / "examples" / "tensor_parallel.py"
TEXT = "The quick brown fox jumps over the lazy dog. " * 200
pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")


def blocks(language):
    for page in PAGES:
        for block in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL):
            yield page.name, re.sub(r"HuggingFaceTB/[\w.-]+", "dense", block)


def commands():
    """Those that end by themselves and need no hub. test_serve.py starts the server."""
    for page, block in blocks("sh"):
        lines = [
            line for line in block.splitlines() if re.match(r"fp4kit (?!serve|.*--subset)", line)
        ]
        if lines:
            yield pytest.param(lines, id=f"{page}-{lines[0].split()[1]}")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense = models.causal_lm(num_hidden_layers=1)
    dense.save_pretrained("dense")
    fp4kit.patch_model(dense, "nvfp4", method="nearest")
    dense.save_pretrained("packed")
    for name in ("dense", "packed"):
        models.byte_tokenizer("<user>{{ messages[0].content }}<bot>").save_pretrained(name)
    for name in ("text.txt", "wiki.test.raw", "wiki.valid.raw"):
        Path(name).write_text(TEXT)


def names_for(snippet):
    """What the snippets take for granted."""
    linear, model = torch.nn.Linear(64, 32), models.causal_lm()
    w = fp4kit.quantize_tensor(linear.weight, "mxfp4" if "MXFP4Linear(w" in snippet else "nvfp4")
    return {
        **{"fp4kit": fp4kit, "torch": torch, **vars(w), "w": w, "dense": linear.weight},
        **{"linear": linear, "x": torch.randn(3, 64), "model": model},
        **{"name_or_path": "dense", "dense_name": "dense", "folder": "saved", "texts": [TEXT]},
        **{"checkpoint": "packed", "fp4_name": "packed", "device": "cpu"},
        "inputs": {
            "input_ids": torch.ones(1, 3)
            .long()
            .to(torch.accelerator.current_accelerator(True) or "cpu")
        },
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
    }


@pytest.mark.parametrize(
    "snippet",
    [pytest.param(block, id=page) for page, block in blocks("python") if "tp_plan" not in block],
)
def test_a_snippet_runs(snippet):
    with mock.patch.dict(AUTO_QUANTIZATION_CONFIG_MAPPING):  # undoes register()
        exec(snippet, names_for(snippet))


@pytest.mark.parametrize("lines", list(commands()))
def test_a_command_runs(lines):
    values = {"F": "nvfp4", "CHECKPOINT": "packed", "MODEL": "dense", "ORIGINAL": "dense"}
    Path("reviews.csv").write_text(f"title,body\nFox,{TEXT}\n")
    Path("chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": TEXT}]}))
    peft.get_peft_model(fp4kit.load("packed"), peft.LoraConfig()).save_pretrained("my-lora")
    for line in lines:
        words = shlex.split(re.sub(r"\[.*?\]", "", line), comments=True)[1:]
        result = CliRunner().invoke(app, [values.get(word, word) for word in words])
        assert result.exit_code == 0, (line, result.output, result.exception)


@pytest.mark.parametrize(
    "example", sorted({*SPLIT.parent.glob("*.py")} - {SPLIT}), ids=lambda p: p.name
)
def test_an_example_runs(example, monkeypatch, capsys):
    arguments = {
        "quantize_offline": ["out", "text.txt", "dense"],
        "load_checkpoint": ["packed"],
        "train_lora": ["packed"],
    }
    monkeypatch.setattr(sys, "argv", [str(example), *arguments.get(example.stem, ["dense"])])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_the_example_of_tensor_parallelism_runs():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    on_cpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*launcher, SPLIT, "packed"], env=on_cpus, capture_output=True, timeout=200
    )
    assert result.returncode == 0 and b"Rank 1 holds" in result.stdout, result.stderr.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
