"""The network behind `restore`. It takes shuffled points in their `standard_frame`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcrobust._core.clouds import Clouds, marked_first, take
from pcrobust.geometry.neighbors import nearest
from pcrobust.geometry.surface import quantile
from pcrobust.geometry.transforms import product
from pcrobust.models.layers import max_pool, neighbor_max

SIZE = 1024  # points that come out
NEIGHBORS = 16
_QUERIES, _ANCHORS = 64, 128
_POINT_WIDTH, _TOKEN_WIDTH, _HEAD_WIDTH = 96, 192, 32


def standard_frame(clouds: Clouds) -> tuple[Tensor, Tensor]:
    """The centre and the scale, both (B,1,·), of the frame that the network works in."""
    centre = clouds.mean(xyz := clouds.xyz.double())[:, None]
    return centre, clouds.mean((xyz - centre).square().sum(-1, keepdim=True)).sqrt().clamp(min=1e-30)[:, None] / 0.55


def _mlp(before: int, hidden: int, after: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(before), nn.Linear(before, hidden), nn.GELU(), nn.Linear(hidden, after))


class Graph(NamedTuple):
    """Per-point `features`, each point's `neighbors`, and its position in units of the cloud's spacing."""

    features: Tensor
    neighbors: Tensor
    steps: Tensor


class _LocalShape(nn.Module):
    """Per-point features from the nearest neighbours, in units of the cloud's own spacing."""

    def __init__(self, flags: int = 0) -> None:
        super().__init__()
        self.edge = nn.Sequential(nn.Linear(8, 32), nn.ReLU(inplace=True), nn.Linear(32, 48))
        self.out = nn.Sequential(
            nn.Linear(155 + flags, 2 * _POINT_WIDTH), nn.GELU(), nn.Linear(2 * _POINT_WIDTH, _POINT_WIDTH)
        )

    def forward(self, clouds: Clouds, *flags: Tensor) -> Graph:
        xyz = clouds.points
        neighbors = nearest(xyz, NEIGHBORS, lengths=clouds.lengths).indices
        offsets = take(xyz, neighbors) - xyz[:, :, None]
        distances = (offsets.square().sum(-1) + 1e-10).sqrt()
        spacing = quantile(distances[..., :8].detach().mean(-1), 0.5, clouds.valid)[..., None] + 1e-4
        distances = distances / spacing
        offsets = offsets / (spacing * (1 + distances / 4))[..., None]
        mean = offsets.mean(2)
        lengths = distances[..., None]
        edges = self.edge(torch.cat([offsets, lengths.log1p(), offsets - mean[:, :, None], lengths.clamp(max=1)], -1))
        moments = torch.cat([offsets * offsets, offsets * offsets.roll(1, -1)], -1)
        waves = (xyz[..., None] * 2.0 ** torch.arange(1, 5, device=xyz.device)).flatten(2)
        shape = [max_pool(edges), edges.mean(2), (distances + 0.05).log()]
        shape += [3 * moments.mean(2), 6 * moments[:, :, :6].mean(2), 3 * mean]
        place = [2 * xyz, waves.sin(), waves.cos(), (spacing.log() + 2.5).expand(-1, xyz.shape[1], 1)]
        features = self.out(torch.cat([part.to(edges.dtype) for part in (*shape, *place, *flags)], -1))
        return Graph(features.float(), neighbors, xyz / spacing)


class _GraphBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.send = nn.LayerNorm(_POINT_WIDTH), nn.Linear(_POINT_WIDTH, _POINT_WIDTH)
        self.place = nn.Parameter(0.3 * torch.randn(3, _POINT_WIDTH))
        self.out = _mlp(2 * _POINT_WIDTH, 2 * _POINT_WIDTH, _POINT_WIDTH)

    def forward(self, graph: Graph) -> Graph:
        own = self.norm(graph.features)
        sent = self.send(own) + product(graph.steps, self.place)
        change = self.out(torch.cat([own, neighbor_max(sent, graph.neighbors) - sent], -1))
        return graph._replace(features=graph.features + change)


class _Attention(nn.Module):
    def __init__(self, width: int, source: int, ratio: int) -> None:
        super().__init__()
        self.q = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.kv = nn.Sequential(nn.LayerNorm(source), nn.Linear(source, 2 * width))
        self.out, self.mlp = nn.Linear(width, width), _mlp(width, ratio * width, width)

    def forward(self, tokens: Tensor, source: Tensor, valid: Tensor | None = None) -> Tensor:
        parts = self.q(tokens), *self.kv(source).chunk(2, -1)
        queries, keys, values = [part.unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2) for part in parts]
        mask = None if valid is None else valid[:, None, None]
        heard = functional.scaled_dot_product_attention(queries, keys, values, mask)
        tokens = tokens + self.out(heard.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class Findings(NamedTuple):
    foreign: Tensor  # (B,N) log-odds
    missing: Tensor  # (B,): the share of the object's surface
    new: Tensor  # (B,SIZE,3) points for what is missing, of which any first few are spread over all of it
    features: Tensor  # (B,N+SIZE,width), of the given and then the new points


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        points, tokens = _POINT_WIDTH, _TOKEN_WIDTH
        self.local, self.graphs = _LocalShape(), nn.ModuleList(_GraphBlock() for _ in range(3))
        self.health = _mlp(3 * points, points, 1)
        self.lift = _mlp(points + 3, tokens, tokens)
        self.queries = nn.Parameter(torch.randn(1, _QUERIES + 1, tokens) / 2)
        self.read, self.write = _Attention(tokens, points, 2), _Attention(points, tokens, 2)
        self.think = nn.ModuleList(_Attention(tokens, tokens, 3) for _ in range(5))
        self.stray, self.whole = _mlp(points, points, 1), _mlp(tokens, tokens, 1)
        self.spawn, self.inherit = _mlp(tokens, 2 * tokens, 3 + 3 * SIZE // _QUERIES), _mlp(tokens, tokens, points)
        self.local2, self.graphs2 = _LocalShape(1), nn.Sequential(*(_GraphBlock() for _ in range(3)))
        self.carry, self.shift = nn.Linear(points, points), _mlp(points, points, 3)
        for weight in (*self.whole[-1].parameters(), *self.shift[-1].parameters()):
            nn.init.zeros_(weight)

    def glance(self, clouds: Clouds) -> tuple[Graph, Tensor]:
        """The cheap first layers, and the log-odds (B,) that a cloud is damaged."""
        graph = self.graphs[1](self.graphs[0](self.local(clouds)))
        features = functional.layer_norm(graph.features, graph.features.shape[-1:])
        mean, peak = clouds.mean(features), max_pool(features.masked_fill(~clouds.valid[..., None], -1e4))
        summary = torch.cat([3 * mean, peak, 3 * (clouds.mean((features - mean[:, None]).square()) + 1e-8).sqrt()], -1)
        return graph, self.health(summary)[:, 0].float()

    def examine(self, clouds: Clouds, graph: Graph) -> Findings:
        firsts = torch.arange(_ANCHORS, device=clouds.points.device) % clouds.counts[:, None]
        anchors = self.lift(take(torch.cat([graph.features, 4 * clouds.points], -1), firsts))
        tokens = torch.cat([self.queries.expand(len(clouds), -1, -1), anchors], 1)
        tokens = self.read(tokens, graph.features, None if clouds.lengths is None else clouds.valid)
        for block in self.think:
            tokens = block(tokens, tokens)
        features = self.graphs[2](graph._replace(features=self.write(graph.features, tokens))).features
        patches = tokens[:, 1 : _QUERIES + 1]
        spawned = self.spawn(patches).float()
        new = 0.5 * spawned[..., None, :3] + 0.1 * spawned[..., 3:].unflatten(-1, (-1, 3))
        inherited = self.inherit(patches).float().repeat(1, SIZE // _QUERIES, 1)
        return Findings(
            self.stray(features)[..., 0].float(),
            0.3 * self.whole(tokens[:, 0])[:, 0].float(),
            new.transpose(1, 2).flatten(1, 2),
            torch.cat([features, inherited], 1),
        )

    def assemble(self, xyz: Tensor, findings: Findings, keep: Tensor, missing: Tensor) -> tuple[Tensor, Tensor]:
        """SIZE denoised points, and their rows among the given and then the new ones.

        A dense partial scan is thinned to the share of the object that it covers, and new points fill the rest.
        """
        keep = keep & (keep.cumsum(1) <= (1 - missing[:, None]) * SIZE)
        chosen = torch.cat([keep, torch.ones_like(findings.new[..., 0], dtype=torch.bool)], 1)
        rows = marked_first(chosen)[:, :SIZE]
        points = take(torch.cat([xyz, findings.new], 1), rows)
        graph = self.local2(Clouds.of(points), (rows >= xyz.shape[1])[..., None])
        graph = self.graphs2(graph._replace(features=graph.features + self.carry(take(findings.features, rows))))
        return points + 0.05 * self.shift(graph.features).float(), rows
