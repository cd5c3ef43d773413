"""The step: carry out the scheduler's plan on the model, and report the tokens."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from protocol.frames import MAX_TOP_LOGPROBS, Finish, Generate, Load, Output
from worker.cache.store import Store
from worker.engine.archive import Archive
from worker.engine.guide import Guides
from worker.engine.pace import Pace
from worker.engine.scheduler import Scheduler, Work
from worker.engine.sequence import Sequence
from worker.model import device
from worker.model.runner import Runner
from worker.model.sampler import Chooser, Sampled, next_inputs, sample

_NOT_NUMBERS = "the model's logits are not numbers; its weights may be damaged or overflow float16"


@dataclass
class _InFlight:
    decodes: Work
    sampled: Sampled


class Engine:
    def __init__(
        self,
        runner: Runner,
        store: Store,
        eos_ids: list[int],
        report: Callable[[list[Output]], None],
        scratch_bytes: int,
        guides: Guides,
        archive: Archive | None = None,
    ) -> None:
        max_scores = scratch_bytes // runner.score_bytes if runner.score_bytes else sys.maxsize
        pace = Pace(runner.min_chunk, runner.max_chunk, max_scores)
        self.scheduler = Scheduler(store, pace, archive.reach if archive else None)
        self._guides = guides
        self._archive = archive
        self._restore_seconds = 0.0
        self._runner = runner
        self._store = store
        self._eos_ids = frozenset(eos_ids)
        self._report = report
        self._sequences: dict[int, Sequence] = {}
        self._choosers: dict[Sequence, Chooser] = {}
        self._in_flight: _InFlight | None = None

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight)

    def load(self) -> Load:
        pages = self._store.pages
        return Load(
            len(self.scheduler.running),
            len(self.scheduler.waiting),
            pages.used,
            pages.cached,
            *device.memory(),
            self._restore_seconds,
        )

    def add(self, request: Generate) -> None:
        self.cancel(request.id)
        try:
            self._check(request)
            chooser = Chooser(request, self._runner.vocab_size, self._guides.make(request))
        except ValueError as error:
            start = len(request.emitted)
            self._report([Output(request.id, start, [], finish="error", error=str(error))])
            return
        sequence = self._sequences[request.id] = self.scheduler.add(request)
        self._choosers[sequence] = chooser

    def cancel(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            if self._archive and sequence.cached:
                self._archive.touch(sequence.names, sequence.cached // self._store.page_size)
            self.scheduler.remove(sequence)
            del self._choosers[sequence]

    def cancel_all(self) -> None:
        for request_id in list(self._sequences):
            self.cancel(request_id)

    def close(self) -> None:
        self.cancel_all()
        self._settle()
        if self._archive:
            self._archive.flush()
        device.wait()

    def save(self) -> bool:
        """Move some pages towards the disk if it is time to. Says whether more are waiting."""
        if self._archive is None:
            return False
        if self._archive.due(busy=self.busy):
            self._settle()
            self._archive.save()
        return self._archive.behind

    def step(self) -> None:
        """Start one step, and report the one before it.

        A decode's graph is built while the previous one runs, but launched only after it: MLX
        copies a whole pool, rather than write in place, while unfinished work still reads it.
        """
        if self._archive:
            self._restore(self._archive)
        plan = self.scheduler.plan()
        self._runner.reserve(*self._store.capacities)
        if plan.prefills:
            self._settle()
            self._prefill(plan.prefills)
        if not plan.decodes:
            self._settle()
            return
        previous = self._in_flight
        rows = {seq: row for row, (seq, _) in enumerate(previous.decodes)} if previous else {}
        inputs = next_inputs(
            previous.sampled if previous else None,
            [rows.get(sequence) for sequence, _ in plan.decodes],
            [sequence.tokens[-1] for sequence, _ in plan.decodes],
        )
        logits = self._runner.decode([span for _, span in plan.decodes], inputs)
        self._settle()
        self._runner.launch(logits)
        choosers = [self._choosers.get(sequence) for sequence, _ in plan.decodes]
        self._in_flight = _InFlight(plan.decodes, sample(logits, choosers))

    def _restore(self, archive: Archive) -> None:
        restoring = [sequence for sequence in self.scheduler.running if sequence.restoring]
        if not restoring:
            return
        self._settle()
        began = time.perf_counter()
        deadline = began + Pace.seconds(streaming=self.scheduler.streaming)
        for sequence in restoring:
            while sequence.restoring and time.perf_counter() < deadline:
                assert sequence.lease
                assert sequence.on_disk
                whole = archive.restore(sequence.lease, sequence.names, sequence.on_disk)
                self.scheduler.restored(sequence, missed=not whole)
        self._restore_seconds += time.perf_counter() - began
        self._report([])

    def _prefill(self, prefills: Work) -> None:
        began, work = time.perf_counter(), 0.0
        for sequence, span in prefills:
            if sequence.lease is span.lease:
                self._runner.prefill(span, sequence.tokens[span.start : span.end])
                self.scheduler.commit(sequence, span)
                work += Pace.work(span.start, span.end)
        self.scheduler.pace.record(work, time.perf_counter() - began)
        self._report([])

    def _settle(self) -> None:
        """Wait for the decode in flight, and pass on what it sampled."""
        if self._in_flight is None:
            return
        flight, self._in_flight = self._in_flight, None
        outputs = []
        for (sequence, span), (token, logprobs) in zip(
            flight.decodes, flight.sampled.read(), strict=True
        ):
            if sequence not in self._choosers:  # cancelled, or finished a step ago
                continue
            output = Output(sequence.request.id, sequence.emitted, [], cached=sequence.cached or 0)
            output.restored = sequence.restored
            guide = self._choosers[sequence].guide
            if token is None or (guide and guide.error):
                output.finish, output.error = "error", (guide and guide.error) or _NOT_NUMBERS
            else:
                self.scheduler.commit(sequence, span)
                self.scheduler.append(sequence, token)
                self._choosers[sequence].accept(token)
                output.tokens, output.finish = [token], self._finish(sequence, token)
                if logprobs:
                    output.logprobs = [logprobs]
            if output.finish:
                self.cancel(output.id)
            outputs.append(output)
        self._report(outputs)

    def _finish(self, sequence: Sequence, token: int) -> Finish | None:
        if token in self._eos_ids and not sequence.request.ignore_eos:
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.limit else None

    def _check(self, request: Generate) -> None:
        """The gateway checks all this for its clients; here it guards the other requests."""
        context, vocab_size = self._store.geometry.context, self._runner.vocab_size
        if not request.prompt or len(request.emitted) >= request.max_tokens:
            raise ValueError("expected a prompt, and room for at least one more token")
        if len(request.prompt) + request.max_tokens > context:
            raise ValueError(
                f"{len(request.prompt)} + {request.max_tokens} tokens exceed {context}"
            )
        closing = request.thinking.closing if request.thinking else [0]
        if not closing:
            raise ValueError("a budget for reasoning needs the tokens that close it")
        for ids in (request.prompt, request.emitted, request.sampling.logit_bias, closing):
            if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
                raise ValueError(f"token ids must be from 0 to {vocab_size - 1}")
        if not 0 <= (request.logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise ValueError(f"logprobs must be from 0 to {MAX_TOP_LOGPROBS}")
