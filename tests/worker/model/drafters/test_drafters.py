"""Each kind of drafter guesses what its reference would, and changes no reply."""

import json
import shutil
from functools import partial

import mlx.core as mx
import pytest

from protocol.frames import Sampling
from tests.support import compilable
from tests.support.drafters import Assistant, Mtp, SmallModel, write_target
from tests.support.engine import LocalEngine
from tests.support.models import write_model
from tests.support.reference import Reference, prompt, request
from tests.worker.engine.test_speculation import assert_same, varied_requests
from worker.engine.pipeline import Pipeline
from worker.engine.speculation.lookup import Lookup
from worker.files import Misfit
from worker.model.drafters.drafter import DraftingRunner
from worker.model.drafters.qwen_mtp import QwenHead
from worker.model.paged import PagedRunner

HOT = Sampling(3.0, seed=1)  # The noise then decides most tokens, so random drafters often hit.
PAIRS = {
    "head inside": ("qwen3_5", partial(Mtp, layout="fused")),
    "fused experts, bundled": ("qwen3_5_moe", partial(Mtp, layout="fused", file="mtp.safetensors")),
    "separate experts": ("qwen3_5_moe", partial(Mtp, layout="separate")),
    "converted, bundled": ("qwen3_5", partial(Mtp, layout="bare", file="model-mtp.safetensors")),
    "sidecar": ("qwen3_5", partial(Mtp, layout="sidecar")),
    "4-bit sidecar": ("qwen3_5_moe", partial(Mtp, layout="4-bit")),
    "assistant": ("gemma4", partial(Assistant, clusters=False)),
    "assistant with clusters": ("gemma4", partial(Assistant, clusters=True)),
    "dense for hybrid": ("qwen3_5", partial(SmallModel, name="llama")),
    "hybrid for dense": ("llama", partial(SmallModel, name="qwen3_5")),
    "sliding for dense": ("llama", partial(SmallModel, name="gpt_oss")),
}
ONE_OF_EACH = ["head inside", "assistant", "dense for hybrid", "hybrid for dense"]


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOTSTOCK_HOME", str(tmp_path))


def pair(tmp_path, name):
    target = write_target(tmp_path / "target", PAIRS[name][0])
    return target, PAIRS[name][1](target)


@pytest.fixture
def rounds(monkeypatch):
    """Each time that the drafter guesses for a reply: its tokens, the guesses and their logits."""
    found, passes = [], []
    draft, one_pass = Pipeline._draft, DraftingRunner.draft

    def watch(pipeline, streams, depth):
        passes.clear()
        guesses = draft(pipeline, streams, depth)
        for at, (stream, own) in enumerate(guesses.items()):
            found.append((stream.tokens[:], own, [logits[at] for logits in passes]))
        return guesses

    monkeypatch.setattr(Pipeline, "_draft", watch)
    monkeypatch.setattr(
        DraftingRunner, "draft", lambda *a: passes.append(one_pass(*a)) or passes[-1]
    )
    monkeypatch.setattr(Lookup, "guess", lambda *_: [])
    return found


def worst_error(drafter, rounds):
    assert rounds
    errors = []
    for tokens, guesses, found in rounds:
        for ours, theirs in zip(found, drafter.logits(tokens, guesses), strict=True):
            errors.append(mx.where(ours > -1e3, mx.abs(ours - theirs), 0).max().item())
            errors.append(ours.argmax().item() != theirs.argmax().item())
    rounds.clear()
    return max(errors)


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        *((name, "portable") for name in PAIRS),
        ("sidecar", "compiled"),
        ("assistant with clusters", "compiled"),
    ],
)
def test_its_logits_are_the_references_in_a_batch_after_hits_and_misses(
    tmp_path, monkeypatch, rounds, name, attention
):
    compilable.stand_in(monkeypatch.setattr)
    target, drafter = pair(tmp_path, name)
    local = LocalEngine(target, draft=drafter.draft, draft_tokens=3, attention=attention)
    local.generate(*(request(prompt(length), 14, sampling=HOT) for length in (1, 9, 40)))
    assert 0 < local.engine.load().accepted < local.engine.load().guessed
    assert worst_error(drafter, rounds) < 1e-3


@pytest.mark.parametrize(("layout", "metadata"), [("bare", {}), ("fused", {"format": "mlx"})])
def test_a_heads_norms_are_read_whatever_its_file_claims(tmp_path, rounds, layout, metadata):
    target = write_target(tmp_path / "target", "qwen3_5")
    drafter, file = Mtp(target, layout, "mtp.safetensors"), str(target / "mtp.safetensors")
    weights = {f"mtp.{name.removeprefix('mtp.')}": each for name, each in mx.load(file).items()}
    mx.eval(weights)
    mx.save_safetensors(file, weights, metadata)
    LocalEngine(target, draft_tokens=2).generate(request(prompt(9), 6))
    assert worst_error(drafter, rounds) < 1e-3


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_its_cache_is_shared_and_saved_with_the_targets_pages(tmp_path, rounds, name):
    target, drafter = pair(tmp_path, name)
    start = partial(LocalEngine, target, draft=drafter.draft, draft_tokens=3, disk_cache=1 << 30)
    local, first = start(), request(prompt(21), 30, sampling=HOT)
    (reply,) = local.generate(first)
    rounds.clear()
    # The next token differs, so a key that depended on it would show.
    turn = partial(request, (first.prompt + reply.tokens)[:48] + prompt(5), 8, sampling=HOT)
    assert local.generate(turn())[0].cached == 48
    assert worst_error(drafter, rounds) < 1e-3
    local.engine.close()
    assert start().generate(turn())[0].restored == 48
    assert worst_error(drafter, rounds) < 1e-3


@pytest.mark.parametrize("name", ["head inside", "hybrid for dense"])
def test_a_disk_cache_is_hit_with_a_drafter_or_without_whichever_wrote_it(tmp_path, name):
    target, drafter = pair(tmp_path, name)
    for writer, reader in [("lookup", "auto"), ("auto", "off")]:
        asked, replies = request(prompt(40), 12, sampling=HOT), []
        for speculate in (writer, reader):
            options = {"draft": drafter.draft, "draft_tokens": 2, "speculate": speculate}
            local = LocalEngine(target, disk_cache=1 << 30, **options)
            replies += local.generate(asked)
            local.engine.close()
        assert (replies[1].restored, replies[1].tokens) == (32, replies[0].tokens)


@pytest.mark.parametrize("name", ["head inside", "hybrid for dense", "sliding for dense"])
def test_it_keeps_up_through_steps_in_which_nothing_is_guessed(tmp_path, rounds, monkeypatch, name):
    target, drafter = pair(tmp_path, name)
    local = LocalEngine(target, draft=drafter.draft, draft_tokens=2)
    speculation = local.engine._speculation
    propose = speculation.propose
    monkeypatch.setattr(
        speculation, "propose", lambda s: speculation._steps % 21 > 18 and propose(s)
    )
    local.generate(*(request(prompt(length), 55, sampling=HOT) for length in (3, 25)))
    assert worst_error(drafter, rounds) < 1e-3


@pytest.mark.parametrize("attention", ["portable", "compiled"])
def test_a_head_catches_up_on_replies_that_came_and_went_without_guesses(
    tmp_path, rounds, monkeypatch, attention
):
    compilable.stand_in(monkeypatch.setattr)
    target, drafter = pair(tmp_path, "head inside")
    local = LocalEngine(target, draft_tokens=2, attention=attention)
    asked = [request(prompt(n), count, sampling=HOT) for n, count in [(1, 60), (9, 25), (30, 7)]]
    with monkeypatch.context() as quiet:
        quiet.setattr(local.engine._speculation, "propose", lambda _: None)
        replies = local.generate(*asked)
    runner = local.engine._runner
    assert runner._drafter._write not in runner._target._traces
    turns = [
        request(each.prompt + reply.tokens + prompt(3), 6, sampling=HOT)
        for each, reply in zip(asked, replies, strict=True)
    ]
    assert [reply.cached for reply in local.generate(*turns)] == [48, 32, 32]
    assert worst_error(drafter, rounds) < 1e-3


def test_plain_steps_share_a_heads_pass_and_are_saved_whole(tmp_path, rounds, monkeypatch):
    target, drafter = pair(tmp_path, "head inside")
    start = partial(LocalEngine, target, draft_tokens=2, disk_cache=1 << 30)
    local, passes, write = start(), [], QwenHead._write
    monkeypatch.setattr(QwenHead, "_write", lambda *args: passes.append(1) or write(*args))
    monkeypatch.setattr(local.engine._speculation, "propose", lambda _: None)
    monkeypatch.setattr("worker.cache.store._WORTH_SAVING", 0)  # The reply is too short for it.
    local.engine.add(first := request(prompt(9), 99, sampling=HOT))
    while len(local.replies[first.id].tokens) < 42:
        local.engine.step()
    assert len(passes) <= 4
    local.engine.close()
    turn = request(first.prompt + local.replies[first.id].tokens, 6, sampling=HOT)
    assert start().generate(turn)[0].restored == 48
    assert worst_error(drafter, rounds) < 1e-3


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        *((name, "portable") for name in ONE_OF_EACH),
        ("assistant", "kernel"),
        ("sidecar", "compiled"),
    ],
)
def test_replies_are_those_without_it(tmp_path, monkeypatch, name, attention):
    compilable.stand_in(monkeypatch.setattr)
    target, drafter = pair(tmp_path, name)
    requests = varied_requests()
    plain = LocalEngine(target, speculate="off", attention="portable").generate(*requests)
    local = LocalEngine(target, draft=drafter.draft, draft_tokens=3, attention=attention)
    assert_same(local.generate(*requests), plain)
    assert 10 < local.engine.load().accepted < local.engine.load().guessed


def test_a_drafter_that_agrees_with_its_target_hits_every_time_whatever_the_sampling(tmp_path):
    target = write_target(tmp_path / "target", "llama")
    local = LocalEngine(target, draft=target, draft_tokens=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lookup, "guess", lambda *_: [])
        local.generate(*varied_requests()[:3])
    assert local.engine.load().accepted == local.engine.load().guessed > 60


def test_lookup_takes_over_from_a_drafter_on_copied_text(tmp_path, monkeypatch):
    target, _ = pair(tmp_path, "head inside")
    local, drafted, draft = LocalEngine(target, draft_tokens=3), [], Pipeline._draft
    monkeypatch.setattr(Pipeline, "_draft", lambda *a: drafted.append(a) or draft(*a))
    local.generate(request([7] * 20, 41, sampling=Sampling(logit_bias={7: 100})))
    assert (local.ready.drafter, local.engine.load().accepted, drafted) == ("mtp", 30, [])


@pytest.mark.parametrize("sizes", [(320, 384), (384, 320)])
def test_vocabularies_may_be_padded_to_different_sizes(tmp_path, sizes):
    target, small = (write_model(tmp_path / str(size), vocab_size=size) for size in sizes)
    shutil.copy(target / "tokenizer.json", small)
    asked = request([sizes[0] - 1, *prompt(20)], 40, sampling=HOT)
    plain = LocalEngine(target, speculate="off").generate(asked)
    assert_same(LocalEngine(target, draft=small, draft_tokens=2).generate(asked), plain)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        (
            "sidecar",
            partial(edit_config, hidden_size=128),
            "hidden size is 128, and the model's is 64",
        ),
        ("sidecar", partial(edit_config, num_experts=4), "not those that its config describes"),
        ("sidecar", lambda f: (f / "model.safetensors").write_text("cut"), "can't be read"),
        ("assistant", partial(edit_config, head_dim=32), "shape of sliding_attention keys"),
        ("dense for hybrid", lambda f: write_model(f, vocab_size=300), "another vocabulary"),
    ],
)
def test_one_that_does_not_fit_is_refused_with_the_reason(tmp_path, name, spoil, reason):
    target, drafter = pair(tmp_path, name)
    spoil(drafter.draft)
    with pytest.raises(Misfit, match=f"{drafter.draft} can't draft for this model: .*{reason}"):
        LocalEngine(target, draft=drafter.draft)


def test_the_head_of_another_size_is_refused_though_it_is_as_wide(tmp_path):
    _, drafter = pair(tmp_path, "sidecar")
    other = write_target(tmp_path / "other", "qwen3_5_moe", num_attention_heads=8)
    with pytest.raises(Misfit, match="number of attention heads is 4, and the model's is 8"):
        LocalEngine(other, draft=drafter.draft)


@pytest.mark.parametrize("name", ["sidecar", "assistant"])
def test_a_head_for_another_family_is_refused(tmp_path, name):
    _, drafter = pair(tmp_path, name)
    with pytest.raises(Misfit, match="and the model is llama"):
        LocalEngine(write_model(tmp_path / "other"), draft=drafter.draft)


def test_a_model_is_served_without_its_own_head_if_that_is_broken_or_not_wanted(tmp_path):
    target, _ = pair(tmp_path, "fused experts, bundled")
    kinds = [LocalEngine(target, speculate=how).ready.drafter for how in ("auto", "lookup", "off")]
    assert kinds == ["mtp", "lookup", ""]
    mx.save_safetensors(str(target / "mtp.safetensors"), {"mtp.fc.weight": mx.zeros(3)})
    ready = LocalEngine(target).ready
    assert (ready.drafter, "own head can't be used" in ready.no_drafter) == ("lookup", True)


@pytest.mark.parametrize(
    "name", ["head inside", "dense for hybrid", pytest.param("assistant", marks=pytest.mark.slow)]
)
def test_a_prompt_is_scored_by_the_target_alone(tmp_path, monkeypatch, rounds, name):
    target, drafter = pair(tmp_path, name)
    local, asked = LocalEngine(target, draft=drafter.draft, draft_tokens=3), request(prompt(40), 6)
    asked.prompt_logprobs, scored, forward = 1, [], PagedRunner.forward
    monkeypatch.setattr(
        PagedRunner, "forward", lambda *a: scored.extend(r.scored for r in a[1].rows) or forward(*a)
    )
    (reply,) = local.generate(asked)
    Reference(target).check_scores(asked, reply)
    assert sum(scored) == 39  # A drafter's logits would need as much scratch memory again.
    assert worst_error(drafter, rounds) < 1e-3
