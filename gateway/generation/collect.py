"""A whole reply is the event stream, collected, so the two modes can't disagree."""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass

from gateway.generation.events import Event, Finished, Started, Text, Usage


@dataclass(frozen=True)
class Whole:
    started: Started
    choices: list[tuple[Text, Finished]]  # in order
    usage: Usage


async def collect(stream: AsyncIterator[list[Event]]) -> Whole:
    texts: defaultdict[int, list[Text]] = defaultdict(list)
    ends: dict[int, Finished] = {}
    async for events in stream:
        for event in events:
            match event:
                case Text():
                    texts[event.choice].append(event)
                case Finished():
                    ends[event.choice] = event
                case Started():
                    started = event
                case Usage():
                    usage = event
    choices = [(_join(index, texts[index]), ends[index]) for index in sorted(ends)]
    return Whole(started, choices, usage)


def _join(choice: int, texts: list[Text]) -> Text:
    logprobs = [entry for text in texts for entry in text.logprobs]
    return Text(choice, "".join(text.text for text in texts), logprobs)
