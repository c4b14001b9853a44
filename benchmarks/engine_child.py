"""One side of the engine's benchmark, in a process of its own. It reads a job as JSON and prints figures as JSON."""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

THREADS = 2


def memory(field: str) -> int:
    """Linux's VmRSS (now) or VmHWM (the peak), in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


# Each side imports its library, then gives a function that loads the model and returns the function that runs it.
def onnxruntime_side(job):
    import onnxruntime

    def load():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = job["threads"]
        session = onnxruntime.InferenceSession(job["path"], options)
        return lambda feeds: session.run(None, feeds)

    return load


def openvino_side(job):
    import openvino

    def load():
        core = openvino.Core()
        model = core.read_model(job["path"])
        model.reshape(job["inputs"])
        config = {"INFERENCE_NUM_THREADS": job["threads"], "INFERENCE_PRECISION_HINT": "f32"}
        request = core.compile_model(model, "CPU", config).create_infer_request()
        return lambda feeds: list(request.infer(feeds, share_inputs=True).values())

    return load


def ncnn_side(job):
    import ncnn

    def load():
        net, stem = ncnn.Net(), job["path"].removesuffix(".onnx")
        net.opt.num_threads, net.opt.use_vulkan_compute = job["threads"], False
        if net.load_param(f"{stem}.ncnn.param") or net.load_model(f"{stem}.ncnn.bin"):
            raise SystemExit("ncnn cannot load it")

        def run(feeds):
            with net.create_extractor() as extractor:
                extractor.input(net.input_names()[0], ncnn.Mat(next(iter(feeds.values()))[0]))
                return [np.array(extractor.extract(name)[1]) for name in sorted(net.output_names())]

        return run

    return load


def netfit_side(job):
    from netfit import Session

    def load():
        settings = dict(job["settings"])
        if "process_budget" in settings:
            settings["budget"] = max(settings.pop("process_budget") - memory("VmRSS"), 1)
        session = Session(job["path"], input=job["inputs"], threads=job["threads"], **settings)
        job["plan"] = session.plan.to_dict()
        return lambda feeds: list(session.run(feeds).values())

    return load


def made_up(name: str, shape: list[int]) -> np.ndarray:
    """Token ids, a mask that hides a tenth of them, or an image."""
    values = np.random.default_rng(0)
    if name == "ids":
        return values.integers(0, 30_000, shape)
    return np.int64(values.random(shape) < 0.9) if name == "mask" else values.random(shape, np.float32)


def main() -> None:
    job = json.loads(sys.argv[1])
    load = globals()[f"{job['side']}_side"](job)
    feeds = {name: made_up(name, shape) for name, shape in job["inputs"].items()}
    before, start = memory("VmRSS"), time.perf_counter()
    run = load()
    load_seconds, times = time.perf_counter() - start, []
    clock = time.process_time if job["threads"] == 1 else time.perf_counter
    while len(times) < job["runs"] or sum(times[1:]) < job["seconds"]:
        results, start = None, clock()
        results = run(feeds)
        times.append(clock() - start)
    figures = {"peak": memory("VmHWM"), "added": memory("VmHWM") - before, "load_seconds": load_seconds}
    figures |= {"best": min(times), "median": statistics.median(times[1:]), "plan": job.get("plan")}
    np.savez(job["results"], *results)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
