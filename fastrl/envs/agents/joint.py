"""How a simulator shows all agents of an env as one: each field has an axis of agents in front.

So workers, rendering, time limits and the log of actions need to know nothing about agents.
Its reward adds up to the mean return of the agents that took part in the episode.
"""

import math
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from fastrl.errors import UsageError
from fastrl.spec import MASK_KEY, Agents, BoxActions, EnvSpec, FieldSpec

# What a caller takes of several agents: nothing, what each sees, or the env's state as well.
AgentView: TypeAlias = Literal["none", "own", "global"]

# An agent's status. It is also waiting if it has left the episode, or has yet to join it.
WAITING, DUE, TERMINATED, TRUNCATED = range(4)

# The fields beside those of an agent's observation.
STATUS_KEY, REWARDS_KEY, MASKS_KEY = "statuses of agents", "rewards of agents", "masks of agents"
INDEX_KEY, STATE_KEY = "agent_index", "global_state"


def refusal(name: str) -> UsageError:
    return UsageError(
        f"{name} has several agents, which only the online learners and evaluation can play"
    )


def is_state(key: str) -> bool:
    return key.partition(".")[0] == STATE_KEY


def joint_spec(agents: Agents, state: dict[str, FieldSpec]) -> EnvSpec:
    """Its actions are a row for each agent, in the env's units. Only those that are due count."""
    own, count = agents.spec, len(agents.names)
    if taken := [key for key in own.fields if is_state(key) or key == INDEX_KEY]:
        raise UsageError(f"fastrl adds an observation {taken[0]!r} of its own; rename the env's")
    fields = {key: for_each_agent(field, count) for key, field in own.fields.items()} | state
    fields[STATUS_KEY] = FieldSpec(kind="vector", shape=(count,), dtype="int8")
    fields[REWARDS_KEY] = FieldSpec(kind="vector", shape=(count,), dtype="float32")
    if own.masked:
        shape = own.zeros(count)[MASK_KEY].shape
        fields[MASKS_KEY] = FieldSpec(kind="vector", shape=shape, dtype="bool")
    shape = count, own.actions.width
    unbounded = np.full(math.prod(shape), math.inf)
    actions = BoxActions(shape=shape, dtype="float32", low=(*-unbounded,), high=(*unbounded,))
    return EnvSpec(fields=fields, actions=actions, is_dict=True, agents=agents)


def for_each_agent(field: FieldSpec, count: int) -> FieldSpec:
    sizes, starts = field.sizes * count, field.starts * count
    return replace(field, shape=(count, *field.shape), sizes=sizes, starts=starts)


def seat_spec(joint: EnvSpec, *, history: int, with_index: bool, with_state: bool) -> EnvSpec:
    """What the networks get for one agent. An env with no state has all observations instead."""
    assert joint.agents
    own, count = joint.agents.spec, len(joint.agents.names)
    fields = dict(own.fields)
    if with_index:
        fields[INDEX_KEY] = FieldSpec(
            kind="category", shape=(), dtype="int64", sizes=(count,), starts=(0,)
        )
    if with_state:
        state = {key: field for key, field in joint.fields.items() if is_state(key)}
        fields |= state or {f"{STATE_KEY}.{key}": joint.fields[key] for key in own.fields}
    return replace(own, fields=fields, history=history, is_dict=own.is_dict or with_index)
