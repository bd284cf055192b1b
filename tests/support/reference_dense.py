"""Slow, obvious twins of fastrl._core.Mlp, in float64."""

from itertools import pairwise

import numpy as np

ACTIVATIONS = {
    "none": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
}


def random_layers(widths, activation, *, seed):
    """(weights, biases, activations), with a linear last layer."""
    rng = np.random.default_rng(seed)
    weights = [rng.normal(0, i**-0.5, (o, i)).astype(np.float32) for i, o in pairwise(widths)]
    biases = [rng.normal(size=o).astype(np.float32) for o in widths[1:]]
    return weights, biases, [activation] * (len(weights) - 1) + ["none"]


def identity_layer(width, activation="none"):
    return [np.eye(width, dtype=np.float32)], [np.zeros(width, np.float32)], [activation]


def forward(weights, biases, activations, x):
    x = x.astype(np.float64)
    for weight, bias, activation in zip(weights, biases, activations, strict=True):
        x = ACTIVATIONS[activation](x @ weight.T + bias)
    return x


def act_categorical(logits, sizes, mask, noise):
    """Needs a mask that allows something in every choice."""
    logits = np.where(mask, logits.astype(np.float64), -np.inf)
    indices, log_prob = [], 0
    for k, choice in enumerate(np.split(logits, np.cumsum(sizes)[:-1], axis=1)):
        probability = np.exp(choice) / np.exp(choice).sum(1, keepdims=True)
        score = probability if noise is None else probability.cumsum(1) > noise[:, [k]]
        indices.append(score.argmax(1))
        log_prob += np.log(probability[np.arange(len(choice)), indices[-1]])
    return np.stack(indices, axis=1), log_prob


def act_gaussian(mean, log_std, noise):
    std = np.exp(log_std.astype(np.float64))
    action = mean + std * noise
    density = np.exp(-0.5 * ((action - mean) / std) ** 2) / (std * np.sqrt(2 * np.pi))
    return action, np.log(density).sum(1)


def act_squashed(outputs, log_std_range, noise):
    mean, log_std = np.split(outputs, 2, axis=1)
    sample, log_density = act_gaussian(mean, log_std.clip(*log_std_range), noise)
    return np.tanh(sample), log_density - np.log(np.cosh(sample) ** -2).sum(1)
