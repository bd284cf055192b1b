"""Small datasets, made without any of fastrl's code."""

import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage


def random_episodes(env, count, choose=None):
    """Played by `choose(env)`, or at random among the legal actions."""
    env.action_space.seed(0)
    for episode in range(count):
        obs, steps, ended = [env.reset(seed=episode)[0]], [], False
        while not ended:
            mask = obs[-1].get("action_mask") if isinstance(obs[-1], dict) else None
            action = choose(env) if choose else env.action_space.sample(mask)
            following, reward, terminated, truncated, _ = env.step(action)
            obs.append(following)
            steps.append((action, reward, terminated, truncated))
            ended = terminated or truncated
        names = "actions", "rewards", "terminations", "truncations"
        columns = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
        yield {"observations": stacked(obs), **columns}


def stacked(obs):
    if isinstance(obs[0], dict):
        return {key: stacked([each[key] for each in obs]) for key in obs[0]}
    if isinstance(obs[0], tuple):
        return tuple(map(stacked, zip(*obs, strict=True)))
    return np.array(obs)


def write_minari(folder, env, episodes, **options):
    folder.mkdir(parents=True)
    storage = MinariStorage.new(folder / "data", env.observation_space, env.action_space, **options)
    storage.update_episodes(EpisodeBuffer(**episode) for episode in episodes)
    return folder


def played(folder, env, count, choose=None):
    return write_minari(folder, env, random_episodes(env, count, choose))


def write_npz(path, **changes):
    """Step i sees [i, -i] and is paid i. Step 1 terminates, 4 times out, and 6 ends the file."""
    step = np.arange(7)
    columns = {
        "observations": np.float32([step, -step]).T,
        "actions": step % 3,
        "rewards": step * 1.0,
        "terminals": step == 1,
        "timeouts": step == 4,
    }
    np.savez(path, **{name: x for name, x in (columns | changes).items() if x is not None})
    return path
