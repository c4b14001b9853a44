"""Resident memory of real PyTorch runs on this machine's CPU, beside netfit's estimates. Needs torchvision and timm.

Each case is `netfit measure` in a fresh process on one thread. The figure is the peak above the imports. None of these
networks is among those that the heap's constants were fitted to.
"""

import statistics

from netfit.measured_run import measure_model

CASES = {
    "torchvision:densenet121": {"batch": 2},
    "torchvision:efficientnet_b0": {"batch": 4},
    "torchvision:googlenet": {"batch": 4},
    "torchvision:lraspp_mobilenet_v3_large": {"batch": 2},
    "timm:deit_tiny_patch16_224": {"batch": 8},
    "timm:cspdarknet53": {"batch": 2},
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english": {"batch": 4},
}


def main():
    errors = []
    for model, settings in CASES.items():
        for mode in ("infer", "train"):
            result = measure_model(model, runs=6, mode=mode, options={"threads": 1}, **settings)
            imports, *later = result.phases
            real = max(phase.host.peak_bytes for phase in later) - imports.host.held_bytes
            told = result.prediction
            estimated = max(use.peak_bytes for use in (told.load, told.first_run, told.steady)) - told.baseline_bytes
            errors.append(estimated / real - 1)
            print(f"{model[:40]:40} {mode}  {real >> 20:5} MiB, estimated {errors[-1]:+.1%}", flush=True)
    print(f"median error {statistics.median(map(abs, errors)):.1%}, worst {max(errors, key=abs):+.1%}")


if __name__ == "__main__":
    main()
