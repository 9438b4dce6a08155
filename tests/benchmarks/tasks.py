"""The models and data of the benchmarks on two processes."""

import attrs
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from tests.benchmarks.problem import Stream

WORDS, WIDTH, RANKS = 4096, 384, 2


class _WordsSecond(nn.Module):
    """Where `cross_entropy` wants the classes."""

    def forward(self, scores):
        return scores.transpose(1, 2)


def transformer():
    """10.2 million parameters."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, batch_first=True) for _ in range(4))
    return nn.Sequential(
        nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS), _WordsSecond()
    )


@attrs.frozen
class Rows:
    """The same on both ranks."""

    samples: list
    batch_size: int


def sentences(steps):
    words = torch.randint(WORDS, (RANKS * steps * 4, 33), generator=_seeded())
    return Rows([(each[:-1], each[1:]) for each in words], 4)


def points(steps):
    x = torch.randn(RANKS * steps * 32, 64, generator=_seeded())
    return Rows(list(zip(x, x[:, :10].argmax(1), strict=True)), 32)


@attrs.frozen
class Loaders:
    ours: DataLoader
    theirs: DataLoader

    def of(self, contender):
        return self.ours if contender.startswith("torchbay") else self.theirs


def loaders(rows, rank):
    """By kind. torchbay splits an indexed loader itself. Each rank streams its own rows."""
    samples, size = rows.samples, rows.batch_size
    sampler = DistributedSampler(samples, RANKS, rank)
    stream = DataLoader(Stream(samples[rank::RANKS]), size)
    return {
        "DataLoader": Loaders(
            DataLoader(samples, size, shuffle=True), DataLoader(samples, size, sampler=sampler)
        ),
        "stream": Loaders(stream, stream),
    }


def _seeded():
    return torch.Generator().manual_seed(0)
