"""Quantize a model with calibration, and generate with the result.

python examples/quantize_offline.py [OUT [CALIBRATION_FILE [MODEL]]]
"""

import sys
from pydoc_data.topics import topics

from transformers import AutoTokenizer

import fp4kit

out = sys.argv[1] if len(sys.argv) > 1 else "smollm2-nvfp4"
# Python's own manual is always at hand. Text like what the model will see is better.
calibration = sys.argv[2] if len(sys.argv) > 2 else list(topics.values())
name = sys.argv[3] if len(sys.argv) > 3 else "HuggingFaceTB/SmolLM2-135M-Instruct"

report = fp4kit.quantize_model(name, out, "nvfp4", calibration, window_length=256, windows=16)
print(report)

model = fp4kit.load(out, device_map="auto")
tokenizer = AutoTokenizer.from_pretrained(out)
inputs = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=16)[0]))
