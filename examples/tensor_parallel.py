"""Split a model over GPUs, or over processes on a CPU, and generate:

    torchrun --standalone --nproc-per-node 3 examples/tensor_parallel.py [NAME]

NAME is an FP4 checkpoint. The number of ranks must divide its key/value heads. Without it, the
example quantizes SmolLM2-135M-Instruct, which has 3, as it loads.
"""

import sys
import time

import torch.distributed as dist
from transformers import AutoTokenizer

import fp4kit

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
name = sys.argv[1] if len(sys.argv) > 1 else DENSE

model = fp4kit.load(name, format="nvfp4" if name == DENSE else None, tp_plan="auto")
packed = sum(each.nbytes for key, each in model.named_buffers() if key.endswith(".packed"))
rank = dist.get_rank() if dist.is_initialized() else 0
print(f"Rank {rank} holds {packed / 1e6:.0f} MB of FP4 weights on {model.device}")

# Every rank makes the same calls, and gets the same result.
tokenizer = AutoTokenizer.from_pretrained(name)
inputs = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
tokens = model.generate(**inputs, max_new_tokens=16)
if rank == 0:
    print(tokenizer.decode(tokens[0]))
if dist.is_initialized():
    dist.destroy_process_group()
    # Gloo's threads outlive that call. One that frees a tensor while Python exits aborts the rank.
    time.sleep(0.5)
