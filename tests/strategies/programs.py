"""Small random training programs, run on several ranks and by hand in one process."""

import contextlib
import copy
import random

import attrs
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchbay.strategies import DDP

WIDTH, LAYERS = 6, 4


@attrs.frozen
class Call:
    model: int
    layer: int
    #: How often it runs when the batch's sign is negative, and when it is positive.
    repeats: tuple[int, int]
    #: Which of the batch's first values gives that sign.
    switch: int
    checkpointing: str | None


@attrs.frozen
class Program:
    seed: int
    models: int
    calls: list[Call]
    frozen: list[tuple[int, int]]
    thawed_in_step: int
    is_tied: bool
    has_double_layer: bool
    batch_sizes: list[int]
    accumulate: int
    uses_no_sync: bool
    calls_backward_itself: bool
    steps_itself: bool
    keeps_zeros: bool
    strategy: DDP

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        models, is_plain = rng.choice([1, 1, 2, 3]), rng.random() < 0.25
        kinds = [None, None, "plain", *([] if is_plain or rng.random() < 0.5 else ["reentrant"])]

        def place():
            return rng.randrange(models), rng.randrange(1, LAYERS)

        def call():
            repeats = rng.randrange(3), rng.randrange(3)
            return Call(*place(), repeats, rng.randrange(WIDTH), rng.choice(kinds))

        return cls(
            seed,
            models,
            [Call(0, 0, (1, 1), 0, rng.choice(kinds)), *(call() for _ in range(rng.randrange(6)))],
            [place() for _ in range(rng.randrange(3))],
            rng.randrange(4),
            rng.random() < 0.4,
            rng.random() < 0.3,
            [rng.randint(1, 5) for _ in range(rng.randint(1, 13))],
            rng.randint(1, 3),
            *(rng.random() < share for share in (0.6, 0.3, 0.3, 0.2)),
            DDP(bucket_cap_mb=rng.choice([1e-4, 4e-4, None]), find_unused_parameters=not is_plain),
        )

    def build(self):
        torch.manual_seed(self.seed)
        models = [
            nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
            for _ in range(self.models)
        ]
        if self.is_tied:
            models[-1][2].weight = models[0][1].weight
        if self.has_double_layer:
            models[0][3].double()
        for model, layer in self.frozen:
            models[model][layer].requires_grad_(False)
        return models, [torch.randn(size, WIDTH) for size in self.batch_sizes]

    def loss(self, models, batch):
        hidden = batch.clone().requires_grad_()
        for call in self.calls:
            layer = models[call.model][call.layer]  # No model's own forward is ever called.

            def apply(x, layer=layer):
                return layer(x.to(layer.weight.dtype)).float().tanh()

            for _ in range(call.repeats[bool(batch[0, call.switch] > 0)]):
                if call.checkpointing:
                    is_reentrant = call.checkpointing == "reentrant"
                    hidden = checkpoint(apply, hidden, use_reentrant=is_reentrant)
                else:
                    hidden = apply(hidden)
        return hidden.square().mean()

    def start_step(self, models, optimizer, number):
        optimizer.zero_grad(set_to_none=not self.keeps_zeros)
        if number == self.thawed_in_step and self.frozen:
            model, layer = self.frozen[0]
            models[model][layer].requires_grad_(True)

    def by_hand(self, ranks):
        """The gradients of each step."""
        models, batches = self.build()
        optimizer, seen, size = optimizer_of(models), [], ranks * self.accumulate
        for start in range(0, len(batches), size):
            self.start_step(models, optimizer, len(seen))
            window = batches[start : start + size]
            for batch in window:
                (self.loss(models, batch) * len(batch) / sum(map(len, window))).backward()
            seen.append(gradients_of(models))
            optimizer.step()
        return seen

    def on_worker(self, worker):
        models, batches = self.build()
        optimizer, seen = optimizer_of([worker.prepare(each) for each in models]), []
        loader = worker.prepare_loader(batches, accumulate=self.accumulate, shard=True)
        self.start_step(models, optimizer, 0)
        for batch in loader:
            with contextlib.ExitStack() as contexts:
                for model in models if self.uses_no_sync and not loader.should_step else ():
                    contexts.enter_context(worker.no_sync(model))
                if self.calls_backward_itself:
                    (self.loss(models, batch) * loader.weight).backward()
                else:
                    worker.backward(self.loss(models, batch), weight=loader.weight)
            if loader.should_step:
                seen.append(gradients_of(models))  # They are the mean once backward has returned.
                optimizer.step() if self.steps_itself else worker.step(optimizer)
                self.start_step(models, optimizer, len(seen))
        return seen


def optimizer_of(models):
    parameters = nn.ModuleList(models).parameters()
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.9, weight_decay=0.1)


def gradients_of(models):
    named = nn.ModuleList(models).named_parameters()
    return copy.deepcopy({name: each.grad for name, each in named if each.grad is not None})
