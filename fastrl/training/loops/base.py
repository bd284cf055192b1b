"""What every training loop has, and what the trainer asks of one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Generic, Never, TypeAlias, TypeVar

import torch

from fastrl.algorithms.bc import Examples
from fastrl.algorithms.common.extension import Extensible
from fastrl.algorithms.common.learner import Learner, OwnCritic, Setup
from fastrl.algorithms.common.temporal_difference import Transitions
from fastrl.buffers import ReplayBuffer, RolloutBuffer
from fastrl.checkpoint.state import require_resumable
from fastrl.collect.collector import Collector
from fastrl.cuda.placement import Operand
from fastrl.datasets.minari_format import require_writable
from fastrl.engine import Compiler, Update
from fastrl.engine.modes import usual_modes
from fastrl.envs import NO_ENV, Envs, Episode, env_family
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.nets.precision import with_precision
from fastrl.runs.job import Job
from fastrl.runs.run import overriding
from fastrl.saved import Saved, SavedKey
from fastrl.spec import EnvSpec
from fastrl.torch_state import LOCK, HeldState, drawing_from, lending_generator, torch_threads
from fastrl.training.batch_samplers import BatchSampler
from fastrl.training.crowding import sparing_crowded_cores
from fastrl.training.environments import spec_to_learn
from fastrl.training.evaluator import Evaluate, EvaluationEnvs, Evaluator, evaluation_envs
from fastrl.training.normalizers import Normalizers
from fastrl.training.resources import choose_placement, learner_threads
from fastrl.training.seed_streams import SeedStream
from fastrl.training.site import Site

LearnerT = TypeVar("LearnerT", bound=Learner, covariant=True)
LearnerData: TypeAlias = RolloutBuffer | Transitions | Examples


class Loop(Generic[LearnerT]):
    """launch.py makes one for each run. It leaves whatever it opens to `closing`."""

    saved: Saved = ("learner", "_rng", "torch_rngs", SavedKey("reward_scaler", optional=True))
    learner: LearnerT
    normalizers: Normalizers
    buffer: ReplayBuffer | None = None  # Checkpoints hold it.
    envs: Envs | None = None  # The collector's.
    evaluation_envs: EvaluationEnvs | None = None
    # Where evaluation ends the training episodes: the steps in which each env plays a few whole.
    steps_between_restarts = 0
    _data: LearnerData | None = None

    def __init__(
        self, job: Job, closing: ExitStack, spec: EnvSpec, site: Site | None = None
    ) -> None:
        run_spec, config = job.run_spec, job.config
        spec = spec_to_learn(spec, job)
        run_spec.algorithm.require_fit(spec, run_spec.env)
        self.job, self._closing = job, closing
        self.learner_config = config = site.for_learner(config) if site else config
        self.spec = spec
        self.collector: Collector[Never, object] = Collector()
        self.env_cores = env_cores = site.envs.cores if site else 0
        self._gradient_hook = site.gradient_hook if site else None
        self.place = (site.place_for if site else choose_placement)(
            replace(job, run_spec=replace(run_spec, config=config)), spec
        )
        self.compiler = Compiler(config.compile, self.place)
        self._gpus = [self.place.device] if self.place.device.type == "cuda" else []
        threads = learner_threads(config, spec, env_cores, self.place)
        self.torch_state = held = job.torch_state or HeldState()
        if job.torch_state is None:  # As in A3C's workers.
            closing.callback(held.release)
        held.hold(partial(torch_threads, threads))
        held.hold(partial(sparing_crowded_cores, threads))
        seed = SeedStream.NETWORKS.seed(config.seed)
        self._networks_generator = torch.Generator().manual_seed(seed)
        held.hold(partial(drawing_from, self._networks_generator))
        for gpu in self._gpus:
            held.seed_globally(seed, gpu)
        self._users_generator = _seed_for_user_code(job, SeedStream.LEARNER, held)
        self._rng = SeedStream.LEARNER.rng(config.seed)

    def make_learner(self, data: LearnerData, sampler: BatchSampler | None = None) -> None:
        """Sets `normalizers`, and `learner` over the `data` that this or `sampler` refills."""
        config, learner_type = self.learner_config, self.job.learner_type
        if not hasattr(learner_type, "saved"):  # Or it would resume with new weights.
            raise UsageError(f"{learner_type.__name__} must list what checkpoints hold in `saved`")
        if config.sequencing and not self.job.has_shipped_base:
            raise UsageError(f"memory needs one of fastrl's learners, not {learner_type.__name__}")
        compiler, precision = self.compiler, (config.precision, self.place.device.type)
        self._data = data
        wrapper, scaler = (sampler.wrapper, sampler.reward_scaler) if sampler else (None, None)
        if scaler:
            self.reward_scaler = scaler

        def compile_step(step: Callable[[], None]) -> Update:
            step = _after(scaler.rescale, step) if scaler else step
            update = compiler(with_precision(step, *precision), wrapper)
            may_draw = self.job.has_encoder or not is_shipped
            # A native plan finds the run's generator itself, and a GPU's graph has the GPU's.
            if may_draw and compiler.mode != "native" and self.place.is_host:
                return lending_generator()(update)
            return update

        is_shipped = self.job.has_shipped_learner
        setup = Setup(
            spec=self.spec,
            encoder=self.job.encoder,
            rng=self._rng,
            compile=compile_step,
            place=self.place,
            keeps_linear_q=self.job.keeps_linear_q,
            gradient_hook=self._gradient_hook,
            critic=OwnCritic.of(config, self.job.critic_encoder),
        )
        with nullcontext() if is_shipped else lending_generator():
            self.learner = learner_type(config, setup, data)
        self.normalizers = Normalizers(self.learner, config.normalizer_eps)

    @property
    def env_steps(self) -> int:
        """The transitions that the learner has been given."""
        return self.collector.env_steps

    @property
    def steps(self) -> int:
        """How far the run has come, in the unit of its `steps`."""
        return self.env_steps

    def advance(self) -> None:
        """Collects a rollout or a step, then runs the gradient steps that are due."""
        raise NotImplementedError

    def pop_metrics(self) -> dict[str, float]:
        """Means since the last call, under the names that they are logged by."""
        learned = self.learner.pop_metrics()
        if isinstance(self.learner, Extensible):
            learned |= self.learner.extension.pop_metrics()
        own = {f"train/{name}": value for name, value in learned.items()}
        if hasattr(self, "reward_scaler"):
            own["train/reward_scale"] = self.reward_scaler.scale.item()
        return own | self.collector.pop_metrics()

    def latest_data(self) -> tuple[Mapping[str, Operand], Operand] | None:
        """The observations and rewards that the learner has last been given, [B, ...]."""
        data = self._data
        if isinstance(data, RolloutBuffer) and len(data):
            return data.flat("obs"), data.flat("reward")
        return (data.obs, data.reward) if isinstance(data, Transitions) else None

    def pop_episodes(self) -> list[Episode]:
        return self.collector.pop_episodes()

    def after_restore(self) -> None:
        """All that `saved` lists has been put back from a checkpoint."""

    def stop_collecting(self) -> None:
        """Training is over. Some simulators allow only so many instances, and evaluation is due."""

    def prepare_evaluation(self) -> None:
        """Before the run has a folder, so that a mistake in `eval_env` leaves nothing behind."""
        if self.job.env != NO_ENV:
            self.evaluation_envs = evaluation_envs(
                self.job, self.learner.policy.spec, None, self._closing
            )

    def evaluator(self, policy: Policy) -> Evaluate | None:
        """None if there is nothing to evaluate on."""
        return Evaluator(policy, self.evaluation_envs) if self.evaluation_envs else None

    def restart_episodes(self, seed: int) -> None:
        """After an evaluation, if `steps_between_restarts` is not 0."""
        raise NotImplementedError

    @property
    def torch_rngs(self) -> list[str]:
        """The states of the host's two generators, joined, and then the GPU's."""
        with LOCK:
            host = [self._networks_generator.get_state(), self._users_generator.get_state()]
        states = [torch.cat(host), *map(torch.cuda.get_rng_state, self._gpus)]
        return [state.numpy().tobytes().hex() for state in states]

    @torch_rngs.setter
    def torch_rngs(self, stored: list[str]) -> None:
        host, *rest = (torch.frombuffer(bytearray.fromhex(s), dtype=torch.uint8) for s in stored)
        states = host.split(len(self._networks_generator.get_state()))
        with LOCK:  # An older checkpoint has one state for both.
            self._networks_generator.set_state(states[0].clone())
            self._users_generator.set_state(states[-1].clone())
        for state, gpu in zip(rest, self._gpus, strict=False):
            torch.cuda.set_rng_state(state, gpu)


def _after(first: Callable[[], None], step: Callable[[], None]) -> Callable[[], None]:
    def both() -> None:
        first()
        step()

    return both


def _seed_for_user_code(job: Job, stream: SeedStream, held: HeldState) -> torch.Generator:
    """Seeds torch's global generator for envs and callbacks, and gives it.

    A run with none of the user's code leaves it to the program's other threads, and gets a
    stand-in, so that its checkpoints do not depend on whether it had callbacks.
    """
    run_spec = job.run_spec
    seed = stream.seed(run_spec.config.seed, job.first_step)
    has_users_env = run_spec.env != NO_ENV and env_family(run_spec.env) is None
    has_users_network = job.has_encoder or not job.has_shipped_learner
    if not (has_users_env or has_users_network or job.callbacks or job.goal_reward):
        return torch.Generator().manual_seed(seed)
    held.seed_globally(seed)
    return torch.default_generator


AnyLoop: TypeAlias = Loop[Learner]


@contextmanager
def prepared(job: Job, make: Callable[[Job, ExitStack], AnyLoop]) -> Iterator[AnyLoop]:
    """A loop that is ready to advance. Its threads and processes end with the block."""
    with ExitStack() as closing:
        held = HeldState()
        closing.callback(held.release)
        held.hold(usual_modes)
        _seed_for_user_code(job, SeedStream.ENVS, held)  # Making an env may already draw.
        try:
            loop = make(replace(job, torch_state=held), closing)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise UsageError(str(error)) from error
        require_resumable(loop, loop.learner)
        _require_watchable(loop)
        yield loop


def _require_watchable(loop: AnyLoop) -> None:
    records = loop.job.config.record_from is not None
    if records or overriding(loop.job.callbacks, "on_transitions"):
        what = "record_from" if records else "on_transitions"
        if loop.envs is None:
            raise UsageError(f"{what} needs a run that steps its own environments in this process")
        if loop.envs.spec.agents:
            raise UsageError(f"{what} is for envs with one agent, and {loop.envs.name} has several")
    if records:
        require_writable(loop.spec)
