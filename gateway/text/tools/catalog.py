"""Every format, and which of them a template uses."""

import re

from gateway.text.tools.borrowed import Borrowed
from gateway.text.tools.format import Format
from gateway.text.tools.gemma4 import FunctionGemma, Gemma4
from gateway.text.tools.harmony import Harmony
from gateway.text.tools.hermes import Hermes, Plain
from gateway.text.tools.llama3 import Llama3
from gateway.text.tools.mistral import Mistral
from gateway.text.tools.pythonic import Pythonic
from gateway.text.tools.tagged import Glm, Longcat, QwenXml

PLAIN = Plain()
_OWN = (
    *(Hermes(), QwenXml(), Glm(), Llama3(), Mistral(), Gemma4(), Harmony(), PLAIN),
    *(FunctionGemma(), Longcat(), Pythonic()),  # mlx-lm's parsers of these change some arguments
)
_BORROWED = (
    Borrowed(
        "kimi_k2",
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|><|tool_call_argument_begin|><|tool_call_end|>",
    ),
    Borrowed("kimi_k3", "<|open|>tools<|sep|>"),
    Borrowed("minicpm5", "<function name=", "<param name=</param>"),
    Borrowed("minimax_m2", "<minimax:tool_call>"),
    Borrowed("muse_spark", "<atem:function_calls>"),
)
FORMATS: dict[str, Format] = {each.name: each for each in (*_OWN, *_BORROWED)}


def recognise(rendered: str) -> Format:
    """`rendered` is what a template makes of a call to the tool "probe"."""
    matches = [each for each in _OWN if re.search(each.signature, rendered)]
    return next(iter([*matches, *(each for each in _BORROWED if each.opener in rendered)]), PLAIN)
