"""`mlx_lm.server`, with a `/status` that gives MLX's peak memory since it was last asked."""

import json
from collections.abc import Callable
from http.server import ThreadingHTTPServer

import mlx.core as mx

from protocol.imports import import_transformers_without_torch

import_transformers_without_torch()  # as Rootstock does, so that launch times compare

from mlx_lm import server  # noqa: E402

_stock_get: Callable[[server.APIHandler], None] = server.APIHandler.do_GET


def _get(self: server.APIHandler) -> None:
    if self.path != "/status":
        _stock_get(self)
        return
    worker = {
        "model": self.response_generator.cli_args.model,
        "peak_memory_bytes": mx.get_peak_memory(),
    }
    mx.reset_peak_memory()
    self.send_response(200)
    self.end_headers()
    self.wfile.write(json.dumps({"workers": [worker]}).encode())


if __name__ == "__main__":
    server.APIHandler.do_GET = _get  # type: ignore[method-assign]
    # With Python's backlog of 5, a burst of connections can lose a second to TCP's retry.
    ThreadingHTTPServer.request_queue_size = 256
    server.main()
