"""Opponents, matches, and which policy is kept as the best."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from probe_games import Neighbours, Nim, Pennies, Recall, Roles, Turns

import fastrl
from fastrl import UsageError
from fastrl.checkpoint.files import Checkpoint
from fastrl.cli import main
from fastrl.collect.agents.matches import Match
from fastrl.runs.folder import RunFolder
from fastrl.training.agents.evaluator import MatchEvaluator

SHORT = {"steps": 200, "num_envs": 4, "horizon": 8, "hidden": (8,), "epochs": 1}


class FirstWins(Turns):
    def observe(self, name):
        return np.zeros(2, np.float32)

    def move(self, name, action):
        self.finish(first=2, second=-2)


class Unpaid(FirstWins):
    def move(self, name, action):
        self.finish()


class PaidWinner(Nim):
    def finish(self, **rewards):
        super().finish(**{name: max(reward, 0) for name, reward in rewards.items()})


class Taxed(Nim):
    def move(self, name, action):
        super().move(name, action)
        self.rewards[name] -= 0.01


class Fireworks(FirstWins):
    """Both gain a point, and then lose it."""

    def move(self, name, action):
        self.rewards = dict.fromkeys(self.agents, 1 if self.time == 1 else -1)
        if self.time == 2:
            self.finish()
        self.pass_the_turn()


@pytest.mark.parametrize(
    ("game", "found"),
    [
        (Nim, "on"),
        (Pennies, "on"),
        (PaidWinner, "on"),
        (Taxed, "on"),
        (Neighbours, "off"),
        (Recall, "off"),
        (Roles, "off"),
        (Fireworks, "off"),
    ],
)
def test_random_play_shows_whether_agents_are_opponents(train, caplog, game, found):
    run = train("ppo", game, preset=None, **SHORT)
    assert run.config.self_play == found
    assert run.preset == {"on": "self_play", "off": "team"}[found]
    assert "guess" not in caplog.text


def test_a_guess_is_called_one(train, caplog):
    assert train("ppo", Unpaid, **SHORT).config.self_play == "on"
    assert "it is a guess that its agents are opponents" in caplog.text


@pytest.mark.parametrize("num_envs", [1, 3, 4])
def test_evaluation_takes_both_seats_also_where_one_never_moves(train, num_envs):
    run = train("ppo", FirstWins, **SHORT | {"num_envs": num_envs})
    match = fastrl.evaluate(run, env=FirstWins, episodes=12)
    assert (match.wins, match.draws, match.losses) == (6, 0, 6)
    assert sorted(set(match.returns)) == [-2, 2]


def test_checkpoints_hold_the_latest_snapshots(train):
    class Keeping(fastrl.Callback):
        def on_update(self, run):
            updates.append(run.policy.head.output.weight.detach().clone())

    updates = []
    settings = SHORT | {"num_envs": 1, "horizon": 1, "steps": 12, "lr": 0.1, "entropy_coef": 1}
    run = train("ppo", Pennies, opponents=3, snapshot_every=1, callbacks=[Keeping()], **settings)
    stored = safetensors.torch.load_file(RunFolder.existing(run).resumable()[0])
    kept = stored["state/loop.collector.pool.snapshots.head.output.weight"]
    # The last snapshot was taken before the last step, and so after the update before it.
    assert sorted(kept.tolist()) == sorted(each.tolist() for each in updates[-4:-1])
    assert len(kept.unique(dim=0)) == 3


def test_the_pool_plays_its_share_of_the_envs_with_the_earlier_weights(train):
    class Noting(Roles):
        def pay(self, name, actions):
            played.append(int(actions[name]))
            return 0

    class Turning(fastrl.Callback):
        def on_start(self, run):
            run.policy.head.output.bias.data[:] = torch.tensor([50, -50])

        def on_update(self, run):
            run.policy.head.output.bias.data[:] = torch.tensor([-50, 50])
            rollouts.append(played[:])
            played.clear()

    played, rollouts = [], []
    settings = SHORT | {"self_play": "on", "opponent_share": 0.5, "snapshot_every": 10**6}
    train("ppo", Noting, callbacks=[Turning()], **settings)
    assert [np.mean(each) for each in rollouts[:3]] == [0, 0.75, 0.75]


def test_the_best_is_replaced_only_by_one_that_does_as_well_against_the_same_field(
    train, monkeypatch
):
    def scripted(self, envs, stream):
        """Strength peaks at the third update, and the snapshots get stronger all the time."""
        strength = -abs(self._policy.head.output.bias[0].item() - 3)
        fields = {"lengths": [1], "success_rate": None, "wins": 1, "draws": 0, "losses": 0}
        return Match(returns=[1], against_snapshots={"return": strength - 5 * len(ages)}, **fields)

    class Ageing(fastrl.Callback):
        def on_update(self, run):
            ages.append(run.steps)
            run.policy.head.output.bias.data[0] = len(ages)

    ages = []
    monkeypatch.setattr(MatchEvaluator, "play", scripted)
    run = train("ppo", Pennies, eval_every=1, callbacks=[Ageing()], **SHORT)
    assert len(ages) > 4
    assert Checkpoint(RunFolder.existing(run).checkpoint("best")).metadata["steps"] == ages[2]


def test_eval_compares_players_on_the_command_line(train, capsys):
    strong = train("ppo", "TicTacToe-v1", preset=None, compile="auto", steps=100_000)
    weak = train("dqn", "TicTacToe-v1", steps=10, agent_index=True)

    def result(run, against):
        flags = ["--against", str(against), "--episodes", "200"]
        assert main(["eval", str(run.path), *flags, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert result(strong, "random")["wins"] > 140
    assert result(strong, weak.path)["wins"] > 120
    assert result(weak, strong.path / "checkpoints/last.safetensors")["losses"] > 120
    assert len(set(result(weak, weak.path)["lengths"])) > 2  # Neither has anything to draw.
    main(["eval", str(weak.path), "--episodes", "2"])
    assert " won, " in capsys.readouterr().out


def test_either_player_may_have_an_encoder(train):
    encoder = torch.nn.Linear(7, 4)
    plain, own = (train("ppo", "KuhnPoker-v1", encoder=x, **SHORT) for x in (None, encoder))
    for run, against in (plain, own), (own, plain):
        assert len(fastrl.evaluate(run, against=against, encoder=encoder).returns) == 1
    with pytest.raises(UsageError, match="for the opponent: this run uses the encoder"):
        fastrl.evaluate(plain, against=own)


def test_an_opponent_that_cannot_play_is_refused(train):
    game, other = (train("ppo", env, **SHORT) for env in ("TicTacToe-v1", "CartPole-v1"))
    stacked = train("ppo", "TicTacToe-v1", history=2, **SHORT)
    for run, against, message in [
        (game, other, "the opponent does not fit: the policy is for the actions"),
        (game, stacked, "the same history"),
        (game, "randon", "randon"),
        (game, 3, "a run or a policy"),
        (other, "random", "CartPole-v1 has one"),
        (train("a2c", "IntersectionMultiAgent-v0", steps=4), "random", "as a team"),
    ]:
        with pytest.raises(UsageError, match=message):
            fastrl.evaluate(run, against=against)


def test_the_benchmarks_minimax_players_are_what_they_claim(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    from minimax import Minimax, match, random_player

    del sys.modules["minimax"]
    rng = np.random.default_rng(0)
    perfect = Minimax("TicTacToe-v1", 9, rng)
    assert match("TicTacToe-v1", perfect, perfect, 50) == {"drawn": 50}
    assert set(match("TicTacToe-v1", perfect, random_player(rng), 200)) == {"won", "drawn"}

    board = np.zeros((2, 6, 7, 2), bool)
    board[:, 5, :3, 1] = True  # The opponent threatens column 3.
    board[1, 3:, 6, 0] = True  # On the second board, column 6 wins first.
    assert Minimax("ConnectFour-v1", 2, rng)(board, None).tolist() == [3, 6]
    assert (
        match("ConnectFour-v1", Minimax("ConnectFour-v1", 2, rng), random_player(rng), 100)["won"]
        > 85
    )
