"""What the training examples share: the text, the loop, and the report."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from tqdm import tqdm


def parser_for(description, steps, plot):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "text", nargs="?", type=Path, help="a UTF-8 file (default: Python's language reference)"
    )
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=plot)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def read_text(path):
    if path is None:
        # Some topics repeat others, and would leak into the held-out text.
        paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8: {error}") from error
    if "\0" in text:
        raise SystemExit(f"cannot read {path} as UTF-8: it holds zero bytes, as UTF-16 does")
    return text


def split(tokens, length, device):
    """Rows of `length` tokens: nine in ten to train on, and the rest held out."""
    if len(tokens) < 10 * length:
        raise SystemExit(
            f"the text has {len(tokens)} tokens, and at least {10 * length} are needed"
        )
    rows = torch.tensor(tokens, device=device).unfold(0, length, length)
    held_out = torch.arange(len(rows), device=device) % 10 == 9
    return rows[~held_out], rows[held_out]


def train(name, model, optimizer, loss_of, batches, held_out):
    """Returns each step's loss, and the held-out loss at the end."""
    steps, losses = len(batches), []
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (steps / 10 + 1), 1 - step / (steps + 1))
    )
    for batch in (bar := tqdm(batches, desc=name, mininterval=1)):
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        bar.set_postfix(loss=losses[-1], refresh=False)
    with torch.no_grad():
        return losses, torch.stack([loss_of(batch) for batch in held_out]).mean().item()


def report(runs, path):
    """The first run is the baseline."""
    (baseline_name, (_, baseline)), *_ = runs.items()
    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    print(f"\n{'':12} held-out loss  against {baseline_name}")
    for name, (losses, final) in runs.items():
        print(f"{name:12} {final:13.4f}  {final / baseline - 1:+.2%}")
        window = len(losses) // 40 + 1
        smooth = torch.tensor(losses).unfold(0, window, 1).mean(1) if losses else []
        axes.plot(smooth, linewidth=1, label=f"{name}: {final:.3f} held out")
    axes.set(xlabel="step", ylabel="training loss, smoothed")
    axes.legend()
    axes.figure.savefig(path, dpi=110)
    print(f"The plot is in {path}")
