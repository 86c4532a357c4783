"""Train a network as the transition, through the extended filter, in your own optax loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from figures import new_figure, save

import jaxfilter as jf


def two_wells(x: jax.Array) -> jax.Array:
    return 2 * jnp.sin(x)


def build(transition: object) -> jf.StateSpaceModel:
    return jf.StateSpaceModel(jf.Gaussian([0], 2), jf.Nonlinear(transition, 0.1), jf.Linear(1, 0.1))


keys = jax.random.split(jax.random.key(0), 256)
_, ys = jax.vmap(lambda key: jf.simulate(build(two_wells), key, 20))(keys)
network = eqx.nn.MLP(1, 1, width_size=16, depth=1, activation=jnp.tanh, key=jax.random.key(1))
optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 600))


@eqx.filter_jit
def train(network: eqx.nn.MLP, state: optax.OptState, batch: jax.Array) -> tuple:
    def loss(network: eqx.nn.MLP) -> jax.Array:
        return -jf.log_likelihood(build(network), batch).mean()

    value, gradient = eqx.filter_value_and_grad(loss)(network)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(network, updates), state, value


grid = jnp.linspace(-3, 3, 200)[:, None]
before = jax.vmap(network)(grid)
state, losses = optimizer.init(eqx.filter(network, eqx.is_array)), []
for rows in np.random.default_rng(0).integers(len(ys), size=(600, 32)):
    network, state, loss = train(network, state, ys[rows])
    losses.append(loss)
after = jax.vmap(network)(grid)
for name, curve in ("before", before), ("after", after):
    print(f"error of the transition {name} training {abs(curve - two_wells(grid)).mean():.2f}")

figure, (training, function) = new_figure(columns=2)
training.plot(losses, linewidth=1)
training.set(title="Minibatches of 32 series", xlabel="step", ylabel="−log-likelihood per series")
function.plot(grid, two_wells(grid), "k", linewidth=1, label="true")
function.plot(grid, before, ":", color="0.5", label="before training")
function.plot(grid, after, "--", label="after")
function.set(title="The transition", xlabel="state", ylabel="next state")
function.legend(frameon=False)
save(figure, "neural_transition.png")
