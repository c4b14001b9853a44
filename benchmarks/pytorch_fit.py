"""What `netfit fit` of a PyTorch module costs beside one `netfit estimate`. Needs torchvision and timm.

Each is a fresh process, and the figure is its CPU time, imports included. Name jobs to run only those.
"""

import resource
import subprocess
import sys

JOBS = {
    "resnet50": "torchvision:resnet50 --mode train --batch 256 --device rtx-3060",
    "vit": "torchvision:vit_b_16 --mode train --batch 128 --device t4",
    "densenet": "torchvision:densenet121 --mode train --batch 128 --device rtx-3060",
    "swin": "timm:swin_tiny_patch4_window7_224 --mode train --batch 256 --device t4",
    "deeplab": "torchvision:deeplabv3_resnet50 --mode train --batch 16 --device t4",
    "detector": "torchvision:fasterrcnn_resnet50_fpn --mode train --batch 16 --device rtx-3060",
    "inference": "torchvision:convnext_tiny --batch 2048 --device rtx-3060",
    "cpu": "torchvision:resnet18 --mode train --batch 256 --device cpu --budget 4GiB",
}


def seconds(arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, "-m", "netfit", *arguments.split()], capture_output=True, text=True)
    if done.returncode > 1 or not done.stdout:
        sys.exit(done.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    print(f"{'job':10} {'estimate':>9} {'fit':>6} {'--vary batch':>13}")
    for name in sys.argv[1:] or JOBS:
        estimate, fit, most = (
            seconds(each.format(JOBS[name])) for each in ("estimate {}", "fit {}", "fit {} --vary batch")
        )
        print(f"{name:10} {estimate:7.1f} s {fit / estimate:5.1f}x {most / estimate:12.1f}x", flush=True)


if __name__ == "__main__":
    main()
