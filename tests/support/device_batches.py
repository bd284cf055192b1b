"""Shorthands for comparing a buffer on a device with one on the CPU."""

import numpy as np
from replay_model import as_dict, same

from fastrl.buffers.batch import map_arrays


def on_host(batch):
    return map_arrays(batch, lambda tensor: tensor.cpu().numpy().copy())


def assert_same_batch(on_device, on_cpu):
    """Stored bytes must be equal. Computed floats may differ in their last bits."""
    actual, expected = as_dict(on_host(on_device)), as_dict(on_cpu)
    np.testing.assert_array_equal(actual["id"], expected["id"], strict=True)
    for name in ("reward", "discount", "weight"):
        np.testing.assert_allclose(actual.pop(name), expected.pop(name), rtol=1e-5, strict=True)
    assert same(actual, expected)


def synthetic_steps(count, num_envs, seed):
    """Keywords for `add`: stacks of four frames, in episodes that end now and then."""
    rng = np.random.default_rng(seed)

    def frames():
        return rng.integers(256, size=(num_envs, 1, 4, 8), dtype=np.uint8)

    obs = frames().repeat(4, axis=1)
    for _ in range(count):
        next_obs = np.concatenate([obs[:, 1:], frames()], axis=1)
        terminated, truncated = rng.random((2, num_envs)) < 0.08
        yield {
            "obs": obs,
            "action": rng.random((num_envs, 3), np.float32),
            "reward": rng.random(num_envs),
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        obs = np.where((terminated | truncated)[:, None, None, None], frames(), next_obs)
