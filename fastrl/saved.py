"""How a class declares what checkpoints hold of it. checkpoint/state.py reads the declarations."""

from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class SavedKey:
    """An entry of `saved` that says more than a plain name, whose key lacks its leading `_`.

    Args:
        key: The name in the file.
        attribute: The name in the code, if that is another.
        optional: Whether an instance may lack the attribute, and a checkpoint the key. The
            attribute then stays as it was made, so a key that is added later must be optional.
    """

    key: str
    _: KW_ONLY
    attribute: str | None = None
    optional: bool = False


# What a class lists in `saved`: the attributes that a checkpoint holds. See checkpoint/state.py.
Saved: TypeAlias = tuple[str | SavedKey, ...]
