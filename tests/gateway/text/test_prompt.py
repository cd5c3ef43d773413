import pytest
from transformers import AutoTokenizer

from gateway.errors import Invalid
from gateway.text.prompt import Conversation, Message, Template

TURN = "[{{ m.role }}:{{ m.content }}]"
RAISE = "{{ raise_exception('no') }}"
ROLES = ["system", "system", "user", "assistant", "system", "user"]
CONVERSATION = Conversation([Message(role, str(index)) for index, role in enumerate(ROLES)])
FOLDED = "[system:0\n\n1][user:2][assistant:3][user:4\n\n5]"


def render(folder, template):
    source = AutoTokenizer.from_pretrained(folder)
    source.chat_template = template
    return Template(source).render(CONVERSATION)


@pytest.mark.parametrize(
    ("objection", "reaction", "expected"),
    [
        ("false", "", "[system:0][system:1][user:2][assistant:3][system:4][user:5]"),
        ("m.role == 'system' and not loop.first", RAISE, FOLDED),
        ("m.role == 'system' and not loop.first", "", FOLDED),
        ("m.role == 'system'", RAISE, "[user:0\n\n1\n\n2][assistant:3][user:4\n\n5]"),
    ],
    ids=["takes them anywhere", "raises on later ones", "drops later ones", "has no such role"],
)
def test_system_messages_stay_in_place_under_any_template(tiny, objection, reaction, expected):
    body = "{% if " + objection + " %}" + reaction + "{% else %}" + TURN + "{% endif %}"
    assert render(tiny, "{% for m in messages %}" + body + "{% endfor %}") == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "use /v1/completions"), (RAISE, "refused.*no"), ("{{ 1 / 0 }}", "division")],
)
def test_a_missing_or_failing_template_is_a_clear_error(tiny, template, message):
    with pytest.raises(Invalid, match=message):
        render(tiny, template)
