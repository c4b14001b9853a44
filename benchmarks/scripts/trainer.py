"""transformers' Trainer, on texts of varying length, with evaluation."""

import tempfile

import torch
import transformers

config = transformers.LlamaConfig(
    vocab_size=4000, hidden_size=192, intermediate_size=512, num_hidden_layers=3, num_attention_heads=4
)
texts = [{"input_ids": torch.arange(1, length)} for length in range(100, 260, 5)]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids}


with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(folder, num_train_epochs=1, eval_strategy="epoch", use_cpu=True)
    model = transformers.LlamaForCausalLM(config)
    transformers.Trainer(model, settings, collate, texts, texts[:16]).train()
