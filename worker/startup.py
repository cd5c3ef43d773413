"""From a checkpoint's folder to an engine that is ready to serve."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from protocol.frames import LADDER, Attention, Output, Ready
from protocol.home import home
from protocol.sizes import format_size
from worker import fingerprint
from worker.cache.geometry import Geometry
from worker.cache.store import Store
from worker.engine.archive import Archive
from worker.engine.guide import Guides
from worker.engine.lookup import Lookup
from worker.engine.speculation import Speculation
from worker.engine.step import Engine
from worker.model import device, probe
from worker.model.layout import Unsupported
from worker.model.load import load
from worker.model.paged import PagedRunner
from worker.model.verdicts import Verdicts
from worker.options import Options

_POOL_SHARE = 0.5  # of what the weights leave, when no size is given
_STATE_SHARE = 0.5  # of the pool's size, likewise


def start(
    folder: Path,
    options: Options,
    announce: Callable[[Attention], None],
    report: Callable[[list[Output]], None],
) -> tuple[Engine, Ready]:
    scratch = options.scratch_memory // 2  # for MLX's buffer cache, and as much for scores
    device.limit_buffer_cache(scratch)
    if options.wired:
        device.wire(options.wired)
    model = load(folder, adapter=options.adapter, trust_remote_code=options.trust_remote_code)
    model = replace(model, kv_bits=options.kv_bits)
    identity = fingerprint.of_model(folder, options.adapter)
    key = fingerprint.of_probe(f"{identity} {options.kv_bits}", device.describe())
    paths = [options.attention] if options.attention else LADDER
    choice = probe.choose(
        model,
        [path for path in paths if path not in options.avoid],
        Verdicts(home() / "probes" / f"{key}.json"),
        announce,
    )

    pool_bytes = options.kv_memory
    if pool_bytes is None:
        pool_bytes = int(max(0, device.memory_limit() - model.weight_bytes) * _POOL_SHARE)
    geometry = Geometry.fit(
        choice.runner.footprint,
        min(model.context, options.max_context or model.context),
        pool_bytes,
        options.state_memory or int(pool_bytes * _STATE_SHARE),
    )
    if geometry.pages < 1:
        footprint = geometry.footprint
        least = 2 * geometry.page_size * (footprint.full + footprint.sliding)
        raise Unsupported(
            f"a KV pool of {format_size(pool_bytes)} holds no tokens of this model; "
            f"give --kv-memory at least {format_size(least)}"
        )
    store = Store(geometry, reuse=choice.runner.shares_pages)
    ready = Ready(
        context=geometry.context,
        vocab_size=model.vocab_size,
        eos_ids=model.eos_ids,
        attention=choice.path,
        passed_over=choice.passed_over,
        weight_bytes=model.weight_bytes,
        pool_bytes=pool_bytes,
        page_size=geometry.page_size,
        pages_total=geometry.pages,
        needs_checkpoints=geometry.needs_checkpoints,
    )
    archive = speculation = None
    if isinstance(choice.runner, PagedRunner):
        if options.disk_cache:
            archive = Archive(store, choice.runner, home() / "cache", identity, options.disk_cache)
        if options.speculate == "lookup":
            speculation = Speculation(Lookup)
    guides = Guides(folder, model.vocab_size, model.eos_ids)
    engine = Engine(
        choice.runner, store, model.eos_ids, report, scratch, guides, archive, speculation
    )
    return engine, ready
