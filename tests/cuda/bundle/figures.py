"""Runs the benchmark that is named, and logs its figures for the bundle's summary."""

import json
import os
import subprocess
import sys

from stage_log import record

IS_EMULATED = "MOIETY_CUDA_DRIVER" in os.environ


def attention(phase):
    import gpu_attention

    tiny = gpu_attention.Sizes(((1, 40), (2, 24)), (20,), cache_bytes=1 << 16, repeats=1)
    sizes, device = (tiny, "cpu") if IS_EMULATED else (gpu_attention.Sizes(), "cuda")
    return getattr(gpu_attention, phase)("attention", sizes, device)


def layer():
    import gpu_layer
    import gpus

    gpus.stand_in()
    shape = gpu_layer.Shape(16, 64, 32, (1, 8), 40, 1) if IS_EMULATED else gpu_layer.Shape()
    return gpu_layer.measure(shape, gpus.DEVICE)


def threads():
    """In int8, which is what AMX multiplies."""
    cores = len(os.sched_getaffinity(0))
    counts = sorted({min(2**power, cores) for power in range(cores.bit_length() + 1)})
    tiny = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    options = {"quantization": "int8", "hf_overrides": tiny if IS_EMULATED else None}
    command = [
        sys.executable,
        "-m",
        "threads",
        "--rounds=1",
        "--context=2048",
        f"--options={json.dumps(options)}",
    ]
    with subprocess.Popen(
        [*command, "--threads", *map(str, counts)], stdout=subprocess.PIPE, text=True
    ) as run:
        for line in filter(str.strip, run.stdout):
            record("figure", line.strip())
    return run.returncode


def main(name):
    if name == "threads":
        if IS_EMULATED:
            record("figure", "With a tiny model, so these figures mean nothing:")
        return threads()
    for row in layer() if name == "layer" else attention(name):
        record("figure", f"{row.name}: ran, tiny and emulated" if IS_EMULATED else str(row))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
