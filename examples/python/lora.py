"""LoRA on distilgpt2. It needs transformers and peft, and downloads the model.

    isotrain launch --nproc 2 lora.py runs/lora

It learns Python's own help texts, and leaves the adapter in the run's folder.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import isotrain
import torch
import transformers
from peft import LoraConfig, get_peft_model

MODEL, STEPS = "distilbert/distilgpt2", 8
work_dir = Path(sys.argv[1])

torch.manual_seed(0)
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
base = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

texts = [text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 100]
samples = [dict(tokenizer(text, truncation=True, max_length=32)) for text in texts[:64]]
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def step(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, Any]:
    # The loss is a mean over tokens, so the shards count by theirs.
    return {"loss": model(**batch).loss, "num_samples": (batch["labels"][:, 1:] != -100).sum()}


optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
runner = isotrain.Runner(
    model,
    optimizer,
    step=step,
    scheduler=transformers.get_cosine_schedule_with_warmup(optimizer, 2, STEPS),
    max_iters=STEPS,
    shards=3,
    work_dir=work_dir,
    checkpoint_every=3,
)
runner.run(isotrain.DataLoader(samples, 6, collate_fn=collator))
if runner.rank == 0:
    model.save_pretrained(str(work_dir / "adapter"))
