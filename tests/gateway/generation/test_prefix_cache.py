"""Conversations hit the prefix cache on every kind of model, across a gateway restart too."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.gateway import Gateway, wait_for
from tests.support.models import KINDS, write_kind

# The generation prompt opens a think block, which later prompts leave out of that turn.
THINKING = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<deliberate at some length>{% endif %}"
)
SYSTEM = {"role": "system", "content": "Answer briefly, and mind your manners. " * 10}


def ask(gateway, kind, *texts, max_tokens=20):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    reply = gateway.openai.chat.completions.create(
        model=kind, messages=[SYSTEM, *turns], max_tokens=max_tokens, temperature=0
    )
    usage = reply.usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, reply.choices[0].message


@pytest.mark.parametrize("kind", KINDS)
def test_later_questions_and_turns_are_cached(tmp_path, kind):
    model = f"{kind}={write_kind(tmp_path / 'model', kind, THINKING)}"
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


def test_memory_levels_off_over_growing_conversations_and_an_unload_saves_them(tmp_path):
    model = f"hybrid={write_kind(tmp_path / 'model', 'hybrid')}"

    def converse(number):
        talk = [f"Conversation {number}."]
        for turn in range(3):
            length, *_ = ask(gateway, "hybrid", *talk, max_tokens=1)
            talk += ["Yes.", f"Question {turn}?"]
        return talk[:-2], length

    def memory_after(numbers):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(converse, numbers))
        worker = wait_for(lambda: (found := gateway.worker("hybrid"))["running"] == 0 and found)
        assert worker["pages_used"] == 0
        pids = (gateway.process.pid, worker["pid"])
        return worker["memory_bytes"], sum(psutil.Process(pid).memory_info().rss for pid in pids)

    with Gateway(model, "--kv-memory", "512KB", "--memory", "12MB") as gateway:
        arrays, resident = memory_after(range(24))
        later_arrays, later_resident = memory_after(range(24, 48))
        assert later_arrays < 1.1 * arrays
        assert later_resident < resident + 10 * 1024**2

        talk, length = converse(48)
        gateway.http.post("/v1/models/hybrid/unload").raise_for_status()
        assert ask(gateway, "hybrid", *talk)[1] >= length - 32
        assert gateway.worker("hybrid")["restore_seconds"] > 0
