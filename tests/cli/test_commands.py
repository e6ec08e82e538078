import json
import re
import subprocess
import sys
import warnings

import models
import pytest
import samples
import torch
from torch.nn.functional import kl_div
from typer.testing import CliRunner

import fp4kit
from fp4kit.cli import app, benchmark, main
from fp4kit.kernels.cpu.backend import CpuBackend

TEXT = "The quick brown fox jumps over the lazy dog. " * 4


@pytest.fixture
def folder(tmp_path):
    models.causal_lm(initializer_range=0.2).save_pretrained(tmp_path)
    models.byte_tokenizer("<user>{{ messages[0].content }}<bot>").save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path


def run(*arguments, typed=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_generate_answers_through_the_chat_template(folder):
    options = ["--format", "mxfp4", "--max-new-tokens", 12, "--device", "cpu"]
    result = run("generate", folder, "Hi {{ 1 }}", *options)
    tokenizer = models.byte_tokenizer()
    ids = tokenizer("<user>Hi {{ 1 }}<bot>", return_tensors="pt").input_ids
    wanted = fp4kit.load(folder, "mxfp4").generate(ids, max_new_tokens=12)[0, ids.shape[1] :]
    assert result.stdout_bytes.decode() == tokenizer.decode(wanted) + "\n"
    assert "14 mxfp4 layers" in result.stderr and "tokens/s" in result.stderr


def test_generate_without_a_prompt_chats_and_remembers(folder):
    turns = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    tokenizer, model, text, wanted = models.byte_tokenizer(turns), fp4kit.load(folder), "", ""
    tokenizer.save_pretrained(folder)
    for turn in ("Hi", "And then?"):
        text += f"<user>{turn}<assistant>"
        ids = tokenizer(text, return_tensors="pt").input_ids
        answer = tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :])
        text, wanted = text + answer, f"{wanted}{answer}\n"
    options = ["--max-new-tokens", 6, "--device", "cpu"]
    result = run("generate", folder, *options, typed="Hi\n\n  \nAnd then?")
    assert result.stdout_bytes.decode() == wanted


def test_a_chat_needs_a_template(folder):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match=r"no chat template.*PROMPT"):
        run("generate", folder, typed="Hi\n")


@pytest.mark.parametrize("head", [[], ["--fp4-head"]])
def test_eval_matches_torchs_own_loss_and_divergence(folder, head):
    options = ["--format", "nvfp4", "--windows", 3, "--window-length", 32, "--device", "cpu"]
    scores = json.loads(
        run("eval", folder, "--text", folder / "text.txt", *options, *head, "--json").stdout
    )
    ids = torch.tensor(models.byte_tokenizer()(TEXT).input_ids[:96]).view(3, 32)
    ours = fp4kit.load(folder, "nvfp4", skip=[] if head else None)(ids, labels=ids)
    theirs = fp4kit.load(folder)(ids, labels=ids)
    log_q, log_p = (each.logits[:, :-1].flatten(0, 1).log_softmax(-1) for each in (ours, theirs))
    wanted = {
        "tokens": 93,
        "perplexity": ours.loss.exp().item(),
        "reference_perplexity": theirs.loss.exp().item(),
        "kl": kl_div(log_q, log_p, log_target=True, reduction="batchmean").item(),
    }
    assert scores == pytest.approx(wanted, rel=1e-4)


def test_info_names_the_back_end_and_versions():
    output = run("info").stdout
    assert "back end: " in output and fp4kit.__version__ in output
    assert run("--version").stdout == f"fp4kit {fp4kit.__version__}\n"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_info_times_a_layer_beside_bf16(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(benchmark, "ROWS", 512)
    monkeypatch.setattr(benchmark.timing, "COLD_BYTES", 0)
    rows = re.findall(r"(?m)^ +(\d+) +(\S+) +(\S+) +(\S+)x$", run("info", "--benchmark").stdout)
    assert tuple(int(row[0]) for row in rows) == benchmark.TOKENS[device]
    for _, ours, dense, speed in rows:
        assert float(speed) == pytest.approx(float(dense) / float(ours), rel=0.1, abs=0.01)


def test_a_forced_back_end_that_cannot_run_is_one_clear_line(monkeypatch):
    monkeypatch.setenv("FP4KIT_BACKEND", "avx512")
    monkeypatch.setattr(CpuBackend, "obstacle", lambda *_: "the CPU is too old")
    monkeypatch.setattr(sys, "argv", ["fp4kit", "info"])
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # main replaces it
    with pytest.raises(SystemExit, match=r"error: .*avx512 cannot run on cpu: the CPU is too old"):
        main()


def test_an_error_is_one_clear_line(folder):
    command = [sys.executable, "-m", "fp4kit", "eval", folder, "--text", folder / "text.txt"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "error: the text has 180 tokens, but 16 windows of 512 need 8192" in result.stderr


@pytest.mark.filterwarnings("ignore:fp4kit")
@pytest.mark.parametrize("name", samples.NAMES)
def test_inspect_predicts_the_loaded_size(name):
    summary = json.loads(run("inspect", samples.FOLDER / name, "--json").stdout)
    model = fp4kit.load(samples.FOLDER / name)
    held = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert summary["loaded_bytes"] == pytest.approx(held, rel=0.01)
    assert summary["fp4_bits"] == pytest.approx(4.25 if "mxfp4" in name else 4.5, abs=0.01)


def test_inspect_prints_a_summary_without_reading_a_tensor(monkeypatch):
    monkeypatch.delattr("fp4kit.checkpoints.store.TensorStore.read")
    output = run("inspect", samples.FOLDER / "ct-mxfp4a16-spinquant-llama").stdout
    for line in [
        "Format: compressed-tensors",
        "Producer: compressed-tensors 0.20.1",
        "model.layers.*.mlp.up_proj (2): mxfp4",
        "lm_head: dense",
        "R1: hadamard, blocks of 32, folded in",
        "R4: hadamard, blocks of 32, on inputs at run time",
        "Bits a weight: 4.25 in FP4 layers",
    ]:
        assert line in output


def test_a_folder_without_a_tokenizer_is_refused():
    with pytest.raises(FileNotFoundError, match="has no tokenizer"):
        run("generate", samples.FOLDER / "ct-nvfp4a16-llama", "Hi")
