"""Bytes a parameter, after a step and at its peak, on the CPU: python -m benchmarks.memory

Under `torchrun --nproc-per-node 4`, those of each rank under FSDP2, and its traffic.
"""

import gc
import logging
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.profiler import ProfilerActivity, profile

import te_overlay

MODELS = {
    "SmolLM2-135M": lambda: transformers.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
    ),
    "distilgpt2": lambda: transformers.GPT2Config(n_layer=6),
    "Mixtral, 26M": lambda: transformers.MixtralConfig(
        vocab_size=1024, hidden_size=256, intermediate_size=1024, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=2,
    ),
}  # fmt: skip
SHARDED = {
    "Llama, 26M": lambda: transformers.LlamaConfig(
        vocab_size=1024, hidden_size=512, intermediate_size=1408, num_hidden_layers=8,
        num_attention_heads=8,
    )
}  # fmt: skip
TOKENS = torch.arange(128)[None]


def live_bytes():
    gc.collect()
    plain = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    storages = (x.untyped_storage() for x in plain if not x.is_meta)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def prepared(config, level):
    model = transformers.AutoModelForCausalLM.from_config(config)
    if dist.is_initialized():
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    if level == "AdamW":
        return model, torch.optim.AdamW(model.parameters(), fused=True)
    second = torch.uint8 if level == "O2, FP8 moments" else torch.float16
    te_overlay.convert(model)
    return model, te_overlay.LBAdamW(model.parameters(), exp_avg_sq_dtype=second)


def step(model, optimizer):
    optimizer.zero_grad()
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    optimizer.step()


def peak_over(job):
    """Above what was in use when it began."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        job()
    events = [each for each in trace.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return torch.tensor([0, *changes]).cumsum(0).max().item()


def traffic_of(job):
    """The bytes of what is gathered, and of what is reduced."""
    sizes = {}

    def counting(kind, old_name):
        name = f"{kind}_single" if hasattr(dist, f"{kind}_single") else old_name
        collective, sizes[kind] = getattr(dist, name), 0

        def call(*args, **kwargs):
            sizes[kind] += max(x.nbytes for x in (*args, *kwargs.values()) if torch.is_tensor(x))
            return collective(*args, **kwargs)

        return mock.patch.object(dist, name, call)

    with (
        counting("all_gather", "all_gather_into_tensor"),
        counting("reduce_scatter", "reduce_scatter_tensor"),
    ):
        job()
    return list(sizes.values())


def row(config, level):
    before = live_bytes()
    model, optimizer = prepared(config, level)
    traffic = traffic_of(lambda: step(model, optimizer))
    held = live_bytes() - before
    optimizer.zero_grad()
    peak = live_bytes() - before + peak_over(lambda: step(model, optimizer))
    count = sum(param.numel() for param in model.parameters())
    return [size / count for size in (held, peak, *(traffic if dist.is_initialized() else ()))]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    for name, config in (SHARDED if dist.is_initialized() else MODELS).items():
        for level in ("AdamW", "O2", "O2, FP8 moments"):
            cells = " | ".join(f"{each:.2f}" for each in row(config(), level))
            if not dist.is_initialized() or dist.get_rank() == 0:
                print(f"| {name} | {level} | {cells} |", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
