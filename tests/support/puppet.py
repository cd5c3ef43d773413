"""A real checkpoint that says what it is told to, through the real worker.

It is a one-layer llama whose attention and MLP add nothing, so the next token depends on the last
one alone. A prompt that ends on `cue(name)` is answered with that script, a token to a piece, and
then EOS. Any other prompt is answered with EOS.
"""

import mlx.core as mx
import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from tests.support.models import EOS, SPECIALS, TEMPLATE, write_model

_MARGIN = 40.0  # of the scripted token's logit over all others: sampling changes nothing
_VISIBLE = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
_SPELLING = dict(
    zip(
        [*_VISIBLE, *(byte for byte in range(256) if byte not in _VISIBLE)],
        sorted(pre_tokenizers.ByteLevel.alphabet()),
        strict=True,
    )
)


def cue(name):
    return f"<|cue:{name}|>"


def cue_template(names):
    """Jinja for the cue of the script that the last message's text names, else that of its role."""
    return (
        "{% set last = messages[-1] %}"
        f"<|cue:{{{{ last.content if last.content in {list(names)!r} else last.role }}}}|>"
    )


def write_puppet(folder, scripts, *, template=TEMPLATE, specials=(), **overrides):
    """Write a puppet for `scripts`, a dict from name to a list of pieces (text or bytes).

    `cue_template` is appended to `template`, unless that has cues of its own. `specials` become
    special tokens, which scripts may use as pieces. `overrides` go into the config, and
    can make it another architecture, such as a hybrid.

    A piece that was used before gets a twin token with the same text. A twin is never special, and
    its name in the vocabulary has a suffix that only the decoder removes, so under a grammar, and
    for bytes that aren't UTF-8, use each piece once.
    """
    names = [*sorted(_SPELLING.values()), *SPECIALS, *specials, *map(cue, scripts)]
    special = names[256:]
    vocabulary = {name: index for index, name in enumerate(names)}
    following = {}
    for name, pieces in scripts.items():
        token = vocabulary[cue(name)]
        for piece in pieces:
            data = piece if isinstance(piece, bytes) else piece.encode()
            spelt = piece if piece in special else "".join(_SPELLING[byte] for byte in data)
            if vocabulary.get(spelt) in (token, *following):
                spelt += f"⟦{len(vocabulary)}⟧"
            following[token] = vocabulary.setdefault(spelt, len(vocabulary))
            token = following[token]
        following[token] = EOS

    if "<|cue:" not in template:
        template += "{% if add_generation_prompt %}" + cue_template(scripts) + "{% endif %}"
    width = 64 * (len(following) // 64 + 1)
    shape = {"num_hidden_layers": 1, "hidden_size": width, "vocab_size": len(vocabulary)}
    write_model(folder, template=template, **shape | overrides)
    _write_tokenizer(folder, vocabulary, special)
    _rewire(folder / "model.safetensors", following)
    return folder


def _write_tokenizer(folder, vocabulary, special):
    tokenizer = Tokenizer(models.BPE(vocabulary, []))  # no merges: no text encodes to a long piece
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if any("⟦" in name for name in vocabulary):
        untwin = decoders.Replace(Regex(r"⟦\d+⟧"), "")
        tokenizer.decoder = decoders.Sequence([untwin, decoders.ByteLevel()])
    tokenizer.add_special_tokens([AddedToken(name, special=True) for name in special])
    tokenizer.save(str(folder / "tokenizer.json"))


def _rewire(path, following):
    weights = mx.load(str(path))
    mx.eval(weights)  # loading is lazy, and the file is about to be replaced
    shape, dtype = weights["lm_head.weight"].shape, weights["lm_head.weight"].dtype
    embedding, head = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    gain = _MARGIN / shape[1] ** 0.5  # the last norm stretches a one-hot row to this root
    embedding[:, 0], head[EOS, 0] = 1, gain
    for axis, (token, successor) in enumerate(following.items(), 1):
        embedding[token, 0], embedding[token, axis], head[successor, axis] = 0, 1, gain
    weights["model.embed_tokens.weight"] = mx.array(embedding).astype(dtype)
    weights["lm_head.weight"] = mx.array(head).astype(dtype)
    for name in weights:
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weights[name] = mx.zeros_like(weights[name])
    mx.save_safetensors(str(path), weights)
