"""Slow, obvious twins of fastrl.returns: each result is summed from its definition, in float64."""

import numpy as np


def random_rollout(shape, *, seed, end_probability=0.15, masked=False):
    """Keywords for `gae`. Whatever a kernel must ignore is NaN."""
    rng = np.random.default_rng(seed)
    steps = {
        name: rng.normal(size=shape).astype(np.float32)
        for name in ("reward", "value", "next_value")
    }
    if masked:
        valid = rng.random(shape) > 0.15
        steps = {name: np.where(valid, x, np.float32("nan")) for name, x in steps.items()}
        steps["valid"] = valid
    steps["terminated"], steps["truncated"] = rng.random((2, *shape)) < end_probability / 2
    steps["next_value"][steps["terminated"]] = np.nan
    return steps


def windows(terminated, truncated, valid):
    """Each transition's index, with those from it to the end of its episode or of the data."""
    valid = np.ones(terminated.shape, bool) if valid is None else valid
    for first, *env in np.argwhere(valid):
        window = []
        for t in range(first, len(valid)):
            index = (t, *env)
            if not valid[index]:
                break
            window.append(index)
            if terminated[index] or truncated[index]:
                break
        yield window[0], window


def bootstrap(next_value, terminated):
    return np.where(terminated, 0, next_value).astype(np.float64)


def gae(reward, value, next_value, terminated, truncated, *, gamma, lam, valid=None):
    td_error = reward + gamma * bootstrap(next_value, terminated) - value
    advantage, target = np.zeros((2, *reward.shape))
    for first, window in windows(terminated, truncated, valid):
        advantage[first] = sum((gamma * lam) ** k * td_error[i] for k, i in enumerate(window))
        target[first] = advantage[first] + value[first]
    return advantage, target


def n_step_returns(reward, next_value, terminated, truncated, *, n, gamma, valid=None):
    after = bootstrap(next_value, terminated)
    target = np.zeros(reward.shape)
    for first, whole in windows(terminated, truncated, valid):
        window = whole[:n]
        target[first] = sum(gamma**k * float(reward[i]) for k, i in enumerate(window))
        target[first] += gamma ** len(window) * after[window[-1]]
    return target


def vtrace(
    reward,
    value,
    next_value,
    terminated,
    truncated,
    log_ratio,
    *,
    gamma,
    lam,
    max_rho,
    max_c,
    valid=None,
):
    td_error = reward + gamma * bootstrap(next_value, terminated) - value
    ratio = np.exp(log_ratio.astype(np.float64))
    rho, c = np.minimum(ratio, max_rho), lam * np.minimum(ratio, max_c)

    def correction(window):
        total, weight = 0.0, 1.0
        for i in window:
            total += weight * rho[i] * td_error[i]
            weight *= gamma * c[i]
        return total

    advantage, target = np.zeros((2, *reward.shape))
    for first, window in windows(terminated, truncated, valid):
        target[first] = value[first] + correction(window)
        advantage[first] = rho[first] * (td_error[first] + gamma * lam * correction(window[1:]))
    return advantage, target
