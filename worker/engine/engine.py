"""The engine of a model that generates: takes requests, steps them, and reports their tokens."""

import time
from collections.abc import Callable

from protocol.files.adapters import BadAdapter
from protocol.frames import MAX_TOP_LOGPROBS, Generate, Load, Output
from worker.cache.disk.tier import DiskTier
from worker.cache.store import Store
from worker.engine.adapters import Adapters
from worker.engine.grammar import Constraints
from worker.engine.images import Images
from worker.engine.pacing import SLICE_SECONDS, Pacer
from worker.engine.pipeline import Pipeline
from worker.engine.prompt import Prompt
from worker.engine.samplers import Samplers
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import Sequence
from worker.engine.speculation.guesses import Speculation
from worker.model import device
from worker.model.runner import Runner
from worker.model.sampler import Penalties
from worker.model.vision.tile import FIRST_ID, Tile


class Engine:
    def __init__(
        self,
        runner: Runner,
        store: Store,
        eos_ids: list[int],
        report: Callable[[list[Output]], None],
        stream_share: float,
        constraints: Constraints,
        disk_tier: DiskTier | None = None,
        speculation: Speculation | None = None,
        images: Images | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        pacer = Pacer(runner.limits, stream_share)
        self.scheduler = Scheduler(store, pacer, disk_tier.reach if disk_tier else None, images)
        self._constraints = constraints
        self._disk_tier = disk_tier
        self._images = images
        self._adapters = adapters
        self._expanding = images.waiting if images else {}
        self._restore_seconds = 0.0
        self._runner = runner
        self._store = store
        self._report = report
        self._sequences: dict[int, Sequence] = {}
        self._speculation = speculation
        self._samplers = Samplers(constraints)
        self._pipeline = Pipeline(
            runner, self.scheduler, self._samplers.states, speculation, eos_ids, self._deliver
        )

    @property
    def busy(self) -> bool:
        """Freed slots count as work, since the runner hears of them only in a step's batch."""
        working = self._sequences or self._expanding or self._pipeline.busy
        return bool(working or self._store.slots.changed)

    def load(self) -> Load:
        pages, sequences = self._store.pages, self.scheduler.sequences
        load = Load(
            len(sequences.running),
            len(sequences.waiting) + len(self._expanding),
            pages.used,
            pages.cached,
            *device.memory(),
            self._restore_seconds,
            encoded=self._images.encoded if self._images else 0,
        )
        if adapters := self._adapters:
            load.adapters, load.adapter_bytes = len(adapters.ids), adapters.bank.nbytes
        if guessing := self._speculation:
            load.guessed, load.accepted = guessing.guessed, guessing.accepted
            load.depth, load.decode_seconds = guessing.depth, guessing.policy.seconds
            load.plain_seconds = guessing.policy.plain_seconds
        return load

    def add(self, request: Generate) -> None:
        choices = request.choices()
        for choice in choices:
            self.cancel(choice.id)
        if request.images and self._images:
            self._images.add(choices)
        else:
            self._start(choices, [])

    def _start(self, choices: list[Generate], tiles: list[Tile]) -> None:
        """The choices differ only in their ids, seeds and progress."""
        try:
            self._check(choices, tiles)
            prompt = self._prompt(choices[0], tiles)
        except (ValueError, BadAdapter) as error:
            reason, bad = str(error), isinstance(error, BadAdapter)
            self._report(
                [
                    Output(c.id, len(c.emitted), [], finish="error", error=reason, bad_adapter=bad)
                    for c in choices
                ]
            )
            return
        penalties = Penalties(choices[0], self._runner.vocab_size)
        for choice in choices:
            sequence = self._sequences[choice.id] = self.scheduler.sequences.add(choice, prompt)
            self._samplers.add(sequence, penalties)

    def _prompt(self, request: Generate, tiles: list[Tile]) -> Prompt:
        if (adapter := request.adapter) is None:
            return Prompt(request.prompt, tiles)
        if self._adapters is None:
            raise BadAdapter("a sharded model takes no adapter; merge it into the weights")
        return Prompt(request.prompt, tiles, self._adapters.id_of(adapter), adapter.digest.encode())

    def drop_adapter(self, digest: str) -> None:
        used = (sequence.request.adapter for sequence in self._sequences.values())
        if self._adapters and not any(each and each.digest == digest for each in used):
            self._adapters.drop(digest)

    def cancel(self, request_id: int) -> None:
        if self._images:
            self._images.cancel(request_id)
        if sequence := self._sequences.pop(request_id, None):
            depth = (sequence.cached or 0) // self._store.page_size
            if self._disk_tier and sequence.allocation and depth > sequence.prompt.touched:
                self._disk_tier.touch(sequence.allocation, sequence.hashes, depth)
                sequence.prompt.touched = depth
            self.scheduler.sequences.remove(sequence)
            self._samplers.remove(sequence)

    def cancel_all(self) -> None:
        for request_id in [*self._sequences, *self._expanding]:
            self.cancel(request_id)

    def close(self) -> None:
        self.cancel_all()
        self._finish_writes()
        if self._disk_tier:
            self._disk_tier.flush()
        device.wait()

    def save(self) -> bool:
        """Move some pages towards the disk if it is time to. Says whether more are waiting."""
        if self._disk_tier is None:
            return False
        if self._disk_tier.due(busy=self.busy):
            self._finish_writes()
            self._disk_tier.save()
        return self._disk_tier.behind

    def step(self) -> None:
        """Start one step, and report the one before it."""
        if self._images and self._expanding:
            self._report(self._images.advance(self._store, self._start))
        if self._disk_tier:
            self._restore(self._disk_tier)
        unprepared = [each for each in self.scheduler.sequences.running if not each.can_sample]
        if unprepared:
            self._samplers.prepare(unprepared)
        self._pipeline.step()
        if unprepared and not self._pipeline.busy:
            self._samplers.wait()
            self._report([])

    def _finish_writes(self) -> None:
        """Before the disk tier reads or writes pages."""
        self._pipeline.settle()
        self._runner.flush()

    def _restore(self, disk_tier: DiskTier) -> None:
        restoring = [each for each in self.scheduler.sequences.running if each.restoring]
        if not restoring:
            return
        self._finish_writes()
        began = time.perf_counter()
        deadline = began + SLICE_SECONDS
        for sequence in restoring:
            while sequence.restoring and time.perf_counter() < deadline:
                assert sequence.allocation
                assert sequence.on_disk
                whole = disk_tier.restore(sequence.allocation, sequence.hashes, sequence.on_disk)
                self.scheduler.sequences.restored(sequence, missed=not whole)
        self._restore_seconds += time.perf_counter() - began
        self._report([])

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.finish:
                self.cancel(output.id)
        self._report(outputs)

    def _check(self, choices: list[Generate], tiles: list[Tile]) -> None:
        """The gateway has checked all this, but a bad frame must not harm the other requests."""
        context, vocab_size = self._store.geometry.context, self._runner.vocab_size
        request, replies = choices[0], [choice.emitted for choice in choices]
        if len({choice.id for choice in choices}) < len(choices):
            raise ValueError("expected an id of its own for each choice")
        if not request.prompt or max(map(len, replies)) >= request.max_tokens:
            raise ValueError("expected a prompt, and room for at least one more token")
        if len(request.prompt) + request.max_tokens > context:
            raise ValueError(
                f"{len(request.prompt)} + {request.max_tokens} tokens exceed {context}"
            )
        if request.images and not tiles:
            raise ValueError("this model takes no images")
        words = [token for token in request.prompt if token < FIRST_ID] if tiles else request.prompt
        closing = request.thinking.closing if request.thinking else [0]
        if not closing:
            raise ValueError("a budget for reasoning needs the tokens that close it")
        for ids in (words, *replies, request.sampling.logit_bias, closing):
            if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
                raise ValueError(f"token ids must be from 0 to {vocab_size - 1}")
        for count in (request.logprobs, request.prompt_logprobs):
            if not 0 <= (count or 0) <= MAX_TOP_LOGPROBS:
                raise ValueError(f"logprobs must be from 0 to {MAX_TOP_LOGPROBS}")
        if tiles and request.prompt_logprobs is not None:
            raise ValueError("a prompt with images can't be scored")
        if not all(0 <= choice.scored < len(request.prompt) for choice in choices):
            raise ValueError("expected fewer scored tokens than the prompt has")
        self._constraints.check(request)
