"""Sampling from a language model, with a growing cache."""

import torch
import transformers

config = transformers.GPT2Config(vocab_size=4000, n_embd=256, n_layer=4, n_head=4, eos_token_id=1, bos_token_id=1)
model = transformers.GPT2LMHeadModel(config).eval()
prompts = torch.randint(2, 4000, (32, 16))
model.generate(prompts, attention_mask=prompts > 0, min_new_tokens=120, max_new_tokens=120, do_sample=True)
