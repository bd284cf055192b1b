"""Chooses the device that a run learns on, and shares its cores between envs and learner."""

import itertools
import logging

import torch

from fastrl.config.base import CPU_MODES, RunConfig
from fastrl.config.on_policy import RolloutConfig
from fastrl.cuda import find_torch_gpu, missing_for_torch, sharing
from fastrl.cuda.placement import HOST, OnDevice, Placement
from fastrl.errors import UsageError
from fastrl.runs.job import Job
from fastrl.runs.machine import usable_cores
from fastrl.spec import EnvSpec
from fastrl.torch_state import torch_threads as torch_threads

# In one forward pass over a batch. A smaller update takes the CPU about a millisecond or less.
_LEAST_MULTIPLICATIONS_FOR_GPU = 10_000_000
# In one forward pass over a batch. With less to do, waking a thread costs more than it saves.
_MULTIPLICATIONS_PER_THREAD = 2_000_000
_LEAST_MULTIPLICATIONS_FOR_BRANCHES = 250_000  # A plan can give a second thread a whole network.

logger = logging.getLogger(__name__)


def choose_placement(job: Job, spec: EnvSpec, simulated_on: str | None = None) -> Placement:
    """`simulated_on` is the device of the env's tensors. If that is a GPU, any network joins it."""
    config, gpu = job.config, simulated_on if (simulated_on or "").startswith("cuda") else None
    if config.device != "auto":
        return _placement_on(gpu if gpu and config.device == "cuda" else config.device)
    if lacks := missing_for_torch():
        logger.info("Learning on the CPU, because %s.", ", and ".join(lacks))
        return HOST
    try:
        _require_worth_a_gpu(config, spec, has_company=gpu is not None)
        place = _placement_on(gpu or "cuda")
        assert isinstance(place, OnDevice)
        _require_room(config, spec, place)
        from fastrl.training.gpu_trial import require_agreement  # Only a GPU's user needs it.

        require_agreement(job, spec, place.gpu)
    except UsageError as reason:
        logger.warning("Learning on the CPU, because %s.", reason)
        return HOST
    logger.warning("Learning on %s; --device cpu uses the CPU.", place.device)
    return place


def _require_worth_a_gpu(config: RunConfig, spec: EnvSpec, *, has_company: bool) -> None:
    is_small = multiplications_per_batch(config, spec) < _LEAST_MULTIPLICATIONS_FOR_GPU
    if is_small and not (has_company or spec.keys_of("image")):
        raise UsageError("the network is small; --device cuda uses the GPU")
    if config.compile in CPU_MODES:
        raise UsageError(f"--compile {config.compile} is for the CPU")


def _require_room(config: RunConfig, spec: EnvSpec, place: OnDevice) -> None:
    """A replay buffer can stay on the host, but a rollout must be where the learner is."""
    if isinstance(config, RolloutConfig):
        needed = config.horizon * config.num_envs * spec.nbytes
        if needed > place.room_for_data():
            raise UsageError(f"{place.device} has no room for a rollout of {needed / 1e9:,.1f} GB")


def _placement_on(device: str) -> Placement:
    seat, name = sharing.seat, device
    if device == "cuda" and seat != sharing.ALONE and not missing_for_torch():
        if (own := seat.own_gpu()) is None:
            raise UsageError("the runs beside this one fill the GPUs")
        name = f"cuda:{own}"
    gpu = find_torch_gpu(name)
    if gpu is None:
        return HOST
    if seat == sharing.ALONE:
        return OnDevice(gpu)
    torch.cuda.set_device(gpu.place)  # So that nothing of this process lands on another's GPU.
    return OnDevice(gpu, sharers=seat.runs_on(device, gpu.place.index))


def env_cores(config: RunConfig) -> int:
    """The most that environments may keep busy. In sync, they and the learner take turns."""
    cores = usable_cores()
    if config.collect == "async":
        cores -= cores // 4
        return min(cores, config.threads or cores)
    return config.threads or cores


def learner_threads(
    config: RunConfig, spec: EnvSpec, busy_env_cores: int, place: Placement = HOST
) -> int:
    """As many as the update can use. In async, only of those that the environments leave."""
    if config.threads is not None:
        return config.threads
    free = usable_cores() - (busy_env_cores if config.collect == "async" else 0)
    if spec.keys_of("image"):
        return max(1, free)
    multiplications = multiplications_per_batch(config, spec)
    if not place.is_host:  # Only acting is left for them.
        multiplications = multiplications * config.num_envs // config.rows_per_update
    is_planned = config.compile in ("auto", "native") and not config.sequencing
    least = 2 if is_planned and multiplications >= _LEAST_MULTIPLICATIONS_FOR_BRANCHES else 1
    return max(1, min(max(least, multiplications // _MULTIPLICATIONS_PER_THREAD), free))


def multiplications_per_batch(config: RunConfig, spec: EnvSpec) -> int:
    """In one forward pass of the largest MLP. Memory goes step by step, and gains from neither."""
    inputs = sum(spec.size_of(key) for key in spec.fields)
    layers = (itertools.pairwise([inputs, *hidden]) for hidden in config.widths.values())
    return config.rows_per_update * max(sum(a * b for a, b in each) for each in layers)
