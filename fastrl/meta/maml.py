"""Model-agnostic meta-learning (Finn et al. 2017), with second-order gradients.

    repeat:                                               loop.py
        draw tasks, and give each the initial weights     tasks.py
        for each inner step:
            play episodes on each task, with its weights  player.py
            estimate advantages A over a linear baseline  Adaptation.batch_of
            descend the inner loss, task by task          Adaptation.step
        play once more, with the adapted weights          player.py
        descend the outer loss, through the inner steps   MAML.update

    inner loss = -log pi(a | s) * A, or PPO's policy loss
    outer loss = the mean over tasks of VPG's, PPO's or TRPO's policy loss on the last episodes

Both steps are recorded once, so a `print` or a Python `if` in them runs only then.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fastrl.algorithms.a2c import policy_gradient_loss
from fastrl.algorithms.common.actor_critic import lone_policy
from fastrl.algorithms.common.learner import Setup, learning_rates
from fastrl.algorithms.common.samples import masked_mean, standardized
from fastrl.algorithms.common.trust_region import TrustRegion
from fastrl.algorithms.ppo import approximate_kl, clipped_policy_loss
from fastrl.algorithms.trpo import surrogate_loss
from fastrl.buffers.rollout import RolloutBuffer
from fastrl.config.meta import MAMLConfig
from fastrl.engine import ForwardPass
from fastrl.nets.distributions import Density
from fastrl.nets.inputs import Tensors, join
from fastrl.nets.policy import Policy
from fastrl.optim import Knobs, Meter, Optimizer, minimize
from fastrl.returns import gae
from fastrl.saved import Saved
from fastrl.spec import Array

_RATES = "inner_rates"
_RIDGE = 1e-5  # For each sample.


class Batch(NamedTuple):
    """[tasks, B, ...] each, and [B, ...] inside `vmap`."""

    obs: Tensors
    action: Tensor
    log_prob: Tensor  # Under the weights that acted.
    advantage: Tensor
    valid: Tensor

    def log_ratio(self, distribution: Density) -> Tensor:
        return torch.where(self.valid, distribution.log_prob(self.action) - self.log_prob, 0)


def acting_tensors(policy: Policy) -> Tensors:
    """All that tells one task's policy from another's, or from an older one."""
    named = (*policy.named_parameters(), *policy.named_buffers())
    return {name: each for name, each in named if each.dtype == torch.float32 and name != _RATES}


def linear_baseline(features: Tensor, returns: Tensor, valid: Tensor) -> Tensor:
    """Each task's own least-squares fit. [tasks, B, F], [tasks, B], [tasks, B] -> [tasks, B]."""
    features = torch.where(valid.unsqueeze(2), features, 0).double()
    # Columns of one size share the ridge fairly, whatever the units of the observations.
    features = features / (features.square().mean(1, keepdim=True).sqrt() + 1e-12)
    ridge = _RIDGE * features.shape[1] * torch.eye(features.shape[2], device=features.device)
    moments = features.mT @ features + ridge
    coefficients = torch.linalg.solve(moments, features.mT @ returns.double().unsqueeze(2))
    return (features @ coefficients).squeeze(2).float()


class Adaptation:
    """The inner loop: from one task's episodes to that task's weights, differentiably.

    Its methods are of one task, unless they say otherwise. The policy stays in evaluation mode.
    """

    def __init__(self, policy: Policy, config: MAMLConfig) -> None:
        self._policy = policy
        self._config = config
        self.knobs = Knobs(policy.place, inner_lr=config.inner_lr, clip=config.clip)
        self._step_each = ForwardPass(self._step_flat, policy, "The inner step")

    def initial_weights(self) -> Tensors:
        named = self._policy.named_parameters()
        return {name: each for name, each in named if each.requires_grad and name != _RATES}

    def distribution(self, weights: Tensors, obs: Tensors) -> Density:
        return functional_call(self._policy, weights, (obs,))

    def step(self, weights: Tensors, batch: Batch) -> Tensors:
        gradients, rates = grad(self._loss)(weights, batch), self._rates()
        return {name: each - rates[name] * gradients[name] for name, each in weights.items()}

    def start(self, tasks: int) -> Tensors:
        """The initial weights for each of several tasks."""
        initial = self.initial_weights().items()
        return {name: each.detach().expand(tasks, *each.shape) for name, each in initial}

    def step_each(self, weights: Tensors, batch: Batch) -> Tensors:
        """`step` for several tasks, with no gradient."""
        operand = self._policy.place.operand
        obs = {key: operand(values) for key, values in batch.obs.items()}
        results = self._step_each.run(obs, *map(operand, (*batch[1:], *weights.values())))
        stepped = dict(zip(weights, map(torch.as_tensor, results), strict=True))
        if not all(each.isfinite().all() for each in stepped.values()):
            raise FloatingPointError("adapting gave non-finite weights; lower inner_lr")
        return stepped

    def _step_flat(self, obs: Tensors, *rest: Tensor) -> list[Tensor]:
        """`rest` is the other fields of a batch, and then the weights."""
        fields = len(Batch._fields) - 1
        weights = dict(zip(self.initial_weights(), rest[fields:], strict=True))
        return list(vmap(self.step)(weights, Batch(obs, *rest[:fields])).values())

    @torch.no_grad()
    def flattened(self, weights: Tensors) -> Array:
        """Several tasks' `acting_tensors`, as [tasks, size]."""
        tasks = len(next(iter(weights.values())))
        parts = [
            weights.get(name, own.expand(tasks, *own.shape)).reshape(tasks, -1)
            for name, own in acting_tensors(self._policy).items()
        ]
        return self._policy.place.read(torch.cat(parts, dim=1))

    @torch.no_grad()
    def batch_of(self, rollout: RolloutBuffer, tasks: int) -> Batch:
        """From a rollout with one episode in each column, task after task."""
        place, horizon = self._policy.place, rollout.horizon

        def by_task(steps: Array) -> Tensor:
            rest = steps.shape[2:]
            apart = steps.reshape(horizon, tasks, -1, *rest).swapaxes(0, 1)
            return place.tensor(np.ascontiguousarray(apart).reshape(tasks, -1, *rest))

        def estimate(value: Array, lam: float) -> Tensor:
            # An episode is all that a task asks for, so nothing bootstraps past its time limit.
            ended = rollout["terminated"] | rollout["truncated"]
            steps = rollout["reward"], value, np.roll(value, -1, axis=0), ended, ended
            return by_task(
                gae(*steps, gamma=self._config.gamma, lam=lam, valid=rollout["valid"])[0]
            )

        obs = {key: by_task(values) for key, values in rollout["obs"].items()}
        valid, zeros = by_task(rollout["valid"]), np.zeros_like(rollout["reward"])
        time = by_task(zeros + np.linspace(0, 1, horizon, dtype=np.float32)[:, None])
        value = linear_baseline(vmap(self._features)(obs, time), estimate(zeros, 1), valid)
        by_time = place.read(value).reshape(tasks, horizon, -1).swapaxes(0, 1).reshape(zeros.shape)
        advantage = vmap(standardized)(estimate(by_time, self._config.gae_lambda), valid)
        return Batch(
            obs, by_task(rollout["action"]), by_task(rollout["log_prob"]), advantage, valid
        )

    def _features(self, obs: Tensors, time: Tensor) -> Tensor:
        """Those of Duan et al. 2016, which leave images out."""
        inputs = self._policy.inputs
        state = [part for key, part in inputs(obs).items() if key not in inputs.image_keys]
        return join([*state, *(part.square() for part in state), *(time**k for k in range(4))])

    def _loss(self, weights: Tensors, batch: Batch) -> Tensor:
        distribution = self.distribution(weights, batch.obs)
        if self._config.inner_loss == "clipped":
            log_ratio = batch.log_ratio(distribution)
            loss = clipped_policy_loss(log_ratio, batch.advantage, clip=self.knobs.clip)
        else:
            loss = policy_gradient_loss(distribution.log_prob(batch.action), batch.advantage)
        return masked_mean(loss, batch.valid)

    def _rates(self) -> Tensors:
        initial = self.initial_weights()
        if not self._policy.architecture.inner_rates:
            return dict.fromkeys(initial, self.knobs.inner_lr)
        pieces = self._policy.inner_rates.split([each.numel() for each in initial.values()])
        pairs = zip(initial.items(), pieces, strict=True)
        return {name: piece.view(each.shape) for (name, each), piece in pairs}


class MAML:
    """Made with a blank rollout, which shows the shape of one round of episodes on all tasks."""

    saved: Saved = ("policy", "optimizer", "meter", "gradient_steps")

    def __init__(self, config: MAMLConfig, setup: Setup, blank: RolloutBuffer) -> None:
        self.config = config
        self.policy = policy = lone_policy(
            config, setup, config.initial_log_std, inner_rates=config.learn_inner_lr
        )
        if config.learn_inner_lr:
            nn.init.constant_(policy.inner_rates, config.inner_lr)
        self.optimizer = Optimizer(policy.parameters(), config.main_optimizer, setup.place)
        self.adaptation = Adaptation(policy, config)
        first = self.adaptation.batch_of(blank, config.tasks)
        # One for each inner step, and one that the adapted policies played.
        self.batches = [copy.deepcopy(first) for _ in range(config.inner_steps + 1)]
        self.gradient_steps = 0
        if config.outer_step == "trpo":
            with torch.no_grad():
                self._anchor = vmap(lambda each: self._adapted(each).statistics())(self.batches)
            self.region = TrustRegion(config, setup, self.optimizer, self._loss_and_kl)
            self.meter, self._step = self.region.meter, self.region.step
        else:
            self.meter = Meter("policy_loss", "kl", "grad_norm", place=setup.place)
            self._step = setup.compile(self._gradient_step)

    def _adapted(self, batches: Sequence[Batch]) -> Density:
        """One task's policy after its inner steps, on the observations of its last batch."""
        weights = self.adaptation.initial_weights()
        for batch in batches[:-1]:
            weights = self.adaptation.step(weights, batch)
        return self.adaptation.distribution(weights, batches[-1].obs)

    def _task_loss(self, distribution: Density, batch: Batch) -> Tensor:
        log_ratio, advantage = batch.log_ratio(distribution), batch.advantage
        match self.config.outer_step:
            case "vpg":
                loss = policy_gradient_loss(distribution.log_prob(batch.action), advantage)
            case "ppo":
                loss = clipped_policy_loss(log_ratio, advantage, clip=self.adaptation.knobs.clip)
            case "trpo":
                loss = surrogate_loss(log_ratio, advantage)
        return masked_mean(loss, batch.valid)

    def meta_loss(self) -> tuple[Tensor, Tensor]:
        """Over all tasks, with an estimate of the KL from the adapted policies that acted."""

        def of_task(batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:
            distribution, last = self._adapted(batches), batches[-1]
            kl = masked_mean(approximate_kl(last.log_ratio(distribution)), last.valid)
            return self._task_loss(distribution, last), kl

        loss, kl = vmap(of_task)(self.batches)
        return loss.mean(), kl.mean()

    def _gradient_step(self) -> None:
        loss, kl = self.meta_loss()
        self.meter.add(policy_loss=loss, kl=kl, grad_norm=minimize(loss, self.optimizer))

    def _loss_and_kl(self, *, anchor: bool) -> tuple[Tensor, Tensor]:
        """The trust region is around the adapted policies."""

        def of_task(batches: Sequence[Batch], old: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            distribution, last = self._adapted(batches), batches[-1]
            kl = masked_mean(distribution.kl_from(old), last.valid)
            return self._task_loss(distribution, last), kl, distribution.statistics()

        loss, kl, statistics = vmap(of_task)(self.batches, self._anchor)
        if anchor:
            self._anchor.copy_(statistics.detach())
        return loss.mean(), kl.mean()

    def update(self, batches: Sequence[Batch], progress: float) -> None:
        config = self.config
        for own, batch in zip(self.batches, batches, strict=True):
            for target, source in zip(_tensors(own), _tensors(batch), strict=True):
                target.copy_(source)
        self.optimizer.follow_schedule(progress)
        for _ in range(config.epochs if config.outer_step == "ppo" else 1):
            self._step()
            self.gradient_steps += 1
        if config.network_setting("norm") == "batch":
            first = self.batches[0]
            played = {key: values[first.valid] for key, values in first.obs.items()}
            self.policy.trunk.follow_batch_statistics(self.policy.inputs(played))
        self.meter.require_finite()

    def pop_metrics(self) -> dict[str, float]:
        metrics = self.meter.pop_means()
        if self.config.learn_inner_lr:
            metrics["inner_lr"] = float(self.policy.inner_rates.detach().mean())
        has_lr = self.config.outer_step != "trpo"
        return metrics | learning_rates(self.optimizer) if has_lr else metrics


def _tensors(batch: Batch) -> list[Tensor]:
    return [*batch.obs.values(), *batch[1:]]
