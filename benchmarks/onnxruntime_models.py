"""Export torchvision models to ONNX for the ONNX Runtime benchmarks: random weights, opset 17, a free batch.

    python -m benchmarks.onnxruntime_models FOLDER NAME[@SIZE] ...

Needs torch and torchvision. Files that exist are kept.
"""

import sys
import warnings
from pathlib import Path


def export(folder, spec):
    """The file for `spec`, a torchvision name with an optional '@SIZE', or 'hf:REPO' for a repository's ONNX file.

    'dynamo-NAME' is written by PyTorch's newer exporter, which needs onnxscript.
    """
    path = Path(folder) / f"{spec.rpartition('/')[2]}.onnx"
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    if spec.startswith("hf:"):
        from huggingface_hub import hf_hub_download

        partial.write_bytes(Path(hf_hub_download(spec.removeprefix("hf:"), "onnx/model.onnx")).read_bytes())
    else:
        _export_torchvision(*spec.split("@"), target=partial)
    return partial.replace(path)


def _export_torchvision(name, size="224", *, target):
    import torch
    import torchvision

    torch.set_num_threads(1)
    torch.manual_seed(0)
    keywords, dynamo, name = {}, name.startswith("dynamo-"), name.removeprefix("dynamo-")
    if name in ("inception_v3", "googlenet"):
        keywords = {"aux_logits": False, "init_weights": False}
    elif name in torchvision.models.list_models(torchvision.models.segmentation):
        keywords = {"weights_backbone": None}
    model = torchvision.models.get_model(name, weights=None, **keywords).eval()
    if dynamo:
        how = {"dynamic_shapes": [{0: "batch"}], "external_data": False, "verbose": False}
    else:
        how = {"opset_version": 17, "dynamic_axes": {"input": {0: "batch"}, "output": {0: "batch"}}}
    images = torch.zeros(1 + dynamo, 3, int(size), int(size))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (images,), str(target), dynamo=dynamo, input_names=["input"], output_names=["output"], **how
        )


if __name__ == "__main__":
    for each in sys.argv[2:]:
        print(export(sys.argv[1], each), flush=True)
