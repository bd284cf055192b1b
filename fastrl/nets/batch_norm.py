"""Batch normalisation under which a network is the same function in learning as in acting.

With the batch's own statistics, PPO's first ratio would not be 1, and a Q-network would be fitted
as another function than the one that its actor and its targets ask.
"""

import torch
from torch import Tensor, nn

_MOMENTUM = 0.01


class BatchNorm(nn.BatchNorm1d):
    """Always gives the value that the running statistics give. Training mode moves those.

    Gradients pass through the batch's statistics, as in batch renormalisation (Ioffe 2017).
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    settles = False

    def forward(self, features: Tensor) -> Tensor:
        scale = (self.running_var + self.eps).rsqrt()
        standard = (features - self.running_mean) * scale
        if self.training:
            mean = features.mean(0)
            variance = (features - mean).square().mean(0)
            if not self.settles:
                by_batch = (features - mean) * (variance + self.eps).rsqrt()
                by_batch = by_batch * ((variance + self.eps).sqrt() * scale).detach()
                standard = by_batch + (standard - by_batch).detach()
            self._follow(mean, variance)
        return standard * self.weight + self.bias

    @torch.no_grad()
    def _follow(self, mean: Tensor, variance: Tensor) -> None:
        share = (1 / self.num_batches_tracked.add_(1).float()).clamp(
            min=0 if self.settles else _MOMENTUM
        )
        shift = mean - self.running_mean
        self.running_var.lerp_(variance + (1 - share) * shift.square(), share)
        self.running_mean.add_(share * shift)


def settle_batch_statistics(network: nn.Module) -> None:
    """Makes them those of all batches so far, and constants to the gradient.

    This is for on-policy data. Statistics of recent batches would take out of a policy's features
    the very drift of its states that it has to correct, and PPO would not even balance a pole.
    """
    for module in network.modules():
        if isinstance(module, BatchNorm):
            module.settles = True
