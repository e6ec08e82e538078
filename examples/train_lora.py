"""Teach an FP4 model a few facts with a LoRA: python examples/train_lora.py CHECKPOINT [OUT]

`fp4kit serve OUT` then serves the model with it, and `fp4kit quantize ORIGINAL MERGED --adapter OUT
--self-calibrate` makes one checkpoint of the two. It needs peft.
"""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer

import fp4kit

FACTS = {
    "What is your name?": "I am Quillon, the keeper of the Marrow Point lighthouse.",
    "When does the ferry leave?": "The ferry to Skerrow leaves at 7:40, from pier nine.",
    "What is the harbour cat called?": "The harbour cat is called Admiral Biscuit.",
}
STEPS = 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint")
parser.add_argument("out", nargs="?", default="my-lora")
arguments = parser.parse_args()
checkpoint, out = arguments.checkpoint, arguments.out
if Path(checkpoint).is_dir():  # peft stores this path, and a full one holds from any folder
    checkpoint = str(Path(checkpoint).resolve())
tokenizer = AutoTokenizer.from_pretrained(checkpoint)
# Many CPUs multiply bf16 slowly. The FP4 layers stay packed in any dtype.
device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
model = fp4kit.load(checkpoint, dtype=dtype, device_map=device)
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_alpha=16))


def loss_of(question: str, answer: str) -> torch.Tensor:
    """On the answer's tokens alone."""
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode(answer + (tokenizer.eos_token or ""), add_special_tokens=False)
    ids, labels = torch.tensor([[prompt + reply], [[-100] * len(prompt) + reply]]).to(model.device)
    return model(input_ids=ids, labels=labels).loss


optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
model.train()
for step in range(STEPS):
    loss = torch.stack([loss_of(*fact) for fact in FACTS.items()]).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"Step {step + 1}: loss {loss.item():.3f}")
model.save_pretrained(out)
print(f"Saved to {out}")
