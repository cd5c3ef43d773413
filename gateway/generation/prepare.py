"""From a request to frames that a worker can trust."""

import itertools

from msgspec.structs import replace

from gateway.errors import Invalid, PromptTooLong
from gateway.fleet.model import Serving
from gateway.generation.request import Prompt, Request
from gateway.generation.sampling import resolve, seed_for
from gateway.text.conversation import Conversation
from protocol.frames import Generate

_ids = itertools.count(1)


def prepare(request: Request, serving: Serving) -> list[Generate]:
    """One frame for each choice, prompt by prompt. Slow, so call it in a thread."""
    ready = serving.ready
    sampling = resolve(request.sampling, serving.checkpoint.generation_config, ready.vocab_size)
    frames = []
    for prompt in request.prompts:
        tokens, checkpoints = tokenize(prompt, serving)
        room = ready.context - len(tokens)
        if room < 1:
            raise PromptTooLong(len(tokens), ready.context)
        if not tokens:
            raise Invalid("the prompt is empty; expected at least one token", param="prompt")
        if min(tokens) < 0 or max(tokens) >= ready.vocab_size:
            raise Invalid(
                f"the prompt has a token outside this model's ids, 0 to {ready.vocab_size - 1}",
                param="prompt",
            )
        frames += [
            Generate(
                id=next(_ids),
                prompt=tokens,
                max_tokens=min(request.max_tokens or room, room),
                sampling=replace(sampling, seed=seed_for(request.sampling.seed, choice)),
                logprobs=request.logprobs,
                ignore_eos=request.ignore_eos,
                checkpoints=checkpoints,
            )
            for choice in range(request.n)
        ]
    return frames


def tokenize(prompt: Prompt, serving: Serving) -> tuple[list[int], list[int]]:
    """The prompt's tokens, and the offsets in them that are worth a checkpoint."""
    template, tokenizer = serving.checkpoint.template, serving.checkpoint.tokenizer
    context = serving.ready.context
    if isinstance(prompt, str):
        return tokenizer.encode(prompt, context, add_special=True), []
    if not isinstance(prompt, Conversation):
        return prompt, []

    def encode(text: str) -> list[int]:  # a template writes its own special tokens
        return tokenizer.encode(text, context, add_special=False)

    text = template.render(prompt)
    tokens = encode(text)
    if not serving.ready.needs_checkpoints or len(tokens) >= context:
        return tokens, []
    system, messages = template.boundaries(prompt, text)
    # One less, since the token at a cut can merge with whatever follows it.
    offsets = len(encode(text[:system])) - 1, len(tokens) - len(encode(text[messages:])) - 1
    return tokens, [offset for offset in offsets if offset > 0]
