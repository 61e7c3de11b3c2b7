"""The workloads in JAX. A whole step is one jitted function whose state is donated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bench import workloads

Weights = dict[str, jax.Array]


def _standardized(x: jax.Array, axes: Any) -> jax.Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(axes, keepdims=True) + 1e-5)


def _attention(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool = True) -> jax.Array:
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.tri(q.shape[-2], dtype=bool), scores, -jnp.inf) if causal else scores
    return jax.nn.softmax(scores) @ v


def _convolution(x: jax.Array, w: jax.Array, stride: int = 1) -> jax.Array:
    padding, groups = [(w.shape[-1] // 2,) * 2] * 2, x.shape[1] // w.shape[1]
    return jax.nn.relu(
        jax.lax.conv_general_dilated(x, w, (stride, stride), padding, feature_group_count=groups)
    )


OPS: dict[str, Callable[..., jax.Array]] = {
    "matmul": lambda a, b: a @ b,
    "matmul_a_transposed": lambda a, b: a.T @ b,
    "matmul_b_transposed": lambda a, b: a @ b.T,
    "elementwise": lambda a, b: jax.nn.gelu(a * b + 1) * jax.nn.sigmoid(a),
    "transposed_sum": lambda a, b: a + b.T,
    "softmax": jax.nn.softmax,
    "layernorm": lambda x: _standardized(x, -1),
    "sum": jnp.sum,
    "max": jnp.max,
    "topk": lambda x, k: jax.lax.top_k(x, k)[0],
    "convolution": _convolution,
    "attention": _attention,
}


def _linear(w: Weights, key: str, x: jax.Array) -> jax.Array:
    return x @ w[f"{key}.weight"].T + w[f"{key}.bias"]


def _norm(w: Weights, key: str, x: jax.Array, axes: Any = -1) -> jax.Array:
    return _standardized(x, axes) * w[f"{key}.weight"] + w[f"{key}.bias"]


def mlp(w: Weights, x: jax.Array) -> jax.Array:
    for at in range(2):
        x = jax.nn.relu(_linear(w, f"layers.{at}", x))
    return _linear(w, "layers.2", x)


def cnn(w: Weights, x: jax.Array) -> jax.Array:
    x = x.transpose(0, 2, 3, 1)  # channels last, as JAX prefers
    for at in (1, 2):
        layout = ("NHWC", "OIHW", "NHWC")
        x = jax.lax.conv_general_dilated(
            x, w[f"conv{at}.weight"], (1, 1), "SAME", None, None, layout
        )
        x = jax.nn.relu(_norm(w, f"norm{at}", x + w[f"conv{at}.bias"], (0, 1, 2)))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return _linear(w, "head", x.transpose(0, 3, 1, 2).reshape(len(x), -1))


def gpt(w: Weights, tokens: jax.Array) -> jax.Array:
    x = w["tokens.weight"][tokens] + w["positions.weight"]
    for key in (f"blocks.{at}" for at in range(workloads.GPT["layers"])):
        qkv = _linear(w, f"{key}.qkv", _norm(w, f"{key}.norm1", x))
        q, k, v = qkv.reshape(*tokens.shape, workloads.GPT["heads"], 3, -1).transpose(3, 0, 2, 1, 4)
        x = x + _linear(w, f"{key}.out", _attention(q, k, v).swapaxes(1, 2).reshape(x.shape))
        up = _linear(w, f"{key}.up", _norm(w, f"{key}.norm2", x))
        x = x + _linear(w, f"{key}.down", jax.nn.gelu(up))
    return _linear(w, "head", _norm(w, "norm", x))


def prepare(name: str) -> Callable[[], Any]:
    inputs = [jnp.array(array) for array in workloads.inputs(name)]
    if name in workloads.OPS:
        kind, _, options = workloads.OPS[name]
        function = jax.jit(functools.partial(OPS[kind], **options))
        return lambda: function(*inputs).block_until_ready()

    def loss_of(w: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
        logs = jax.nn.log_softmax({"mlp": mlp, "cnn": cnn, "gpt": gpt}[name](w, x))
        return -jnp.take_along_axis(logs, y[..., None], -1).mean()

    def adamw(state: Any, x: jax.Array, y: jax.Array) -> Any:
        w, m, v, t = state
        loss, g = jax.value_and_grad(loss_of)(w, x, y)
        m = {key: 0.9 * m[key] + 0.1 * g[key] for key in w}
        v = {key: 0.999 * v[key] + 0.001 * g[key] ** 2 for key in w}
        change = {k: m[k] / (1 - 0.9**t) / (jnp.sqrt(v[k] / (1 - 0.999**t)) + 1e-8) for k in w}
        rate, decay = workloads.LEARNING_RATE, workloads.WEIGHT_DECAY
        return ({k: w[k] - rate * (change[k] + decay * w[k]) for k in w}, m, v, t + 1), loss

    step = jax.jit(adamw, donate_argnums=0)
    start = {key: jnp.array(array) for key, array in workloads.weights(name).items()}
    state = (start, *(jax.tree.map(jnp.zeros_like, start) for _ in range(2)), jnp.float32(1))

    def run() -> jax.Array:
        nonlocal state
        state, loss = jax.block_until_ready(step(state, *inputs))
        return loss

    return run
