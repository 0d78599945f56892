"""Trains a small mixture of experts, made of TE's modules, under two block-scaled recipes."""

import torch
from runs import parser_for, read_text, report, split, train
from torch import nn
from torch.nn import functional

import te_overlay  # noqa: F401 (the only line that differs from a plain TE program)

# isort: split
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

RECIPES = {
    "unquantized": None,
    "FP8 blocks": recipe.Float8BlockScaling(),
    "MXFP8": recipe.MXFP8BlockScaling(),
}
WIDTH, EXPERTS, CHOSEN, LENGTH = 96, 4, 2, 64


class Experts(nn.Module):
    """Each expert gets however many tokens choose it, without any padding."""

    def __init__(self):
        super().__init__()
        self.norm, self.router = te.RMSNorm(WIDTH), nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up = te.GroupedLinear(EXPERTS, WIDTH, 2 * WIDTH)
        self.down = te.GroupedLinear(EXPERTS, 2 * WIDTH, WIDTH)

    def forward(self, x):
        tokens = self.norm(x).flatten(0, 1)
        weights = self.router(tokens).softmax(1)
        is_chosen = weights >= weights.topk(CHOSEN).values[:, -1:]
        counts = is_chosen.sum(0).tolist()
        routed, places = te.moe_permute(tokens, is_chosen.int(), sum(counts))
        results = self.down(functional.gelu(self.up(routed, counts)), counts)
        return te.moe_unpermute(results, places, weights, tokens.shape).view_as(x)


class ByteModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, WIDTH), te.LayerNormLinear(WIDTH, 256)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.register_buffer("angles", te.RotaryPositionEmbedding(WIDTH // 4)(LENGTH))
        self.attention = te.MultiheadAttention(
            WIDTH, 4, attention_dropout=0, input_layernorm=True, qkv_format="bshd"
        )
        self.experts = Experts()

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = x + self.attention(x, rotary_pos_emb=self.angles[: tokens.shape[1]])
        return self.head(x + self.experts(x))


def run(name, arguments, rows, held_out):
    def loss_of(batch):
        with te.autocast(enabled=RECIPES[name] is not None, recipe=RECIPES[name]):
            logits = model(batch[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    torch.manual_seed(arguments.seed)
    model = ByteModel().to(arguments.device)
    batches = rows[torch.randint(len(rows), (arguments.steps, 8))]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    return train(name, model, optimizer, loss_of, batches, held_out.split(16))


if __name__ == "__main__":
    arguments = parser_for(__doc__, steps=600, plot="moe.png").parse_args()
    data = split(list(read_text(arguments.text).encode()), LENGTH, arguments.device)
    report({name: run(name, arguments, *data) for name in RECIPES}, arguments.plot)
