"""How a class declares what checkpoints hold of it. checkpoint/state.py reads the declarations."""

from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class SavedKey:
    """An entry in a class's `saved` tuple that renames a checkpoint key or makes it optional.

    A plain name in `saved` is stored under that name, without its leading `_`.

    Args:
        key: The name in the checkpoint.
        attribute: The attribute's name, if it differs from `key`.
        optional: Whether an instance may lack the attribute, and a checkpoint the key. Without the
            key, the attribute keeps its initial value. A key added later must be optional.
    """

    key: str
    _: KW_ONLY
    attribute: str | None = None
    optional: bool = False


# What a class lists in `saved`: the attributes that a checkpoint holds. See checkpoint/state.py.
Saved: TypeAlias = tuple[str | SavedKey, ...]
