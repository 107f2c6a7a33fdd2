"""Triton kernels for the final 1x1 convolution and the losses of `losses.py`, with gradients.

`head` is (members, K * C + K): the weights, then the bias. K is the class count, padded.
A row of `sums` is (4, K): cross-entropy, labelled pixels, Dice overlap and Dice size, by class.
"""

import triton
import triton.language as tl

from normsweep.models import metrics
from normsweep.models.triton_convolution import add_product

IGNORED = tl.constexpr(metrics.IGNORED)


@triton.jit(
    do_not_specialize=["pixel_count", "class_count"], do_not_specialize_on_alignment=["labels"]
)
def evaluate_head(
    z: tl.tensor,
    labels: tl.tensor,
    head: tl.tensor,
    coefficients: tl.tensor,  # from `finalize_loss`, or None in the forward pass
    dz: tl.tensor,
    output: tl.tensor,  # for each program: forward its `sums`, backward its gradient of `head`
    pixel_count: tl.tensor,
    class_count: tl.tensor,
    C: tl.constexpr,
    K: tl.constexpr,
    DICE: tl.constexpr,
    BM: tl.constexpr,
    REPEATS: tl.constexpr,
) -> None:
    member = tl.program_id(1).to(tl.int64)
    channels, classes = tl.arange(0, C), tl.arange(0, K)
    head += member * (K * C + K)
    weight_offset = classes[:, None] * C + channels[None, :]
    weight = tl.load(head + weight_offset).to(z.dtype.element_ty)
    bias = tl.where(classes < class_count, tl.load(head + K * C + classes), float("-inf"))
    if coefficients is not None:
        coefficients += member * 3 * K + classes[None, :]
        inverse_count = tl.load(coefficients)
        overlap_gradient, size_gradient = tl.load(coefficients + K), tl.load(coefficients + 2 * K)
    zeros = tl.zeros((BM, K), tl.float32)
    entropy, count, overlap, size, bias_gradient = zeros, zeros, zeros, zeros, zeros
    weight_gradient = tl.zeros((K, C), tl.float32)
    for repeat in range(REPEATS):
        pixel = (tl.program_id(0).to(tl.int64) * REPEATS + repeat) * BM + tl.arange(0, BM)
        valid = pixel < pixel_count
        offset = (member * pixel_count + pixel)[:, None] * C + channels[None, :]
        features = tl.load(z + offset, valid[:, None], 0.0)
        label = tl.load(labels + member * pixel_count + pixel, valid, IGNORED).to(tl.int32)[:, None]
        truth = (label == classes[None, :]) & (label != IGNORED)
        logits = add_product(features, tl.trans(weight), zeros) + bias[None, :]
        logits -= tl.max(logits, 1)[:, None]
        exponentials = tl.exp(logits)
        total = tl.sum(exponentials, 1)[:, None]
        probabilities = tl.where(label != IGNORED, exponentials * (1.0 / total), 0.0)
        if coefficients is None:
            entropy += tl.where(truth, tl.log(total) - logits, 0.0)
            count += truth.to(tl.float32)
            if DICE:
                overlap += tl.where(truth, probabilities, 0.0)
                size += probabilities + truth.to(tl.float32)
        else:
            gradient = (probabilities - truth.to(tl.float32)) * inverse_count
            if DICE:
                upstream = tl.where(truth, overlap_gradient, 0.0) + size_gradient
                expectation = tl.sum(upstream * probabilities, 1)[:, None]
                gradient += probabilities * (upstream - expectation)
            bias_gradient += gradient
            rounded = gradient.to(z.dtype.element_ty)
            feature_gradient = add_product(rounded, weight, tl.zeros((BM, C), tl.float32))
            tl.store(dz + offset, feature_gradient, valid[:, None])
            weight_gradient = add_product(tl.trans(rounded), features, weight_gradient)
    program = member * tl.num_programs(0) + tl.program_id(0)
    if coefficients is None:
        output += program * 4 * K + classes
        tl.store(output, tl.sum(entropy, 0))
        tl.store(output + K, tl.sum(count, 0))
        if DICE:
            tl.store(output + 2 * K, tl.sum(overlap, 0))
            tl.store(output + 3 * K, tl.sum(size, 0))
    else:
        output += program * (K * C + K)
        tl.store(output + weight_offset, weight_gradient)
        tl.store(output + K * C + classes, tl.sum(bias_gradient, 0))


@triton.jit(do_not_specialize=["row_count", "class_count"], do_not_specialize_on_alignment=["loss"])
def finalize_loss(
    sums: tl.tensor,
    loss: tl.tensor,
    coefficients: tl.tensor,  # (members, 3, K)
    row_count: tl.tensor,
    class_count: tl.tensor,
    dice_weight: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Store the loss, 1 / labelled pixels, and the loss's derivatives by overlap and by size."""
    member, classes = tl.program_id(1).to(tl.int64), tl.arange(0, K)
    zeros = tl.zeros((ROWS, K), tl.float32)
    entropies, counts, overlaps, sizes = zeros, zeros, zeros, zeros
    for first in range(0, row_count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        pointer = sums + (member * row_count + rows) * 4 * K + classes[None, :]
        entropies += tl.load(pointer, rows < row_count, 0.0)
        counts += tl.load(pointer + K, rows < row_count, 0.0)
        overlaps += tl.load(pointer + 2 * K, rows < row_count, 0.0)
        sizes += tl.load(pointer + 3 * K, rows < row_count, 0.0)
    inverse_count = 1.0 / tl.maximum(tl.sum(counts), 1.0)
    numerator, denominator = 2 * tl.sum(overlaps, 0) + 1, tl.sum(sizes, 0) + 1
    foreground = (classes > 0) & (classes < class_count)
    class_weight = tl.where(foreground, dice_weight / (class_count - 1), 0.0)
    dice_loss = tl.sum(class_weight * (1 - numerator / denominator))
    tl.store(loss + member, tl.sum(entropies) * inverse_count + dice_loss)
    coefficients += member * 3 * K + classes
    tl.store(coefficients, tl.zeros((K,), tl.float32) + inverse_count)
    tl.store(coefficients + K, -2 * class_weight / denominator)
    tl.store(coefficients + 2 * K, class_weight * numerator / (denominator * denominator))
