"""The length of a prompt, without a reply."""

import asyncio

from gateway.fleet.claim import Claim
from gateway.fleet.router import Fleet
from gateway.generation.prepare import tokenize
from gateway.text.conversation import Conversation


async def count_tokens(fleet: Fleet, model: str | None, conversation: Conversation) -> int:
    """What `Usage.prompt_tokens` would be. It waits for the tokenizer, but not for the weights."""
    with Claim(fleet.find(model), 1) as claim:
        serving = await claim.forecast()
    tokens, *_ = await asyncio.to_thread(tokenize, conversation, serving)
    return len(tokens)
