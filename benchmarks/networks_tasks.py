"""The networks, the contenders, and one training run."""

import dataclasses
import functools
import sys
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import adagrad_jax as aj
from adagrad_jax.lab import datasets, models
from adagrad_jax.lab.files import InputError

SEEDS = (0, 1, 2)
CONTENDERS = ("AdamW", "Muon", "SOAP")
WARM_UP = 0.1


@dataclasses.dataclass(frozen=True)
class Task:
    """A network and its data. A lower score is better.

    Attributes:
        init: Maps a key to parameters.
        loss: Maps `(params, data, key)` to the loss on a random batch.
        score: Maps `(params, data)` to the held-out score.
        outer: The input and output layers, which Muon leaves to Adam.
        steps: The length of the AdamW run that sets the score to reach.
        span: The least and the most of that length that the others may take.
        rate: The first step size that every contender tries.
        rate_factor: The ratio between the step sizes that it tries.
    """

    init: Callable
    loss: Callable
    score: Callable
    data: object
    outer: tuple[str, ...]
    steps: int
    span: tuple[float, float]
    rate: float
    rate_factor: float
    weight_decay: float = 0.0


def transformer(data_dir, steps, **sizes):
    text = datasets.load_text(folder=data_dir)
    model = models.Transformer(len(text.alphabet), **sizes)
    window = model.context + 1
    held_out = text.validation[: len(text.validation) // window * window].reshape(-1, window)

    def loss(params, data, key):
        starts = jax.random.randint(key, (32, 1), 0, len(data[0]) - window)
        return model.loss(params, data[0][starts + jnp.arange(window)])

    return Task(
        lambda key: model.init(key, jnp.zeros((1, model.context), int))["params"],
        loss,
        lambda params, data: model.loss(params, data[1]),
        (jnp.asarray(text.training), jnp.asarray(held_out[::4])),
        outer=("tokens", "positions", "head"),
        steps=steps,
        span=(1 / 4, 1),
        rate=0.01,
        rate_factor=2,
        weight_decay=0.1,
    )


def poisson(data_dir):
    model = models.PoissonNetwork()
    return Task(
        lambda key: model.init(key, jnp.zeros((1, 2)))["params"],
        lambda params, data, key: model.loss(params, jax.random.uniform(key, (256, 2))),
        lambda params, data: model.error(params),
        None,
        outer=("Dense_0", "Dense_3"),
        steps=8000,
        span=(1 / 64, 1),
        rate=0.003,
        rate_factor=3,
    )


class StridedConvolution(nn.Module):
    """3 x 3 with stride 2, as one product: XLA's CPU convolutions are slow inside a loop."""

    channels: int

    @nn.compact
    def __call__(self, x):
        shape = 3, 3, x.shape[-1], self.channels
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        size = (x.shape[1] + 1) // 2
        x = jnp.pad(x, [(0, 0), *[(0, 2 * size + 2 - x.shape[1])] * 2, (0, 0)])
        x = x.reshape(len(x), size + 1, 2, size + 1, 2, -1)
        offsets = [divmod(i, 2) for i in range(3)]
        taps = [x[:, a : a + size, i, b : b + size, j] for a, i in offsets for b, j in offsets]
        patches = jnp.concatenate(taps, axis=-1).reshape(-1, kernel.size // self.channels)
        y = patches @ kernel.reshape(-1, self.channels)
        y += self.param("bias", nn.initializers.zeros, self.channels)
        return y.reshape(len(x), size, size, self.channels)


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, pixels):
        x = pixels.reshape(-1, 28, 28, 1) / 255
        for layer, channels in enumerate((8, 16, 32)):
            x = nn.relu(StridedConvolution(channels, name=f"Conv_{layer}")(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def digits(data_dir, model, batch_size, steps, outer):
    folder = data_dir / "mnist" if data_dir and (data_dir / "mnist").is_dir() else data_dir
    mnist = datasets.load_mnist(folder)

    def loss(params, data, key):
        rows = jax.random.randint(key, (batch_size,), 0, len(data[0].labels))
        logits = model.apply({"params": params}, data[0].features[rows])
        labels = data[0].labels[rows].astype(jnp.int32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def error(params, data):
        guesses = model.apply({"params": params}, data[1].features).argmax(axis=1)
        return jnp.mean(guesses != data[1].labels)

    return Task(
        lambda key: model.init(key, mnist.training.features[:1])["params"],
        loss,
        error,
        jax.tree.map(jnp.asarray, (mnist.training, mnist.validation)),
        outer=outer,
        steps=steps,
        span=(1 / 6, 3 / 2),
        rate=0.01,
        rate_factor=2,
    )


# SOAP's defaults were chosen on the first two, and fixed before the others were run.
TASKS = {
    "Transformer, 2 x 64": functools.partial(transformer, steps=1200),
    "Physics-informed, 3 x 64": poisson,
    "Transformer, 3 x 96": functools.partial(
        transformer, steps=500, layers=3, width=96, heads=3, context=32
    ),
    "MNIST, dense": functools.partial(
        digits, model=models.DigitClassifier(), batch_size=1000, steps=250, outer=("Dense_2",)
    ),
    "MNIST, convolutional": functools.partial(
        digits, model=Convolutional(), batch_size=128, steps=800, outer=("Conv_0", "Dense_0")
    ),
}


def load(name, data_dir):
    """The task, or None if its data cannot be had."""
    try:
        return TASKS[name](data_dir)
    except InputError as error:
        print(f"Skipping {name}: {error}", file=sys.stderr)
        return None


def optimizer(contender, task, schedule):
    """Each decays the hidden matrices alone. Muon's steps are scaled to the size of Adam's."""

    def for_hidden(value, otherwise):
        return lambda params: jax.tree.map_with_path(
            lambda path, x: value(x) if x.ndim > 1 and path[0].key not in task.outer else otherwise,
            params,
        )

    decay, mask = task.weight_decay, for_hidden(lambda x: True, False)
    if contender == "AdamW":
        return optax.adamw(schedule, b2=0.99, weight_decay=decay, mask=mask)
    if contender == "SOAP":
        return aj.soap(schedule, weight_decay=decay, weight_decay_mask=mask)
    axes = for_hidden(
        lambda x: optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1), None
    )
    return optax.contrib.muon(
        schedule,
        weight_decay=decay,
        adam_b2=0.99,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=axes,
    )


class Trainer:
    """A contender on a task, compiled once for every step size, length of run and seed.

    Gradients are clipped to norm 1. The step size rises over the first tenth of the run, and then
    falls in a line to zero at its end.
    """

    def __init__(self, task, contender):
        def train(params, data, key, rate, steps):
            def schedule(count):
                rising, falling = (count + 1) / WARM_UP, (steps - count) / (1 - WARM_UP)
                return rate * jnp.minimum(rising, falling) / steps

            tx = optax.chain(optax.clip_by_global_norm(1.0), optimizer(contender, task, schedule))

            def step(count, carry):
                params, state = carry
                grads = jax.grad(task.loss)(params, data, jax.random.fold_in(key, count))
                updates, state = tx.update(grads, state, params)
                return optax.apply_updates(params, updates), state

            return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0]

        self.task, self._init, self._score = task, jax.jit(task.init), jax.jit(task.score)
        self._train = jax.jit(train)

    def start(self, seed):
        """The parameters, the data and the key of the batches, alike for every contender."""
        for_params, for_batches = jax.random.split(jax.random.key(seed))
        return jax.block_until_ready((self._init(for_params), self.task.data, for_batches))

    def train(self, start, rate, steps):
        return jax.block_until_ready(self._train(*start, float(rate), int(steps)))

    def score(self, params):
        return float(jnp.nan_to_num(self._score(params, self.task.data), nan=jnp.inf))
