"""From a rollout to the advantages and value targets that are learned from it."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor

from fastrl.algorithms.common.learner import over_rollouts
from fastrl.algorithms.common.samples import DeviceRollout
from fastrl.config.on_policy import LambdaReturnConfig
from fastrl.cuda.placement import Operand, on_host
from fastrl.nets.critic import Critics
from fastrl.nets.inputs import Tensors
from fastrl.nets.normalizer import Normalizer, RewardScaler, TensorNormalizer
from fastrl.nets.policy import Policy
from fastrl.nets.recall import Recall, Recalled, from_state
from fastrl.returns import gae, vtrace
from fastrl.spec import Observations


class ValuesStates(Protocol):
    policy: Policy

    @property
    def critic(self) -> Critics | None:
        """None if the values come from the policy's own network."""

    def value(self, obs: Tensors) -> Tensor:
        """[B]."""


def estimate_advantages(
    steps: Mapping[str, Operand],
    values: Operand,
    next_values: Operand,
    *,
    log_ratio: Operand | None = None,
    gamma: float,
    lam: float,
) -> tuple[Operand, Operand]:
    """Advantages and value targets [T, N], from a rollout's fields and values, all [T, N].

    They are GAE's or, given `log_ratio`, V-trace's, which allows for an older policy having acted.
    `next_values` are of what each step led to, so time limits bootstrap.
    """
    shared = steps["reward"], values, next_values, steps["terminated"], steps["truncated"]
    if log_ratio is None:
        return gae(*shared, gamma=gamma, lam=lam, valid=steps["valid"])
    return vtrace(*shared, log_ratio, gamma=gamma, lam=lam, valid=steps["valid"])


class AdvantageEstimator:
    """Runs the critic over a rollout, and writes advantages and value targets to its samples.

    A recurrent critic evaluates each row from its stored state, so it is never unrolled step by
    step.

    Args:
        config: Gives `gamma`, `normalize_reward` and `normalize_value`.
        network: An `ActorCritic`.
        rollout: A `DeviceRollout`.
        lam: GAE's lambda.
        use_vtrace: Whether to use V-trace, which corrects for actions taken by an older policy.
        bonus: A function from observations to a reward bonus, [B].
    """

    saved = ("_scale_reward", "_returns")

    def __init__(
        self,
        config: LambdaReturnConfig,
        network: ValuesStates,
        rollout: DeviceRollout,
        *,
        lam: float,
        use_vtrace: bool = False,
        bonus: Callable[[Tensors], Tensor] | None = None,
    ) -> None:
        policy = network.policy
        self._config, self._lam = config, lam
        self._rollout = rollout
        self._use_vtrace = use_vtrace
        self.intrinsic_rewards: Callable[[Observations], Operand] | None = None
        self._place = place = policy.place

        def value(obs: Tensors, state: Tensor | None = None) -> Tensor:
            return network.value(from_state(obs, state))

        def state_after(obs: Tensors, state: Tensor) -> Tensor:
            recall = Recall(state)
            network.value(Recalled(obs, recall))
            return recall.state_after()

        def log_prob(obs: Tensors, action: Tensor, state: Tensor | None = None) -> Tensor:
            return policy(from_state(obs, state)).log_prob(action)

        self._critic = over_rollouts(value, policy, "The critic", network.critic)
        self._recall = over_rollouts(state_after, policy, "Recalling", network.critic)
        self._log_prob = over_rollouts(log_prob, policy, "V-trace")
        self._bonus = bonus and over_rollouts(bonus, policy, "The reward bonus")
        for rows in len(rollout.samples.valid), config.num_envs:
            self._critic.prepare(*self._inputs_of(slice(rows)))

        self._scale_reward = RewardScaler(
            config.num_envs, config.gamma, is_on=config.normalize_reward
        )
        # Stays the identity unless values are normalised.
        self._returns = Normalizer(1) if place.is_host else TensorNormalizer(1)
        place.adopt(self._returns)
        self._mean, self._scale = map(place.operand, (self._returns.mean, self._returns.scale))

    def refresh(self, last_obs: Observations) -> None:
        """Computes the values, advantages and targets, once the rollout is full.

        Args:
            last_obs: The observations after the rollout's last step, for bootstrapping.
        """
        config, steps = self._config, self._rollout.by_time
        self._rollout.send()
        values = self._values(last_obs)
        steps["value"][:] = values[:-1]
        before, after = values[:-1], self._next_values(values)
        if config.normalize_value:
            before, after = (each / self._scale + self._mean for each in (before, after))
        steps["advantage"][:], target = estimate_advantages(
            steps | {"reward": self._rewards(last_obs)},
            before,
            after,
            log_ratio=self._log_ratio() if self._use_vtrace else None,
            gamma=config.gamma,
            lam=self._lam,
        )
        if config.normalize_value:
            self._returns.update(target.reshape(-1, 1), steps["valid"].ravel())
            target = (target - self._mean) * self._scale
        steps["target"][:] = target

    def explained_variance(self) -> dict[str, float]:
        """How much of the latest targets' variance the critic predicted, where they vary."""
        samples, valid = self._rollout.samples, on_host(self._rollout.source.flat("valid"))
        target, value = (self._place.read(each)[valid] for each in (samples.target, samples.value))
        if len(target) < 2 or (variance := target.var()) == 0:
            return {}
        return {"explained_variance": float(1 - (target - value).var() / variance)}

    def _values(self, last_obs: Observations) -> Operand:
        """[T + 1, N], in the critic's units."""
        place, run = self._place, self._critic.run
        last = {key: place.operand(values) for key, values in last_obs.items()}
        within = run(self._rollout.obs, self._rollout.states)[0]
        # Where an env has begun a new episode since, this state is wrong, and its value unused.
        beyond = run(last, self._state_after(slice(-self._config.num_envs, None)))[0]
        return place.concatenate([within, beyond]).reshape(-1, self._config.num_envs)

    def _inputs_of(self, rows: Operand) -> tuple[dict[str, Operand], Operand | None]:
        states = self._rollout.states
        obs = {key: each[rows] for key, each in self._rollout.obs.items()}
        return obs, None if states is None else states[rows]

    def _state_after(self, rows: Operand) -> Operand | None:
        """What the observations that these rows led to are valued from."""
        return None if self._rollout.states is None else self._recall.run(*self._inputs_of(rows))[0]

    def _next_values(self, values: Operand) -> Operand:
        """[T, N]. A final observation is in the next row, unless its env was reset at once."""
        if (final := self._rollout.final_obs()) is None:
            return values[1:]
        rows, obs = self._place.operand(final[0]), final[1]
        after = self._place.concatenate([values[1:].reshape(-1)])  # A copy.
        after[rows] = self._critic.run(obs, self._state_after(rows))[0]
        return after.reshape(values[1:].shape)

    def _rewards(self, last_obs: Observations) -> Operand:
        reward = self._scale_reward(self._rollout.by_time["reward"])
        if self.intrinsic_rewards:
            reward = reward + self.intrinsic_rewards(last_obs)
        if self._bonus:
            return reward + self._bonus.run(self._rollout.obs)[0].reshape(reward.shape)
        return reward

    def _log_ratio(self) -> Operand:
        """[T, N]: the log of each action's probability now over that when it was taken."""
        rollout, then = self._rollout, self._rollout.by_time["log_prob"]
        action = self._place.operand(rollout.samples.action)
        now = self._log_prob.run(rollout.obs, action, rollout.states)[0]
        return now.reshape(then.shape) - then
