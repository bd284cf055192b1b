"""The methods through which a subclass adds to a built-in learner, and what carries them out."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastrl.algorithms.common.learner import Setup
from fastrl.algorithms.common.samples import DeviceRollout, Samples
from fastrl.algorithms.common.temporal_difference import Transitions
from fastrl.config.base import RunConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import A3CConfig
from fastrl.cuda.placement import Operand
from fastrl.engine import ForwardPass
from fastrl.errors import UsageError
from fastrl.nets.inputs import Tensors
from fastrl.nets.policy import Policy
from fastrl.nets.recall import without_skipped
from fastrl.nets.trunk import training_mode
from fastrl.optim import Knobs, Meter, Optimizer, minimize
from fastrl.saved import Saved, SavedKey
from fastrl.spec import Observations

_LOSSES = {"policy": "extra_loss", "critic": "extra_critic_loss"}
_METHODS = "add_networks", "intrinsic_reward", *_LOSSES.values()
_ROWS_AT_ONCE = 512
EXTENSION = SavedKey("extension", optional=True)


class Extensible:
    """The base of the extensible built-in learners. Subclass one and override these methods.

    All but `add_networks` are traced once and then run natively, so a `print` or a Python `if` in
    them runs only during tracing.

    Attributes:
        config: The run's settings.
        policy: The network that acts.
        progress: A tensor with the fraction of the run completed, from 0 to 1.
    """

    config: RunConfig
    policy: Policy
    progress: Tensor
    extension: "Extension"

    def add_networks(self, setup: Setup) -> None:
        """Makes the subclass's own networks, before the step is compiled.

        Each module or parameter that it assigns to `self` goes to the run's device and into its
        checkpoints. Unfrozen weights are trained by the extra losses, with the run's optimizer
        settings.

        Args:
            setup: The run's `Setup`. Its `make_network` builds a network like the policy's.
        """

    def extra_loss(self, batch: Any, output: Any) -> Tensor:
        """A term to add to the policy's loss. It is logged as `train/extra_loss`.

        Args:
            batch: `Samples` in PPO, A2C and PQN, and `Transitions` in the others.
            output: The policy's output for `batch.obs`: a distribution, or action values.

        Returns:
            A scalar, or a loss per row, which is averaged over the valid rows.
        """
        raise NotImplementedError

    def extra_critic_loss(self, batch: Any) -> Tensor:
        """A term to add to the critics' loss. It is logged as `train/extra_critic_loss`.

        Args:
            batch: As for `extra_loss`.

        Returns:
            As `extra_loss`.
        """
        raise NotImplementedError

    def intrinsic_reward(self, obs: Tensors, action: Tensor, next_obs: Tensors) -> Tensor:
        """A reward added to the env's reward after reward scaling. Reported returns exclude it.

        It is computed without gradients, once per rollout or replay batch. Non-recurrent off-policy
        learners need `n_step=1`.

        Args:
            obs: Raw observations, by key.
            action: [B, width]. Discrete actions are indices, and bounded ones are scaled to -1..1.
            next_obs: The next observations. In a rollout, a terminated step repeats `obs` here.

        Returns:
            [B].
        """
        raise NotImplementedError


class Extension:
    """All that a subclass has added to its learner. For any other learner it does nothing."""

    def __init__(self, learner: Extensible, setup: Setup, *optimizers: Optimizer) -> None:
        """The learner is complete but for its compiled step, and has these `optimizers`."""
        kind, place = type(learner), setup.place
        self._own = [name for name in _METHODS if getattr(kind, name) is not vars(Extensible)[name]]
        self._learner, self._name = learner, kind.__name__
        self.optimizers: list[Optimizer] = []
        self._meters: dict[str, Meter] = {}
        self.saved: Saved = ("_added", "optimizers", "_meters") if self._own else ()
        if not self._own:
            return
        if isinstance(learner.config, A3CConfig):
            raise UsageError(f"a3c's workers cannot share what {self._name} adds; use a2c's config")
        if "intrinsic_reward" in self._own and _sums_rewards(learner.config):
            raise UsageError(
                f"the intrinsic_reward of {self._name} needs n_step=1, since the replay buffer "
                "keeps no observations from within a sum of several rewards; some presets set "
                "n_step higher, so pass n_step=1"
            )
        self._knobs = Knobs(place, progress=0.0)
        learner.progress = self._knobs.progress
        self._added = _added_by(learner, setup)
        modules = [each for each in self._added.values() if isinstance(each, nn.Module)]
        self._unfrozen = [x for x in modules if any(each.requires_grad for each in x.parameters())]
        loose = nn.ParameterList(x for x in self._added.values() if isinstance(x, nn.Parameter))
        whole = nn.ModuleList([*modules, loose]).eval()
        place.adopt(whole)
        # An added network may be built on a part of the policy, which keeps its own optimizer.
        taken = {id(each) for optimizer in optimizers for each in optimizer.parameters}
        if trained := [x for x in whole.parameters() if x.requires_grad and id(x) not in taken]:
            if not set(self._own) & set(_LOSSES.values()):
                raise UsageError(
                    f"{self._name} adds weights that no loss trains; give it an extra_loss, or "
                    "freeze them with requires_grad_(False)"
                )
            self.optimizers.append(Optimizer(trained, learner.config.main_optimizer, place))
        self._unchecked = {x for x in self._own if x in _LOSSES.values()}
        self._unreached = {
            name: {id(each) for each in _parameters_of(added)} & set(map(id, trained))
            for name, added in self._added.items()
        }
        self._meters = {x: Meter(x, place=place) for x in self._own if x != "add_networks"}

    def follow_schedule(self, progress: float) -> None:
        if self._own:
            self._knobs.set("progress", min(progress, 1.0))
            for optimizer in self.optimizers:
                optimizer.follow_schedule(progress)

    def minimize(
        self,
        loss: Tensor,
        *optimizers: Optimizer,
        batch: Samples | Transitions,
        output: object = None,
        only: Literal["policy", "critic"] | None = None,
    ) -> Tensor:
        """As `minimize`, with the extra losses. A learner with two losses takes `only` one each."""
        names = [x for side, x in _LOSSES.items() if x in self._own and only in (None, side)]
        for name in names:
            with ExitStack() as modes:
                for module in self._unfrozen:
                    modes.enter_context(training_mode(module))
                given = (batch, output) if name == "extra_loss" else (batch,)
                term = getattr(self._learner, name)(*given)
            if not (isinstance(term, Tensor) and term.ndim == 0):
                term = batch.mean(self._by_row(name, term, len(batch.action)))
            if name in self._unchecked:
                self._require_effect(name, term, optimizers)
            self._meters[name].add(**{name: term})
            loss = loss + term
        return minimize(loss, *optimizers, *(self.optimizers if names else ()))

    def rewarding(self, step: Callable[[], None], batch: Transitions) -> Callable[[], None]:
        """An off-policy step that first adds the intrinsic reward to its batch."""

        def rewarded() -> None:
            with torch.no_grad():
                obs, next_obs = without_skipped(batch.obs), without_skipped(batch.next_obs)
                reward = self._intrinsic_reward(dict(obs), batch.action, dict(next_obs))
                self._meters["intrinsic_reward"].add(intrinsic_reward=batch.mean(reward))
                batch.reward.add_(reward)
            step()

        return rewarded if "intrinsic_reward" in self._own else step

    def rewards_for(self, rollout: DeviceRollout) -> Callable[[Observations], Operand] | None:
        """From the observations that a rollout has led to, to its intrinsic rewards [T, N]."""
        if "intrinsic_reward" not in self._own:
            return None
        place, may_record = self._learner.policy.place, self._learner.config.compile != "off"

        def of_rows(obs: Tensors, action: Tensor, *after: Tensor) -> list[Tensor]:
            return [self._intrinsic_reward(obs, action, dict(zip(obs, after, strict=True)))]

        network = SimpleNamespace(place=place, may_record=may_record)
        forward = ForwardPass(of_rows, network, "The intrinsic reward", most_rows=_ROWS_AT_ONCE)

        def rewards(last_obs: Observations) -> Operand:
            after = rollout.next_obs(last_obs).values()
            (reward,) = forward.run(rollout.obs, place.operand(rollout.samples.action), *after)
            mean = rollout.samples.mean(torch.as_tensor(reward))
            self._meters["intrinsic_reward"].add(intrinsic_reward=mean)
            return reward.reshape(rollout.by_time["reward"].shape)

        return rewards

    def pop_metrics(self) -> dict[str, float]:
        return {k: x for meter in self._meters.values() for k, x in meter.pop_means().items()}

    def _require_effect(self, name: str, term: Tensor, optimizers: Sequence[Optimizer]) -> None:
        """The term must move some weight, and all terms together each added network."""
        reached = _weights_behind(term)
        stepped = (each.parameters for each in (*optimizers, *self.optimizers))
        if not any(id(each) in reached for parameters in stepped for each in parameters):
            raise UsageError(
                f"the {name} of {self._name} depends on no weight that it trains. Where the two "
                "step apart, extra_loss trains the policy and extra_critic_loss the critics"
            )
        self._unreached = {k: x for k, x in self._unreached.items() if x and not x & reached}
        if self._unreached and self._unchecked == {name}:
            raise UsageError(
                f"no extra loss of {self._name} depends on {', '.join(self._unreached)}, so it "
                "would never learn; use it in one, or freeze it with requires_grad_(False)"
            )
        self._unchecked.remove(name)

    def _intrinsic_reward(self, obs: Tensors, action: Tensor, next_obs: Tensors) -> Tensor:
        reward = self._learner.intrinsic_reward(obs, action, next_obs)
        return self._by_row("intrinsic_reward", reward, len(action)).float()

    def _by_row(self, name: str, values: object, rows: int) -> Tensor:
        if not isinstance(values, Tensor) or values.shape != (rows,):
            found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise UsageError(
                f"the {name} of {self._name} must give a tensor with a number for each row, "
                f"[{rows}], not {found}"
            )
        return values


def _sums_rewards(config: RunConfig) -> bool:
    """With memory, a batch has single steps, which the learner sums."""
    return isinstance(config, OffPolicyConfig) and config.n_step > 1 and not config.sequencing


def _parameters_of(added: nn.Module | Tensor) -> Iterable[Tensor]:
    return added.parameters() if isinstance(added, nn.Module) else [added]


def _weights_behind(term: Tensor) -> set[int]:
    """The ids of the tensors that its gradient reaches."""
    found, seen, waiting = {id(term)}, set(), [term.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            found.add(id(getattr(node, "variable", None)))
            waiting += (before for before, _ in node.next_functions)
    return found


def _added_by(learner: Extensible, setup: Setup) -> dict[str, nn.Module | Tensor]:
    before = dict(vars(learner))
    learner.add_networks(setup)
    added = {name: x for name, x in vars(learner).items() if x is not before.get(name)}
    for name, value in added.items():
        what = f"{type(learner).__name__}.add_networks sets {name}"
        if name in before:
            raise UsageError(f"{what}, which the learner has already; choose another name")
        within = value.values() if isinstance(value, dict) else value
        if isinstance(value, list | tuple | dict) and any(isinstance(x, nn.Module) for x in within):
            raise UsageError(f"{what} to several modules; put them in an nn.ModuleList")
    return {name: x for name, x in added.items() if isinstance(x, nn.Module | Tensor)}
