"""A puppet that thinks, has its agent run one command, and says whether all of that came back."""

import json
from pathlib import Path

from tests.support.puppet import cue, write_puppet

THOUGHT = "The shell can work it out."
COMMAND, RESULT = "echo answer-$((6*7))", "answer-42"  # only running it gives the result
SUCCESS = "The tool ran."

_SHELLS = {"Bash": "command", "exec_command": "cmd", "bash": "command"}  # and their argument

# ChatML, with think blocks and JSON calls.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    "</tools>\nCall one as JSON inside <tool_call></tool_call>.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}"
    "<think>\n{{ message.reasoning_content }}\n</think>\n\n"
    "{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)

_CUES = (
    "{% if add_generation_prompt %}"
    "{% set results = messages | selectattr('role', 'eq', 'tool') | map(attribute='content') %}"
    "{% set results = results | list %}"
    "{% set thoughts = messages | map(attribute='reasoning_content', default='') | join %}"
    f"{{% set shells = (tools or []) | map(attribute='function.name') | select('in', {[*_SHELLS]})"
    " | list %}"
    f"{{% if results and {RESULT!r} not in results | join %}}{cue('unrun')}"
    f"{{% elif results and {THOUGHT!r} not in thoughts %}}{cue('forgot')}"
    f"{{% elif results %}}{cue('success')}"
    f"{{% elif shells %}}{cue('{{ shells[0] }}')}"
    f"{{% else %}}{cue('aside')}{{% endif %}}{{% endif %}}"
)


def thinking(text: str) -> list[str]:
    return ["<think>", "\n", text, "\n", "</think>", "\n\n"]


def calling(name: str, **arguments: object) -> list[str]:
    call = json.dumps({"name": name, "arguments": arguments})
    pieces = [call[start : start + 9] for start in range(0, len(call), 9)]
    return ["<tool_call>", "\n", *pieces, "\n", "</tool_call>"]


def write_agent_puppet(folder: Path) -> None:
    scripts = {
        name: thinking(THOUGHT) + calling(name, **{argument: COMMAND})
        for name, argument in _SHELLS.items()
    }
    scripts |= {
        "success": [SUCCESS],
        "unrun": ["The tool's result is wrong."],
        "forgot": ["The reasoning did not come back."],
        "aside": ["A title"],
    }
    # A token is a byte, so prompts run to 60,000. One narrow head keeps them quick on a CPU.
    narrow = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4}
    write_puppet(
        folder, scripts, template=TEMPLATE + _CUES, max_position_embeddings=262_144, **narrow
    )
