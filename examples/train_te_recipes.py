"""Trains a small language model of TE 2 modules on ragged batches, under each recipe."""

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
    "delayed FP8": recipe.DelayedScaling(amax_history_len=16),
    "current FP8": recipe.Float8CurrentScaling(),
    "MXFP8": recipe.MXFP8BlockScaling(),
    "NVFP4": recipe.NVFP4BlockScaling(),
}
WIDTH, HEADS, LENGTH = 120, 4, 64  # The width is one that TE alone refuses.


class Block(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.qkv = te.LayerNormLinear(WIDTH, 3 * WIDTH, device=device)
        self.project = te.Linear(WIDTH, WIDTH, device=device)
        self.mlp = te.LayerNormMLP(WIDTH, 3 * WIDTH, device=device)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteModel(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH, device=device)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.position = nn.Parameter(0.05 * torch.randn(LENGTH, WIDTH, device=device))
        self.blocks = nn.Sequential(Block(device), Block(device))
        self.head = te.LayerNormLinear(WIDTH, 256, device=device)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) + self.position[: tokens.shape[1]]))


def ragged_batch(rows):
    count, length = torch.randint(7, 20, ()), torch.randint(LENGTH // 2, LENGTH, ())
    return rows[torch.randint(len(rows), (count,)), :length]


def run(name, arguments, rows, held_out):
    def loss_of(batch):
        with te.autocast(enabled=RECIPES[name] is not None, recipe=RECIPES[name]):
            logits = model(batch[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    torch.manual_seed(arguments.seed)
    model = ByteModel(arguments.device)
    batches = [ragged_batch(rows) for _ in range(arguments.steps)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    return train(name, model, optimizer, loss_of, batches, held_out.split(16))


if __name__ == "__main__":
    arguments = parser_for(__doc__, steps=1000, plot="te_recipes.png").parse_args()
    data = split(list(read_text(arguments.text).encode()), LENGTH, arguments.device)
    report({name: run(name, arguments, *data) for name in RECIPES}, arguments.plot)
