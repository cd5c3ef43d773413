"""Prints what MLX runs on, after trying it, for `gateway doctor`."""

import json

import mlx.core as mx

from worker.model import device

if __name__ == "__main__":
    if mx.sum(mx.ones((8, 8)) @ mx.ones((8, 8))).item() != 8**3:
        raise SystemExit("a matrix product came out wrong")
    backend = "Metal" if device.on_metal() else "CUDA" if device.on_cuda() else "CPU"
    print(json.dumps({"backend": backend, "device": device.describe()}))
