"""Language models. Needs the `all` extra and ../shared/truth.

    python -m benchmarks.language_models published    peak allocated bytes, beside a formula and accelerate's figure
    python -m benchmarks.language_models cost         the time and memory that two large questions take

The formula is the one that calculators use: the weights, and for generation the KV cache; for training, a gradient and
two moments for each trained weight, and each block's input, which is what checkpointing keeps. `accelerate
estimate-memory` asks the Hub about a model, so its own arithmetic is called here on the same count of parameters. It
knows no adapters, sharding or lengths, so it is given only the rows without the first two.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRUTH = Path(__file__).resolve().parents[2] / "shared" / "truth" / "llm"
PASSED = ("new_tokens", "attention", "lora", "lora_targets", "lora_dropout", "double_quant", "parallel", "gpus")
WEIGHT_BYTES = {None: 2, "fp8": 1, "gptq-int8": 1, "gptq-int4": 0.5, "awq-int4": 0.5, "nf4": 0.5}


def kind_of(row):
    """None for a row from a release of transformers that held its logits or cache another way."""
    if row["metric"] != "max_allocated":
        return None
    if row["set"] in ("qwen2.5-speed", "qwen3-speed"):
        return "quantized generation" if "quantize" in row["options"] else "generation"
    return "fine-tuning" if row["set"] == "fms-acceleration" and row["trust"] == "high" else None


def estimate(row):
    import netfit

    options = {name: row["options"][name] for name in PASSED if name in row["options"]}
    settings = {name: row[name] for name in ("mode", "batch", "input", "precision")}
    if row["mode"] == "train":
        settings["optimizer"] = row["optimizer"]
        options |= {"checkpoint": "all", "keep_output": False, "quantize": row["options"].get("quantize")}
    return netfit.estimate(f"hf:{TRUTH / 'configs' / row['model']}", device=row["gpu"], options=options, **settings)


def formula(row, config, parameters, adapters):
    options, tokens = row["options"], row["input"][0] + row["options"].get("new_tokens", 0)
    weights = parameters * WEIGHT_BYTES[options.get("quantize")]
    if row["mode"] == "generate":
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return weights + 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * width * row["batch"] * tokens
    state = 16 * adapters if adapters else 6 * parameters
    inputs = 2 * config.num_hidden_layers * config.hidden_size * row["batch"] * tokens
    return (weights + state) / options.get("gpus", 1) + inputs


def accelerate(row, parameters):
    from accelerate.commands.estimate import estimate_training_usage

    if row["mode"] == "generate":
        return parameters * WEIGHT_BYTES[row["options"].get("quantize")]
    is_plain = not {"lora", "parallel"} & row["options"].keys()
    return max(estimate_training_usage(4 * parameters, "float16").values()) if is_plain else None


def published():
    errors = {}
    for row in map(json.loads, (TRUTH / "memory.jsonl").read_text().splitlines()):
        if kind := kind_of(row):
            answer = estimate(row)
            network = answer.job.model.network
            parameters = network.template().num_parameters()
            figures = {
                "netfit": max(answer.timeline.requested),
                "formula": formula(row, network.config, parameters, answer.replay.parameters - parameters),
                "accelerate": accelerate(row, parameters),
            }
            found = {name: figure / row["bytes"] - 1 for name, figure in figures.items() if figure}
            for name, error in found.items():
                errors.setdefault((kind, name), []).append(error)
            said = "  ".join(f"{name} {error:+7.1%}" for name, error in found.items())
            print(f"{row['model']:32} {row['mode']:8} {row['batch']} x {row['input'][0]:<6} {said}", flush=True)
    for (kind, name), each in sorted(errors.items()):
        median, worst = statistics.median(map(abs, each)), max(each, key=abs)
        print(f"{kind}, {name}: {len(each)} rows, median {median:.1%}, worst {worst:+.1%}")


def timed(label, *arguments):
    """Run Python in a process of its own."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    said = " ".join(process.stdout.read().partition("\n\n")[0].split())
    usage = os.wait4(process.pid, 0)[2]
    times = f"{time.perf_counter() - start:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of processor time)"
    print(f"{label}: {times}, {usage.ru_maxrss >> 10} MiB. {said}", flush=True)


def cost():
    timed("Importing torch, transformers and peft", "-c", "import peft")
    shapes = {"14B": (48, 5120, 13824, 40, 152064), "70B": (80, 8192, 28672, 64, 128256)}
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    llama |= {"num_key_value_heads": 8, "max_position_embeddings": 32768}
    questions = [
        ("14B", "fit --mode train --optimizer adamw --batch 8"),
        ("70B", "estimate --mode generate --set new_tokens=2048"),
        ("70B", "estimate --mode train --set lora=16 --set quantize=nf4 --set checkpoint=all"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for size, question in questions:
            Path(folder, "config.json").write_text(json.dumps(llama | dict(zip(keys, shapes[size], strict=True))))
            words = f"{question} --input 2048 --device rtx-4090".split()
            timed(f"{size}, {question}", "-m", "netfit", *words, f"hf:{folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["published", "cost"])
    {"published": published, "cost": cost}[parser.parse_args().what]()
