"""Optimizers and target networks, over flat vectors of weights so that a step is one loop."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from fastrl.config.optimizer import OptimizerConfig
from fastrl.cuda.placement import HOST, Placement
from fastrl.optim.scalars import Knobs

_ADAM_BETAS = 0.9, 0.999
_RMSPROP_DECAY = 0.99
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def flatten_storage(parameters: Sequence[Tensor]) -> Tensor:
    """Moves the parameters into one vector, of which they become views."""
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    pieces = flat.split([parameter.numel() for parameter in parameters])
    for parameter, piece in zip(parameters, pieces, strict=True):
        parameter.data = piece.view_as(parameter)
    return flat


class Optimizer:
    """Adam, AdamW, RMSprop or SGD as in `torch.optim`, after clipping the gradient's norm.

    Args:
        parameters: The parameters to train. They become views of one flat vector, so move them to
            their device first.
        config: The optimizer settings, such as the run's `config.main_optimizer`.
        place: The device placement, `setup.place`.
    """

    saved = ("_mean", "_square", "_mean_weight", "_square_weight", "adapted_lr")

    def __init__(
        self, parameters: Iterable[nn.Parameter], config: OptimizerConfig, place: Placement = HOST
    ) -> None:
        self.config = config
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.weights = flatten_storage(self.parameters)
        self.knobs = Knobs(
            place,
            lr=config.lr,
            eps=config.eps,
            momentum=config.momentum,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm or torch.inf,
        )
        self._mean = torch.zeros_like(self.weights)
        self._square = torch.zeros_like(self.weights)
        # 1 - beta^t, kept as a running mean of ones: exact in float32 even for small t.
        self._mean_weight = self.weights.new_zeros(())
        self._square_weight = self.weights.new_zeros(())
        rules: dict[str, Callable[[Tensor], Tensor]] = {
            "adam": self._adam,
            "adamw": self._adam,
            "rmsprop": self._rmsprop,
            "sgd": self._with_momentum,
        }
        self._direction = rules[config.kind]
        self.held: Tensor | None = None  # If set, `step` only leaves its gradient here.

    @property
    def adapted_lr(self) -> float | None:
        """The other schedules follow from the config and the step count."""
        return self.knobs.get("lr") if self.config.schedule == "adaptive" else None

    @adapted_lr.setter
    def adapted_lr(self, lr: float | None) -> None:
        if lr is not None and self.config.schedule == "adaptive":
            self.knobs.set("lr", lr)

    def step(self, gradients: Sequence[Tensor]) -> Tensor:
        """Applies one gradient per parameter. Gives their norm before clipping."""
        gradient = torch.cat([piece.flatten() for piece in gradients])
        if self.held is None:
            return self.apply(gradient)
        return self.held.copy_(gradient).square().sum().sqrt()

    def apply(self, gradient: Tensor) -> Tensor:
        """As `step`, for a flat gradient."""
        knobs = self.knobs
        norm = gradient.square().sum().sqrt()
        gradient = gradient * (knobs.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        decay = knobs.weight_decay * self.weights
        if self.config.kind == "adamw":
            direction = self._direction(gradient) + decay
        else:
            direction = self._direction(gradient + decay)
        self.weights.sub_(knobs.lr * direction)
        return norm

    def follow_schedule(self, progress: float) -> None:
        """Sets the learning rate by the config's schedule.

        Args:
            progress: The fraction of the run completed, from 0 to 1.
        """
        if self.config.schedule not in ("constant", "adaptive"):
            self.knobs.set("lr", self.config.lr_at(progress))

    def _adam(self, gradient: Tensor) -> Tensor:
        beta1, beta2 = _ADAM_BETAS
        _track(self._mean, gradient, beta1)
        _track(self._mean_weight, 1.0, beta1)
        _track(self._square, gradient.square(), beta2)
        _track(self._square_weight, 1.0, beta2)
        std = self._square.sqrt() * self._square_weight.rsqrt()
        return self._mean / ((std + self.knobs.eps) * self._mean_weight)

    def _rmsprop(self, gradient: Tensor) -> Tensor:
        _track(self._square, gradient.square(), _RMSPROP_DECAY)
        return self._with_momentum(gradient / (self._square.sqrt() + self.knobs.eps))

    def _with_momentum(self, gradient: Tensor) -> Tensor:
        return self._mean.mul_(self.knobs.momentum).add_(gradient)


class HeldGradients:
    """Cuts these optimizers' steps in two, so that gradients can travel between the halves.

    `minimize` then only fills `vector`, and `apply` steps by whatever that holds.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        sizes = [len(optimizer.weights) for optimizer in optimizers]
        self.vector = optimizers[0].weights.new_zeros(sum(sizes))
        self._pairs = list(zip(optimizers, self.vector.split(sizes), strict=True))
        for optimizer, piece in self._pairs:
            optimizer.held = piece

    def apply(self) -> None:
        for optimizer, piece in self._pairs:
            optimizer.apply(piece)


def _track(average: Tensor, value: Tensor | float, decay: float) -> None:
    average.add_((1 - decay) * (value - average))


def minimize(loss: Tensor, *optimizers: Optimizer) -> Tensor:
    """One backward pass, then a step of each optimizer.

    Args:
        loss: A scalar tensor.
        *optimizers: The `Optimizer`s to step. Only their parameters get a gradient.

    Returns:
        The whole gradient's norm, before clipping.
    """
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
    gradients = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
    norms = [each.step([next(gradients) for _ in each.parameters]) for each in optimizers]
    return norms[0] if len(norms) == 1 else torch.stack(norms).square().sum().sqrt()


class Target(Generic[ModuleT]):
    """A target network: a copy that slowly tracks a source network.

    These parts are shared with the source, not copied: `shared`, frozen weights, and modules that
    the source uses but does not own, such as the `inputs` of critics.

    Args:
        source: The online network.
        optimizer: The `Optimizer` that holds the source's weights.
        shared: A submodule to share with the source, such as a policy's `inputs`.

    Attributes:
        network: The target network.
    """

    saved = ("weights", "statistics")

    def __init__(
        self, source: ModuleT, optimizer: Optimizer, *, shared: nn.Module | None = None
    ) -> None:
        frozen = [each for each in source.parameters() if not each.requires_grad]
        borrowed = [each for each in vars(source).values() if isinstance(each, nn.Module)]
        same = {id(each): each for each in (shared, *frozen, *borrowed)}
        self.network = copy.deepcopy(source, same)
        self._source_weights = optimizer.weights
        self.weights = flatten_storage([p for p in self.network.parameters() if p.requires_grad])
        self.network.requires_grad_(False)
        pairs = zip(self.network.buffers(), source.buffers(), strict=True)
        self._buffers = [(own, theirs) for own, theirs in pairs if own is not theirs]
        self.statistics = [own for own, _ in self._buffers]

    def follow(self, tau: Tensor) -> None:
        """Polyak-averages the weights towards the source's, and copies its batch norm statistics.

        Args:
            tau: The interpolation factor. 1 copies the source.
        """
        self.weights.lerp_(self._source_weights, tau)
        for own, theirs in self._buffers:
            own.copy_(theirs)
