"""From a request to frames that a worker can trust."""

import itertools

from msgspec.structs import replace

from gateway.errors import Invalid, PromptTooLong
from gateway.fleet.model import Serving
from gateway.generation.request import Prompt, Request
from gateway.generation.sampling import resolve, seed_for
from gateway.text.prompt import Conversation
from protocol.frames import Generate

_ids = itertools.count(1)


def prepare(request: Request, serving: Serving) -> list[Generate]:
    """One frame for each choice, prompt by prompt. Slow, so call it in a thread."""
    ready = serving.ready
    sampling = resolve(request.sampling, serving.checkpoint.generation_config, ready.vocab_size)
    frames = []
    for prompt in request.prompts:
        tokens = tokenize(prompt, serving)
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
            )
            for choice in range(request.n)
        ]
    return frames


def tokenize(prompt: Prompt, serving: Serving) -> list[int]:
    checkpoint, context = serving.checkpoint, serving.ready.context
    if isinstance(prompt, Conversation):  # a template writes its own special tokens
        text = checkpoint.template.render(prompt)
        return checkpoint.tokenizer.encode(text, context, add_special=False)
    if isinstance(prompt, str):
        return checkpoint.tokenizer.encode(prompt, context, add_special=True)
    return prompt
