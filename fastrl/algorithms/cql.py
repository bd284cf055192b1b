"""Conservative Q-learning (Kumar et al. 2020) for discrete actions.

    fill a replay buffer with the dataset  training/loops/offline.py
    repeat:
        draw a batch of (s, a, r, s')      training/batch_samplers.py
        take DQN's gradient step           dqn.py
        with the loss below                CQL._loss

    loss = DQN's loss + cql_alpha * (logsumexp over legal b of Q(s, b) - Q(s, a))

The gradient step is recorded once, so a `print` or a Python `if` in it runs only then.
"""

from torch import Tensor

from fastrl.algorithms.common.learner import Setup
from fastrl.algorithms.common.temporal_difference import Transitions
from fastrl.algorithms.dqn import DQN
from fastrl.config.offline import CQLConfig
from fastrl.nets.distributions import ActionValues, forbid, select
from fastrl.optim import Knobs
from fastrl.spec import MASK_KEY


def conservative_gap(values: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
    """The legal values' soft maximum, less the data's action's (eq. 4). [B, A], [B, 1] -> [B]."""
    return forbid(values, mask).logsumexp(1) - select(values, action)


class CQL(DQN):
    def __init__(self, config: CQLConfig, setup: Setup, batch: Transitions) -> None:
        self._knobs = Knobs(setup.place, cql_alpha=config.cql_alpha)
        super().__init__(config, setup, batch)

    def _loss(
        self, values: ActionValues, next_values: ActionValues, next_action: Tensor
    ) -> tuple[Tensor, Tensor]:
        gap = conservative_gap(values.values, self.batch.action, self.batch.obs.get(MASK_KEY))
        penalty = self._knobs.cql_alpha * (self.batch.weight * gap).mean()
        loss, q = super()._loss(values, next_values, next_action)
        return loss + penalty, q
