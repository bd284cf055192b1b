"""Random histories of calls, compared with the model after every one."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from replay_model import ReplayModel, as_dict, row_of, same, stacked

from fastrl.buffers import HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore:autoreset='next_step' dropped")

NUM_ENVS = 3
ALPHA = 0.5
# How an observation relates to the one before it.
MOVES = ["shift"] * 5 + ["padded", "unrelated"]
ENVS = st.integers(0, NUM_ENVS - 1)
ROWS = st.fixed_dictionaries(
    {
        "jump": st.sampled_from([None] * 10 + MOVES[-3:]),
        "move": st.sampled_from(MOVES),
        "terminated": st.sampled_from([False] * 9 + [True]),
        "truncated": st.sampled_from([False] * 9 + [True]),
        "valid": st.sampled_from([True] * 9 + [False]),
    }
)


def distance(achieved, desired):
    return np.abs(achieved - desired)


def is_zero(rows):
    return all(map(is_zero, rows.values())) if isinstance(rows, dict) else not rows.any()


class BufferAndModel(RuleBasedStateMachine):
    @initialize(
        kind=st.sampled_from(["uniform", "prioritized", "future", "final", "episode"]),
        spare=st.integers(0, 9),
        n_step=st.integers(1, 4),
        autoreset=st.sampled_from([None, "next_step"]),
        frame_stack=st.sampled_from([None, {"image": 3}, {"image": 3, "sound": 2}]),
    )
    def create(self, kind, spare, n_step, autoreset, frame_stack):
        capacity = NUM_ENVS * n_step + spare
        options = {"num_envs": NUM_ENVS, "n_step": n_step, "gamma": 0.5, "seed": 0}
        options |= {"autoreset": autoreset, "frame_stack": frame_stack}
        self.kind, self.functions = kind, {}
        if kind == "uniform":
            self.buffer = ReplayBuffer(capacity, **options)
        elif kind == "prioritized":
            self.buffer = PrioritizedReplayBuffer(capacity, alpha=ALPHA, eps=0, **options)
        else:
            self.functions = {"reward_fn": distance}
            self.buffer = HindsightReplayBuffer(
                capacity, strategy=kind, relabel_probability=1, **self.functions, **options
            )
        self.model = ReplayModel(capacity, n_step, 0.5, drops_reset_rows=bool(autoreset))
        self.rng = np.random.default_rng(0)
        self.current = [self.moved(None, "unrelated") for _ in range(NUM_ENVS)]

    def moved(self, obs, move):
        # Few distinct frames, so that some are equal by chance.
        moved = {
            "image": self.rng.integers(254, 256, (3, 2), dtype=np.uint8),
            "sound": self.rng.integers(3, size=(2, 9)).astype(np.float64),
        }
        for key, frames in moved.items():
            if move == "shift":
                frames[:-1] = obs[key][1:]
            elif move == "padded":
                frames[:] = frames[0]
        goals = self.rng.integers(10**5, size=2)
        return moved | {"achieved_goal": goals[0], "desired_goal": goals[1], "mask": goals % 2 > 0}

    def play(self, env, jump, move, terminated, truncated, valid):
        obs = self.moved(self.current[env], jump) if jump else self.current[env]
        self.current[env] = self.moved(obs, move)
        step = {
            "obs": obs,
            "action": self.rng.random(3, np.float32),
            "reward": float(self.rng.integers(100)),
            "next_obs": self.current[env],
            "terminated": terminated,
            "truncated": truncated,
            "extras": {"byte": self.rng.integers(100, dtype=np.int8)},
            "next_extras": {"next_action": self.rng.random(5)},
        }
        self.model.add(env, step, valid)
        return step | {"valid": valid}

    @rule(steps=st.lists(st.tuples(*[ROWS] * NUM_ENVS), min_size=1, max_size=3))
    def add_all(self, steps):
        for rows in steps:
            self.buffer.add(**stacked([self.play(env, **row) for env, row in enumerate(rows)]))

    @rule(rows=st.lists(st.tuples(ENVS, ROWS), min_size=1, max_size=4))
    def add_some(self, rows):
        steps = stacked([self.play(env, **row) for env, row in rows])
        self.buffer.add(**steps, env_ids=[env for env, _ in rows])

    @rule(env=ENVS, rows=st.lists(ROWS, min_size=1, max_size=12))
    def extend(self, env, rows):
        self.buffer.extend(**stacked([self.play(env, **row) for row in rows]), env_id=env)

    @rule(envs=st.none() | st.lists(ENVS, max_size=2))
    def end_episodes(self, envs):
        self.buffer.end_episodes(envs)
        for env in range(NUM_ENVS) if envs is None else envs:
            self.model.end_episode(env)

    @precondition(lambda self: self.kind == "prioritized" and self.model.drawable())
    @rule(data=st.data())
    def update_priorities(self, data):
        ids = st.sampled_from([*self.model.drawable(), *range(self.model.stored().start)])
        updates = data.draw(st.lists(st.tuples(ids, st.integers(1, 16)), min_size=1, max_size=5))
        self.buffer.update_priorities(*zip(*updates, strict=True))
        for id_, priority in updates:
            self.model.update_priority(id_, priority)

    @rule(through_file=st.booleans())
    def reload(self, through_file):
        if not through_file:
            self.buffer = pickle.loads(pickle.dumps(self.buffer))
            return
        with tempfile.TemporaryDirectory() as folder:
            self.buffer.save(Path(folder, "buffer"))
            self.buffer = self.buffer.load(Path(folder, "buffer"), **self.functions)

    @invariant()
    def samples_match(self):
        drawable = self.model.drawable()
        assert len(self.buffer) == len(self.model.stored())
        assert self.buffer.num_drawable == len(drawable)
        if not drawable:
            with pytest.raises(ValueError, match="cannot sample"):
                self.buffer.sample(1)
            return
        batch = self.buffer.sample(600, **({"beta": 1} if self.kind == "prioritized" else {}))
        ids, indices = np.unique(batch.id, return_index=True)
        assert ids.tolist() == drawable
        masses = np.array([self.model.priorities[id_] for id_ in drawable]) ** ALPHA
        np.testing.assert_allclose(batch.weight[indices], masses.min() / masses, rtol=1e-5)
        for id_, index in zip(drawable, indices, strict=True):
            row, expected = row_of(as_dict(batch), index), self.model.transition(id_)
            if self.functions:
                expected |= self.relabelled(id_, expected, row["obs"]["desired_goal"])
            assert same(expected, {name: row[name] for name in expected})

    @precondition(lambda self: not self.functions and self.model.drawable())
    @invariant()
    def sequences_match(self):
        length = int(self.rng.integers(1, 7))
        batch = self.buffer.sample_sequences(300, length)
        ids, indices = np.unique(batch.id[:, 0], return_index=True)
        assert set(ids) <= set(self.model.drawable())
        for id_, index in zip(ids, indices, strict=True):
            found, steps = row_of(as_dict(batch), index), self.model.sequence(id_, length)
            assert found["mask"].tolist() == [t < len(steps) for t in range(length)]
            for t, expected in enumerate(steps):
                assert same(expected, {name: row_of(found[name], t) for name in expected})
            padding = row_of(found, slice(len(steps), None))
            assert (padding.pop("id") == -1).all()
            assert is_zero(padding)

    def relabelled(self, id_, transition, goal):
        def achieved(ids):
            return np.array([self.model.steps[step]["next_obs"]["achieved_goal"] for step in ids])

        assert goal in achieved(self.model.goal_steps(id_, self.kind))
        rewards = distance(achieved(self.model.window(id_)), goal)
        return {
            "obs": transition["obs"] | {"desired_goal": goal},
            "next_obs": transition["next_obs"] | {"desired_goal": goal},
            "reward": rewards @ 0.5 ** np.arange(len(rewards)),
        }


TestBufferAndModel = BufferAndModel.TestCase
TestBufferAndModel.settings = settings(
    max_examples=70,
    stateful_step_count=20,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
