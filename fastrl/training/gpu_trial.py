"""Takes one small update on a GPU and on the CPU, so that `auto` need not take the GPU on trust.

The run's own learner and encoder get a few made-up steps, by the route that the run's steps would
take: pinned transfers, the kernels for returns or replay, and a CUDA graph. Only Inductor is left
out, since it would spend up to a minute on shapes that the run never uses.
"""

import logging
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl.algorithms.a2c import A2C
from fastrl.algorithms.common.learner import OwnCritic, Setup
from fastrl.collect.actor import Actor, empty_rollout
from fastrl.collect.memory import memory_extras
from fastrl.collect.synchronous import add_step
from fastrl.config.base import RunConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import A2CConfig, A3CConfig, RolloutConfig
from fastrl.config.policy_search import REPSConfig, TRPOConfig
from fastrl.cuda.devices import Device
from fastrl.cuda.placement import HOST, OnDevice, Placement
from fastrl.engine import StepWrapper, Update
from fastrl.engine.capture import CaptureError, capture, require_on
from fastrl.engine.compiler import Graph, unfused
from fastrl.engine.internals import MissingInternalError
from fastrl.envs import Step
from fastrl.errors import UsageError, first_line
from fastrl.runs.job import Job
from fastrl.spec import EnvSpec, Observations
from fastrl.torch_state import LOCK, drawing_from
from fastrl.training.loops.base import LearnerData
from fastrl.training.normalizers import Normalizers
from fastrl.training.replay import EnvFacts, make_sampler
from fastrl.training.site import critic_memory_of

logger = logging.getLogger(__name__)

# Of how far the CPU moves a network. Rounding the CNN to TF32, as GPUs do, makes up to 1%;
# a fault that loses or garbles data makes the whole of it.
_TOLERANCE = 0.1
_NUM_ENVS, _HORIZON = 4, 8
_ROWS = _NUM_ENVS * _HORIZON
_ENV_IDS = np.arange(_NUM_ENVS)
# Each applies where the config has that setting.
_SETTINGS = {
    **{"num_envs": _NUM_ENVS, "horizon": _HORIZON, "batch_size": _ROWS, "minibatch_size": _ROWS},
    **{"epochs": 1, "critic_epochs": 1, "policy_delay": 1, "buffer_size": _ROWS, "steps": _ROWS},
    # Adam's first step is the sign of each gradient, which rounding can flip.
    **{"optimizer": "sgd", "critic_optimizer": None, "lr": 0.01, "critic_lr": None},
    **{"precision": "fp32", "compile": "off", "env_batch": None},
    # Longer windows are drawn in another order on a GPU, and hindsight would need the env.
    **{"n_step": 1, "her": None},
    **{"sequence_length": _HORIZON // 2, "burn_in": 1},
    **{"workers": 0, "eval_workers": 0, "ray_address": None},
    **{"worker_episodes": None, "worker_exploration": ()},
}


def require_agreement(job: Job, spec: EnvSpec, gpu: Device) -> None:
    """Raises a `UsageError` whose message can follow "because". Changes no generator."""
    where = "the CPU"
    try:
        here = _Trial(job, spec, HOST)
        steps = _made_up_steps(spec, here.actor)
        expected = here.movements(steps)
        where = str(gpu.place)
        found = _Trial(job, spec, OnDevice(gpu)).movements(steps)
    except Exception as error:  # Drivers, torch and the user's code can each raise any kind.
        logger.debug("The trial update failed", exc_info=True)
        raise UsageError(
            f"a trial update failed on {where} ({type(error).__name__}: {first_line(error)}); "
            "--device cuda skips the trial"
        ) from error
    for name, moved in expected.items():
        # Dropout draws other numbers on a GPU, so then only running and staying finite count.
        limit = torch.inf if here.has_drawn else _TOLERANCE * moved.norm() + 1e-6
        if not (found[name] - moved).norm() < limit:
            raise UsageError(
                f"a trial update on {where} gave the {name} other weights than on the CPU; "
                "check the driver and torch's build, or skip the trial with --device cuda"
            )


class _Trial:
    """Two of these start from the same weights, wherever each is."""

    def __init__(self, job: Job, spec: EnvSpec, place: Placement) -> None:
        learner_type, self._config = _small_version(job)
        self._place = place
        self._gpus = [place.device] if place.device.type == "cuda" else []
        self.has_drawn = False  # From torch's generator on the host, during the update.
        config, wrapper = self._config, None
        data: LearnerData
        if isinstance(config, OffPolicyConfig):
            self._sampler = make_sampler(config, EnvFacts("the trial", spec), None, place, None)
            data, wrapper = self._sampler.transitions, self._sampler.wrapper
        else:
            extras = Actor.extras | memory_extras(config.sequencing)
            data = self._rollout = empty_rollout(spec, _HORIZON, _NUM_ENVS, extras)
        setup = Setup(
            spec=spec,
            encoder=job.encoder,
            rng=np.random.default_rng(0),
            compile=partial(_as_graph, place, wrapper),
            place=place,
            critic=OwnCritic.of(config, job.critic_encoder),
        )
        with LOCK, drawing_from(torch.default_generator), torch.random.fork_rng(self._gpus):
            torch.default_generator.manual_seed(0)
            self.learner = learner = learner_type(config, setup, data)
        self.actor = Actor(learner.policy, np.random.default_rng(0), critic_memory_of(learner))

    def movements(self, steps: list[dict[str, Any]]) -> dict[str, Tensor]:
        """How one update on these steps changes each of the learner's networks."""
        before = self._weights()
        with LOCK, drawing_from(torch.default_generator), torch.random.fork_rng(self._gpus):
            self.actor.act(_ENV_IDS, steps[0]["obs"])  # A CNN also acts where it learns.
            state = torch.get_rng_state()
            self._update(steps)
            self.has_drawn = not torch.equal(state, torch.get_rng_state())
        self._place.check()
        return {name: weights - before[name] for name, weights in self._weights().items()}

    def _update(self, steps: list[dict[str, Any]]) -> None:
        for step in map(dict, steps):
            extras, next_obs = dict(step.pop("extras")), step.pop("next_obs")
            if isinstance(self._config, OffPolicyConfig):
                del extras["log_prob"]
                obs, action = step.pop("obs"), step.pop("action")
                outcome, writer = Step(next_obs, **step), self._sampler.writer
                add_step(writer, self._config, obs, action, outcome, action, None, extras)
            else:
                self._rollout.add(**step, **extras)
        if isinstance(self._config, OffPolicyConfig):
            self.learner.begin_burst(0)
            self._sampler.feed(self.learner.update, 1, 0)
        else:
            with Normalizers(self.learner).observing(self._rollout):
                self.learner.update(next_obs, 0.0)

    def _weights(self) -> dict[str, Tensor]:
        """Buffers are left out: statistics that move far would hide a fault in the weights."""
        parts = vars(self.learner).items()
        networks = {name: part for name, part in parts if isinstance(part, nn.Module)}
        return {
            name: torch.cat([each.detach().flatten().cpu() for each in network.parameters()])
            for name, network in networks.items()
            if next(network.parameters(), None) is not None
        }


def _small_version(job: Job) -> tuple[type, RunConfig]:
    """The class of the learner, and its config.

    A2C stands in, with the same networks, for a learner that takes neither rollouts nor
    transitions, or whose solver would blow up the rounding errors of so few samples.
    """
    learner_type, config = job.learner_type, job.config
    takes_steps = isinstance(config, OffPolicyConfig | RolloutConfig)
    if not takes_steps or isinstance(config, A3CConfig | REPSConfig | TRPOConfig):
        learner_type = A2C
        names = "norm", "residual", "one_hot", "actor_keys", "critic_keys", "critic_hidden"
        networks = {name: config.network_setting(name) for name in names}
        if sequencing := config.sequencing:
            networks |= {"memory": sequencing.kind, "memory_size": sequencing.size}
        config = A2CConfig(hidden=config.hidden, activation=config.activation, **networks)
    known = {field.name for field in fields(config)}
    small: dict[str, Any] = {name: value for name, value in _SETTINGS.items() if name in known}
    return learner_type, replace(config, **small)


def _made_up_steps(spec: EnvSpec, actor: Actor) -> list[dict[str, Any]]:
    """The policy chooses the actions, so that their log-probabilities are plausible."""
    rng, steps = np.random.default_rng(0), []
    obs = _random_obs(spec, rng)
    for _ in range(_HORIZON):
        action, extras = actor.act(_ENV_IDS, obs)
        terminated, truncated = rng.random((2, _NUM_ENVS)) < 0.1
        steps.append(
            {
                "obs": obs,
                "action": action,
                "extras": extras,
                "reward": rng.standard_normal(_NUM_ENVS, np.float32),
                "next_obs": (obs := _random_obs(spec, rng)),
                "terminated": terminated,
                "truncated": truncated,
                "valid": np.ones(_NUM_ENVS, bool),
            }
        )
    return steps


def _random_obs(spec: EnvSpec, rng: np.random.Generator) -> Observations:
    obs = spec.zeros(_NUM_ENVS)
    for key, field in spec.fields.items():
        if field.kind == "category":
            obs[key][:] = np.reshape(field.starts, field.shape)
        else:  # From 0 to 1, so that an encoder may take an integer for an index.
            high = 256 if field.kind == "image" else 1
            obs[key][:] = rng.uniform(0, high, obs[key].shape)
    return obs


def _as_graph(place: Placement, wrapper: StepWrapper | None, update: Callable[[], None]) -> Update:
    """What cannot be recorded runs as it is, as it would in the run, which then says so."""
    eager = partial(wrapper, update) if wrapper else update
    if not isinstance(place, OnDevice):
        return eager
    try:
        captured = capture(update)
        require_on(place.device, captured)
    except (CaptureError, MissingInternalError):
        return eager
    step = unfused(captured)
    work = partial(wrapper, step) if wrapper else step
    return Graph(place.gpu, captured, step, work, on_failure=lambda _: None)
