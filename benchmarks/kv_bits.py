"""What 8-bit pages gain in capacity and cost in perplexity."""

import math
from array import array
from dataclasses import replace

import click
import mlx.core as mx
from tokenizers import Tokenizer

from protocol.frames import PAGE_SIZE
from protocol.models import ModelRef
from worker.cache.geometry import Geometry, pages_for
from worker.cache.lease import Lease
from worker.model.layout import Layout
from worker.model.load import Model, load
from worker.model.paged import PagedRunner
from worker.model.span import Span

_POOL = 1 << 30

# Fixed here, so that the figure can be repeated. Not a famous text, which a model would recite.
_TEXT = """\
The ferry left the island at six, before the bakery had opened, and Marta had to cross on an empty \
stomach. She carried two crates of apple cuttings, wrapped in wet sacking, and a notebook in which \
her grandfather had listed every tree in the old orchard. Most of those trees were gone now. A \
storm had taken the north row, and the rest had been left too long without pruning. But eleven \
varieties still bore fruit, and three of them grew nowhere else.

On the mainland she was met by a nurseryman called Oskar, who looked at the cuttings for a long \
time and said that they had been taken too late in the winter. Half would fail, he thought, and \
perhaps more. He explained that an apple does not come true from seed, so the only way to keep a \
variety is to join a piece of it to the roots of another tree. The cut must be clean, the two \
green layers under the bark must touch, and the joint must be bound tightly and kept from drying.

They worked in his shed until dark. Marta read the names from the notebook, Oskar made the cuts, \
and his daughter wrote the labels. By the end of the day there were ninety grafts standing in \
buckets of damp sand. Marta missed the last ferry and slept on a bench beside the stove.

In May a letter reached the island. Fifty-two of the ninety grafts had come into leaf, Oskar \
wrote, and among them were all three of the varieties that grew nowhere else. He asked whether \
she wanted the young trees back in the autumn, or whether the north row should wait another year. \
Marta opened her grandfather's notebook, turned to the first empty page, and began a new list.
"""


@click.command(help=__doc__)
@click.argument("model", type=ModelRef.parse)
def main(model: ModelRef) -> None:
    folder = model.locate(download=True)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(_TEXT).ids
    plain = load(folder)
    models = plain, replace(plain, kv_bits=8)
    before, after = (
        Geometry.fit(Layout(each).footprint(), _POOL, _POOL, 0).pages * PAGE_SIZE for each in models
    )
    click.echo(f"tokens in 1 GB: {before}, and {after} in 8 bits ({after / before:.2f}x)")

    plain.module.set_dtype(mx.float32)  # so that the pages are the only rounding
    exact, packed = (_logprobs(each, tokens[:-1]) for each in models)
    following = mx.array(tokens[1:])[:, None]
    base, cost = (
        math.exp(-float(mx.take_along_axis(each, following, axis=1).mean()))
        for each in (exact, packed)
    )
    click.echo(
        f"perplexity of {len(following)} tokens: {base:.3f}, and {cost:.3f} in 8 bits "
        f"({cost / base - 1:+.2%})"
    )
    divergence = float((mx.exp(exact) * (exact - packed)).sum(axis=1).mean())
    same = float(mx.equal(exact.argmax(axis=1), packed.argmax(axis=1)).mean())
    click.echo(f"mean KL divergence {divergence:.5f}; same likeliest token {same:.1%}")


def _logprobs(model: Model, tokens: list[int]) -> mx.array:
    """Every position reads its keys and values back from the pages, as it does in service."""
    runner, pages = PagedRunner(model, "portable"), 1 + pages_for(len(tokens), PAGE_SIZE)
    runner.reserve(pages, pages)
    table = array("i", range(1, pages))
    logits = runner.decode([Span(Lease(table, table), 0, len(tokens))], mx.array(tokens))
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    mx.eval(logprobs)
    return logprobs


if __name__ == "__main__":
    main()
