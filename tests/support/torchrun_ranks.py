"""Run by itself, this is torchrun with its store on loopback. Each rank then runs it again."""

import copy
import os
import pickle
import socket
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

CHOOSE = "fastrl.training.site.choose_placement"
SETTINGS = {
    **{"num_envs": 4, "horizon": 9, "hidden": (8,), "steps": 90, "epochs": 3, "lr": 0.01},
    **{"normalize_obs": True, "normalize_reward": True, "normalize_value": True},
    **{"minibatch_size": 12, "lr_schedule": "adaptive", "entropy_coef": 0.01},
    **{"compile": "off", "threads": 1, "eval_every": 0, "eval_episodes": 1},
}


def launch():
    # Without the second, torch asks the name server what 127.0.0.1 is called.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0")
    import torch.distributed.run
    from torch.distributed import TCPStore

    # Torchrun would listen on every interface, but it shares a store that is already there.
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    store = TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=server.detach()
    )
    flags = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={store.port}"]
    torch.distributed.run.main([*flags, "--nproc-per-node=2", *sys.argv[1:]])


def uneven_env():
    """Episodes of random length, so that the ranks' numbers of real rows differ."""
    import gymnasium
    from toy_envs import Sampler

    return Sampler(gymnasium.spaces.Box(-3, 5, (2,)))


def join_again(rank):
    """As after a restart, the store holds old addresses, and each rank in turn is late."""
    from fastrl.distributed.torchrun import collectives

    for late in "01":
        collectives.leave()
        time.sleep(0.3 * (rank == late))
        collectives.join()
        assert collectives.objects_from_each(rank) == ["0", "1"]


def choose_differently(rank):
    """Only rank 1 finds a GPU. Gives what the ranks do about that under auto, and under cuda."""
    import fastrl
    from fastrl.cuda.devices import Emulator
    from fastrl.cuda.placement import HOST, OnDevice

    # The ranks must settle this before anything uses the GPU, so it needs no kernels.
    place = OnDevice(Emulator.__new__(Emulator)) if rank == "1" else HOST
    train = partial(fastrl.train, "ppo", uneven_env, **SETTINGS | {"steps": 20})
    with tempfile.TemporaryDirectory() as folder, patch(CHOOSE, return_value=place):
        steps = train(out=f"{folder}/auto").steps
        try:
            train(out=f"{folder}/named", device="cuda" if rank == "1" else "cpu")
        except fastrl.UsageError as error:
            return steps, str(error)
    return steps, None


def follow_a_curriculum():
    """Gives the levels of all ranks' batched envs, and what a call of no method raised."""
    from batched_envs import Walker, vector
    from gymnasium.vector import AutoresetMode

    import fastrl

    seen = []

    class Curriculum(fastrl.Callback):
        def on_update(self, run):
            try:
                run.call_envs("nothing")
            except fastrl.UsageError as error:
                seen.append((run.call_envs("raise_level", 1), str(error)))

    with tempfile.TemporaryDirectory() as folder:
        env, settings = vector(AutoresetMode.SAME_STEP, Walker), SETTINGS | {"steps": 72}
        fastrl.train("ppo", env, out=folder, callbacks=[Curriculum()], **settings)
    return seen


def be_a_rank(folder):
    from learners import weights_of
    from ray_nodes import assert_on_loopback, family_of

    import fastrl
    from fastrl.algorithms.ppo import PPO
    from fastrl.buffers.rollout import RolloutBuffer
    from fastrl.training.normalizers import Normalizers

    rank, updates = os.environ["RANK"], []
    observing, update, minibatches = Normalizers.observing, PPO.update, RolloutBuffer.minibatches
    remember, learners = Normalizers.__init__, []

    def record_learner(normalizers, learner, eps):
        learners.append(learner)
        remember(normalizers, learner, eps)

    def record_rollout(normalizers, rollout):
        assert_on_loopback(family_of(os.getppid()))
        given = learners[-1].network.state_dict(), rollout
        updates.append({"given": copy.deepcopy(given), "epochs": []})
        return observing(normalizers, rollout)

    def record_update(learner, last_obs, progress):
        updates[-1]["given"] += copy.deepcopy(last_obs), progress
        before = learner.meter.total("kl")
        update(learner, last_obs, progress)
        kl = learner.meter.total("kl") - before
        updates[-1] |= {"weights": weights_of(learner.network), "kl": kl}

    def record_epoch(self, size, rng):
        updates[-1]["epochs"].append(minibatches(self, size, rng))
        return updates[-1]["epochs"][-1]

    Normalizers.__init__, Normalizers.observing = record_learner, record_rollout
    PPO.update, RolloutBuffer.minibatches = record_update, record_epoch
    os.chdir(folder / rank)  # Whatever a rank writes shows there.
    train = partial(fastrl.train, "ppo", uneven_env, out="run", resume=True)
    runs = [train(**SETTINGS)]
    unbroken = len(updates)
    join_again(rank)
    runs += [train(**SETTINGS | {"steps": 150}) for _ in range(2)]
    ends = [(run.steps, run.gradient_steps, weights_of(run.policy).tolist()) for run in runs]
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps((updates, unbroken, ends)))
    (folder / f"{rank}.devices").write_bytes(pickle.dumps(choose_differently(rank)))
    (folder / f"{rank}.levels").write_bytes(pickle.dumps(follow_a_curriculum()))


if __name__ == "__main__":
    be_a_rank(Path(sys.argv[1])) if "RANK" in os.environ else launch()
