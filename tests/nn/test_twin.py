"""Random sequences of ordinary operations on a converted model and on a plain twin."""

import copy

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from torch import nn

import te_overlay
from tests.helpers import relative_error, snapshot, through_a_file

VIEWS = [
    lambda w: w, lambda w: w.data, lambda w: w.detach().t(), lambda w: w[2], lambda w: w[:, 3:9],
    lambda w: w.data.view(-1)[5::7], lambda w: w.data.diagonal(), lambda w: w.data.chunk(3)[1],
]  # fmt: skip
WRITES = [
    lambda x: x.mul_(0.9), lambda x: x.add_(0.01), lambda x: x.clamp_(-0.2, 0.2), lambda x: x.neg_(),
    lambda x: x.copy_(x * 1.1), lambda x: x.lerp_(torch.ones_like(x), 0.01), lambda x: x.fill_(0.125),
    lambda x: x.masked_fill_(torch.arange(x.shape[-1]) % 3 == 0, 0), lambda x: torch.tanh(x, out=x),
]  # fmt: skip
which = st.sampled_from(["0.weight", "1.weight"])


class Side:
    """One model, its two optimizers, and whatever the program holds on to."""

    def __init__(self, model, optimizer):
        self.model, self.adam = model, optimizer
        self.sgd = torch.optim.SGD(model.parameters(), lr=0.01)
        self.held, self.calls = [], []


class Twins(RuleBasedStateMachine):
    @initialize(level=st.sampled_from(["O1", "O2"]))
    def start(self, level):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Embedding(12, 40), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 12))
        plain[3].weight = nn.init.normal_(plain[0].weight, std=0.2)
        models = (copy.deepcopy(plain), plain)
        # A large eps keeps an update from hanging on the sign of a gradient that is nearly zero.
        ours, theirs = (torch.optim.AdamW(m.parameters(), lr=1e-2, eps=1e-1) for m in models)
        self.sides = [
            Side(*te_overlay.initialize(models[0], ours, level, recipe=None)),
            Side(plain, theirs),
        ]

    def each(self, action):
        for side in self.sides:
            with torch.no_grad():
                action(side)

    @rule(seed=st.integers(0, 3))
    def backward(self, seed):
        tokens = torch.randint(12, (16,), generator=torch.Generator().manual_seed(seed))
        for side in self.sides:
            nn.functional.cross_entropy(side.model(tokens), tokens.roll(1)).backward()

    @rule(name=st.sampled_from(["adam", "sgd"]))
    def step(self, name):
        self.each(lambda side: getattr(side, name).step())

    @rule(set_to_none=st.booleans())
    def zero_grad(self, set_to_none):
        self.each(lambda side: side.adam.zero_grad(set_to_none))

    @rule()
    def clip(self):
        self.each(lambda side: nn.utils.clip_grad_norm_(side.model.parameters(), 0.5))

    @rule(
        name=which,
        view=st.sampled_from(VIEWS),
        write=st.sampled_from(WRITES),
        of_gradient=st.booleans(),
    )
    def write(self, name, view, write, of_gradient):
        def action(side):
            weight = side.model.get_parameter(name)
            write(view(weight.grad if of_gradient and weight.grad is not None else weight))

        self.each(action)

    @rule(name=which, view=st.sampled_from(VIEWS[1:]))
    def hold_a_view(self, name, view):
        self.each(lambda side: side.held.append(view(side.model.get_parameter(name).detach())))

    @rule(name=which)
    def hold_a_state_dict(self, name):
        self.each(lambda side: side.held.append(side.model.state_dict()[name]))

    @rule(write=st.sampled_from(WRITES), drop=st.booleans())
    def write_to_what_is_held(self, write, drop):
        self.each(lambda side: side.held and write(side.held.pop() if drop else side.held[0]))

    @rule(name=which)
    def assign_data(self, name):
        def action(side):
            weight = side.model.get_parameter(name)
            side.held = [weight.detach() * 0.9]
            weight.data = side.held[0]

        self.each(action)

    @rule(name=which)
    def add_hooks(self, name):
        def action(side):
            weight, calls = side.model.get_parameter(name), side.calls
            weight.register_hook(lambda gradient: gradient * 0.5)
            weight.register_post_accumulate_grad_hook(lambda _: calls.append(name))

        self.each(action)

    @rule(by_pickle=st.booleans())
    def copy(self, by_pickle):
        for side in self.sides:
            side.adam.zero_grad()
            both = (side.model, side.adam)
            hooks = [p._backward_hooks for p in side.model.parameters() if p._backward_hooks]
            is_pickled = by_pickle and all(key < 0 for each in hooks for key in each)
            side.__init__(*(through_a_file(both, False) if is_pickled else copy.deepcopy(both)))

    @rule()
    def save_and_load(self):
        def action(side):
            states = through_a_file([side.model.state_dict(), side.adam.state_dict()])
            nn.init.zeros_(side.model[1].weight)
            side.model.load_state_dict(states[0]), side.adam.load_state_dict(states[1])

        self.each(action)

    @rule(dtype=st.sampled_from([torch.float32, torch.float16, torch.float64]))
    def change_dtype_and_back(self, dtype):
        def action(side):
            side.held = []
            side.model.to(dtype).float()

        self.each(action)

    @invariant()
    def agree(self):
        ours, theirs = self.sides
        assert ours.calls == theirs.calls
        for actual, expected in zip(ours.held, theirs.held, strict=True):
            torch.testing.assert_close(snapshot(actual), expected, rtol=0.01, atol=0.003)
        for actual, expected in zip(
            ours.model.parameters(), theirs.model.parameters(), strict=True
        ):
            assert isinstance(actual, te_overlay.ScalingParameter) == (actual.ndim == 2)
            torch.testing.assert_close(snapshot(actual), expected.detach(), rtol=0.01, atol=0.003)
            assert (actual.grad is None) == (expected.grad is None)
            if expected.grad is not None and expected.grad.norm() > 1e-3:
                assert relative_error(actual.grad, expected.grad) < 0.1


TestTwins = Twins.TestCase
TestTwins.settings = hypothesis.settings(max_examples=100, stateful_step_count=25)
