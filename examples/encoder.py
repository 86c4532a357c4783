"""Train an encoder through the smoother, to follow a point in images of changing quality."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from figures import new_figure, save

import jaxfilter as jf

PIXELS, STEPS, TURNS = np.linspace(-2.5, 2.5, 10), 30, 1500
PRIOR = jf.Gaussian(np.zeros(4), [0.5, 0.5, 0.03, 0.03])
MOTION = jf.Linear(np.kron([[1, 1], [-0.05, 0.9]], np.eye(2)), [0, 0, 0.006, 0.006])
random = np.random.default_rng(0)


def film(clips: int, key: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    """Images and true positions. In about half of the frames the point is hidden."""
    model = jf.StateSpaceModel(PRIOR, MOTION, jf.Linear(np.eye(2, 4), 0))
    simulate = jax.vmap(lambda key: jf.simulate(model, key, STEPS).observations)
    positions = np.asarray(simulate(jax.random.split(key, clips)))
    across, down = np.exp(-2 * (positions[..., None] - PIXELS) ** 2).transpose(2, 0, 1, 3)
    spots = (down[..., None] * across[..., None, :]).reshape(clips, STEPS, -1)
    is_shown = random.random((clips, STEPS, 1)) < 0.5
    return np.float32(is_shown * spots + 0.1 * random.normal(size=spots.shape)), positions


def track(encoder: eqx.nn.MLP, images: jax.Array, adapts: jax.Array) -> jax.Array:
    """The encoder gives a position and its variance. The baseline learns only one variance."""
    found = jax.vmap(jax.vmap(encoder))(images)
    variances = jnp.exp(3 * jnp.where(adapts, found[..., 2], encoder.layers[-1].bias[2]))
    sensor = jf.Linear(np.eye(2, 4), jf.PerStep(variances, batch_axes=1))
    return jf.smooth(jf.StateSpaceModel(PRIOR, MOTION, sensor), found[..., :2]).mean[..., :2]


optimizer = optax.adam(optax.cosine_decay_schedule(0.01, TURNS))


@eqx.filter_jit
def train(encoder: eqx.nn.MLP, state: optax.OptState, batch: tuple, adapts: jax.Array) -> tuple:
    def loss(encoder: eqx.nn.MLP) -> jax.Array:
        return ((track(encoder, batch[0], adapts) - batch[1]) ** 2).mean()

    updates, state = optimizer.update(eqx.filter_grad(loss)(encoder), state)
    return eqx.apply_updates(encoder, updates), state


images, positions = film(2200, jax.random.key(0))
figure, (axes,) = new_figure()
axes.plot(positions[0, :, 0], "k", linewidth=1, label="true")
for name, adapts in ("one variance", np.array(False)), ("a variance per frame", np.array(True)):
    encoder = eqx.nn.MLP(PIXELS.size**2, 3, width_size=32, depth=2, key=jax.random.key(1))
    state = optimizer.init(eqx.filter(encoder, eqx.is_array))
    for rows in random.integers(200, len(images), size=(TURNS, 32)):  # the first 200 are held out
        encoder, state = train(encoder, state, (images[rows], positions[rows]), adapts)
    found = eqx.filter_jit(track)(encoder, images[:200], adapts)
    print(f"{name}: held-out error {np.sqrt(np.mean((found - positions[:200]) ** 2)):.3f}")
    axes.plot(found[0, :, 0], "--", label=name)
axes.set(title="A held-out clip", xlabel="frame", ylabel="position across")
axes.legend(frameon=False)
save(figure, "encoder.png")
