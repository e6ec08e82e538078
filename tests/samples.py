"""The sample checkpoints, and ways to alter a copy of one."""

import contextlib
import json
import shutil
from pathlib import Path

import torch
from reference import error
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parent / "data" / "checkpoints"
NAMES = sorted(path.name for path in FOLDER.iterdir() if path.is_dir())
Q_PROJ = "model.layers.0.self_attn.q_proj"


def expected(name):
    return load_file(FOLDER / name / "expected.safetensors")


def logits(model, name):
    with torch.no_grad():
        return model(expected(name)["input_ids"].to(model.device)).logits


def logit_error(model, name):
    return error(logits(model, name), expected(name)["logits"])


def copy(name, folder):
    return Path(shutil.copytree(FOLDER / name, folder / name))


@contextlib.contextmanager
def tensors_of(folder):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@contextlib.contextmanager
def json_of(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextlib.contextmanager
def config_of(folder):
    with json_of(folder / "config.json") as content:
        yield content["quantization_config"]


def shard(folder, count=3):
    """Deals the tensors out in turn, so that each layer's lie in several files."""
    tensors = load_file(folder / "model.safetensors")
    weight_map = {key: f"model-{i % count}.safetensors" for i, key in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({key: tensors[key] for key in tensors if weight_map[key] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index
