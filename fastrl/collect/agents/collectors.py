"""The collectors for envs with several agents. Each column of a `Router` moves at its own pace."""

from collections.abc import Callable

import numpy as np

from fastrl.buffers.rollout import RolloutBuffer
from fastrl.collect.actor import Extras
from fastrl.collect.agents.opponents import OpponentPool
from fastrl.collect.agents.router import Router
from fastrl.collect.collector import Collector, Observe, Out, Result, TransitionWriter
from fastrl.collect.memory import memory_extras
from fastrl.collect.synchronous import add_step
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.envs import Envs, Step
from fastrl.envs.batch import OUTCOME_FIELDS
from fastrl.saved import Saved
from fastrl.spec import Array, Observations


class AgentCollector(Collector[Out, Result]):
    """`refresh` updates the actor's weights, if they are a copy."""

    saved: Saved = ("_router", "_pool")
    saved_with_episodes: Saved = ("_obs", "_action", "_extras")
    envs: Envs

    def __init__(
        self,
        router: Router,
        pool: OpponentPool | None,
        extras: Extras,
        refresh: Callable[[], None] | None,
    ) -> None:
        super().__init__()
        self.envs, self._router, self._pool = router.seats.envs, router, pool
        self._refresh = refresh
        spec, count = router.seats.spec, router.num_columns
        # The latest move of each column, which may have to wait for its outcome.
        self._obs, self._action = spec.zeros(count), spec.zero_actions(count)
        self._extras = {name: np.repeat(row[None], count, axis=0) for name, row in extras.items()}
        router.actor.pad_batches()
        router.actor.prepare(spec, count)
        router.reset()

    @property
    def env_steps(self) -> int:
        return self.envs.steps

    def _catch_up(self) -> None:
        if self._refresh:
            self._refresh()
            self.stopwatch.lap("update")

    def _tend_pool(self) -> None:
        if self._pool is not None:
            self._pool.before_step(self.envs.steps)


class AgentRolloutCollector(AgentCollector[RolloutBuffer, Observations]):
    """Fills each column from its top, until one is full. The rest of the others is not valid.

    A move that still waits for its outcome then goes on to the top of the next rollout. As with
    one agent, a time limit is followed by a row that only holds the final observation.
    """

    saved_with_episodes = (*AgentCollector.saved_with_episodes, "_is_waiting")

    def __init__(
        self,
        router: Router,
        pool: OpponentPool | None,
        extras: Extras,
        refresh: Callable[[], None] | None,
    ) -> None:
        super().__init__(router, pool, extras, refresh)
        self._is_waiting = np.zeros(router.num_columns, bool)

    def collect(self, out: RolloutBuffer) -> Observations:
        self._catch_up()
        router, lap = self._router, self.stopwatch.lap
        last_obs = router.seats.spec.zeros(out.num_envs)
        filled = np.zeros(out.num_envs, np.int64)
        for stored, carried in self._moves_of(out):
            stored[0] = carried
        for name in OUTCOME_FIELDS:
            out[name][:] = 0
        while filled.max() < out.horizon:
            self._tend_pool()
            turns = router.act()
            lap("actor")
            if turns:
                at = filled[turns.columns], turns.columns
                out["action"][at], self._is_waiting[turns.columns] = turns.action, True
                _write(out, at, turns.obs, turns.extras)
            lap("buffer")
            columns, completed = router.step()
            lap("env")
            at = filled[columns], columns
            out["reward"][at], out["valid"][at] = completed.reward, True
            out["terminated"][at], out["truncated"][at] = completed.terminated, completed.truncated
            self._is_waiting[columns] = False
            filled[columns] += 1
            if (is_cut := completed.truncated).any():
                self._show(out, last_obs, filled, completed.rows[is_cut], columns[is_cut])
                filled[columns[is_cut]] += 1
            lap("buffer")
        (waiting,) = self._is_waiting.nonzero()
        for stored, carried in self._moves_of(out):
            carried[waiting] = stored[filled[waiting], waiting]
        self._pad(out, filled + self._is_waiting)
        self._show(out, last_obs, filled, *router.due())
        out.mark_full()
        lap("buffer")
        return last_obs

    def _moves_of(self, out: RolloutBuffer) -> list[tuple[Array, Array]]:
        """Each array of the rollout that is written when acting, with that of the waiting moves."""
        pairs = [(out["obs"][key], carried) for key, carried in self._obs.items()]
        pairs += [(out[name], carried) for name, carried in self._extras.items()]
        return [*pairs, (out["action"], self._action)]

    def _show(
        self, out: RolloutBuffer, last_obs: Observations, filled: Array, rows: Array, columns: Array
    ) -> None:
        """Stores what these columns' last transitions led to, for the critic to bootstrap from."""
        observe, is_full = self._router.seats.observe, filled[columns] == out.horizon
        for key, values in observe(rows[is_full]).items():
            last_obs[key][columns[is_full]] = values
        rows, columns = rows[~is_full], columns[~is_full]
        if len(rows):
            at = filled[columns], columns
            for stored, _ in self._moves_of(out):  # No move is made here, and any will do.
                stored[at] = stored[0, columns]
            _write(out, at, observe(rows), self._router.actor.recalled(columns))

    def _pad(self, out: RolloutBuffer, used: Array) -> None:
        """With copies of real moves, so that the statistics of a batch norm are those of play."""
        spare = (np.arange(out.horizon)[:, None] >= used).nonzero()
        real = out["valid"].nonzero()
        chosen = np.linspace(0, len(real[0]) - 1, len(spare[0])).astype(np.int64)
        for stored, _ in self._moves_of(out):
            stored[spare] = stored[real[0][chosen], real[1][chosen]]


def _write(out: RolloutBuffer, at: tuple[Array, Array], obs: Observations, extras: Extras) -> None:
    for key, stored in out["obs"].items():
        stored[at] = obs[key]
    for name, values in extras.items():
        out[name][at] = values


class AgentTransitionCollector(AgentCollector[TransitionWriter, None]):
    """Chooses each move as soon as it is due, so that SARSA can store it with the one before."""

    def __init__(
        self,
        router: Router,
        pool: OpponentPool | None,
        config: OffPolicyConfig,
        observe: Observe | None,
        refresh: Callable[[], None] | None,
    ) -> None:
        super().__init__(router, pool, memory_extras(config.sequencing), refresh)
        self._config, self._observe = config, observe
        self._act()

    def collect(self, out: TransitionWriter) -> None:
        """Takes one step in every env."""
        self._catch_up()
        router, lap = self._router, self.stopwatch.lap
        columns, completed = router.step()
        lap("env")
        obs, extras = _taken(self._obs, columns), _taken(self._extras, columns)
        action, valid = self._action[columns], np.ones(len(columns), bool)
        step = Step(router.seats.observe(completed.rows), *completed[1:], valid)
        if self._observe and len(columns):
            self._observe(obs, valid)
        self._tend_pool()
        self._act()
        next_action = self._action[columns]
        if self._config.learns_next_action and (is_cut := step.truncated).any():
            next_action[is_cut] = router.actor.act(columns[is_cut], _taken(step.obs, is_cut))[0]
        lap("actor")
        if len(columns):
            add_step(out, self._config, obs, action, step, next_action, columns, extras)
        lap("buffer")

    def _act(self) -> None:
        if turns := self._router.act():
            self._action[turns.columns] = turns.action
            for latest, chosen in (self._obs, turns.obs), (self._extras, turns.extras):
                for key, values in chosen.items():
                    latest[key][turns.columns] = values


def _taken(arrays: dict[str, Array], rows: Array) -> dict[str, Array]:
    return {key: values[rows] for key, values in arrays.items()}
