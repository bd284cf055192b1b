"""Uniform replay, and all that the other replay buffers have in common with it."""

import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from fastrl import _replay
from fastrl.buffers import processes
from fastrl.buffers.batch import Batch, BatchT, SequenceBatch, draw_tensors
from fastrl.buffers.convert import as_array, as_count, as_indices
from fastrl.buffers.memory import require_memory
from fastrl.buffers.schema import Schema
from fastrl.buffers.settings import Settings, as_seed
from fastrl.buffers.storable import Storable
from fastrl.cuda import find_gpu
from fastrl.spec import Array

if TYPE_CHECKING:
    from fastrl.buffers.on_device import DeviceBuffer

# The order in which native code takes a step.
_STEP = ("obs", "next_obs", "action", "extras", "next_extras", "reward")

_STORED_RESET_ROW = (
    "a row that follows an episode's end starts from the previous next_obs, which has two usual "
    "causes. If the envs spend a step on the reset (Gymnasium's default, EnvPool), that row is no "
    "transition: drop it with autoreset='next_step' or valid=. If they reset within the last step "
    "(Gymnasium's SAME_STEP, SB3), the row is real, but the previous next_obs was the reset "
    "observation: pass info['final_obs'] or its like as next_obs, and leave autoreset unset"
)
_DROPPED_REAL_ROW = (
    "autoreset='next_step' dropped a row that does not start from the previous next_obs, so it is "
    "probably an episode's first transition and no reset row. Leave autoreset unset if you reset "
    "the envs yourself, or if they reset within an episode's last step"
)


class ReplayBuffer(Storable):
    """The latest `capacity` transitions of `num_envs` environments, drawn with equal probability.

    Samples match what was added exactly, though each observation is stored only once. A call that
    raises leaves the buffer unchanged. Thread-safe.

    Args:
        capacity, num_envs: The total number of transitions kept, and the number of envs.
        n_step, gamma: Samples sum the rewards of up to `n_step` steps, discounted by `gamma`.
        frame_stack: Observations are stacks of this many frames along their first axis, oldest
            first, and each frame is stored once. A mapping names the keys that are stacks.
        autoreset: "next_step" drops the row that follows an episode's end, on which Gymnasium's
            vector envs and EnvPool only reset. `AutoresetMode.NEXT_STEP` means the same.
        schema: `(shape, dtype)` or a space for "obs" and "action", and dicts of them for "extras"
            and "next_extras". By default it is inferred from the first `add`.
        device: Where the data is stored: "cpu", or a CUDA device, on which samples arrive too.
            docs/gpu.md says what differs there, and how to capture calls in a CUDA graph.
        seed: The sampler's seed. Without one, copies of the buffer in other processes draw
            different samples.

    Attributes:
        num_drawable: The number of transitions whose n-step window is complete. `sample` needs at
            least one.
        nbytes: The bytes of memory filled so far.

    Raises:
        ValueError: If a setting is out of range.
        MemoryError: If a full buffer would not fit in memory, which is checked once the schema is
            known.
    """

    _KIND = "ReplayBuffer"
    _INDEX_BYTES: ClassVar[int] = 0  # What a subclass adds to each transition.
    _start_every = 1  # Of an episode's steps, only every this many is drawn.

    def __init__(
        self,
        capacity: int,
        *,
        num_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int | Mapping[str, int] | None = None,
        autoreset: Literal["next_step"] | Enum | None = None,
        schema: Mapping[str, Any] | None = None,
        device: Any = "cpu",
        seed: int | None = None,
    ) -> None:
        self._gpu = find_gpu(device)
        self._settings = Settings.checked(
            capacity, num_envs, n_step, gamma, frame_stack, autoreset, seed
        )
        self._is_seeded = seed is not None
        self._has_warned = False
        self._first_add = threading.Lock()
        self._schema = None if schema is None else Schema.declared(schema)
        self._native = None if self._schema is None else self._allocate(self._schema)
        processes.follow_into_forks(self)

    @property
    def capacity(self) -> int:
        return self._settings.capacity

    @property
    def num_envs(self) -> int:
        return self._settings.num_envs

    @property
    def n_step(self) -> int:
        return self._settings.n_step

    @property
    def gamma(self) -> float:
        return self._settings.gamma

    def __len__(self) -> int:
        """Transitions stored."""
        return self._native.size() if self._native else 0

    @property
    def num_drawable(self) -> int:
        """Transitions whose n-step window is complete. `sample` needs one."""
        return self._native.num_drawable() if self._native else 0

    @property
    def nbytes(self) -> int:
        """Memory filled so far."""
        return self._native.touched_bytes() if self._native else 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} / {self.capacity:,} transitions>"

    def add(
        self,
        *,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Mapping[str, Any] | None = None,
        next_extras: Mapping[str, Any] | None = None,
        valid: Any = None,
        env_ids: Any = None,
    ) -> None:
        """Stores one step: a row for each environment. A single row needs no leading axis.

        Args:
            obs, action, reward, next_obs, terminated, truncated: Arrays or tensors. Observations
                may be dicts of them.
            extras, next_extras: Dicts of extra fields, for this step and for `next_obs`
                respectively.
            valid: False for the rows to drop.
            env_ids: The env index of each row. By default there is one row per env, in order.

        Raises:
            ValueError: If a shape or a key differs from the schema's, or a reward is not finite.
            TypeError: If a value does not fit its field's dtype.
        """
        if env_ids is not None:
            env_ids = _as_env_ids(env_ids)
        add = self._native.add if self._native else self._add_first
        misjudged = add(
            env_ids,
            obs,
            next_obs,
            action,
            extras,
            next_extras,
            reward,
            terminated,
            truncated,
            valid,
        )
        if misjudged and not self._has_warned and (self._settings.autoreset or valid is None):
            self._has_warned = True
            message = _DROPPED_REAL_ROW if self._settings.autoreset else _STORED_RESET_ROW
            warnings.warn(message, stacklevel=2)

    def extend(self, *, reward: Any, env_id: int = 0, **steps: Any) -> None:
        """Stores consecutive steps of one environment.

        Args:
            reward, **steps: The keywords of `add`, [T, ...] each.
            env_id: The index of the env that the steps came from.

        Raises:
            ValueError: As `add`.
            TypeError: As `add`.
        """
        if "env_ids" in steps:
            raise TypeError("extend takes env_id=, one environment for all steps, not env_ids=")
        shape = as_array("reward", reward).shape
        if not shape:
            raise ValueError("reward is a scalar; expected one for each step of the trajectory")
        env = as_indices("env_id", env_id)
        if env.ndim or not 0 <= env < self.num_envs:
            raise ValueError(f"env_id is {env_id}; expected one id from 0 to {self.num_envs - 1}")
        self.add(reward=reward, env_ids=np.full(shape[0], env), **steps)

    def end_episodes(self, env_ids: Any = None) -> None:
        """Truncates unfinished episodes, like a time limit. Call it when you reset envs yourself.

        Args:
            env_ids: The envs whose episodes end; by default all.

        Raises:
            ValueError: If there is no such env.
        """
        env_ids = np.arange(self.num_envs) if env_ids is None else _as_env_ids(env_ids)
        if self._native:
            self._native.end_episodes(env_ids)

    def sample(
        self,
        batch_size: int,
        *,
        batches: int | None = None,
        out: Batch | None = None,
        to: Any = None,
    ) -> Batch:
        """Draws transitions with replacement.

        Args:
            batch_size: The number of transitions per batch.
            batches: The number of batches to draw at once, stacked along a new leading axis.
            out: An earlier batch to refill.
            to: A torch device on which to receive tensors.

        Returns:
            A `Batch` of NumPy arrays, or of tensors if `to` is given, `out` holds tensors, or the
            buffer is on a GPU.

        Raises:
            ValueError: If nothing can be drawn yet, or `out` has the wrong shapes.
        """
        return self._sample(batch_size, batches, 0.0, out, to)

    def sample_sequences(
        self, batch_size: int, length: int, *, out: SequenceBatch | None = None, to: Any = None
    ) -> SequenceBatch:
        """Samples sequences of consecutive steps, drawing their first steps as `sample` does.

        Args:
            batch_size: The number of sequences.
            length: The steps per sequence. A sequence stops early at its episode's end, or at its
                env's newest step.
            out, to: As for `sample`.

        Returns:
            A `SequenceBatch`.

        Raises:
            ValueError: As `sample`, and if the buffer is on a GPU.
        """
        return self._sample_sequences(batch_size, length, 0.0, out, to)

    def reseed(self, seed: int | None = None) -> None:
        """Reseeds the sampler, as the constructor's `seed` does.

        Args:
            seed: The new seed. None takes one from the operating system.
        """
        checked = as_seed(seed)
        with self._first_add:
            if self._native:
                self._native.reseed(checked)
            self._settings = replace(self._settings, seed=checked)
            self._is_seeded = seed is not None

    def check(self) -> None:
        """Waits for the GPU, and raises the first deferred error since the last one raised.

        A CPU buffer raises these errors immediately, so on the CPU this does nothing.
        """
        if self._native and not isinstance(self._native, _replay.Buffer):
            self._native.check()

    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        attributes, contents = super().__getstate__()
        return attributes | {"_process": processes.identity()}, contents

    def __setstate__(self, state: tuple[dict[str, Any], bytes]) -> None:
        super().__setstate__(state)
        processes.follow_into_forks(self)
        if vars(self).pop("_process", None) != processes.identity() and not self._is_seeded:
            self.reseed()

    def _after_fork(self) -> None:
        self._first_add = threading.Lock()  # A thread of the parent may have held it.
        if not self._is_seeded and self._gpu is None:  # CUDA does not work in a forked child.
            self.reseed()

    def _space_starts(self, start_every: int) -> None:
        """For an empty buffer with a schema, of which only sequences will be drawn."""
        assert self._schema
        self._start_every, self._native = start_every, None
        self._native = self._allocate(self._schema)

    def _native_options(self, schema: Schema) -> dict[str, Any]:
        """What a subclass asks of the native buffer."""
        return {}

    def _allocate(self, schema: Schema) -> "_replay.Buffer | DeviceBuffer":
        settings = self._settings
        depths = schema.stack_depths(settings.frame_stack)
        each = schema.transition_bytes(depths) + self._INDEX_BYTES
        options = self._native_options(schema)
        native = _replay.Buffer(
            schema.arguments(),
            depths,
            Batch,
            capacity=settings.capacity,
            num_envs=settings.num_envs,
            n_step=settings.n_step,
            gamma=settings.gamma,
            drops_reset_rows=settings.autoreset == "next_step",
            seed=settings.seed,
            memory_limit=require_memory(
                settings.capacity * each,
                f"a replay buffer of capacity {settings.capacity:,}, at {each:,} bytes each,",
            ),
            mirrored=self._gpu is not None,
            start_every=self._start_every,
            **options,
        )
        if self._gpu is None:
            return native
        from fastrl.buffers.on_device import DeviceBuffer  # It imports torch.

        return DeviceBuffer(native, self._gpu, schema, settings, options.get("priorities"))

    def _add_first(self, env_ids: Array | None, *step: Any) -> bool:
        """Settles the schema, unless the step is empty or refused or another thread was quicker."""
        with self._first_add:
            rows = self.num_envs if env_ids is None else env_ids.size
            schema = self._schema or Schema.inferred(dict(zip(_STEP, step, strict=False)), rows)
            if rows == 0:
                return False
            native = self._native or self._allocate(schema)
            misjudged = native.add(env_ids, *step)
            self._schema, self._native = schema, native
        return misjudged

    def _sample(
        self, batch_size: int, batches: int | None, beta: Any, out: Batch | None, to: Any
    ) -> Batch:
        batch_size = as_count("batch_size", batch_size)
        if batches is not None:
            batches = as_count("batches", batches)
        if self._native is None:
            raise ValueError("cannot sample: the buffer is empty")
        if out is not None and not isinstance(out, Batch):
            raise TypeError(f"out is a {type(out).__name__}; expected a Batch")
        if isinstance(out, SequenceBatch):  # Its flags would be left as they were.
            raise TypeError("out is a SequenceBatch, which sample_sequences refills")
        if not isinstance(self._native, _replay.Buffer):
            return self._native.sample(batch_size, batches, beta, out, to)
        if to is None and (out is None or not hasattr(out.id, "detach")):
            return self._draw(self._native, batch_size, batches, beta, out)
        return self._as_tensors(
            partial(self._draw, self._native, batch_size, batches, beta), out, to
        )

    def _sample_sequences(
        self, batch_size: int, length: int, beta: float, out: SequenceBatch | None, to: Any
    ) -> SequenceBatch:
        batch_size, length = as_count("batch_size", batch_size), as_count("length", length)
        if (native := self._native) is None:
            raise ValueError("cannot sample: the buffer is empty")
        if not isinstance(native, _replay.Buffer):
            raise ValueError(
                "sequences are drawn on the host; keep the buffer on the CPU, and give to='cuda'"
            )
        if out is not None and not isinstance(out, SequenceBatch):
            raise TypeError(f"out is a {type(out).__name__}; expected a SequenceBatch")

        def draw(arrays: SequenceBatch | None) -> SequenceBatch:
            return native.sample_sequences(batch_size, length, beta, arrays or SequenceBatch)

        if to is None and (out is None or not hasattr(out.id, "detach")):
            return draw(out)
        return self._as_tensors(draw, out, to)

    def _as_tensors(
        self, draw: Callable[[BatchT | None], BatchT], out: BatchT | None, to: Any
    ) -> BatchT:
        if self._schema and (field := self._schema.unfit_for_tensors):
            raise TypeError(
                f"{field.name} has dtype {field.dtype}, which tensors cannot hold; "
                "store it as numbers, or sample NumPy arrays"
            )
        return draw_tensors(draw, out, to)

    def _draw(
        self, native: _replay.Buffer, size: int, batches: int | None, beta: float, out: Batch | None
    ) -> Batch:
        return native.sample(size, batches, beta, out)[0]


def _as_env_ids(env_ids: Any) -> Array:
    ids = as_indices("env_ids", env_ids)
    if ids.ndim > 1:
        raise ValueError(f"env_ids has shape {ids.shape}; expected one id for each row")
    return ids
