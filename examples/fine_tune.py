"""Fine-tunes a Hugging Face model on a text file: float32 AdamW, then in low bits.

Started with torchrun, it shards the model with FSDP2.
"""

import gc

import torch
import torch.distributed as dist
from runs import parser_for, read_text, report, split, train
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import te_overlay

LEVELS = ("float32", "O1", "O2", "O2-fp8")  # In the last, the second moment is FP8 too.

SMALL_LLAMA = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=344,
    num_hidden_layers=2,
    num_attention_heads=4,
)


def bytes_per_parameter(parameters, optimizer):
    """This rank's weights, gradients and optimizer states."""
    tensors = [x for p in parameters for x in (p, p.grad, *optimizer.state[p].values())]
    own = [getattr(x, "_local_tensor", x) for x in tensors if torch.is_tensor(x)]
    parts = [y for x in own for y in (x.packed.buffers() if hasattr(x, "packed") else [x])]
    return sum(x.nbytes for x in parts) / sum(p.numel() for p in parameters)


def shard(model):
    mesh = dist.device_mesh.init_device_mesh(model.device.type, (dist.get_world_size(),))
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)


def run(level, arguments, rows, held_out):
    gc.collect()  # The run before holds its model in a cycle.
    torch.manual_seed(arguments.seed)
    if arguments.from_scratch:
        model = AutoModelForCausalLM.from_config(SMALL_LLAMA)
        rate, batch, tested = 2e-3, 8, 400
    else:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        rate, batch, tested = 1e-4, 2, 24
    model.to(arguments.device).train()
    if dist.is_initialized():
        shard(model)
        torch.manual_seed(arguments.seed + dist.get_rank())  # For batches of its own.
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    if level == "O2-fp8":
        te_overlay.convert(model, arguments.recipe)
        optimizer = te_overlay.LBAdamW(model.parameters(), lr=rate, exp_avg_sq_dtype=torch.uint8)
    elif level != "float32":
        model, optimizer = te_overlay.initialize(model, optimizer, level, recipe=arguments.recipe)

    batches = rows[torch.randint(len(rows), (arguments.steps, batch))]
    held_out = held_out[:: len(held_out) // tested + 1].split(batch)
    result = train(level, model, optimizer, lambda x: model(x, labels=x).loss, batches, held_out)

    size = bytes_per_parameter(optimizer.param_groups[0]["params"], optimizer)
    print(f"{level}: {size:.2f} bytes a parameter")
    return result


if __name__ == "__main__":
    parser = parser_for(__doc__, steps=60, plot="fine_tune.png")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--from-scratch", action="store_true", help="a small Llama, on bytes")
    parser.add_argument("--levels", nargs="+", choices=LEVELS, default=LEVELS)
    parser.add_argument(
        "--recipe", default="fp8", type=lambda name: None if name == "none" else name
    )
    arguments = parser.parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo" if arguments.device == "cpu" else "nccl")
        if arguments.device != "cpu":
            torch.cuda.set_device(dist.get_node_local_rank())
    text = read_text(arguments.text)
    if arguments.from_scratch:
        tokens = list(text.encode())
    else:
        tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    data = split(tokens, 128, arguments.device)
    runs = {level: run(level, arguments, *data) for level in arguments.levels}
    if not dist.is_initialized() or dist.get_rank() == 0:
        report(runs, arguments.plot)
    if dist.is_initialized():
        dist.destroy_process_group()
