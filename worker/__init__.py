"""One model in one process, whose main thread owns every MLX stream and the KV cache."""
