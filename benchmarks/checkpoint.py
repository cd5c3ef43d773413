"""Write a random-weight checkpoint of a real model's shape, for timing without a download."""

import importlib
import json
from itertools import chain, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import click
import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.shapes import SHAPES, narrow
from gateway.bench.workloads import TASK, WORDS

COMMON = {
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
    "transformers_version": "5.7.0",  # without one, it warns of a fault in old tokenizers
}

_EOS = "<|endoftext|>"
_SPECIALS = [_EOS, "<|system|>", "<|user|>", "<|assistant|>"]
_NOT_WORDS = [*_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
_TEMPLATE = (
    "{% for message in messages %}"
    "<|{{ message.role }}|>{{ message.content }}<|endoftext|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_LOGIT_SPREAD = 3.0


def write_checkpoint(
    folder: Path, shape: dict[str, Any], bits: int | None = None, puppet: bool = False
) -> None:
    config: dict[str, Any] = COMMON | shape | ({"tie_word_embeddings": False} if puppet else {})
    architecture = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = architecture.Model(architecture.ModelArgs.from_dict(config))

    # Shrinking the head's rows for bytes and specials holds their logits near zero, far below the
    # likely words. So a reply is all visible text, and never ends early.
    vocabulary, width = config["vocab_size"], config["hidden_size"]
    gain = mx.where(mx.arange(vocabulary) < len(_NOT_WORDS), 0.01, 1.0)[:, None]
    rows = mx.random.normal((vocabulary, width), scale=_LOGIT_SPREAD / width**0.5)
    model.model.embed_tokens.weight = rows * gain
    if not config["tie_word_embeddings"]:
        # So token n is followed by n + 1, as far as the layers between leave it alone.
        getattr(model, "language_model", model).lm_head.weight = mx.roll(rows, 1, axis=0) * gain
    if puppet:  # Every layer is computed, but adds nothing.
        for layer in model.layers:
            for last in (layer.self_attn.o_proj, layer.mlp.down_proj):
                last.weight = mx.zeros_like(last.weight)

    model.set_dtype(getattr(mx, config["dtype"]))
    if bits:
        model, config = quantize_model(model, config, 64, bits)  # It keeps routers in 8 bits.
    weights = dict(tree_flatten(model.parameters()))
    for weight in weights.values():
        mx.eval(weight)  # one at a time, or all their float32 originals would exist at once
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(folder, vocabulary)


def write_tokenizer(folder: Path, size: int) -> None:
    """A token a word, for the benchmark's prompts and for replies that are sent back."""
    # Real merges, a letter at a time: transformers rebuilds some models' tokenizers from them.
    stems = (word[:end] for word in (*WORDS, *TASK.split()) for end in range(1, len(word) + 1))
    made_up = ("".join(word) for n in range(1, 5) for word in product(ascii_lowercase, repeat=n))
    words = list(dict.fromkeys(f"Ġ{word}" for word in chain(stems, made_up)))
    del words[size - len(_NOT_WORDS) :]
    vocabulary = {piece: index for index, piece in enumerate([*_NOT_WORDS, *words])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    # With the prefix, a reply encodes to the same ids whether or not a server trims its start.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_prefix_space": True,
        "eos_token": _EOS,
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


@click.command(help=__doc__)
@click.argument("shape", type=click.Choice(list(SHAPES)))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--bits", type=click.Choice([4, 8]), help="Quantise the weights.")
@click.option("--puppet", is_flag=True, help="Make it count through its vocabulary.")
@click.option("--layers", type=click.IntRange(1), help="In place of the shape's own number.")
@click.option("--narrow", "narrowed", is_flag=True, help="Make each layer tiny, for a CPU.")
def main(
    shape: str, folder: Path, bits: int | None, puppet: bool, layers: int | None, narrowed: bool
) -> None:
    sizes = narrow(SHAPES[shape]) | {"dtype": "float32"} if narrowed else SHAPES[shape]
    depth = {"num_hidden_layers": layers} if layers else {}
    write_checkpoint(folder, sizes | depth, bits, puppet)


if __name__ == "__main__":
    main()
