"""The one module that knows how to call a user's model."""

import copy
import functools
import inspect
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice, product
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pcrobust._adapter.arguments import Arguments, channels_last
from pcrobust._adapter.outputs import Answer, log_probabilities, scores_of, stack_scores
from pcrobust._adapter.tracing import Tap, Trace, forget_plans
from pcrobust._core.checks import Batch
from pcrobust._core.seeds import seeded_globals
from pcrobust.geometry.sampling import pad, resize

Model = Callable[..., Any]

_POINTS_A_CPU_CALL, _POINTS_A_DEVICE_CALL = 6144, 2**16  # activations that stay in cache run several times faster
_lock = threading.RLock()  # modes and global generators are shared by all threads


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextmanager
def repeatable(seed: int = 0) -> Iterator[None]:
    """Make a user's random code give the same result each time, and leave the global random state alone."""
    with _lock, seeded_globals(seed):
        yield


@contextmanager
def in_mode(modules: Sequence[nn.Module], training: bool) -> Iterator[None]:
    modes = [(part, part.training) for module in modules for part in module.modules() if hasattr(part, "training")]
    try:
        if training or any(mode for _, mode in modes):
            for module in modules:
                module.train(training)
        yield
    finally:
        # Through `train`, since a model may act on it, and then flag by flag for parts that had their own mode.
        for module, mode in modes:
            if module.training != mode and any(module is root for root in modules):
                module.train(mode)
        for part, mode in modes:
            if part.training != mode:
                part.training = mode


def check_model(model: Any) -> None:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be an nn.Module instance or another callable, got {type(model).__name__}")


def unwrap(model: Model) -> Model:
    """Replicas would hide the pass from a trace, and wait for ranks that make other calls."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    return model


def modules_of(model: Any, depth: int = 3) -> list[nn.Module]:
    """The model itself, or the modules that a function, method, partial or callable object refers to."""
    if isinstance(model, nn.Module):
        return [model]
    found: Iterable[Any] = ()
    if isinstance(model, functools.partial):
        found = [model.func, *model.args, *model.keywords.values()]
    elif inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        found = [*variables.nonlocals.values(), *variables.globals.values(), model.__defaults__, model.__kwdefaults__]
    elif inspect.ismethod(model):
        found = [model.__self__]
    elif isinstance(model, dict | list | tuple):
        found = islice(model.values() if isinstance(model, dict) else model, 64)
    elif not isinstance(model, type | ModuleType):
        found = getattr(model, "__dict__", {}).values()
    modules = [module for value in found if depth for module in modules_of(value, depth - 1)]
    return list({id(module): module for module in modules}.values())


def by_size(clouds: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Clouds of equal size as batches, each with its positions in `clouds`."""
    groups = defaultdict(list)
    for position, cloud in enumerate(clouds):
        groups[len(cloud)].append(position)
    for positions in groups.values():
        yield positions, torch.stack([clouds[position] for position in positions])


class Traced(NamedTuple):
    """A differentiable pass. The model may have seen repeated points or clouds after those of `points`."""

    points: Tensor
    scores: Tensor
    trace: Trace
    features: Tensor | None  # (B,M,channels), of the layer that was asked for


@dataclass
class Classifier:
    """A user's model behind one interface: channels-last clouds of any size in, class scores out."""

    model: Model
    channels_first: bool = False
    forward: Model | None = None
    sizes: Sequence[int] = ()  # for each input cloud, a point count that the model is known to take
    dtype: torch.dtype | None = None
    arguments: Arguments = field(default_factory=Arguments)
    device: torch.device | None = None  # of a model that has no weights to show it
    always_resize: bool = False  # to `sizes`, without trying a cloud's own count first
    may_pad: bool = False  # whether the clouds are a defense's own, and so may be padded for speed
    passes: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))  # for each input cloud

    def __post_init__(self) -> None:
        check_model(self.model)
        self.model = unwrap(self.model)
        self.modules = modules_of(self.model)
        weights = [t for module in self.modules for t in chain(module.parameters(), module.buffers())]
        self.weight = next((weight for weight in weights if weight.is_floating_point()), None)
        self.device = self.device if self.weight is None else self.weight.device
        self._inference_only = any(not nn.parameter.is_lazy(w) and w.is_inference() for w in weights)

    @classmethod
    def bind(
        cls, model: Model, points: Any, channels_first: bool | None, forward: Model | None
    ) -> tuple["Classifier", Batch]:
        """For points in the model's own layout."""
        check_model(model)
        batch, first = channels_last(points, channels_first)
        return cls(model, first, forward, [batch.points.shape[1]] * len(batch.points), may_pad=True), batch

    @classmethod
    def discover(
        cls,
        model: Model,
        cloud: Tensor,
        channels_first: bool | None,
        forward: Model | None,
        size: int | None = None,
        likely_first: bool | None = None,
    ) -> "Classifier":
        """For channels-last data: find the model's layout by calling it on one (N,C) cloud."""
        # A model that slices or reshapes its input may accept the wrong layout. It then misses a change to the later
        # points, or is upset by a shuffle.
        trial = torch.stack([cloud, torch.cat([cloud[:16], cloud[16:].flip(-1) * 0.5]), cloud.flip(0)])
        accepted, errors = [], []
        for first in (bool(likely_first), not likely_first) if channels_first is None else (channels_first,):
            classifier = cls(model, first, forward, [size or len(cloud)], always_resize=bool(size))
            try:
                with torch.no_grad():
                    scores = log_probabilities(scores_of(classifier._call(trial, [0, 0, 0])[0]))
            except Exception as error:
                errors.append(f"as {'(B, C, N)' if first else '(B, N, C)'}, {type(error).__name__}: {error}")
                continue
            changed, shuffled = (scores[1:3] - scores[0]).norm(dim=1).nan_to_num().tolist()
            if (doubt := (shuffled + 1e-5) / (changed + 1e-5)) < 0.1:
                return classifier
            accepted.append((doubt, classifier))
        if not accepted:
            raise ValueError(
                f"the model failed on clouds of {len(cloud)} points and {cloud.shape[1]} channels: "
                f"{'; '.join(errors)}. Check the channel count, or pass forward="
            )
        return min(accepted, key=lambda pair: pair[0])[1]

    def confirm_arguments(self, cloud: Tensor) -> None:
        """An argument of length B is taken to be per-cloud, unless the model then fails or changes its class count."""
        if self.arguments.per_cloud:
            try:
                with torch.no_grad():
                    widths = {
                        scores_of(self._call(cloud.expand(rows, -1, -1), [0] * rows)[0]).shape[1] for rows in (2, 3)
                    }
            except Exception:  # a fault that has another cause is raised again by the real call
                widths = set()
            self.arguments = self.arguments if len(widths) == 1 else self.arguments.all_shared()

    def to_device(self, points: Tensor) -> Tensor:
        return points.to(self.device or points.device)

    def invoke(self, points: Tensor, owners: Sequence[int] = (), watch: bool = False) -> tuple[Any, Trace | None]:
        """One plain call on a (B,N,C) batch, in whatever mode the model is."""
        points, args, kwargs = self.arguments.unpack(self.to_device(points), owners)
        inputs = (points.mT if self.channels_first else points).to(self._input_dtype(points))
        inputs = inputs.clone(memory_format=torch.contiguous_format)  # some models write into their input
        call = self.model if self.forward is None else functools.partial(self.forward, self.model)
        trace = Trace(inputs, points.shape[1]) if watch else None
        with ExitStack() as stack:
            if trace:
                if "torch._dynamo" in sys.modules:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(torch.jit.optimized_execution(False))
                stack.enter_context(trace)
            output = call(inputs, *args, **kwargs)
        scores = scores_of(output)
        if scores.ndim != 2 or len(scores) != len(points) or not scores.is_floating_point():
            raise ValueError(
                f"the model must return (B, classes) scores, but gave {tuple(scores.shape)} of {scores.dtype} for "
                f"{len(points)} clouds; adapt it with forward=lambda model, points: ..."
            )
        return output, trace

    def _input_dtype(self, points: Tensor) -> torch.dtype:
        if self.weight is not None and not torch.is_autocast_enabled(points.device.type):
            return self.weight.dtype
        dtype = self.dtype or points.dtype
        return self.weight.dtype if self.weight is not None and dtype == torch.float64 else dtype

    def _call(self, points: Tensor, owners: Sequence[int], watch: bool = False) -> tuple[Any, Trace | None]:
        """Call in eval mode. A model that refuses this many points or clouds gets repeats of what is there."""
        count, errors = points.shape[1], []
        known = self.sizes[owners[0]] if self.sizes else count
        sizes = [known] if self.always_resize or known == count else [count, known]
        for size, rows in product(sizes, sorted({len(owners), max(len(owners), 2), max(len(owners), len(self.sizes))})):
            repeats = [row % len(owners) for row in range(rows)]
            batch = points if rows == len(owners) else points[repeats]
            try:
                with repeatable(), in_mode(self.modules, False):
                    result = self.invoke(resize(batch, size), [owners[row] for row in repeats], watch)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                errors.append(error)
            else:
                self.count_pass(owners)
                return result
        if (channels := self.arguments.channels or points.shape[2]) > 3:
            errors[0].add_note(f"The model was given {channels} channels. If it takes only xyz, pass the first three.")
        raise errors[0]

    def count_pass(self, owners: Sequence[int]) -> None:
        for owner in owners:
            self.passes[owner] += 1

    def chunks(self, points: Tensor, owners: Sequence[int] | None = None) -> Iterator[tuple[Tensor, Sequence[int]]]:
        """Split a batch into calls of a good size. `owners` says which input cloud each row is a view of."""
        owners = range(len(points)) if owners is None else owners
        step = max(
            2, (_POINTS_A_CPU_CALL if self.to_device(points[:0]).is_cpu else _POINTS_A_DEVICE_CALL) // points.shape[1]
        )
        for start in range(0, len(points), step):
            yield points[start : start + step], owners[start : start + step]

    def batches(self, clouds: Sequence[Tensor], owners: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
        """`by_size`, but for a GPU an edited cloud is padded to one of 8 sizes an octave, so a batch stays a batch."""
        if not (clouds and self.may_pad) or (self.device or clouds[0].device).type == "cpu":
            yield from by_size(clouds)
            return
        groups = defaultdict(list)
        for position, (cloud, owner) in enumerate(zip(clouds, owners)):
            step = 1 if len(cloud) == self.sizes[owner] else 2 ** max(len(cloud).bit_length() - 4, 0)
            groups[-(-len(cloud) // step) * step].append(position)
        for size, positions in groups.items():
            yield positions, pad([clouds[position] for position in positions], size)

    def run(self, clouds: Sequence[Tensor], owners: Sequence[int] | None = None) -> list[Answer]:
        """The model's answer for each (N,C) cloud. Gradients flow as the caller's grad mode says."""
        owners = range(len(clouds)) if owners is None else owners
        answers: dict[int, Answer] = {}
        for positions, batch in self.batches(clouds, owners):
            for chunk, places in self.chunks(batch, positions):
                output = self._call(chunk, [owners[place] for place in places])[0]
                answers.update({place: Answer(output, row) for row, place in enumerate(places)})
        return [answers[position] for position in range(len(clouds))]

    def log_probs(self, clouds: Sequence[Tensor], owners: Sequence[int] | None = None) -> Tensor:
        with torch.no_grad():
            return log_probabilities(stack_scores(self.run(clouds, owners))).to(clouds[0].device)

    @contextmanager
    def traced(self, points: Tensor, owners: Sequence[int], layer: nn.Module | str | None = None) -> Iterator[Traced]:
        """A watched pass that can be differentiated, even under `inference_mode` and with frozen weights."""
        with torch.inference_mode(False), torch.enable_grad():
            model, layer = copy.deepcopy((self.model, layer)) if self._inference_only else (self.model, layer)
            classifier = replace(self, model=model, arguments=self.arguments.outside_inference_mode())
            tap = None if layer is None else Tap(classifier.modules, layer)
            leaf = points.detach().clone().requires_grad_()
            torch.clear_autocast_cache()  # it may hold weights that were cast in inference mode
            # The mode is held for the backward pass too, in which a checkpointed model runs forwards again.
            with _lock, in_mode(classifier.modules, False):
                with tap or nullcontext():
                    output, trace = classifier._call(leaf, owners, watch=True)
                    if trace and not all(site.edge for site in trace.layers) and forget_plans(classifier.modules):
                        output, trace = classifier._call(leaf, owners, watch=True)
                assert trace is not None
                yield Traced(leaf, scores_of(output), trace, tap.features(trace, self.channels_first) if tap else None)
