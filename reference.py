"""Slow and plain NumPy versions of the operators and the layer, in float64."""

import math

import numpy as np


def number_count(numbers, upper_range):
    return np.array([np.sum(numbers == expert) for expert in range(upper_range)])


def assign_pos(x, num_experts):
    return np.concatenate([np.flatnonzero(x == expert) for expert in range(num_experts)])


def limit_by_capacity(expert_count, capacity):
    left, granted = list(capacity), []
    for index, request in enumerate(expert_count.flat):
        granted.append(max(0, min(request, left[index % len(left)])))
        left[index % len(left)] -= granted[-1]
    return np.reshape(granted, expert_count.shape)


def prune_gate_by_capacity(gate_idx, expert_count):
    left, kept = dict(enumerate(expert_count.flat)), []
    for expert in gate_idx.flat:
        kept.append(expert if left.get(expert, 0) > 0 else -1)
        left[expert] = left.get(expert, 0) - 1
    return np.reshape(kept, gate_idx.shape)


def random_routing(topk_idx, topk_value, prob):
    kept = topk_idx.copy()
    kept[2 * topk_value[:, 1] < prob, 1] = -1
    return kept


def curve(name, h):
    """The activation's value and derivative."""
    if name in ("swiglu", "silu"):
        sigmoid = 0.5 + 0.5 * np.tanh(h / 2)
        return h * sigmoid, sigmoid * (1 + h * (1 - sigmoid))
    if name == "clamped_swiglu":
        value, slope = curve("silu", 1.702 * np.minimum(h, 7))
        return value / 1.702, slope * (h <= 7)
    if name in ("geglu", "gelu"):
        cdf = 0.5 * np.vectorize(math.erfc, otypes=[float])(-h / math.sqrt(2))
        return h * cdf, cdf + h * np.exp(-h * h / 2) / math.sqrt(2 * math.pi)
    if name in ("geglu_tanh", "gelu_tanh"):
        tanh = np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))
        steepness = math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * h**2)
        return h * (1 + tanh) / 2, (1 + tanh + h * (1 - tanh**2) * steepness) / 2
    if name == "relu2":
        return np.maximum(h, 0) ** 2, 2 * np.maximum(h, 0)
    return np.maximum(h, 0), 1.0 * (h > 0)


def fp8(matrix, block_rows=1):
    """Rounded to E4M3, with the least power of two that will do as each block's scale."""
    rows, width = matrix.shape
    blocks = matrix.astype("float32").astype(float).reshape(-1, block_rows, width // 128, 128)
    largest = np.abs(blocks).max((1, 3), keepdims=True)
    scale = 2 ** np.ceil(np.log2(np.maximum(largest / 448, 2.0**-126)))
    # Three bits follow the leading one, and the numbers below 2^-6 are evenly spaced.
    spacing = scale * 2 ** np.floor(np.log2(np.maximum(np.abs(blocks) / scale, 2.0**-6))) / 8
    return (np.round(blocks / spacing) * spacing).reshape(rows, width)


def fp8_by_column(matrix):
    """The same, with a scale for each column of each 128 rows."""
    rows = len(matrix)
    return fp8(np.pad(matrix, ((0, 128 - rows % 128), (0, 0))).T).T[:rows]


def bfloat16(values):
    """Rounded to eight bits, with ties to even."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.round(fraction * 256), exponent - 8)


def experts(
    x,
    ids,
    scores,
    weights,
    y_grad,
    activation,
    precision=None,
    fp8_gradients=False,
    travels=False,
    held=np.asarray,
):
    """The output, as "y", and the gradient of each input and weight under its name.

    With "fp8", the products round their operands; the weights' gradients only with `fp8_gradients`.
    If the tokens travel, nothing sees them or their gradients unrounded. `held` rounds each value
    that leads to a cast, where a GPU does: a small change there can move the result by an eighth.
    """
    cast = fp8 if precision == "fp8" else lambda matrix, block_rows=1: matrix
    by_column = (lambda matrix: fp8_by_column(held(matrix))) if fp8_gradients else np.asarray
    if travels:
        x, y_grad = cast(x), cast(y_grad)
    out = {name: np.zeros_like(value) for name, value in weights.items()}
    out |= {"y": np.zeros_like(x), "x": np.zeros_like(x), "scores": np.zeros_like(scores)}
    gated = "glu" in activation
    for e, (up, down) in enumerate(zip(weights["up_weight"], weights["down_weight"], strict=True)):
        token, choice = np.nonzero(ids == e)
        score = scores[token, choice][:, None]
        up, down = cast(up, 128), cast(down, 128)
        down_bias = weights["down_bias"][e] if "down_bias" in weights else 0
        up_bias = weights["up_bias"][e] if "up_bias" in weights else 0
        h = held(held(cast(x[token]) @ up) + up_bias)
        gate, linear = np.split(h, 2, axis=1) if gated else (h, 1)
        value, slope = curve(activation, gate)
        linear_slope = 1
        if activation == "clamped_swiglu":
            linear, linear_slope = np.clip(linear, -7, 7) + 1, np.abs(linear) <= 7
        rows = cast(held(value * linear)) @ down + down_bias
        np.add.at(out["y"], token, score * rows)

        rows_grad, unscored_grad = score * y_grad[token], held(cast(y_grad[token]) @ down.T)
        out["scores"][token, choice] = np.sum(y_grad[token] * rows, axis=1)
        if precision:  # The operands that are rounded are those of the backward pass.
            through_down = np.sum(unscored_grad * value * linear, axis=1)
            out["scores"][token, choice] = through_down + np.sum(y_grad[token] * down_bias, axis=1)
        activated_grad = score * unscored_grad
        h_grad = activated_grad * linear * slope
        if gated:
            h_grad = np.hstack([h_grad, activated_grad * value * linear_slope])
        np.add.at(out["x"], token, cast(held(h_grad)) @ up.T)
        out["up_weight"][e] = by_column(x[token]).T @ by_column(h_grad)
        out["down_weight"][e] = by_column(score * value * linear).T @ by_column(y_grad[token])
        if "up_bias" in weights:
            out["up_bias"][e], out["down_bias"][e] = h_grad.sum(0), rows_grad.sum(0)
    return out


def layer(
    x,
    weights,
    y_grad,
    aux_grad,
    activation,
    top_k,
    renormalize,
    balance_weight,
    ids=None,
    **precision,
):
    """As `experts`, with "ids" and "aux", for the objective <y, y_grad> + aux_grad * aux."""
    logits = x @ weights["router"]
    tokens, num_experts = logits.shape
    p = np.exp(logits - logits.max(1, keepdims=True))
    p /= p.sum(1, keepdims=True)
    if ids is None:
        ids = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    top = np.take_along_axis(p, ids, 1)
    total = top.sum(1, keepdims=True) if renormalize else 1
    out = experts(x, ids, top / total, weights, y_grad, activation, **precision)

    share = number_count(ids, num_experts) / max(ids.size, 1)
    aux_slope = balance_weight * num_experts * share / max(tokens, 1)
    top_grad = out["scores"] / total
    if renormalize:
        top_grad -= np.sum(out["scores"] * top, axis=1, keepdims=True) / total**2
    p_grad = np.zeros_like(p)
    np.put_along_axis(p_grad, ids, top_grad, 1)
    p_grad += aux_grad * aux_slope
    logits_grad = p * (p_grad - np.sum(p * p_grad, axis=1, keepdims=True))
    out["x"] += logits_grad @ weights["router"].T
    return out | {"router": x.T @ logits_grad, "ids": ids, "aux": np.sum(p * aux_slope)}


def routing(logits, top_k, options, selection_bias=0, mask=None, forced=None, other_ids=()):
    """For `[sequences, length, experts]` logits: ids, and a function of the logits that gives the
    scores and each token's part of the loss. That function takes complex numbers too.
    `other_ids` are those of other batches, which count in the load."""
    real = np.ones(logits.shape[:2], bool) if mask is None else mask
    num_experts = logits.shape[-1]

    def softmax(z):
        return np.exp(z) / np.exp(z).sum(-1, keepdims=True)

    def affinity(z):
        return {"softmax": softmax(z), "sigmoid": 1 / (1 + np.exp(-z)), "logits": z}[
            options.scoring
        ]

    keys = affinity(logits) + selection_bias
    if options.top_groups:
        grouped = keys.reshape(*keys.shape[:2], options.num_groups, -1)
        merit = np.sort(grouped)[..., -2:].sum(-1)
        place = np.argsort(np.argsort(-merit, kind="stable"))
        keys = np.where((place < options.top_groups)[..., None], grouped, -np.inf).reshape(
            keys.shape
        )
    ids = np.argsort(-keys, kind="stable")[..., :top_k] if forced is None else forced
    chosen = (ids[..., None] == np.arange(num_experts)).sum(-2) * real[..., None]
    counts = chosen.sum(1 if options.balance_over == "sequence" else (0, 1), keepdims=True)
    counts = counts + sum(number_count(other, num_experts) for other in other_ids)
    load = counts / np.maximum(counts.sum(-1, keepdims=True), 1)

    def outputs(z):
        scores = np.take_along_axis(affinity(z), ids, -1)
        if options.renormalize or (options.renormalize is None and options.scoring != "logits"):
            scores = scores / scores.sum(-1, keepdims=True)
        shares = affinity(z) if options.scoring == "sigmoid" else np.exp(z)
        shares = shares / shares.sum(-1, keepdims=True)
        loss = options.balance_loss * num_experts * (shares * load).sum(-1)
        loss = loss + options.z_loss * np.log(np.exp(z).sum(-1)) ** 2
        return options.scale * scores * real[..., None], loss * real / max(real.sum(), 1)

    return np.where(real[..., None], ids, -1), outputs


def logit_gradients(outputs, logits, score_grads, aux_grad):
    """By complex steps, which are exact and share no derivation with the kernels."""
    columns = []
    for step in 1e-30j * np.eye(logits.shape[-1]):
        scores, loss = outputs(logits + step)
        columns.append(((scores * score_grads).sum(-1) + aux_grad * loss).imag / 1e-30)
    return np.stack(columns, -1)
