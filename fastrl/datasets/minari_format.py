"""Reads and writes the folders of Minari. Nothing that one names is ever imported or called."""

import functools
import io
import json
import logging
import operator
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastrl.datasets.checks import column, require_same_spaces, shaped
from fastrl.datasets.dataset import Dataset, joined
from fastrl.envs.simulator import MASK_INFO_KEYS
from fastrl.envs.spaces import describe, field_paths, holds_mask, spaces_of, with_mask
from fastrl.errors import UsageError, require
from fastrl.files import UNFINISHED
from fastrl.spec import MASK_KEY, SOLE_KEY, Array, EnvSpec

METADATA = "metadata.json"
_LOG_PROBS = "action_log_probs"
_SPACES = "observation_space", "action_space"

logger = logging.getLogger(__name__)


def minari_root() -> Path:
    """Where ids are looked up. Minari's own function would make the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def read_minari(data: Path, env: EnvSpec | None) -> Dataset:
    """`data` is the folder that holds the metadata."""
    storage_type = _storage_type()
    metadata = storage_type.read_raw_metadata(data)
    for name in _SPACES:
        if name not in metadata:
            raise UsageError(
                f"its {METADATA} has no {name}. Minari would run the code that the dataset names "
                "to find it; if you trust that, open it with Minari and store it again"
            )
    if metadata["data_format"] == "hdf5":
        require("h5py")
    try:
        storage = storage_type.read(data)
    except ImportError as error:
        raise UsageError(f"it is stored as {metadata['data_format']}, and {error}") from error

    observed, acted = (_space(json.loads(metadata[name])) for name in _SPACES)
    spec = describe(observed, acted)
    if env is not None:
        require_same_spaces(spec, env)
    if storage.jpeg_encoding:
        undecoded = _undecoded(storage.observation_space)
        storage = type(storage)(data, undecoded, acted, jpeg_encoding=False)
    episodes: list[Dataset] = []
    for stored in storage.get_episodes(range(storage.total_episodes)):
        try:
            if len(stored["rewards"]):
                episodes.append(_episode(stored, observed, storage.observation_space, spec))
                if lacking := episodes[0].obs.keys() ^ episodes[-1].obs.keys():
                    raise UsageError(f"either it or the first episode has no {min(lacking)}")
        except UsageError as error:
            raise UsageError(f"in episode {stored['id']}, {error}") from None
    if not episodes:
        raise UsageError("it holds no steps")
    dataset = joined(episodes)
    if len(dataset) != storage.total_steps:
        cause = "; only in HDF5 can it read an episode of more than 32,767 steps"
        raise UsageError(
            f"its {METADATA} counts {storage.total_steps:,} steps, and Minari reads "
            f"{len(dataset):,}{'' if metadata['data_format'] == 'hdf5' else cause}"
        )
    masks = dataset.obs.get(MASK_KEY)
    return dataset if masks is None else replace(dataset, spec=with_mask(spec, masks[0].size))


def _space(stored: dict[str, Any]) -> Space[Any]:
    """Minari would sort the keys, but their order is that of a policy's inputs."""
    if stored["type"] != "Dict":
        return require("minari.serialization").deserialize_space(stored)
    parts = []
    for key, part in stored["subspaces"].items():
        if part["type"] == "Text":
            logger.warning(f"The dataset's {key!r} is text, and is left out.")
        else:
            parts.append((key, _space(part)))
    return spaces.Dict(parts)


class _Jpeg(Space[bytes]):
    """Minari hands over a space that it does not know just as it is stored."""


def _undecoded(space: Space[Any]) -> Space[Any]:
    """Minari would let Pillow guess an image's format, and for PostScript that runs Ghostscript."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _undecoded(part) for key, part in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_undecoded, space.spaces))
    return _Jpeg() if require("minari.dataset.minari_storage").is_image_space(space) else space


def _decoded(name: str, frames: Iterable[Any]) -> Array:
    open_image = require("PIL.Image").open
    try:
        return np.stack([open_image(io.BytesIO(frame), formats=["JPEG"]) for frame in frames])
    except OSError:
        raise UsageError(
            f"{name} must hold JPEG images, unless {METADATA} sets jpeg_encoding to false"
        ) from None


def _episode(
    stored: dict[str, Any], observed: Space[Any], stored_as: Any, spec: EnvSpec
) -> Dataset:
    steps, infos = len(stored["rewards"]), stored["infos"] or {}
    reason = f"its {steps:,} rewards"
    obs = {}
    for key, path in field_paths(observed).items():
        name = "/".join(map(str, ("observations", *path)))
        try:
            values = functools.reduce(operator.getitem, path, stored["observations"])
        except LookupError:
            raise UsageError(f"there is no {name}") from None
        if isinstance(functools.reduce(operator.getitem, path, stored_as), _Jpeg):
            values = _decoded(name, values)
        obs[key] = column(name, values, steps + 1, reason)
    masks = [infos[key] for key in MASK_INFO_KEYS if key in infos]
    if holds_mask(observed):
        masks = [stored["observations"][MASK_KEY]]
    if masks and spec.choices:
        mask = column(MASK_KEY, spec.joined_mask(masks[0]), steps + 1, reason)
        obs[MASK_KEY] = mask.reshape(steps + 1, -1)
    log_prob = None
    if _LOG_PROBS in infos:
        given = infos[_LOG_PROBS]  # The first info is the reset's, where there is one for that.
        given = column(_LOG_PROBS, given[1:] if len(given) > steps else given, steps, reason)
        log_prob = shaped(_LOG_PROBS, given, (), np.float32)
    terminated = column("terminations", stored["terminations"], steps, reason)
    return Dataset(
        spec=spec,
        lengths=np.array([steps]),
        obs=obs,
        action=_actions(stored["actions"], spec, steps, reason),
        reward=column("rewards", stored["rewards"], steps, reason),
        terminated=shaped("terminations", terminated, (), bool),
        log_prob=log_prob,
    )


def _actions(stored: Any, spec: EnvSpec, steps: int, reason: str) -> Array:
    if not spec.action_parts:
        return column("actions", stored, steps, reason)
    columns = []
    for part in sorted(spec.action_parts, key=lambda part: part.first_column):
        name = "/".join(map(str, ("actions", *part.path)))
        try:
            values = column(name, part.of(stored), steps, reason)
        except LookupError:
            raise UsageError(f"there is no {name}") from None
        columns.append(shaped(name, values, part.actions.shape, values.dtype).reshape(steps, -1))
    return np.hstack(columns)


def require_writable(spec: EnvSpec) -> None:
    _storage_type()
    require("h5py")
    acted = [str(key) for part in spec.action_parts for key in part.path]
    for what, keys in ("observation", spec.fields), ("action", acted):
        if unfit := [key for key in keys if "/" in key or key in ("", ".")]:
            raise UsageError(f"Minari cannot store an {what} key such as {unfit[0]!r}; rename it")


def write_minari(
    folder: Path, spec: EnvSpec, episodes: Iterable[Dataset], *, algo: str, env: str
) -> None:
    """Each of `episodes` holds one. What is in `folder` stays until they are all on the disk.

    The folder itself is never replaced: it may be a link, a mount, or the working directory.
    """
    minari, storage_type = require("minari"), _storage_type()
    folder.mkdir(parents=True, exist_ok=True)
    prefix, suffix = UNFINISHED.split("*")
    with tempfile.TemporaryDirectory(suffix, prefix, folder) as scratch:
        new = Path(scratch, "new").absolute()  # Minari cannot measure the size of a relative one.
        storage = storage_type.new(new, *spaces_of(spec), jpeg_encoding=False)
        storage.update_episodes(map(_as_buffer, episodes))
        storage.update_metadata(
            {
                "dataset_id": _id_of(folder),
                "minari_version": minari.__version__,
                "algorithm_name": algo,
                "description": f"Recorded by fastrl on {env}.",
            }
        )
        for path in storage.data_path.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        if (data := folder / "data").exists():
            data.rename(Path(scratch, "old"))
        new.rename(data)


def _as_buffer(episode: Dataset) -> Any:
    obs = dict(episode.obs)
    infos = {MASK_KEY: obs.pop(MASK_KEY)} if MASK_KEY in obs else {}
    if episode.log_prob is not None:
        infos[_LOG_PROBS] = np.insert(episode.log_prob, 0, 0)  # The first info is the reset's.
    return require("minari.data_collector").EpisodeBuffer(
        observations=obs if episode.spec.is_dict else obs[SOLE_KEY],
        actions=episode.spec.nested_actions(episode.action),
        rewards=episode.reward,
        terminations=episode.terminated,
        truncations=episode.is_last & ~episode.terminated,
        infos=infos,
    )


def _id_of(folder: Path) -> str:
    """Minari lists a dataset only if its id is its place under the root, and needs a version."""
    folder, root = folder.resolve(), minari_root().resolve()
    name = folder.relative_to(root).as_posix() if root in folder.parents else folder.name
    name = re.sub(r"[^-\w/]", "_", name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


def _storage_type() -> Any:
    require("PIL")
    return require("minari.dataset.minari_storage").MinariStorage
