"""Runs a request on a worker."""

import asyncio
import time
from collections.abc import AsyncGenerator

from gateway.errors import Unavailable
from gateway.fleet.router import Fleet
from gateway.fleet.worker import Lost
from gateway.generation.choice import Choice
from gateway.generation.events import Event, Started, Usage, Waiting
from gateway.generation.inbox import QUIET_SECONDS, Inbox
from gateway.generation.prepare import prepare
from gateway.generation.request import Request


async def generate(fleet: Fleet, request: Request) -> AsyncGenerator[list[Event], None]:
    """The request's events, as many at a time as are ready. Closing it cancels the work.

    Nothing comes until there is news or a long wait, so an early failure can still be a status.
    """
    model = fleet.find(request.model)
    with model.admit(request.choices):
        serving = await model.serving()
        frames = await asyncio.to_thread(prepare, request, serving)
        choices = [Choice(index, frame, request, serving) for index, frame in enumerate(frames)]
        firsts = choices[:: request.n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(len(choice.frame.prompt) for choice in firsts)

        opening: list[Event] = [Started(model.name, prompt_tokens)]
        running = {choice.frame.id: choice for choice in choices}
        worker, inbox, spoke = serving.worker, Inbox(), time.monotonic()
        try:
            for frame in frames:
                worker.submit(frame, inbox.put)
            while running:
                events: list[Event] = []
                for output in await inbox.take():
                    if (choice := running.get(output.id)) is None:
                        continue  # sent before the worker heard of its stop string
                    if isinstance(output, Lost):
                        raise Unavailable(f"{model.name} stopped in mid-request: {output.reason}")
                    events += choice.advance(output)
                    if choice.finished:
                        del running[output.id]
                        worker.cancel(output.id)
                if not running:
                    cached = sum(choice.cached for choice in firsts)
                    completion = sum(len(frame.emitted) for frame in frames)
                    events.append(Usage(prompt_tokens, cached, completion))
                now = time.monotonic()
                if not events and now - spoke >= QUIET_SECONDS:
                    events.append(Waiting())
                if events:
                    yield opening + events
                    opening, spoke = [], now
        finally:
            inbox.close()
            for request_id in running:
                worker.cancel(request_id)
