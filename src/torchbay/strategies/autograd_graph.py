"""What a strategy has to know about a backward pass: what it reaches, and when it ends."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

# torch's own Python functions, which start no backward pass of their own.
_PLAIN_FUNCTIONS = {"CompiledFunctionBackward", "BackwardHookFunctionBackward"}


def reachable_leaves(loss: Tensor) -> set[int] | None:
    """The ids of the tensors that backpropagating `loss` gives a gradient.

    ``None`` if the graph has a Python function. That may be a reentrant checkpoint, which hides
    a graph of its own, or a collective.
    """
    if loss.grad_fn is None:
        return {id(loss)}
    leaves = set()
    for node in _nodes(loss.grad_fn):
        if _is_python(node) and type(node).__name__ not in _PLAIN_FUNCTIONS:
            return None
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
    return leaves


def has_collective(loss: Tensor) -> bool:
    """Whether the graph holds one of ours: `all_gather`, or synced batch norm."""
    nodes = _nodes(loss.grad_fn) if loss.grad_fn else []
    return any(type(each).__name__ == "_SumOverRanksBackward" for each in nodes)


@contextlib.contextmanager
def without_nans(loss: Tensor) -> Iterator[None]:
    """For a loss of weight 0. It may be 0/0, whose NaN a collective would carry to every rank."""

    def cleaned(gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(g if g is None or g.is_sparse else g.where(~g.isnan(), 0) for g in gradients)

    with contextlib.ExitStack() as hooks:
        for node in _nodes(loss.grad_fn) if loss.grad_fn else []:
            hooks.enter_context(node.register_hook(cleaned))
        yield


def _nodes(root: Node) -> list[Node]:
    nodes, seen = [root], {root}
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def _is_python(node: object) -> bool:
    return isinstance(node, BackwardCFunction)


@contextlib.contextmanager
def trainable(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Thaw the parameters for a moment, because torch puts no hook on a frozen one."""
    frozen = [each.requires_grad_() for each in parameters if not each.requires_grad]
    try:
        yield
    finally:
        for each in frozen:
            each.requires_grad_(False)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1  # noqa: SLF001


class AfterBackward:
    """Calls a function as the outermost backward pass ends."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._queued: set[int] = set()

    def request(self, *_: object) -> None:
        """Call this from inside a backward pass, any number of times."""
        task = torch._C._current_graph_task_id()  # noqa: SLF001
        if task not in self._queued:
            self._queued.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(self._on_end)  # noqa: SLF001

    def _on_end(self) -> None:
        # A pass that ends inside a node is a reentrant one, and ranks may differ in their number.
        enclosing: Node | None = torch._C._current_autograd_node()  # noqa: SLF001
        if enclosing is not None:
            enclosing.register_hook(self.request)
        else:
            self._queued.clear()
            self._function()
