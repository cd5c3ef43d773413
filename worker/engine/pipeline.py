"""Running steps back to back: each is built, and begun, while the one before it still runs."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from protocol.frames import Logprobs, Output
from worker.engine.plan import Plan, Span
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import Sequence
from worker.engine.speculation.guesses import Guesses, Speculation
from worker.model import device
from worker.model.runner import Runner
from worker.model.sampler import Choice, Sampled, SamplingState, Scores, sample

_NOT_NUMBERS = "the model's logits are not numbers; its weights may be damaged or overflow float16"


@dataclass
class _Running:
    plan: Plan
    sampled: Sampled | None  # a token for each row of logits
    began: float
    overlapped: bool  # whether it was built while the step before it ran
    scores: Scores | None = None  # in place of `sampled`, if the logits score prompts


class Pipeline:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        samplers: dict[Sequence, SamplingState],
        speculation: Speculation | None,
        eos_ids: list[int],
        deliver: Callable[[list[Output]], None],
    ) -> None:
        self._samplers = samplers  # of every sequence that is still wanted
        self._runner = runner
        self._scheduler = scheduler
        self._speculation = speculation
        self._eos_ids = frozenset(eos_ids)
        self._deliver = deliver
        self._running: _Running | None = None
        self._ended: float | None = None  # when the last step ended, or None after a pause

    @property
    def busy(self) -> bool:
        return self._running is not None

    def step(self) -> None:
        """Start one step, and deliver the tokens of the one before it."""
        if self._running and self._scheduler.is_long(self._running.plan):
            self.settle()
            return
        if self._running and not self._scheduler.can_overlap(self._running.plan):
            self.settle()
        speculation = self._speculation
        if self._running and speculation and speculation.propose(self._scheduler.decoding):
            self.settle()  # Guessing needs every token so far, so it gives up the overlap.
        planned = time.perf_counter()
        plan = self._scheduler.plan(None if self._running else self._guess)
        previous = self._running.sampled if self._running else None
        began, overlapped = time.perf_counter(), self._running is not None
        if any(span.guesses for span in plan.spans):
            # The drafter's time counts, and so does all that the host did since the last step.
            began = self._ended or planned
        logits = self._runner.forward(plan.batch, previous.tokens if previous else None)
        if self._running:
            self._runner.launch_early()
            began = self.settle()
        if logits is not None and any(span.scored for span in plan.spans):
            self._runner.launch()
            self._running = _Running(plan, None, began, overlapped, _score(logits, plan))
        elif plan.spans:
            self._runner.launch()
            # Sampling is built only now, so that penalties and grammars know every earlier token.
            sampled = None if logits is None else sample(logits, self._samplers_of(plan))
            self._running = _Running(plan, sampled, began, overlapped)
        else:
            self._ended = None
            if plan.encode_seconds:
                self._scheduler.encode(plan)
                self._deliver([])  # The gateway ends a busy worker that stays silent.

    def settle(self) -> float:
        """Wait for the step that is running, if any, and deliver its tokens. Gives its end time."""
        if self._running is None:
            return time.perf_counter()
        step, self._running = self._running, None
        if step.sampled is None:
            device.wait()
        choices = iter(step.sampled.read() if step.sampled else [])
        scores = iter(step.scores.read() if step.scores else [])
        ended = self._ended = time.perf_counter()
        self._scheduler.timed(step.plan, ended - step.began)
        outputs, kept, hits = [], [], {}
        for span in step.plan.spans:
            own, tokens = list(itertools.islice(choices, span.logits)), []
            if own and span.sequence in self._samplers:  # The reply may have ended a step ago.
                outputs.append(self._take(span, own))
                tokens = outputs[-1].tokens
            found = list(itertools.islice(scores, len(span.scored)))
            if found and span.sequence in self._samplers:
                outputs.append(_scored(span.sequence, found))
            if result := self._scheduler.commit(span, tokens):
                kept.append(result)
            if span.guesses:
                hits[span.sequence] = max(0, len(tokens) - 1)
        if hits:
            self._runner.rewind(kept)
            device.wait()  # The rollback is part of this step's cost, and the next may not guess.
            ended = self._ended = time.perf_counter()
        if self._speculation and not step.plan.prefill:
            rows, seconds = len(step.plan.spans), ended - step.began
            self._speculation.record(rows, hits, seconds, usual=step.overlapped)
        self._deliver(outputs)
        return ended

    def _guess(self, streams: list[Sequence]) -> Guesses:
        proposal = self._speculation and self._speculation.propose(streams)
        if not (self._speculation and proposal):
            return {}
        if not all(self._scheduler.reserve(s, min(proposal.depth, s.room)) for s in streams):
            return {}
        return self._speculation.guess(streams, proposal, self._draft)

    def _draft(self, streams: list[Sequence], depth: int) -> Guesses:
        """Each guess is sampled as its token will be: with the same noise, penalties and grammar.

        So a drafter that agrees with the target guesses right even at a high temperature.
        """
        guesses: Guesses = {stream: [] for stream in streams}
        samplers = [self._samplers[stream].without_logprobs() for stream in streams]
        tokens = [stream.tokens[-1] for stream in streams]
        for ahead in range(depth):
            batch = self._scheduler.plan_draft(dict(zip(streams, tokens, strict=True)), ahead)
            logits = self._runner.draft(batch, ahead)
            if ahead:
                samplers = [each.after(token) for each, token in zip(samplers, tokens, strict=True)]
            tokens = [token or 0 for token, _ in sample(logits, [*samplers]).read()]
            for own, token in zip(guesses.values(), tokens, strict=True):
                own.append(token)
        return guesses

    def _samplers_of(self, plan: Plan) -> list[SamplingState | None]:
        """One for each row of logits. A guess's row samples as if the guesses so far were said."""
        samplers: list[SamplingState | None] = []
        for span in plan.spans:
            if span.samples and (sampler := self._samplers.get(span.sequence)):
                samplers.append(sampler)
                samplers += [sampler := sampler.after(guess) for guess in span.guesses]
            else:
                samplers += [None] * span.logits
        return samplers

    def _take(self, span: Span, choices: list[Choice]) -> Output:
        """The span's tokens, up to and including the first that differs from its guess."""
        sequence = span.sequence
        request, sampler = sequence.request, self._samplers[sequence]
        output = Output(
            request.id, sequence.emitted, [], [], sequence.cached or 0, sequence.restored
        )
        for (token, logprobs), guess in zip(choices, [*span.guesses, None], strict=True):
            error = sampler.constraint.error if sampler.constraint else ""
            if error or token is None:
                output.finish, output.error = "error", error or _NOT_NUMBERS
                break
            sampler.accept(token)
            output.tokens.append(token)
            output.logprobs += [logprobs] if logprobs else []
            if token in self._eos_ids and not request.ignore_eos:
                output.finish = "stop"
            elif output.start + len(output.tokens) >= request.max_tokens:
                output.finish = "length"
            if output.finish or token != guess:
                break
        return output


def _score(logits: Any, plan: Plan) -> Scores:
    wanted = [(span.sequence.request, at) for span in plan.spans for at in span.scored]
    tokens = [request.prompt[at] for request, at in wanted]
    return Scores(logits, tokens, [request.prompt_logprobs or 0 for request, _ in wanted])


def _scored(sequence: Sequence, scores: list[Logprobs]) -> Output:
    request_id, start = sequence.request.id, sequence.emitted
    if any(math.isnan(each.chosen) for each in scores):
        return Output(request_id, start, [], finish="error", error=_NOT_NUMBERS)
    return Output(request_id, start, [], prompt_logprobs=scores)
