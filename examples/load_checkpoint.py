"""Save an FP4 checkpoint, or name one, and run it packed: python examples/load_checkpoint.py [NAME]

NAME is a folder or a hub name, in compressed-tensors', ModelOpt's, Quark's or gpt-oss's format.
"""

import sys
import tempfile

import torch
from transformers import AutoTokenizer

import fp4kit

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"

with tempfile.TemporaryDirectory() as folder:
    name = sys.argv[1] if len(sys.argv) > 1 else folder
    if name == folder:
        fp4kit.load(DENSE, format="nvfp4", device_map=device).save_pretrained(folder)
        AutoTokenizer.from_pretrained(DENSE).save_pretrained(folder)

    model = fp4kit.load(name, device_map=device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    print(f"{model.get_memory_footprint() / 1e6:.0f} MB on {model.device}")

    inputs = tokenizer("The capital of France is", return_tensors="pt").to(device)
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=16)[0]))
