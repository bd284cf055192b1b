"""Relative entropy policy search (Peters et al. 2010), for discounted episodes that may end.

It reweights the samples to gain the most reward within a KL of `max_kl`, while the flow of features
into and out of states stays as it was. Then it fits the policy to the weighted actions.

    repeat:                                               training/loops/online.py
        collect a rollout with the policy                 collect/synchronous.py
        update the running statistics                     training/normalizers.py
        take features f from the last hidden layer        REPS._features
        minimise the dual over theta and the temperature  solve_dual
        weight each sample by exp(error / temperature)    REPS._reweight
        for each epoch and shuffled minibatch:            common/samples.py
            descend the policy loss                       REPS._gradient_step

    error       = r + (gamma * f(s') - f(s)) . theta
    dual        = temperature * (max_kl + mean(exp(x) - 1 - x)), with x = error / temperature
    policy loss = -weight * log pi(a | s)

The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

import math

import torch
from torch import Tensor

from fastrl.algorithms.common.actor_critic import lone_policy
from fastrl.algorithms.common.learner import Setup, learning_rates, over_rollouts
from fastrl.algorithms.common.samples import DeviceRollout, RowSampler
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.config.policy_search import REPSConfig
from fastrl.cuda.placement import Operand
from fastrl.nets.trunk import training_mode
from fastrl.optim import Meter, Optimizer, minimize
from fastrl.saved import Saved
from fastrl.spec import Observations

_LARGEST_EXPONENT = 30.0
_BISECTIONS = 20
_RIDGE = 1e-8  # Of the mean squared feature. Some features are constant, or repeat others.
# As a part of a typical reward. Where values explain every reward, the errors are only rounding.
_LOWEST_TEMPERATURE = 1e-3


def dual(error: Tensor, temperature: Tensor, max_kl: float) -> Tensor:
    """Of Bellman errors [B], less the mean reward, on which nothing depends.

    The weights need not average 1, since a policy whose episodes last longer has more samples.
    Where none ends, the best constant value turns this into the paper's log-mean-exp.
    """
    exponent = error / temperature
    bounded = exponent.clamp(max=_LARGEST_EXPONENT)
    weight = bounded.exp() * (1 + exponent - bounded)  # A wild trial step must not overflow.
    return temperature * (max_kl + (weight - 1 - exponent).mean())


def weights_kl(exponent: Tensor) -> Tensor:
    """How far the weights `exp(exponent)` are from all being 1. [B] -> []."""
    exponent = exponent.clamp(max=_LARGEST_EXPONENT)
    return (exponent.exp() * (exponent - 1) + 1).mean()


def _temperature_for(error: Tensor, max_kl: float, lowest: Tensor) -> Tensor:
    """The best one for these errors, which keeps the bound even if L-BFGS has stopped short."""
    highest = lowest + error.abs().max() * max(1, max_kl**-0.5)
    for _ in range(_BISECTIONS):
        middle = (lowest * highest).sqrt()
        lowest, highest = (
            (middle, highest) if weights_kl(error / middle) > max_kl else (lowest, middle)
        )
    return highest


def solve_dual(
    reward: Tensor, change: Tensor, *, max_kl: float, l2: float, steps: int
) -> tuple[Tensor, Tensor]:
    """The temperature and the value's coefficients [F], which make `reward + change @ them` errors.

    `reward` is [B], and `change` [B, F] is the discounted next features less the present ones.
    The last feature is the constant. `l2` spares it, or it would matter where rewards have their 0.
    """
    # L-BFGS starts where a large temperature would end, at least squares, and moves in units in
    # which the dual is about as curved in every direction.
    moments, identity = change.T @ change / len(change), torch.eye(change.shape[1]).double()
    penalty = reward.new_full(change.shape[1:], l2)
    penalty[-1] = 0
    lowest = _LOWEST_TEMPERATURE * reward.square().mean().sqrt() + 1e-12
    unit = reward.std(correction=0) + lowest
    for _ in range(2):  # The penalty's share depends on the temperature.
        ridge = 2 * penalty * unit + _RIDGE * (moments.diagonal().mean() + 1)
        root = torch.linalg.cholesky(moments + ridge * identity)
        start = -torch.cholesky_solve(change.T @ reward[:, None] / len(change), root).squeeze(1)
        unit = (reward + change @ start).square().mean().sqrt() / math.sqrt(2 * max_kl) + lowest
    axes = unit * torch.linalg.solve_triangular(root.T, identity, upper=True)
    moved = reward.new_zeros(1 + len(start), requires_grad=True)

    def solution() -> tuple[Tensor, Tensor]:
        growth = moved[0].clamp(max=_LARGEST_EXPONENT).exp()
        return lowest + unit * growth, start + axes @ moved[1:]

    def evaluate() -> Tensor:
        temperature, coefficients = solution()
        loss = dual(reward + change @ coefficients, temperature, max_kl)
        loss = (loss + penalty @ coefficients.square()) / unit
        (moved.grad,) = torch.autograd.grad(loss, moved)
        return loss.detach()

    optimizer = torch.optim.LBFGS(
        [moved], max_iter=steps, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )
    optimizer.step(evaluate)
    coefficients = solution()[1].detach()
    return _temperature_for(reward + change @ coefficients, max_kl, lowest), coefficients


class REPS:
    saved: Saved = ("policy", "optimizer", "meter", "dual_meter", "gradient_steps")

    def __init__(self, config: REPSConfig, setup: Setup, rollout: RolloutBuffer) -> None:
        self.config = config
        self.rollout = rollout
        place = setup.place
        self.policy = lone_policy(config, setup, config.initial_log_std)
        self.optimizer = Optimizer(self.policy.parameters(), config.main_optimizer, place)
        self._placed = DeviceRollout(rollout, place)
        self.weight = torch.zeros(rollout.horizon * rollout.num_envs, device=place.device)
        self._hidden = over_rollouts(
            lambda obs: self.policy.trunk(self.policy.inputs(obs)), self.policy, "The features"
        )
        self.meter = Meter("policy_loss", "entropy", "grad_norm", place=place)
        self.dual_meter = Meter("temperature", "kl")
        self.gradient_steps = 0
        self._sampler = RowSampler(self._placed, config.minibatch_size, setup.rng, place)
        self._compiled_step = setup.compile(self._gradient_step)

    def _gradient_step(self) -> None:
        batch, weight = self._sampler.minibatch(), self.weight.index_select(0, self._sampler.rows)
        with training_mode(self.policy):
            distribution = self.policy(batch.obs)
        loss = batch.mean(-weight * distribution.log_prob(batch.action))
        self.meter.add(
            policy_loss=loss,
            entropy=batch.mean(distribution.entropy()),
            grad_norm=minimize(loss, self.optimizer),
        )

    def update(self, last_obs: Observations, progress: float) -> None:
        valid = self.rollout.flat("valid")
        if not valid.any():
            return
        self.optimizer.follow_schedule(progress)
        self._placed.send()
        self._reweight(last_obs)
        self.gradient_steps += self._sampler.run(self._compiled_step, self.config.epochs)
        self.meter.require_finite()

    def _reweight(self, last_obs: Observations) -> None:
        config, place = self.config, self.policy.place
        valid, reward, terminated = (
            torch.as_tensor(self.rollout.flat(name)).cpu()
            for name in ("valid", "reward", "terminated")
        )
        last = {key: place.operand(values) for key, values in last_obs.items()}
        features = torch.cat([self._features(self._placed.obs), self._features(last)])
        # Time limits bootstrap: a final observation is in the next row, or else kept apart.
        after = features[self.rollout.num_envs :].clone()
        if final := self._placed.final_obs():
            after[final[0]] = self._features(final[1])
        after *= (config.gamma * ~terminated).unsqueeze(1)
        change, reward = (after - features[: len(valid)])[valid].double(), reward[valid].double()
        if not change.isfinite().all():
            raise FloatingPointError(
                "the policy's features are not finite; lower the learning rate"
            )

        temperature, coefficients = solve_dual(
            reward, change, max_kl=config.max_kl, l2=config.dual_l2, steps=config.dual_steps
        )
        exponent = (reward + change @ coefficients) / temperature
        self.dual_meter.add(temperature=temperature, kl=weights_kl(exponent))
        self.dual_meter.require_finite()
        weight = exponent.softmax(0).float() * len(exponent)
        self.weight.copy_(torch.zeros(len(valid)).masked_scatter(valid, weight))

    def _features(self, obs: dict[str, Operand]) -> Tensor:
        """Values are linear in the policy's last hidden layer, its squares and a constant."""
        hidden = torch.as_tensor(self._hidden.run(obs)[0]).cpu()
        return torch.cat([hidden, hidden.square(), torch.ones(len(hidden), 1)], dim=1)

    def pop_metrics(self) -> dict[str, float]:
        return self.meter.pop_means() | self.dual_meter.pop_means() | learning_rates(self.optimizer)
