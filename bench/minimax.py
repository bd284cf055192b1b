"""Minimax players for TicTacToe and ConnectFour, and matches against them on EnvPool itself."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import product

import envpool
import numpy as np

# Boards [N, rows, columns, 2], with the mover's stones first, and legal moves [N, A] -> moves [N].
Player = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Minimax:
    """Looks `depth` moves ahead for a win or a loss, and draws lots between equal moves.

    A set of stones is an int with a bit for each cell, row by row from the top.
    """

    def __init__(self, env: str, depth: int, rng: np.random.Generator) -> None:
        rows, columns, length = {"TicTacToe-v1": (3, 3, 3), "ConnectFour-v1": (6, 7, 4)}[env]
        self._depth, self._rng = depth, rng
        cells = [[1 << row * columns + column for column in range(columns)] for row in range(rows)]
        # For each move, the cells that it may fill, of which it takes the first that is free.
        self._targets = [[cell] for row in cells for cell in row]
        if env == "ConnectFour-v1":
            self._targets = [column[::-1] for column in zip(*cells, strict=True)]
        directions = (0, 1), (1, 0), (1, 1), (1, -1)
        lines = [
            sum(cells[row + down * i][column + right * i] for i in range(length))
            for row, column, (down, right) in product(range(rows), range(columns), directions)
            if row + down * (length - 1) < rows and 0 <= column + right * (length - 1) < columns
        ]
        self._lines = {cell: [x for x in lines if x & cell] for row in cells for cell in row}
        self._value = cache(self._value)

    def __call__(self, boards: np.ndarray, legal: np.ndarray) -> np.ndarray:
        bits = 1 << np.arange(boards[0, ..., 0].size)
        stones = boards.reshape(len(boards), -1, 2).transpose(0, 2, 1) @ bits
        return np.array([self._choose(*each) for each in stones.tolist()])

    def _choose(self, own: int, other: int) -> int:
        free = self._free(own | other).items()
        values = {move: self._after(cell, own, other, self._depth) for move, cell in free}
        return self._rng.choice([move for move, x in values.items() if x == max(values.values())])

    def _free(self, taken: int) -> dict[int, int]:
        cells = (next((x for x in targets if not x & taken), 0) for targets in self._targets)
        return {move: cell for move, cell in enumerate(cells) if cell}

    def _after(self, cell: int, own: int, other: int, depth: int) -> int:
        """Above 0 for a win and below for a loss, and the further from 0 the sooner it comes."""
        own |= cell
        if any(line & own == line for line in self._lines[cell]):
            return depth
        return -self._value(other, own, depth - 1) if depth > 1 else 0

    def _value(self, own: int, other: int, depth: int) -> int:
        cells = self._free(own | other).values()
        return max((self._after(cell, own, other, depth) for cell in cells), default=0)


def random_player(rng: np.random.Generator) -> Player:
    return lambda boards, legal: (rng.random(legal.shape) + legal).argmax(1)


def match(env: str, player: Player, opponent: Player, games: int) -> Counter[str]:
    """The player's wins, draws and losses. It moves first in half of the games."""
    pool = envpool.make_gymnasium(env, num_envs=games, num_threads=1)
    obs, info = pool.reset()
    rows = np.arange(games)
    seats, results = (info["current_player"] + rows) % 2, np.full(games, np.nan)
    while (is_open := np.isnan(results)).any():
        assert (info["env_id"] == rows).all()  # As they are on one thread.
        movers, legal = info["current_player"], info["legal_action_mask"]
        boards, moves = obs[2 * rows + movers], legal.argmax(1)
        for choose, is_due in (player, movers == seats), (opponent, movers != seats):
            if (due := is_open & is_due).any():
                moves[due] = choose(boards[due], legal[due])
        obs, reward, terminated, _, info = pool.step(moves)
        results = np.where(is_open & terminated, reward[2 * rows + seats], results)
    return Counter(("lost", "drawn", "won")[int(result) + 1] for result in results)
