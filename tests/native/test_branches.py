"""Branches of a plan that run side by side, beside the same plan on one thread."""

import itertools
import random

import pytest
import torch
from learners import Rig, continuous, discrete, spec_of
from random_graphs import RandomStep

from fastrl.engine import Compiler
from fastrl.engine.native import branches
from fastrl.engine.native.memory import place_by_thread
from fastrl.engine.native.plan import Plan
from fastrl.engine.views import Buffer
from fastrl.torch_state import torch_threads

EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}


@pytest.mark.parametrize(
    ("algo", "actions", "settings"),
    [
        ("sac", continuous(1), {"batch_size": 100}),
        ("td3", continuous(2), {"batch_size": 100}),
        ("ppo", discrete(2), {"num_envs": 8, "horizon": 16, "minibatch_size": 64}),
    ],
)
def test_a_small_learner_forks_and_no_bit_changes(algo, actions, settings):
    def learn(threads):
        with torch_threads(threads):
            rig = Rig(
                algo, spec_of(actions), compiler=Compiler("native"), hidden=(64, 64), **settings
            )
            for _ in range(20):
                rig.update()
        plans = [each for each in vars(rig.learner).values() if isinstance(each, Plan)]
        return rig.policy.state_dict(), sum(len(plan._assembly.forks) for plan in plans)

    alone, forks = learn(1)
    assert not forks
    for threads in 2, 3:
        weights, forks = learn(threads)
        assert forks
        torch.testing.assert_close(weights, alone, **EXACTLY)


@pytest.mark.filterwarnings("ignore:.*T.* is deprecated")
@pytest.mark.usefixtures("forked_eagerly")
@pytest.mark.parametrize("order", [1, -1])
def test_random_graphs_give_the_same_whichever_branch_goes_first(order, monkeypatch):
    """A missed dependency shows at once, where threads would need luck to meet it."""
    take = branches._Scheduler._take
    monkeypatch.setattr(branches._Scheduler, "_take", lambda *given: take(*given)[::order])
    forks = 0
    for seed in range(100):
        with torch_threads(1):
            alone, forked = RandomStep(seed), RandomStep(seed)
            expected = Plan(alone, "step", keep_result=True)
        with torch_threads(3):
            plan = Plan(forked, "step", keep_result=True)
        expected()
        for part in plan._assembly.parts:
            part.run()
        torch.testing.assert_close(plan.result, expected.result, **EXACTLY)
        torch.testing.assert_close(forked.inputs, alone.inputs, **EXACTLY)
        forks += len(plan._assembly.forks)
    assert forks > 50


@pytest.mark.parametrize("seed", range(20))
def test_buffers_share_memory_only_if_one_is_done_before_the_other_begins(seed):
    rng = random.Random(seed)
    buffers = [Buffer(rng.choice([8, 64, 200])) for _ in range(40)]
    sections = [
        [
            [rng.sample(buffers[3 * n : 3 * n + 10], 2) for _ in range(rng.randrange(4))]
            for _ in range(rng.randint(1, 3))
        ]
        for n in range(10)
    ]
    uses = {}
    for n, section in enumerate(sections):
        for thread, lane in enumerate(section):
            for moment, used in enumerate(lane):
                for buffer in used:
                    uses.setdefault(buffer, []).append((n, thread, moment))

    def precedes(one, other):
        pairs = itertools.product(uses[one], uses[other])
        return all(a[0] < b[0] or (a[:2] == b[:2] and a[2] < b[2]) for a, b in pairs)

    starts, size = place_by_thread(sections)
    assert all(starts[buffer] + buffer.nbytes <= size for buffer in uses)
    sharing = [
        (a, b)
        for a, b in itertools.combinations(uses, 2)
        if starts[a] < starts[b] + b.nbytes and starts[b] < starts[a] + a.nbytes
    ]
    assert sharing
    assert all(precedes(a, b) or precedes(b, a) for a, b in sharing)
