"""Which weights are converted, and what their layers then compute."""

import copy

import pytest
import torch
from torch import nn

import te_overlay
from te_overlay import ScalingParameter
from te_overlay.nn.recipes import RECIPES
from tests import reference
from tests.helpers import relative_error, snapshot, through_a_file

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 96}


def language_model(name, **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    wide = {"intermediate_size": 128, "num_key_value_heads": 2, **SIZES}
    config = {
        "gpt2": lambda: transformers.GPT2Config(
            n_positions=32, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **SIZES
        ),
        "llama": lambda: transformers.LlamaConfig(tie_word_embeddings=True, **wide),
        "mixtral": lambda: transformers.MixtralConfig(num_local_experts=4, **wide),
    }[name]()
    config.use_cache = False
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    model.loss_type = "ForCausalLM"
    return model


def loss_and_gradients(model, forward=None):
    tokens = torch.arange(48).view(2, 24)
    model.zero_grad()
    (loss := (model if forward is None else forward)(tokens, labels=tokens).loss).backward()
    return loss.item(), torch.cat([snapshot(p.grad).flatten() for p in model.parameters()])


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {}), ("llama", {}), *(("mixtral", {"experts_implementation": kind}) for kind in ("eager", "grouped_mm"))],
)  # fmt: skip
def test_whole_models(name, options, caplog, monkeypatch):
    plain = language_model(name, **options)
    model, optimizer = te_overlay.initialize(copy.deepcopy(plain), None, "O2")
    converted = [p for p in model.parameters() if isinstance(p, ScalingParameter)]
    assert [
        n
        for n, p in model.named_parameters()
        if p.ndim > 1 and not isinstance(p, ScalingParameter) and "gate.w" not in n
    ] == []
    (message,) = [record.message for record in caplog.records if "converted" in record.message]
    assert f"{sum(p.numel() for p in converted):,} of" in message and "Norm.weight" in message

    quantized = []
    recipe = RECIPES["fp8"]
    spy = lambda x, *usage: quantized.append(x.codes.untyped_storage()) or recipe.weight(x, *usage)  # noqa: E731
    monkeypatch.setitem(RECIPES, "fp8", recipe._replace(weight=spy))
    (loss, gradients), (expected_loss, expected) = map(loss_and_gradients, (model, plain))
    assert (
        loss == pytest.approx(expected_loss, rel=2e-3)
        and relative_error(gradients, expected) < 0.15
    )
    embeddings_and_head = {"gpt2": 2, "llama": 1, "mixtral": 2}[name]
    assert len(set(map(id, quantized))) == len(converted) - embeddings_and_head

    optimizer.step()
    stored = [x for p in converted for x in (p, p.grad, *optimizer.state[p].values())]
    assert sum(getattr(x, "nbytes", 0) for x in stored) < 6.11 * sum(p.numel() for p in converted)
    for twin in (copy.deepcopy(model), through_a_file(model, weights_only=False)):
        assert loss_and_gradients(twin)[0] == loss_and_gradients(model)[0]


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("tokens", [14, 112, 120])
def test_the_head_does_not_scale_every_gradient(name, tokens):
    """Quantized, the nearly equal gradients of its targets would all be rounded the same way."""
    plain, x = language_model(name), torch.randint(96, (1, tokens + 1))
    model = te_overlay.convert(copy.deepcopy(plain))
    for each in (model, plain):
        each(x, labels=x).loss.backward()
    ours, theirs = (each.model.norm.weight.grad.norm().item() for each in (model, plain))
    assert ours == pytest.approx(theirs, rel=0.03)


@pytest.mark.parametrize(
    ("name", "recipe"), [("llama", "fp8"), ("llama", "mxfp8"), ("llama", None), ("gpt2", "fp8")]
)
def test_a_model_is_one_graph(name, recipe):
    torch.compiler.reset()
    model = te_overlay.convert(language_model(name), recipe)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    optimizer = te_overlay.LBAdamW(model.parameters(), lr=1e-2)
    for step in range(3):
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            loss, gradients = loss_and_gradients(model, compiled)
        expected_loss, expected = loss_and_gradients(model)
        assert (
            loss == pytest.approx(expected_loss, rel=1e-4)
            and relative_error(gradients, expected) < 0.02
        )
        optimizer.step()
        next(iter(model.state_dict().values())).mul_(1.5)  # The graph must see this too.


def test_it_compiles_while_gradients_exist():
    torch.compiler.reset()
    layer, x = te_overlay.convert(nn.Linear(40, 24)), torch.randn(9, 40)
    layer(x).sum().backward()
    once = snapshot(layer.weight.grad)
    torch.compile(layer, fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert relative_error(layer.weight.grad, 2 * once) < 2**-5


@pytest.mark.parametrize("recipe", RECIPES)
def test_inductor_and_autocast(recipe):
    torch.compiler.reset()
    layer, x = (
        te_overlay.convert(nn.Linear(40, 24), recipe),
        torch.randn(2, 9, 40, requires_grad=True),
    )
    with torch.autocast("cpu"):
        results = [job(x) for job in (layer, torch.compile(layer, fullgraph=True))]
    assert relative_error(*results) < 2**-8  # Inductor adds the bias before it rounds.
    gradients = [torch.autograd.grad(y.float().sum(), layer.weight)[0] for y in results]
    assert results[0].dtype == torch.bfloat16
    assert relative_error(*gradients) < (0.3 if recipe == "nvfp4" else 1e-3)  # It rounds at random.


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8_blocks"])
def test_block_recipes_quantize_each_operand_along_its_sum(device, recipe):
    def rounded(x, is_weight=False):
        if recipe == "mxfp8":
            return reference.mx_quantize(x, "e4m3")[2].float()
        return reference.float32_blocks(x, "e4m3", (128 if is_weight else 1, 128), True)[2]

    layer = te_overlay.convert(nn.Linear(150, 140, bias=False, device=device), recipe)
    x, upstream, w = torch.randn(200, 150), torch.randn(200, 140), snapshot(layer.weight)
    result = layer(inp := x.to(device).requires_grad_())
    actual = [result, *torch.autograd.grad(result, (inp, layer.weight), upstream.to(device))]
    expected = [
        rounded(x) @ rounded(w, True).t(),
        rounded(upstream) @ rounded(w.t(), True).t(),
        rounded(upstream.t()) @ rounded(x.t()).t(),
    ]
    assert max(map(relative_error, actual, expected)) < (1e-6 if device == "cpu" else 1e-3)


def test_filters_and_shared_weights(caplog):
    model = nn.Sequential(
        nn.Embedding(8, 8), *(nn.Linear(8, 8) for _ in range(3)), nn.Embedding(8, 8, sparse=True)
    )
    model[1].weight, model[2].use_fp32_linear = model[0].weight, True
    te_overlay.convert(model, filter=lambda module, name: name != "1")
    assert [isinstance(m.weight, ScalingParameter) for m in model] == [False] * 3 + [True, False]
    assert "converted 64 of 280 parameters" in caplog.text and "excluded (128)" in caplog.text
    with pytest.raises(ValueError, match="fp8, fp8_blocks, mxfp8, nvfp4"):
        te_overlay.convert(model, "int8")


def test_a_weight_that_is_in_use_is_refused_before_any_change():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for hold in (
        lambda: model[1].weight[0],
        lambda: model[1](torch.ones(1, 4, requires_grad=True)),
    ):
        held = hold()
        with pytest.raises(ValueError, match="still refers to it"):
            te_overlay.convert(model)
        assert type(model[0].weight) is nn.Parameter
        del held
    (loss := model(torch.ones(4)).sum()).backward()
    gradient = model[0].weight.grad
    assert te_overlay.convert(model)[0].weight.grad is gradient and loss.grad_fn


def test_a_replaced_weight_is_noticed():
    layer = te_overlay.convert(nn.Linear(4, 4))
    assert (
        torch.func.functional_call(
            layer, {"weight": torch.eye(4), "bias": torch.zeros(4)}, torch.ones(4)
        ).sum()
        == 4
    )
    layer.load_state_dict(layer.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="was replaced"):
        layer(torch.ones(4))
    assert te_overlay.convert(layer)(torch.ones(4)).shape == (4,)


def test_a_gradient_penalty_is_right_and_other_second_derivatives_raise():
    plain = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    model, x = te_overlay.convert(copy.deepcopy(plain)), torch.randn(64, 32, requires_grad=True)
    for each in (model, plain):
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()
    for index in (0, 2):
        assert relative_error(model[index].weight.grad, plain[index].weight.grad) < 0.1

    (of_weight,) = torch.autograd.grad(model[2](x).sum(), model[2].weight, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(of_weight.square().sum() + x.sum(), x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    plain = nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 16))
    model = te_overlay.convert(copy.deepcopy(plain))
    tokens = torch.nested.nested_tensor([torch.arange(3), torch.arange(9)], layout=layout)
    results = []
    for each in (model, plain):
        with torch.set_grad_enabled(layout == torch.jagged):
            hidden = each[0](tokens)
        result = torch.cat((each[1](hidden) + each[1](hidden)).unbind())
        results.append((result, *torch.autograd.grad(result.square().sum(), each[1].weight)))
    assert max(map(relative_error, *results)) < 0.08


@pytest.mark.parametrize("training", [False, True])
def test_torchs_transformer(training):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    plain = nn.TransformerEncoder(layer, 2).train(training)
    model, x = te_overlay.convert(copy.deepcopy(plain)), torch.randn(2, 7, 32)
    with torch.set_grad_enabled(training):
        assert relative_error(model(x), plain(x)) < 0.03
    assert all(isinstance(p, ScalingParameter) == (p.ndim == 2) for p in model.parameters())


@pytest.mark.parametrize("uses_lora", [False, True])
def test_hugging_faces_trainer_resumes_bit_for_bit(tmp_path, uses_lora):
    transformers, peft, _ = map(pytest.importorskip, ("transformers", "peft", "accelerate"))
    data = [
        {"input_ids": row, "labels": row} for row in torch.arange(16)[:, None] + torch.arange(12)
    ]

    def train(checkpoint):
        model = language_model("llama")
        if uses_lora:
            model = peft.get_peft_model(
                model, peft.LoraConfig(target_modules=["q_proj", "up_proj"])
            )
        trained = [p for p in model.parameters() if p.requires_grad]
        model, optimizer = te_overlay.initialize(model, torch.optim.AdamW(trained, 1e-2), "O2")
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=8, save_steps=4, logging_steps=1, per_device_train_batch_size=4,
            gradient_accumulation_steps=2, use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return model, [row["loss"] for row in trainer.state.log_history if "loss" in row]

    (first, losses), (resumed, _) = train(None), train(str(tmp_path / "checkpoint-4"))
    assert losses[-1] < losses[0] - 0.05
    assert all(p.value.dtype == torch.float16 for p in resumed.parameters() if p.ndim == 2)
    torch.testing.assert_close(resumed.state_dict(), first.state_dict(), rtol=0, atol=0)
