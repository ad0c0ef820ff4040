"""Small models with the habits of research code. Each entry of ZOO builds one, and says how it is called."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from pcrobust import models

CLASSES, POINTS = 5, 96
Pair = namedtuple("Pair", "logits features")


@dataclass
class Record:
    logits: torch.Tensor
    note: str


class Fields(dict):
    pass


class Last(nn.Module):
    def __init__(self, width=32, channels=3, inplace=False):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(channels, 16), nn.ReLU(inplace), nn.Linear(16, width), nn.ReLU(inplace))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, points):
        return self.head(self.features(points).max(1)[0])


class First(nn.Module):
    def __init__(self, pool=None, output=None, width=32, channels=3):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(channels, 16, 1), nn.BatchNorm1d(16), nn.ReLU(True), nn.Dropout(0.3), nn.Conv1d(16, width, 1)
        )
        self.head, self.pool, self.output = nn.Linear(width, CLASSES), pool or bare_max, output

    def forward(self, xyz):
        assert xyz.is_contiguous()
        features = self.features(xyz)
        logits = self.head(self.pool(features).view(xyz.shape[0], -1))
        return self.output(logits, features) if self.output else logits


def bare_max(features):
    return torch.max(features, 2, keepdim=True)[0]


class TNet(First):
    def __init__(self, **options):
        super().__init__(**options)
        self.look, self.matrix = nn.Conv1d(3, 32, 1), nn.Linear(32, 9)

    def forward(self, xyz):
        matrix = self.matrix(self.look(xyz).amax(2)).view(-1, 3, 3) + torch.eye(3, device=xyz.device)
        return super().forward(torch.bmm(matrix, xyz))


class Fixed(First):
    def forward(self, xyz):
        return self.head(functional.max_pool1d(self.features(xyz.view(-1, 3, POINTS)), POINTS).view(-1, 32))


class NeedsCompany(Last):
    def forward(self, points):
        if points.shape[1] < POINTS - 5:
            raise RuntimeError("too few points")
        return functional.log_softmax(super().forward(points).squeeze(), dim=1)


class Random(Last):
    def forward(self, points):
        return super().forward(points) + 0.01 * (torch.randn(CLASSES).to(points) + np.random.rand())


class WithNormals(Last):
    def __init__(self):
        super().__init__(channels=6)

    def forward(self, points, normals, temperature=1.0):
        return super().forward(torch.cat([points, normals], -1)) / temperature


class Writes(Last):
    def forward(self, points):
        points -= 0.1
        return super().forward(points)


def traced():
    return torch.jit.trace(First().eval(), torch.rand(2, 3, POINTS))


def built_in_inference_mode():
    with torch.inference_mode():
        return Last()


def closure():
    model = First()
    return lambda xyz: model(xyz)


class Holder:
    def __init__(self):
        self.parts = {"net": First()}

    def __call__(self, xyz):
        return self.parts["net"](xyz)


@dataclass
class Entry:
    build: object
    first: bool = False
    channels: int = 3
    route: str = "max-pool votes"


ZOO = {
    "channels-last": Entry(Last),
    "in-place": Entry(lambda: Last(inplace=True)),
    "channels-first": Entry(First, True),
    "six channels": Entry(lambda: First(channels=6), True, 6),
    "N equals width": Entry(lambda: First(width=POINTS), True),
    "N equals width, last": Entry(lambda: Last(width=POINTS)),
    "amax": Entry(lambda: First(lambda f: f.amax(-1)), True),
    "adaptive pool": Entry(lambda: First(lambda f: functional.adaptive_max_pool1d(f, 1)), True),
    "pool module": Entry(lambda: First(nn.AdaptiveMaxPool1d(1)), True),
    "mean pool": Entry(lambda: First(lambda f: f.mean(2)), True, route="attention"),
    "log-probabilities": Entry(lambda: First(output=lambda s, f: (s.log_softmax(1), f.amax(2), None)), True),
    "probabilities": Entry(lambda: First(output=lambda s, f: s.softmax(1)), True),
    "dict": Entry(lambda: First(output=lambda s, f: {"embedding": f.amax(2), "logits": s, "loss": s.sum()}), True),
    "dict subclass": Entry(lambda: First(output=lambda s, f: Fields(logits=s, more=(Record(s, "hi"),))), True),
    "named tuple": Entry(lambda: First(output=Pair), True),
    "dataclass": Entry(lambda: First(output=lambda s, f: Record(s, "hello")), True),
    "T-Net": Entry(TNet, True),
    "T-Net, mean pool": Entry(lambda: TNet(pool=lambda f: f.mean(2)), True, route="attention"),
    "fixed N": Entry(Fixed, True),
    "minimum N, no B = 1": Entry(NeedsCompany),
    "random": Entry(Random),
    "writes into its input": Entry(Writes),
    "frozen": Entry(lambda: Last().requires_grad_(False)),
    "inference tensors": Entry(built_in_inference_mode),
    "function": Entry(closure, True),
    "object": Entry(Holder, True),
    "scripted": Entry(lambda: torch.jit.script(Last())),
    "traced": Entry(traced, True),
    "compiled": Entry(lambda: torch.compile(Last(), backend="aot_eager")),
    "DataParallel": Entry(lambda: nn.DataParallel(Last())),
    "DGCNN": Entry(lambda: models.DGCNN(CLASSES, width=4)),
    "PointNet++": Entry(lambda: models.PointNet2(CLASSES, width=4), route="gradient"),
    "PointConv": Entry(lambda: models.PointConv(CLASSES, width=4), route="attention"),
    "transformer": Entry(lambda: models.PatchTransformer(CLASSES, width=4, depth=1), route="gradient"),
}
