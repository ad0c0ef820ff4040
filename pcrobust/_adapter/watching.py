"""A pass that is watched, and can be differentiated."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pcrobust._adapter.modes import in_eval_mode, locked
from pcrobust._adapter.outputs import Output, scores_of
from pcrobust._adapter.runner import Runner
from pcrobust._adapter.tracing import Tap, Trace, forget_plans
from pcrobust._core.calls import Arguments
from pcrobust._core.clouds import Clouds
from pcrobust._core.nested import is_graph, leaves_of, map_nested


class NoGradient(ValueError):
    """The model runs, but cannot be differentiated."""


class Watched(NamedTuple):
    """The model may have seen repeated points or clouds after those of `points`."""

    points: Tensor
    output: Output
    scores: Tensor  # as the model returned them
    trace: Trace
    features: Tensor | None  # (B,M,channels), of the layer that was asked for


def _usable(value: Any) -> Any:
    """A copy of a tensor that autograd would refuse."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def _is_compiled(runner: Runner) -> bool:
    parts = [runner.model, *(part for module in runner.modules for part in module.modules())]
    return any(hasattr(part, "get_compiler_config") or getattr(part, "_compiled_call_impl", None) for part in parts)


@contextmanager
def watched(runner: Runner, clouds: Clouds, layer: nn.Module | str | None = None) -> Iterator[Watched]:
    """Of equal clouds, even under `inference_mode` and with frozen weights."""
    traces: list[Trace] = []

    @contextmanager
    def watcher(given: Clouds, arguments: Arguments) -> Iterator[None]:
        leaves = leaves_of([leaf.to_dict() if is_graph(leaf) else leaf for leaf in leaves_of(arguments)])
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.grad_fn]
        traces.append(Trace(inputs, len(given), given.size, runner.call.is_packed))
        with torch.jit.optimized_execution(False), traces[-1]:
            yield

    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        if runner.weight is not None and not nn.parameter.is_lazy(runner.weight) and runner.weight.is_inference():
            model, layer = copy.deepcopy((runner.model, layer))
            runner = replace(runner, model=model)
        args, kwargs = map_nested(_usable, (runner.call.args, runner.call.kwargs))
        runner = replace(runner, call=replace(runner.call, args=args, kwargs=kwargs))
        leaf = clouds.points.detach().clone().requires_grad_()
        clouds = replace(clouds, points=leaf, owners=_usable(clouds.owners))
        torch.clear_autocast_cache()  # it may hold weights that were cast in inference mode
        # The mode is held for the backward pass too, in which a checkpointed model runs forwards again.
        stack.enter_context(in_eval_mode(runner.modules))
        if _is_compiled(runner):
            stack.enter_context(locked())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with Tap(runner.modules, layer, traces) as tap:
            tree, given = _attempt(runner, clouds, watcher)
            if not all(site.edge for site in traces[-1].layers) and forget_plans(runner.modules):
                tree, given = runner.attempt(clouds, watcher)
        features = None if layer is None else tap.features(runner.call.channels_first)
        yield Watched(leaf, runner.read(tree, given, clouds), scores_of(tree), traces[-1], features)


def _attempt(runner: Runner, clouds: Clouds, watcher: Any) -> tuple[Any, Clouds]:
    try:
        return runner.attempt(clouds, watcher)
    except RuntimeError as error:
        if "requires grad" not in str(error):
            raise
        raise NoGradient("this needs the model's gradient, but it turns its input into an array") from error
