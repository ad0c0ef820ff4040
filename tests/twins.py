"""One network, written in each calling convention and with each kind of output."""

from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.nn import global_max_pool

import pcrobust
from pcrobust.geometry.transforms import rotation

CLASSES, SIZES = 5, (96, 80, 96)


def scans(sizes=SIZES, seed=0):
    """Turned objects among outliers, each (N,6) with normals."""
    generator = torch.Generator().manual_seed(seed)
    xyz = pcrobust.make_shapes(len(sizes), size=max(sizes), seed=seed)[0] @ rotation(torch.tensor([0.3, 0.2, 0.1]))
    xyz[:, :3] = 1.5 * torch.randn(len(sizes), 3, 3, generator=generator)
    normals = functional.normalize(torch.randn(xyz.shape, generator=generator), dim=-1)
    return [cloud[:size] for cloud, size in zip(torch.cat([xyz, normals], -1), sizes)]


class Twin(nn.Module):
    """Its `output` is "classes", "points" or "both"."""

    def __init__(self, output="classes"):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.features = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 96))
            self.head, self.parts = nn.Linear(96, CLASSES), nn.Linear(192, CLASSES)
        self.output = output

    def answer(self, points, batch=None):
        features = self.features(points)
        pooled = features.amax(1) if batch is None else global_max_pool(features, batch)
        spread = pooled[:, None].expand_as(features) if batch is None else pooled[batch]
        classes, parts = self.head(pooled), self.parts(torch.cat([features, spread], -1))
        return {"classes": classes, "points": parts, "both": (classes, parts)}[self.output]


class Dense(Twin):
    def forward(self, points):
        return self.answer(points)


class Twice(Twin):
    def forward(self, xyz, features):
        return self.answer(torch.cat([(xyz + features.mT[..., :3]) / 2, features.mT[..., 3:]], -1))


class OpenPoints(Twice):
    def forward(self, data):
        return super().forward(data["pos"], data["x"])


class PosBatch(Twin):
    def forward(self, pos, batch):
        return self.answer(pos, batch)


class XPosBatch(Twin):
    def forward(self, x, pos, batch):
        return self.answer(torch.cat([pos, x], 1), batch)


class Geometric(Twin):
    def forward(self, data):
        assert data.num_graphs == len(data.ptr) - 1 == data.batch.max() + 1
        return self.answer(torch.cat([data.pos, data.x], 1), data.batch)


class Pointcept(Twin):
    def forward(self, data):
        batch = torch.repeat_interleave(data["offset"].diff(prepend=data["offset"].new_zeros(1))).long()
        return self.answer(torch.cat([(data["coord"] + data["feat"][:, :3]) / 2, data["feat"][:, 3:]], 1), batch)


def batch_of(clouds):
    return torch.repeat_interleave(torch.tensor([len(cloud) for cloud in clouds]))


def pointcept_batch(items):
    batch = {key: torch.cat([item[key] for item in items]) for key in items[0]}
    return batch | {"offset": batch["offset"].cumsum(0)}


def pointcept_item(cloud, **labels):
    return {"coord": cloud[:, :3], "feat": cloud, "offset": torch.tensor([len(cloud)]), **labels}


# `arguments` makes a call of some clouds, and `item` what the library's data sets give for one cloud and its labels.
Convention = namedtuple("Convention", "model arguments item is_packed")
CONVENTIONS = {
    "xyz twice": Convention(
        Twice,
        lambda clouds: (torch.stack(clouds)[..., :3], torch.stack(clouds).mT),
        lambda cloud, y: (cloud, y),
        False,
    ),
    "OpenPoints": Convention(
        OpenPoints,
        lambda clouds: ({"pos": torch.stack(clouds)[..., :3], "x": torch.stack(clouds).mT},),
        lambda cloud, y: {"pos": cloud[:, :3].numpy(), "x": cloud.numpy(), "y": y.numpy()},
        False,
    ),
    "pos, batch": Convention(
        PosBatch, lambda clouds: (torch.cat(clouds), batch_of(clouds)), lambda cloud, y: Data(pos=cloud, y=y), True
    ),
    "x, pos, batch": Convention(
        XPosBatch,
        lambda clouds: (torch.cat(clouds)[:, 3:], torch.cat(clouds)[:, :3], batch_of(clouds)),
        lambda cloud, y: Data(pos=cloud[:, :3], normal=cloud[:, 3:], y=y),
        True,
    ),
    "Batch": Convention(
        Geometric,
        lambda clouds: (Batch.from_data_list([Data(pos=cloud[:, :3], x=cloud[:, 3:], name="a") for cloud in clouds]),),
        lambda cloud, y: Data(pos=cloud[:, :3], x=cloud[:, 3:], y=y),
        True,
    ),
    "Pointcept": Convention(
        Pointcept,
        lambda clouds: (pointcept_batch([pointcept_item(cloud) for cloud in clouds]),),
        lambda cloud, y: pointcept_item(cloud, **{"segment" if len(y) > 1 else "category": y}),
        True,
    ),
}
