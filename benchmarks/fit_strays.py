"""Fit the stray scorer's weights on training clouds, and write them into the package."""

import common
import numpy as np
import torch
from safetensors.torch import save_file
from scipy.sparse import csr_array
from stray_examples import example
from torch import nn
from tqdm import tqdm

import pcrobust
from pcrobust.geometry.surface import Surface
from pcrobust.repairs import strays
from pcrobust.repairs._stray_kernels import NEAREST, WIDTH
from pcrobust.repairs.stray_features import find_clues

CLOUDS_A_STEP = 6


class Average(torch.autograd.Function):
    """A product with a SciPy sparse matrix, which is several times faster than torch's."""

    @staticmethod
    def forward(context, matrix, states):
        context.matrix = matrix
        return torch.from_numpy(matrix @ states.numpy())

    @staticmethod
    def backward(context, gradient):
        return None, torch.from_numpy(context.matrix.T @ gradient.numpy())


def averaging(neighbors):
    count, k = neighbors.shape
    shares, starts = np.full(count * k, 1 / k, np.float32), np.arange(0, count * k + 1, k, np.int32)
    return csr_array((shares, neighbors.ravel(), starts), (count, count))


class Scorer(nn.Module):
    """The differentiable twin of `strays.stray_scores`."""

    def __init__(self, clues, rounds):
        super().__init__()
        self.first, self.last = nn.Linear(clues, WIDTH), nn.Linear(WIDTH, 1)
        self.local = nn.ModuleList(nn.Linear(3 * WIDTH, WIDTH) for _ in range(rounds))
        self.whole = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(rounds))
        nn.init.constant_(self.last.bias, -3)

    def forward(self, clues, neighbors):
        near, far = averaging(neighbors[:, :NEAREST]), averaging(neighbors[:, NEAREST:])
        states = self.first(clues).relu()
        for local, whole in zip(self.local, self.whole):
            joined = torch.cat([states, Average.apply(near, states), Average.apply(far, states)], 1)
            states = states + torch.addmm(local.bias + whole(states.mean(0)), joined, local.weight.T).relu()
        return self.last(states)[:, 0]

    def exported(self):
        weights = {
            "first": self.first.weight.T,
            "first_bias": self.first.bias,
            "local": torch.stack([layer.weight.T for layer in self.local]),
            "local_bias": torch.stack([layer.bias for layer in self.local]),
            "whole": torch.stack([layer.weight.T for layer in self.whole]),
            "last": self.last.weight[0],
            "last_bias": self.last.bias,
        }
        return {name: weight.detach().contiguous() for name, weight in weights.items()}


def described(points, added):
    surface = Surface(points)
    if surface.usable:
        yield find_clues(surface).astype(np.float16), surface.neighbors.astype(np.int16), added[surface.rows]


def fit(examples, epochs):
    torch.manual_seed(0)
    scorer, steps = Scorer(examples[0][0].shape[1], rounds=5), epochs * len(examples) // CLOUDS_A_STEP
    optimizer = torch.optim.AdamW(scorer.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps, pct_start=0.05)
    order, recent = torch.cat([torch.randperm(len(examples)) for _ in range(epochs)]), 0
    for batch in (bar := tqdm(order.split(CLOUDS_A_STEP)[:steps])):
        for clues, neighbors, added in (examples[index] for index in batch):
            scores = scorer(torch.from_numpy(clues).float(), neighbors.astype(np.int32))
            loss = nn.functional.binary_cross_entropy_with_logits(scores, torch.from_numpy(added).float())
            loss.backward()
            recent += (loss.item() - recent) / 3000
        nn.utils.clip_grad_norm_(scorer.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        bar.set_postfix(loss=recent, refresh=False)
    return scorer


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--examples", type=int, default=30000)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    objects = common.modelnet(args.data, "train")[0]
    parts = common.tensors(pcrobust.load_dataset(args.data / "bimnet10", "train"))[0]
    examples = [found for index in tqdm(range(args.examples)) for found in described(*example(objects, parts, index))]
    save_file(fit(examples, args.epochs).exported(), strays.WEIGHTS)
