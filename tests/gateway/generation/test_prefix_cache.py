"""Conversations hit the prefix cache on every kind of model, across a gateway restart too."""

import pytest

from tests.support.gateway import Gateway
from tests.support.models import write_model
from tests.worker.test_disk import KINDS

# The generation prompt opens a think block, which later prompts leave out of that turn.
THINKING = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<deliberate at some length>{% endif %}"
)
SYSTEM = {"role": "system", "content": "Answer briefly, and mind your manners. " * 10}


def ask(gateway, kind, *texts):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    reply = gateway.openai.chat.completions.create(
        model=kind, messages=[SYSTEM, *turns], max_tokens=20, temperature=0
    )
    usage = reply.usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, reply.choices[0].message


@pytest.mark.parametrize("kind", KINDS)
def test_later_questions_and_turns_are_cached(tmp_path, kind):
    model = f"{kind}={write_model(tmp_path / 'model', template=THINKING, **KINDS[kind])}"
    generation_prompt = len("_assistant\n<deliberate at some length>")
    talk = ["What is a rootstock for? " * 3]
    with Gateway(model, home=tmp_path) as gateway:
        before, cached, _ = ask(gateway, kind, *talk)
        assert cached == 0
        assert ask(gateway, kind, "Another question")[1] >= 0.9 * 400
        for turn in range(2):
            talk += [f"Answer {turn}. " * 5, f"Question {turn}? " * 5]
            length, cached, answer = ask(gateway, kind, *talk)
            assert cached >= before - generation_prompt - 16
            before = length
    with Gateway(model, home=tmp_path) as gateway:
        _, cached, again = ask(gateway, kind, *talk)
        assert cached >= before - generation_prompt - 16
        assert again == answer
