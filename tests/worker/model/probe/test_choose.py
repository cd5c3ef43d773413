"""The probe catches faults that are planted from outside, and lets rounding noise pass."""

import re
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from msgspec import structs

from benchmarks.checkpoint import write_checkpoint
from benchmarks.shapes import SHAPES, narrow
from tests.support import compilable, metal
from tests.support.batches import row, run
from tests.support.models import write_model
from tests.support.reference import prompt
from worker.model.attention import portable, views
from worker.model.hooks import fusion
from worker.model.hooks.patch import Patches
from worker.model.kv.pool import Extent
from worker.model.kv.states import States
from worker.model.load import load
from worker.model.paged import Mode, PagedRunner
from worker.model.probe import choose as probe
from worker.model.probe.results import ProbeResults
from worker.model.probe.trial import Trial

GPU_TRIAL = Trial(16, ((19, 32, 46), (1,), (15,), (5,)), 3)


def narrowed(folder, name="qwen3.5-35b-a3b", **overrides):
    shallow = {"num_hidden_layers": 2, "full_attention_interval": 2}
    write_checkpoint(folder, narrow(SHAPES[name]) | shallow | overrides, bits=4)
    return folder


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return narrowed(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("dense"), num_hidden_layers=1)


@pytest.fixture
def choose(tmp_path, monkeypatch):
    monkeypatch.setattr(Trial, "for_device", lambda: GPU_TRIAL)

    def choose(model, paths=("portable", "stock")):
        return probe.choose(model, paths, ProbeResults(tmp_path / "results.json"), lambda _: None)

    return choose


@pytest.fixture
def patches():
    with Patches() as patches:
        yield patches


def no_causal_mask(patches):
    def attend(stock, queries, keys, values, sinks, how, room):
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=how.scale)

    patches.function(portable, "_in_blocks", attend)


def first_key_missed(patches):
    def attend(stock, queries, keys, values, *rest):
        first = int(keys.shape[2] > queries.shape[2])
        return stock(queries, keys[:, :, first:], values[:, :, first:], *rest)

    patches.function(portable, "_in_blocks", attend)


def neighbours_page_read(patches):
    def extent(stock, self, table, *rest):
        stock(self, table + (np.arange(len(table)) == 1), *rest)

    patches.function(Extent, "__init__", extent)


def last_slot_written_elsewhere(patches):
    def slots(stock, row, sliding, page_size):
        found = stock(row, sliding, page_size)
        return np.where(found % page_size == page_size - 1, 0, found)

    patches.function(views, "_slots_of", slots)


def gate_and_up_of_experts_swapped(patches):
    def part(stock, product, index, *args, **named):
        of_experts = product._whole.weight.ndim == 3
        return stock(product, 1 - index if of_experts else index, *args, **named)

    patches.function(fusion._Product, "part", part)


def swapped_only_where_experts_are_sorted(patches):
    """mlx-lm sorts a pass's tokens by expert only if they are many, so short chunks stay right."""

    def part(stock, product, index, *args, **named):
        return stock(product, 1 - index if named.get("sorted_indices") else index, *args, **named)

    patches.function(fusion._Product, "part", part)


def fused_weights_a_row_off(patches):
    def stack(stock, product, layers):
        stock(product, layers)
        product._whole.weight = mx.roll(product._whole.weight, 1, axis=-2)

    patches.function(fusion._Product, "__init__", stack)


def recurrent_state_forgotten(patches):
    patches.function(States, "stack", lambda stock, *args: [*map(mx.zeros_like, stock(*args))])


def positions_late_in_a_batch(patches):
    def ragged(stock, view, *args):
        stock(view, *args)
        view.offset = view.offset + 1

    patches.function(views.Ragged, "__init__", ragged)


def packed_chunks_share_pages(patches):
    def packed(stock, view, *args):
        stock(view, *args)
        view._chunks = [structs.replace(own, pages=view._chunks[0].pages) for own in view._chunks]

    patches.function(views.Packed, "__init__", packed)


def window_one_too_wide(patches):
    def attend(stock, view, queries, how):
        return stock(view, queries, replace(how, window=how.window and how.window + 1))

    patches.function(views.View, "attend", attend)


def window_one_too_narrow(patches):
    patches.function(views, "first_seen", lambda stock, at, size: stock(at, size and size - 1))


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "tiny"])
def test_each_published_shape_passes_in_4_bits(tmp_path, monkeypatch, choose, name):
    compilable.stand_in(monkeypatch.setattr)
    choice = choose(load(narrowed(tmp_path, name)), ["compiled", "portable"])
    assert choice == probe.Choice(Mode("compiled"), {}, may_mix=True)


@pytest.mark.parametrize(
    ("plant", "block"),
    [
        (no_causal_mask, "self_attn.o_proj"),
        (first_key_missed, "self_attn.o_proj"),
        (neighbours_page_read, "self_attn.o_proj"),
        (last_slot_written_elsewhere, "self_attn.o_proj"),
        (gate_and_up_of_experts_swapped, "mlp"),
        (swapped_only_where_experts_are_sorted, "mlp"),
        (fused_weights_a_row_off, r"(mlp|\w+_attn\.\w*proj\w*)"),
        (recurrent_state_forgotten, r"linear_attn\.\w+"),
    ],
)
def test_a_fault_in_every_mode_leaves_unpatched_mlx_lm_and_names_the_block(
    hybrid, choose, patches, plant, block
):
    model, tokens = load(hybrid), mx.array([prompt(5)])
    unpatched = model.module(tokens)
    mx.eval(unpatched)
    plant(patches)
    choice = choose(model)
    assert choice.mode.path == "stock"
    assert re.search(rf"layers\.\d\.{block} is \S+% off mlx-lm's", choice.passed_over["portable"])
    assert mx.array_equal(model.module(tokens), unpatched)


@pytest.mark.parametrize("plant", [None, first_key_missed, last_slot_written_elsewhere])
def test_the_noise_of_4_bit_pages_neither_fails_the_probe_nor_hides_a_fault(
    hybrid, monkeypatch, choose, patches, plant
):
    compilable.stand_in(monkeypatch.setattr)
    model = load(hybrid, kv_bits=4)
    if plant:
        plant(patches)
    assert choose(model, ["compiled", "stock"]).mode.path == ("stock" if plant else "compiled")


def test_positions_that_are_wrong_only_in_a_batch_cost_only_batching(hybrid, choose, patches):
    positions_late_in_a_batch(patches)
    choice = choose(load(hybrid))
    assert (choice.mode.path, choice.mode.mask_rank) == ("portable", 0)
    assert re.search(r"one row at a time: \S+self_attn.o_proj is", choice.passed_over["portable"])


def test_a_fault_between_packed_chunks_costs_only_packing(hybrid, choose, patches):
    packed_chunks_share_pages(patches)
    assert choose(load(hybrid)).mode == Mode("portable", packs=False)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("fault", [None, window_one_too_wide, window_one_too_narrow])
def test_a_window_is_checked_although_the_trial_is_too_short_to_fill_it(
    tmp_path, choose, patches, fault, bits
):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 1024}
    model = replace(load(write_model(tmp_path, dtype=mx.bfloat16, **layers)), kv_bits=bits)
    if faulty := bool(fault):
        fault(patches)
    choice = choose(model)
    assert choice.mode.path == ("stock" if faulty else "portable")
    assert choice.passed_over.get("portable", "").startswith("sliding window is") == faulty


def test_rounding_noise_passes_although_depth_makes_the_logits_diverge(tmp_path, choose, patches):
    def attend(stock, queries, keys, values, *rest):
        """Rounds only its result, as a GPU's kernel does. A CPU would match mlx-lm bit for bit."""
        exact = (array.astype(mx.float32) for array in (queries, keys, values))
        return stock(*exact, *rest).astype(queries.dtype)

    patches.function(portable, "_in_blocks", attend)
    model, tokens = load(narrowed(tmp_path, num_hidden_layers=12, num_experts=64)), prompt(24)
    theirs = model.module(mx.array([tokens]))[0].astype(mx.float32)
    ours = run(PagedRunner(model, Mode("portable")), row(0, 0, tokens, len(tokens)))
    shares = mx.linalg.norm(ours - theirs, axis=1) / mx.linalg.norm(theirs, axis=1)
    assert shares.max() > 2 * probe.TOLERANCE[mx.bfloat16]  # 37% on a CPU, and no block over 0.7%
    assert choose(model) == probe.Choice(Mode("portable"), {})


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_metal_compiles_one_variant_of_each_kernel_and_the_probe_has_tried_it(
    dense, monkeypatch, choose, bits
):
    sources, model = set(), load(dense, kv_bits=bits)
    metal.emulate(monkeypatch, lambda source: sources.add(source) or source)
    choice = choose(model, ["kernel", "portable"])
    assert choice == probe.Choice(Mode("kernel"), {}, may_mix=True)
    names = sorted(re.search(r"custom_kernel_paged_([a-z]+)", source)[1] for source in sources)
    assert names == ["attend", "merge"]

    runner = PagedRunner(model, choice.mode)
    for count, length in [(1, 1), (1, 300), (4, 2), (3, 150)]:
        run(runner, *(row(n, length, [7], 1) for n in range(count)))
    run(runner, *(row(n, 20, [7, 8, 9], 3) for n in range(4)))  # with guesses
    assert len(sources) == 2


@pytest.mark.parametrize(
    ("right", "wrong", "bits", "reason"),
    [
        ("metal::simd_shuffle_xor", "metal::simd_swap", None, "Metal refused it"),
        ("dot += SHUFFLE(dot, apart)", "dot += 0.0f", None, "off mlx-lm's"),
        ("out[i] *= float(", "out[i] *= 0.5f * float(", 8, "off mlx-lm's"),
        ("codes >> (4 * i)", "codes >> (4 * (i ^ 1))", 4, "off mlx-lm's"),
        ("0.0625f * ABS", "0.04f * ABS", 4, "off mlx-lm's"),
        ("part < used; part++) {", "part < 1; part++) {", None, "off mlx-lm's"),
    ],
    ids=[
        "refused",
        "wrong scores",
        "wrong 8-bit scale",
        "swapped codes",
        "wrong levels",
        "parts left out",
    ],
)
def test_a_kernel_that_is_refused_or_wrong_steps_down_and_is_remembered(
    dense, monkeypatch, choose, right, wrong, bits, reason
):
    with monkeypatch.context() as edited:
        metal.emulate(edited, lambda source: source.replace(right, wrong))
        choice = choose(replace(load(dense), kv_bits=bits), ["kernel", "portable"])
    assert choice.mode == Mode("portable")
    assert reason in choice.passed_over["kernel"]

    metal.emulate(monkeypatch)
    assert choose(replace(load(dense), kv_bits=bits), ["kernel", "portable"]) == choice


def test_any_other_device_error_is_left_to_end_the_worker(dense, monkeypatch, choose):
    def fail(_):
        raise RuntimeError("[METAL] Command buffer execution failed")

    metal.emulate(monkeypatch, fail)
    with pytest.raises(RuntimeError, match="Command buffer"):
        choose(load(dense), ["kernel", "portable"])
