"""Photos a CPU second from file to verdict, and one frame's time, side by side. Prints JSON.

    python benchmarks/serving.py PHOTOS --detectors RUN [RUN ...]
        [--release CHECKOUT RUN] [--peers PYTHON MODEL.onnx ...]

`--release` is a checkout of another commit with a detector that it fitted. `--peers` is a
Python that has OpenVINO, with models that anomalib_peers.py left; or one that has anomalib, with
`cuda` for PatchCore. Each contender runs in a process of its own, and they take turns.
Throughput is on one thread, and a frame has all cores.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

PHOTOS, FRAMES = 24, 100
HAS_GPU = bool(shutil.which("nvidia-smi"))  # a peer may have no torch to ask
ON_A_GPU = 32  # photos of a batch, as ours have

Scorer = Callable[[list[Any]], object]  # of paths, or of arrays


def ours(run: str) -> Scorer:
    from nni_nads import Detector
    from nni_nads.common import hardware

    if hasattr(hardware, "keep_freed_memory"):  # as the command line does, where it can
        hardware.keep_freed_memory()
    return Detector.load(run).predict


def on_openvino(model: str) -> Callable[[np.ndarray], object]:
    """It takes the fastest precision of this CPU by itself."""
    sys.modules["openvino.tools.ovc"] = None  # importing it calls its makers
    import openvino

    threads = {"INFERENCE_NUM_THREADS": int(os.environ["OMP_NUM_THREADS"])}
    return openvino.compile_model(model, "CPU", threads)


def on_cuda() -> Callable[[np.ndarray], object]:
    """It takes as long on any weights, so on noise, with the bank of 120 photos."""
    import torch
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    model = PatchcoreModel(["layer2", "layer3"], "wide_resnet50_2", pre_trained=False)
    model.memory_bank = torch.randn(120 * 32 * 32 // 10, 1536)
    model.requires_grad_(False).eval().cuda()
    return lambda images: model(torch.from_numpy(images).cuda()).pred_score.cpu()


def peer(model: str) -> Scorer:
    served = on_cuda() if model == "cuda" else on_openvino(model)
    size = (256, 256) if model == "cuda" else list(served.input().shape)[:1:-1]
    batch = ON_A_GPU if model == "cuda" else 1
    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255

    def read(item: Any) -> np.ndarray:
        image = Image.open(item) if isinstance(item, Path) else Image.fromarray(item)
        pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR).convert("RGB"))
        return ((pixels - mean) / std).transpose(2, 0, 1)

    return lambda items: [
        served(np.stack([read(item) for item in items[k : k + batch]]))
        for k in range(0, len(items), batch)
    ]


def throughput(score: Scorer, paths: list[Path]) -> dict[str, float]:
    paths = paths[: 10 * ON_A_GPU if HAS_GPU else PHOTOS]
    start = time.process_time()
    score(paths)
    return {"photos_a_cpu_second": len(paths) / (time.process_time() - start)}


def frames(score: Scorer, paths: list[Path]) -> dict[str, float]:
    times = []
    for path in paths[:FRAMES]:
        frame, start = np.asarray(Image.open(path)), time.perf_counter()
        score([frame])
        times.append(1000 * (time.perf_counter() - start))
    return {"frame_ms_median": np.median(times), "frame_ms_99th": np.quantile(times, 0.99)}


def work(measure: str, kind: str, model: str, photos: str) -> None:
    paths = np.random.default_rng(0).permutation(sorted(Path(photos).rglob("*.*"))).tolist()
    score = {"ours": ours, "peer": peer}[kind](model)
    score(paths[-ON_A_GPU if HAS_GPU else -4 :])
    print(json.dumps({"throughput": throughput, "frames": frames}[measure](score, paths)))


def matrix_peak() -> float:
    """In GFLOP/s on one thread: the best of torch's and NumPy's float32 products."""
    import threadpoolctl
    import torch

    x, best = torch.randn(1536, 1536), 0.0
    with threadpoolctl.threadpool_limits(1):
        for matrix in 5 * [x, x.numpy()]:
            start = time.process_time()
            matrix @ matrix
            best = max(best, 2 * len(x) ** 3 / 1e9 / (time.process_time() - start))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos")
    parser.add_argument("--detectors", nargs="+", required=True)
    parser.add_argument("--release", nargs=2)
    parser.add_argument("--peers", nargs="+", default=[])
    parser.add_argument("--no-frames", action="store_true")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    contenders = {run: (sys.executable, "ours", run, {}) for run in options.detectors}
    if options.release:
        checkout, run = options.release
        contenders["release"] = (sys.executable, "ours", run, {"PYTHONPATH": checkout})
    contenders |= {model: (options.peers[0], "peer", model, {}) for model in options.peers[1:]}

    def measured(name: str, measure: str, threads: int) -> dict[str, float]:
        python, kind, model, settings = contenders[name]
        command = [python, __file__, "--work", measure, kind, model, options.photos]
        settings = os.environ | settings | {"OMP_NUM_THREADS": str(threads)}
        return json.loads(subprocess.check_output(command, env=settings))

    turns = [
        {name: measured(name, "throughput", 1) for name in contenders} for _ in range(options.turns)
    ]
    results: dict[str, Any] = {"matrix_peak_gflops": matrix_peak()}
    for name in contenders:
        rates = sorted(turn[name]["photos_a_cpu_second"] for turn in turns)
        results[name] = {"photos_a_cpu_second": statistics.median(rates), "turns": rates}
        if not options.no_frames:
            results[name] |= measured(name, "frames", os.cpu_count() or 1)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
