"""What the Keras adapter and format="jax" cost: `KERAS_BACKEND=jax python -m benchmarks.keras_and_jax`.

Each trains a small perceptron, in turns with a plain loop over numpy batches, and prints the median ratio of the rates.
"""

import statistics
import time

import jax
import keras
import numpy as np

import raydata_feed as rf
from raydata_feed.integrations.keras import dataset

STEPS, BATCH, FEATURES, TURNS = 100, 256, 128, 15


def seconds(epoch):
    began = time.perf_counter()
    epoch()
    return time.perf_counter() - began


def compare(name, plain, ours):
    plain(), ours()
    pairs = [(seconds(plain), seconds(ours)) for _ in range(TURNS)]
    step = statistics.median(first for first, _ in pairs) / STEPS
    extra = statistics.median(second - first for first, second in pairs) / STEPS
    ratio = statistics.median(first / second for first, second in pairs)
    print(f"{name}: {ratio:.3f} of the plain rate, {extra * 1e6:+.0f} us on a step of {step * 1e3:.2f} ms")


def compare_keras(data, width):
    layers = [keras.layers.Dense(width, "relu"), keras.layers.Dense(width, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((FEATURES,)), *layers])
    model.compile("sgd", "mse")
    with rf.load(data) as loader, dataset(data, "x", "y") as train:

        def plain():
            model.fit(((batch["x"], batch["y"]) for batch in loader), shuffle=False, verbose=0)

        compare(f"Keras, width {width}", plain, lambda: model.fit(train, verbose=0))


@jax.jit
def train_step(weights, batch):
    def loss(weights):
        hidden = jax.nn.relu(jax.nn.relu(batch["x"] @ weights[0]) @ weights[1])
        return ((hidden @ weights[2] - batch["y"]) ** 2).mean()

    return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, weights, jax.grad(loss)(weights))


def compare_jax(data, width, **options):
    rng = np.random.default_rng(0)
    first = [rng.normal(0, 0.05, shape).astype(np.float32) for shape in [(FEATURES, width), (width, width), (width,)]]

    def epoch(loader):
        weights = first
        for batch in loader:
            weights = train_step(weights, batch)
        jax.block_until_ready(weights)

    with rf.load(data) as plain, rf.load(data, format="jax", **options) as ours:
        compare(f"JAX, width {width}{', sharding' if options else ''}", lambda: epoch(plain), lambda: epoch(ours))


def main():
    x = np.random.default_rng(0).random((STEPS * BATCH, FEATURES), dtype=np.float32)
    data = rf.from_arrays({"x": x, "y": x.mean(axis=1)}).shuffle(seed=0).batch(BATCH)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("data",)), jax.P("data"))
    for width in (64, 640):
        compare_keras(data, width)
        compare_jax(data, width)
        compare_jax(data, width, sharding=sharding)


if __name__ == "__main__":
    main()
