"""Looks for the usual reasons why a run does not learn, and names the flag that helps."""

import logging
import math
from collections.abc import Iterator, Mapping

import torch

from fastrl.checkpoint.initial_weights import critics_own_inputs
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import LambdaReturnConfig, OnPolicyConfig
from fastrl.spec import BoxActions, MixedActions
from fastrl.training.loops.base import AnyLoop

_ROWS = 4096  # That are looked at, of the latest rollout or batch.
_HUGE, _TINY = 100.0, 1e-3  # As a root mean square.
_DIVERGED = 10.0  # Times the largest value that the rewards so far could add up to.
_COLLAPSED = 0.02  # Of a uniform choice's entropy, or of the first standard deviation.
_EARLY = 0.5  # Of the run. Later, a policy is meant to grow certain.
_LEAST_RETURNS = 3
_MOST_OUTSIDE = 0.1  # Of the mass of categorical targets.
_MOST_CUT = 0.01  # Of those targets.

logger = logging.getLogger(__name__)


class Hints:
    """Each is given once by a process. None changes the run."""

    def __init__(self, loop: AnyLoop) -> None:
        self._loop, self._config = loop, loop.job.config
        self._given: set[str] = set()
        self._largest_reward = self._largest_return = 0.0
        self._returns: list[float] = []

    def look_at(self, metrics: Mapping[str, float]) -> None:
        """`metrics` are those of the row that is being logged."""
        if "episode/return" in metrics:
            self._returns.append(metrics["episode/return"])
            self._largest_return = max(self._largest_return, abs(metrics["episode/return"]))
        for topic, hint in (
            *self._about_scales(),
            *self._about_learning(metrics),
            *self._about_atoms(metrics),
        ):
            if topic not in self._given:
                self._given.add(topic)
                logger.warning("Hint: %s", hint)

    def _about_scales(self) -> Iterator[tuple[str, str]]:
        loop, config = self._loop, self._config
        if not loop.learner.gradient_steps or (data := loop.latest_data()) is None:
            return
        obs, reward = data[0], _sample_of(data[1])
        every = loop.learner.policy.inputs, *critics_own_inputs(loop.learner)
        for key, count in ((key, len(x.code_values)) for x in every for key in x.code_keys):
            codes = _sample_of(obs[key])
            if (unknown := codes[(codes < 0) | (codes >= count)]).numel():
                yield (
                    "codes",
                    f"the observation {key!r} has the code {unknown[0]:.0f}, and the network tells "
                    f"apart only 0 to {count - 1}. Raise --one-hot, or leave the key out.",
                )
        coded = loop.spec.integer_keys() if config.network_setting("one_hot") else []
        amounts = [key for key in loop.spec.keys_of("vector") if key not in coded]
        for key in () if config.normalize_obs else amounts:
            size = _sample_of(obs[key]).square().mean(0).sqrt().max().item()
            is_index = loop.job.has_encoder and "float" not in loop.spec.fields[key].dtype
            is_huge = size > _HUGE and not loop.learner.policy.architecture.scale_free
            if (is_huge or 0 < size < _TINY) and not is_index:
                anew = ", in a run without init_from" if config.init_from else ""
                yield (
                    "inputs",
                    f"the observation {key!r} has numbers around {size:.2g}, and a network learns "
                    f"best from numbers near 1. --normalize-obs standardises them{anew}.",
                )
        if not (paid := reward[reward != 0]).numel():
            return
        self._largest_reward = max(self._largest_reward, paid.abs().max().item())
        size = paid.square().mean().sqrt().item()
        if isinstance(config, LambdaReturnConfig | OffPolicyConfig) and not config.normalize_reward:
            copes_with_huge = isinstance(config, LambdaReturnConfig) and config.normalize_value
            is_dense = paid.numel() > reward.numel() / 10  # A rare bonus may well be large.
            if (size > _HUGE and is_dense and not copes_with_huge) or self._largest_reward < _TINY:
                is_in_units = isinstance(config, OffPolicyConfig) and (
                    (config.min_return, config.max_return, config.reward_scale) != (None, None, 1)
                )
                flag = "--reward-scale" if is_in_units else "--normalize-reward"
                yield (
                    "rewards",
                    (
                        f"rewards are around {size:.2g}, and a critic learns best from numbers "
                        f"near 1. {flag} rescales them."
                    ),
                )

    def _about_learning(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        config = self._config
        if isinstance(config, OffPolicyConfig) and config.gamma < 1 and self._largest_reward:
            bonus = metrics.get("train/temperature", 0) * abs(metrics.get("train/entropy", 0))
            scale = config.reward_scale * metrics.get("train/reward_scale", 1)
            summed = (self._largest_reward + bonus) / (1 - config.gamma)
            most = max(summed, self._largest_return * scale, 1)
            if abs(q := metrics.get("train/q", 0)) > _DIVERGED * most:
                yield (
                    "values",
                    (
                        f"values diverge: Q is {q:,.3g}, and the rewards add up to at most "
                        f"{most:,.3g}. Lower --lr, or --tau so that the targets move more slowly."
                    ),
                )
        if isinstance(config, OnPolicyConfig) and self._has_collapsed(config, metrics):
            yield (
                "entropy",
                (
                    f"the policy has stopped exploring by step {self._loop.steps:,}, and its "
                    f"return, {self._returns[-1]:,.4g}, is no better than at first. If that is "
                    "poor, raise --entropy-coef, as to 0.01, or lower --lr."
                ),
            )

    def _about_atoms(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        config = self._config
        if not (isinstance(config, OffPolicyConfig) and (support := config.return_support)):
            return
        outside, cut = (
            metrics.get(f"train/{name}", 0) for name in ("outside_atoms", "cut_targets")
        )
        # An untrained critic spreads its mass evenly, so that of the last atom may well fall out.
        is_spilling = outside > _MOST_OUTSIDE + 1 / support.atoms
        # Scaled returns fit, and a few such targets are the critic's guesses at odd states.
        if is_spilling or cut > (_MOST_CUT if config.normalize_reward else 0):
            remedy = "Widen --min-return and --max-return, or give both as none, to scale rewards"
            if config.normalize_reward:
                remedy = "If train/outside_atoms stays up, give a --min-return and a --max-return"
            yield (
                "atoms",
                f"returns fall outside the atoms, which span {support.low:g} to {support.high:g}, "
                f"and are cut off there: {100 * outside:.3g}% of the targets' mass by step "
                f"{self._loop.steps:,}. {remedy}.",
            )

    def _has_collapsed(self, config: OnPolicyConfig, metrics: Mapping[str, float]) -> bool:
        spec, returns = self._loop.spec, self._returns
        is_early = self._loop.steps < _EARLY * config.steps and not self._loop.job.first_step
        if len(returns) < _LEAST_RETURNS or not is_early or config.init_from or spec.masked:
            return False
        least = _COLLAPSED * sum(map(math.log, spec.choices.sizes if spec.choices else ()))
        box = spec.actions.box if isinstance(spec.actions, MixedActions) else spec.actions
        if isinstance(box, BoxActions):
            log_std = config.initial_log_std + math.log(_COLLAPSED)
            least += box.width * (log_std + 0.5 * math.log(2 * math.pi * math.e))
        has_improved = returns[-1] > returns[0] + 0.1 * abs(returns[0])
        return metrics.get("train/entropy", math.inf) < least and not has_improved


def _sample_of(rows: object) -> torch.Tensor:
    values = torch.as_tensor(rows)
    return values[:: math.ceil(len(values) / _ROWS)].double()
