"""Losses for critics that learn the return's distribution, and not only its mean.

A target is a set of returns [B, M] with their probabilities [B, M]. A categorical critic has fixed
returns, its atoms, and learns their probabilities. A quantile critic does the opposite.
"""

import torch
from torch import Tensor

from fastrl.algorithms.common.learner import require_same_shape


def expectation(returns: Tensor, probabilities: Tensor) -> Tensor:
    """[B, M] or [M], [B, M] -> [B]."""
    return (returns * probabilities).sum(1)


def project(returns: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Splits each return's probability between the atoms on either side, so that the mean stays.

    One beyond the ends goes to the nearer end (Bellemare et al. 2017, eq. 7).
    [B, M], [B, M], [K] -> [B, K].
    """
    require_same_shape(returns=returns, probabilities=probabilities)
    last = len(atoms) - 1
    position = ((returns - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
    # A NaN still needs a valid index. It reaches the loss through the probabilities.
    below = torch.where(position < last, position, last - 1).long()
    for_above = probabilities * (position - below)
    blank = probabilities.new_zeros(len(probabilities), last)
    lower = blank.scatter_add(1, below, probabilities - for_above)
    upper, edge = blank.scatter_add(1, below, for_above), blank[:, :1]
    return torch.cat([lower, edge], dim=1) + torch.cat([edge, upper], dim=1)


def mass_outside(returns: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Of the returns that `project` moves by more than rounding. [B, M], [B, M], [K] -> [B]."""
    require_same_shape(returns=returns, probabilities=probabilities)
    # No more than that, since what each backup loses adds up over the discount's horizon.
    rounding = 1e-5 * torch.maximum(-atoms[0], atoms[-1])
    is_outside = (returns < atoms[0] - rounding) | (returns > atoms[-1] + rounding)
    return torch.where(is_outside, probabilities, 0.0).sum(1)


def cross_entropy(log_probs: Tensor, target: Tensor) -> Tensor:
    """[B, K], [B, K] -> [B]."""
    require_same_shape(log_probs=log_probs, target=target)
    return -(target * log_probs).sum(1)


def entropy(probabilities: Tensor) -> Tensor:
    """The least cross-entropy with them. [B, K] -> [B]."""
    return cross_entropy(probabilities.clamp(min=1e-30).log(), probabilities)


def lowest_by_mean(distributions: list[Tensor], atoms: Tensor) -> Tensor:
    """For each row, the probabilities that have the lowest mean. [B, K] each, [K] -> [B, K]."""
    lowest, *others = distributions
    for other in others:
        is_lower = expectation(atoms, other) < expectation(atoms, lowest)
        lowest = torch.where(is_lower.unsqueeze(1), other, lowest)
    return lowest


def truncate(returns: Tensor, kept: int) -> Tensor:
    """Equal probabilities for the `kept` lowest returns, and 0 for the rest. [B, M] -> [B, M].

    Counting the lower ones needs no sort. Of two equal returns, the earlier is the lower.
    """
    order = torch.arange(returns.shape[1], device=returns.device)
    other, own = returns.unsqueeze(2), returns.unsqueeze(1)
    is_lower = torch.where(order.unsqueeze(1) < order, other <= own, other < own)
    return (is_lower.float().sum(1) < kept).float() / kept


def quantile_huber_loss(quantiles: Tensor, returns: Tensor, probabilities: Tensor) -> Tensor:
    """Dabney et al. 2018, eq. 10, with a threshold of 1, as a mean over levels (i + 1/2) / Q.

    [B, Q], [B, M], [B, M] -> [B].
    """
    require_same_shape(returns=returns, probabilities=probabilities)
    count = quantiles.shape[1]
    level = (torch.arange(count, device=quantiles.device).unsqueeze(1) + 0.5) / count
    with torch.no_grad():
        error = returns.unsqueeze(1) - quantiles.unsqueeze(2)
        slope = error.clamp(-1, 1)
        pull = torch.where(error < 0, 1 - level, level) * slope * probabilities.unsqueeze(1)
        loss = (pull * (error - 0.5 * slope)).sum(2)
    # The gradient is known, which spares a backward pass over all pairs.
    return (loss + pull.sum(2) * (quantiles.detach() - quantiles)).mean(1)
