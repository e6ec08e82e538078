"""Two turns of a chat through the fast loop: python examples/decode.py [MODEL]"""

import sys

import torch
from transformers import AutoTokenizer, DynamicCache, TextStreamer

import fp4kit

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = fp4kit.load(name, format="nvfp4", device_map="cuda" if torch.cuda.is_available() else "cpu")
fp4kit.optimize_decode(model)

# The cache carries the first turn into the second, which then reads only what is new.
cache = DynamicCache(config=model.config)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
ids = torch.zeros((1, 0), dtype=torch.long, device=model.device)
for question in ("What is the capital of France?", "And of Italy?"):
    print(f"> {question}")
    turn = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = torch.cat([ids, turn["input_ids"].to(model.device)], 1)
    ids = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        max_new_tokens=32,
        streamer=streamer,
    )
