"""What `fit` costs beside one `estimate`, from the shell, for any command with a `{batch}` in it.

python -m benchmarks.script_cost CARD python train.py --batch-size {batch}
"""

import json
import subprocess
import sys
import time


def timed(*words):
    start = time.perf_counter()
    run = subprocess.run([sys.executable, "-m", "netfit", *words], capture_output=True, check=False)
    return json.loads(run.stdout), time.perf_counter() - start


def main():
    card, *command = sys.argv[1:]
    found, fitting = timed("fit", "--json", "--device", card, "--vary", "batch=1..1024", "--", *command)
    _, estimating = timed("estimate", "--json", "--device", card, "--batch", str(found["most"]), "--", *command)
    print(f"batch {found['most']}: fit {fitting:.1f} s, estimate {estimating:.1f} s, {fitting / estimating:.1f}x")


if __name__ == "__main__":
    main()
