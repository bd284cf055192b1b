"""Buffers on a device, against the slow model and against buffers on the CPU."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from device_batches import assert_same_batch, on_host, synthetic_steps
from replay_model import (
    ReplayModel,
    as_dict,
    assert_frequencies,
    count_up,
    row_of,
    same,
    stacked,
    step,
)

from fastrl.buffers import PrioritizedReplayBuffer, ReplayBuffer

NUM_ENVS = 3


class History:
    """Makes random calls of a buffer and of its model, with fields of every alignment."""

    def __init__(self, buffer, model, seed):
        self.buffer, self.model, self.rng = buffer, model, np.random.default_rng(seed)
        self.current = [self.moved(None) for _ in range(NUM_ENVS)]

    def moved(self, obs):
        # Few distinct frames, so that some are equal by chance.
        moved = {
            "image": self.rng.integers(254, 256, (3, 2), dtype=np.uint8),
            "sound": self.rng.integers(3, size=(2, 4)).astype(np.float64),
        }
        for key, frames in moved.items():
            if obs and self.rng.random() < 0.8:
                frames[:-1] = obs[key][1:]
        return moved | {"mask": self.rng.random(3) < 0.5, "goal": self.rng.integers(10**5)}

    def row(self, env):
        jumps, terminated, truncated, invalid = self.rng.random(4) < 0.07
        obs = self.moved(None) if jumps else self.current[env]
        self.current[env] = self.moved(obs)
        row = step(obs, self.current[env], float(self.rng.integers(100)))
        row |= {"action": self.rng.random(3, np.float32), "terminated": terminated}
        row |= {"truncated": truncated, "extras": {"byte": self.rng.integers(9, dtype=np.int8)}}
        row["next_extras"] = {"action": self.rng.random(2), "nothing": np.zeros(0)}
        self.model.add(env, row, not invalid)
        return row | {"valid": not invalid}

    def add_all(self):
        self.buffer.add(**stacked([self.row(env) for env in range(NUM_ENVS)]))

    def add_some(self):
        envs = self.rng.integers(NUM_ENVS, size=self.rng.integers(1, 4)).tolist()
        self.buffer.add(**stacked([self.row(env) for env in envs]), env_ids=envs)

    def extend(self):
        """At times by more than the capacity."""
        rows = [self.row(0) for _ in range(self.rng.integers(1, 20))]
        self.buffer.extend(**stacked(rows), env_id=0)

    def end_episode(self):
        env = int(self.rng.integers(NUM_ENVS))
        self.buffer.end_episodes([env])
        self.model.end_episode(env)

    def update_priorities(self):
        if isinstance(self.buffer, PrioritizedReplayBuffer) and self.model.drawable():
            overwritten = self.model.stored().start
            known = [*self.model.drawable(), *range(max(overwritten - 3, 0), overwritten)]
            ids, priorities = self.rng.choice(known, 12), self.rng.integers(1, 17, 12)
            self.buffer.update_priorities(ids, priorities)
            for id_, priority in zip(ids.tolist(), priorities.tolist(), strict=True):
                self.model.update_priority(id_, priority)

    def reload(self):
        self.buffer = copy.deepcopy(self.buffer)

    def compare(self):
        drawable = self.model.drawable()
        assert (len(self.buffer), self.buffer.num_drawable) == (
            len(self.model.stored()),
            len(drawable),
        )
        if not drawable:
            with pytest.raises(ValueError, match="cannot sample"):
                self.buffer.sample(1)
            return
        prioritized = isinstance(self.buffer, PrioritizedReplayBuffer)
        batch = on_host(self.buffer.sample(300, **({"beta": 1} if prioritized else {})))
        ids, indices = np.unique(batch.id, return_index=True)
        assert ids.tolist() == drawable
        masses = np.sqrt([self.model.priorities[id_] for id_ in drawable])
        np.testing.assert_allclose(batch.weight[indices], masses.min() / masses, rtol=1e-5)
        for id_, index in zip(drawable, indices, strict=True):
            row, expected = row_of(as_dict(batch), index), self.model.transition(id_)
            assert same(expected, {name: row[name] for name in expected})


@pytest.fixture
def small_packets(device, monkeypatch):
    """Most transfers then take several."""
    monkeypatch.setattr("fastrl.cuda.storage.PACKET_BYTES", 300)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(
    ("n_step", "autoreset", "frame_stack"),
    [(1, None, None), (2, "next_step", {"image": 3}), (4, None, {"image": 3, "sound": 2})],
)
@pytest.mark.filterwarnings("ignore:autoreset='next_step' dropped")
def test_random_histories_match_the_model(
    device, small_packets, prioritized, n_step, autoreset, frame_stack
):
    options = {"num_envs": NUM_ENVS, "n_step": n_step, "gamma": 0.5, "autoreset": autoreset}
    options |= {"frame_stack": frame_stack, "device": device, "seed": 0}
    if prioritized:
        buffer = PrioritizedReplayBuffer(13, alpha=0.5, eps=0, **options)
    else:
        buffer = ReplayBuffer(13, **options)
    history = History(buffer, ReplayModel(13, n_step, 0.5, bool(autoreset)), seed=n_step)
    calls = ["add_all", "add_some", "extend", "end_episode", "update_priorities", "reload"]
    for call in history.rng.choice(calls, 100, p=[0.3, 0.25, 0.07, 0.1, 0.2, 0.08]):
        getattr(history, call)()
        history.compare()
    history.buffer.check()


# The tree has one level up to 32 leaves, and two up to 1,024.
@pytest.mark.parametrize("capacity", [32, 33, 1024, 1025, 40_000])
def test_one_seed_draws_what_it_draws_on_the_cpu(device, capacity):
    num_envs, rng = capacity // 8, np.random.default_rng(0)
    options = {"num_envs": num_envs, "n_step": 3, "frame_stack": 4, "alpha": 1, "seed": 5}
    there, here = (PrioritizedReplayBuffer(capacity, device=d, **options) for d in (device, "cpu"))
    for keywords in synthetic_steps(12, num_envs, seed=1):
        there.add(**keywords)
        here.add(**keywords)
        if here.num_drawable:
            batch, expected = (each.sample(130, batches=2, beta=0.7) for each in (there, here))
            assert_same_batch(batch, expected)
            priorities = rng.exponential(size=(2, 130)).astype(np.float32)
            there.update_priorities(batch.id, torch.tensor(priorities, device=device.place))
            here.update_priorities(expected.id, priorities)


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_more_batches_and_fields_than_one_launch_takes(device, kind):
    there, here = (kind(50, device=d, seed=1) for d in (device, "cpu"))
    extras = {f"{width} bytes": np.arange(40 * width, dtype=np.uint8) for width in range(1, 7)}
    extras = {name: column.reshape(40, -1) for name, column in extras.items()}
    rows = stacked([step(t, t + 1, t) for t in range(40)])
    for buffer in (there, here):
        buffer.extend(
            **rows, extras=extras, next_extras=extras | {"x": rows["obs"], "y": rows["obs"]}
        )
        if kind is PrioritizedReplayBuffer:
            buffer.update_priorities(range(40), range(1, 41))
    assert_same_batch(there.sample(3, batches=300), here.sample(3, batches=300))


def test_uniform_draws_skip_pending_rows_evenly(device):
    buffer = count_up(ReplayBuffer(20, n_step=9, device=device, seed=0), 14)
    ids = on_host(buffer.sample(12_000)).id
    assert_frequencies(ids, [1] * 6 + [0] * 8)
    assert_frequencies(ids[::2] * 6 + ids[1::2], [1] * 36)  # Neighbours are independent.


def test_draws_follow_the_priorities_and_never_find_a_zero(device):
    buffer = count_up(PrioritizedReplayBuffer(100, alpha=1, eps=0, device=device, seed=0), 70)
    priorities = np.arange(70) % 4 * (np.arange(70) < 66)
    buffer.update_priorities(range(70), [1e30] * 70)  # Sums made by differences would not recover.
    buffer.update_priorities(range(70), priorities)
    assert_frequencies(on_host(buffer.sample(5, batches=2000)).id, priorities)


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_a_file_is_the_same_from_either_device_and_loads_on_the_other(
    device, small_packets, tmp_path, kind
):
    options = {"num_envs": 4, "frame_stack": 4, "seed": 3}
    options |= {"alpha": 1, "n_step": 3} if kind is PrioritizedReplayBuffer else {}
    steps = list(synthetic_steps(40, 4, seed=2))
    for name, place in (("there", device), ("here", "cpu")):
        buffer = kind(70, device=place, **options)
        for keywords in steps[:30]:
            buffer.add(**keywords)
        batch = buffer.sample(16)
        if kind is PrioritizedReplayBuffer:
            buffer.update_priorities(batch.id, range(16))
        buffer.save(tmp_path / name)
    assert (tmp_path / "there").read_bytes() == (tmp_path / "here").read_bytes()

    there, here = kind.load(tmp_path / "here", device=device), kind.load(tmp_path / "there")
    for keywords in steps[30:]:
        assert_same_batch(there.sample(64), here.sample(64))
        there.add(**keywords)
        here.add(**keywords)


def test_an_interrupted_transfer_is_made_good_by_the_next_call(device, small_packets, monkeypatch):
    options = {"num_envs": 8, "n_step": 2, "frame_stack": 4, "alpha": 1, "seed": 0}
    there, here = (PrioritizedReplayBuffer(40, device=d, **options) for d in (device, "cpu"))

    def interrupt(*_):
        raise KeyboardInterrupt

    for number, keywords in enumerate(synthetic_steps(9, 8, seed=0)):
        here.add(**keywords)
        if number in (5, 8):
            with monkeypatch.context() as patch:
                patch.setattr(device, "launch", interrupt)
                with pytest.raises(KeyboardInterrupt):
                    there.add(**keywords)
        else:
            there.add(**keywords)
    assert_same_batch(there.sample(64), here.sample(64))


@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize("failing", ["send", "reserve"])
def test_rows_may_be_overwritten_before_they_were_ever_sent(device, monkeypatch, failing, n_step):
    options = {"num_envs": 4, "n_step": n_step, "frame_stack": 4, "alpha": 1, "seed": 0}
    there, here = (PrioritizedReplayBuffer(8, device=d, **options) for d in (device, "cpu"))
    owner = {"send": "Uplink", "reserve": "Table"}[failing]

    def fail(*_):
        raise MemoryError

    for number, keywords in enumerate(synthetic_steps(12, 4, seed=0)):
        here.add(**keywords)
        if number in (1, 2, 5, 6, 7, 8, 9):
            with monkeypatch.context() as patch:
                patch.setattr(f"fastrl.cuda.storage.{owner}.{failing}", fail)
                with pytest.raises(MemoryError):
                    there.add(**keywords)
        else:
            there.add(**keywords)
            if here.num_drawable:
                assert_same_batch(there.sample(64), here.sample(64))
    there.check()


def test_a_frame_crosses_to_the_device_once(device, monkeypatch):
    buffer = ReplayBuffer(16, frame_stack=4, n_step=3, device=device)
    frames = np.random.default_rng(0).integers(256, size=(50, 10_000), dtype=np.uint8)
    buffer.add(**step(frames[:4], frames[1:5]))
    uplink, sent = sys.modules["fastrl.cuda.storage"].Uplink, []
    send = uplink.send
    monkeypatch.setattr(uplink, "send", lambda self, size: sent.append(size) or send(self, size))
    for t in range(1, 41):
        buffer.add(**step(frames[t : t + 4], frames[t + 1 : t + 5]))
    assert len(sent) == 40
    assert all(10_000 < nbytes < 10_500 for nbytes in sent)


def test_threads_may_share_a_buffer(device):
    buffer = count_up(PrioritizedReplayBuffer(50, n_step=2, gamma=1, device=device), 5)
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(count_up, buffer, 300, 5)
        for _ in range(100):
            batch = buffer.sample(16)
            buffer.update_priorities(batch.id, batch.reward)
            assert torch.equal(batch.next_obs, batch.obs + 2)
            assert torch.equal(batch.obs, batch.id)
        adding.result()
    buffer.check()


def test_a_buffer_made_in_inference_mode_works_outside_it(device):
    buffer = ReplayBuffer(4, device=device, seed=0)
    with torch.inference_mode():
        count_up(buffer, 2)
    batch = count_up(buffer, 7, start=2).sample(64, to="cpu")
    assert set(batch.next_obs.tolist()) == {6, 7, 8, 9}


def test_autograd_notices_a_refill(device):
    buffer = count_up(ReplayBuffer(4, device=device), 4)
    batch = buffer.sample(8)
    loss = (batch.reward * torch.ones(1, device=device.place, requires_grad=True)).sum()
    buffer.sample(8, out=batch)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
