"""Triton kernels for the norm, ReLU and max pooling of all members at once.

Every norm is an affine map for each channel and set of samples: a set is the batch for BN, and
otherwise one sample. `statistics` is (members, sets, STATISTIC_COUNT, C).
"""

import triton
import triton.language as tl

# z = relu((y - MEAN) * SCALE + SHIFT), and dy = SCALE * g - SLOPE * (y - MEAN) - INTERCEPT.
MEAN, SCALE, SHIFT, SLOPE, INTERCEPT = map(tl.constexpr, range(5))
INVERSE_STD = tl.constexpr(5)
CHANNEL_OFFSET = tl.constexpr(6)  # the channel's mean minus that of its group
STATISTIC_COUNT = tl.constexpr(7)
EPSILON = tl.constexpr(1e-5)
RUNNING_MOMENTUM = tl.constexpr(0.1)


@triton.jit
def store_moments(
    moments: tl.tensor,
    means: tl.tensor,
    deviations: tl.tensor,
    valid: tl.tensor,
    valid_count: tl.tensor,
    group_pixels: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Merge rows of `group_pixels` pixels into a count, a mean and a sum of squared deviations.

    Sums of x and of x squared would cancel at a large mean.
    """
    mean = tl.sum(tl.where(valid[:, None], means, 0.0), 0) / valid_count
    squares = (means - mean[None, :]) * (means - mean[None, :]) * group_pixels
    if deviations is not None:
        squares += deviations
    tl.store(moments, tl.zeros_like(mean) + valid_count * group_pixels)
    tl.store(moments + C, mean)
    tl.store(moments + 2 * C, tl.sum(tl.where(valid[:, None], squares, 0.0), 0))


@triton.jit
def get_group_channels(
    group_size: tl.tensor, channel_count: tl.tensor, GROUPS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """The channels of a program's GROUPS groups, each padded to SPAN, and their mask."""
    index = tl.arange(0, GROUPS * SPAN)
    channels = (tl.program_id(0) * GROUPS + index // SPAN) * group_size + index % SPAN
    return channels, (index % SPAN < group_size) & (channels < channel_count)


@triton.jit
def get_group_sum(values: tl.tensor, GROUPS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    sums = tl.sum(tl.reshape(values, (GROUPS, SPAN)), 1)
    return tl.reshape(tl.broadcast_to(sums[:, None], (GROUPS, SPAN)), (GROUPS * SPAN,))


@triton.jit(do_not_specialize=["row_count", "set_count", "group_size", "channel_count"])
def finalize_statistics(
    moments: tl.tensor,  # (members, sets, row_count, 3, C)
    affine: tl.tensor,
    running: tl.tensor,  # (members, 2, C): BN's mean and variance, or None
    statistics: tl.tensor,
    row_count: tl.tensor,
    set_count: tl.tensor,
    set_pixels: tl.tensor,
    group_size: tl.tensor,
    channel_count: tl.tensor,
    C: tl.tensor,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sample_set = tl.program_id(1).to(tl.int64)
    channels, valid = get_group_channels(group_size, channel_count, GROUPS, SPAN)
    moments += sample_set * row_count * 3 * C
    origin = tl.load(moments + C + channels, valid, 0.0)
    sums = tl.zeros((ROWS, GROUPS * SPAN), tl.float32)
    squares = tl.zeros((ROWS, GROUPS * SPAN), tl.float32)
    for first in range(0, row_count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        pointer = moments + rows.to(tl.int64) * 3 * C + channels[None, :]
        mask = (rows < row_count) & valid[None, :]
        count = tl.load(pointer, mask, 0.0)
        difference = tl.load(pointer + C, mask, 0.0) - origin[None, :]
        sums += count * difference
        squares += tl.load(pointer + 2 * C, mask, 0.0) + count * difference * difference
    shift = tl.sum(sums, 0) / set_pixels
    channel_variance = tl.maximum(
        tl.sum(squares, 0) / set_pixels - shift * shift, 0.0, tl.PropagateNan.ALL
    )
    mean = get_group_sum(origin + shift, GROUPS, SPAN) / group_size
    offset = tl.where(valid, origin + shift - mean, 0.0)
    variance = get_group_sum(channel_variance + offset * offset, GROUPS, SPAN) / group_size
    inverse_std = tl.rsqrt(variance + EPSILON)
    affine += sample_set // set_count * 3 * C + channels
    statistics += sample_set * STATISTIC_COUNT * C + channels
    tl.store(statistics + MEAN * C, mean, valid)
    tl.store(statistics + SCALE * C, tl.load(affine + C, valid) * inverse_std, valid)
    tl.store(statistics + SHIFT * C, tl.load(affine + 2 * C, valid), valid)
    tl.store(statistics + INVERSE_STD * C, inverse_std, valid)
    tl.store(statistics + CHANNEL_OFFSET * C, offset, valid)
    if running is not None:
        running += sample_set * 2 * C + channels
        old_mean, old_variance = tl.load(running, valid), tl.load(running + C, valid)
        unbiased = variance * set_pixels / (set_pixels - 1)
        tl.store(running, old_mean + RUNNING_MOMENTUM * (mean - old_mean), valid)
        tl.store(running + C, old_variance + RUNNING_MOMENTUM * (unbiased - old_variance), valid)


@triton.jit(do_not_specialize=["row_count", "group_size", "channel_count"])
def finalize_gradients(
    sums: tl.tensor,  # (members, sets, row_count, 2, C)
    statistics: tl.tensor,
    affine_gradients: tl.tensor,  # (members, sets, 3, C)
    row_count: tl.tensor,
    set_pixels: tl.tensor,
    group_size: tl.tensor,
    channel_count: tl.tensor,
    C: tl.tensor,
    NORMALIZED: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Store SLOPE and INTERCEPT, and the gradients of the bias and of the norm's parameters."""
    sample_set = tl.program_id(1).to(tl.int64)
    channels, valid = get_group_channels(group_size, channel_count, GROUPS, SPAN)
    plain = tl.zeros((ROWS, GROUPS * SPAN), tl.float32)
    weighted = tl.zeros((ROWS, GROUPS * SPAN), tl.float32)
    for first in range(0, row_count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        pointer = sums + (sample_set * row_count + rows) * 2 * C + channels[None, :]
        plain += tl.load(pointer, (rows < row_count) & valid[None, :], 0.0)
        weighted += tl.load(pointer + C, (rows < row_count) & valid[None, :], 0.0)
    shift_gradient = tl.sum(plain, 0)
    affine_gradients += sample_set * 3 * C + channels
    if NORMALIZED:
        statistics += sample_set * STATISTIC_COUNT * C + channels
        scale = tl.load(statistics + SCALE * C, valid, 0.0)
        inverse_std = tl.load(statistics + INVERSE_STD * C, valid, 0.0)
        offset = tl.load(statistics + CHANNEL_OFFSET * C, valid, 0.0)
        scale_gradient = tl.sum(weighted, 0) * inverse_std
        intercept = get_group_sum(scale * shift_gradient, GROUPS, SPAN) / group_size
        slope = get_group_sum(scale * scale_gradient, GROUPS, SPAN) / group_size * inverse_std
        tl.store(statistics + SLOPE * C, slope / set_pixels, valid)
        tl.store(statistics + INTERCEPT * C, intercept / set_pixels, valid)
        tl.store(affine_gradients, scale * shift_gradient - intercept - slope * offset, valid)
        tl.store(affine_gradients + C, scale_gradient, valid)
        tl.store(affine_gradients + 2 * C, shift_gradient, valid)
    else:
        tl.store(affine_gradients, shift_gradient, valid)


@triton.jit
def load_affine_map(statistics: tl.tensor, C: tl.constexpr) -> tl.tensor:
    mean, scale = tl.load(statistics + MEAN * C), tl.load(statistics + SCALE * C)
    return mean, scale, tl.load(statistics + SHIFT * C)


@triton.jit
def get_window_offset(
    window: tl.tensor, width: tl.tensor, CORNER: tl.constexpr, POOLED: tl.constexpr
) -> tl.tensor:
    """A pixel of a 2x2 pooling window. Without pooling, a window is one pixel."""
    if POOLED:
        return (window // (width // 2) + CORNER // 2) * width + window * 2 + CORNER % 2
    return window


@triton.jit(do_not_specialize=["set_size", "window_count", "width"])
def apply_norm_relu(
    y: tl.tensor,
    statistics: tl.tensor,
    z: tl.tensor,
    pooled: tl.tensor,  # or None
    z_stride: tl.tensor,
    set_size: tl.tensor,
    window_count: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    CORNERS: tl.constexpr = 1 if pooled is None else 4
    sample, channels = tl.program_id(1).to(tl.int64), tl.arange(0, C)[None, :]
    statistics += sample // set_size * STATISTIC_COUNT * C + channels
    mean, scale, shift = load_affine_map(statistics, C)
    y += sample * window_count * CORNERS * C
    window = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    valid, largest = window < window_count, tl.zeros((BM, C), tl.float32)
    for corner in tl.static_range(CORNERS):
        offset = get_window_offset(window, width, corner, pooled is not None) * C + channels
        value = (tl.load(y + offset, valid).to(tl.float32) - mean) * scale + shift
        value = tl.maximum(value, 0.0, tl.PropagateNan.ALL)
        tl.store(z + sample * z_stride + offset, value, valid)
        largest = tl.maximum(largest, value, tl.PropagateNan.ALL)
    if pooled is not None:
        tl.store(pooled + sample * window_count * C + window * C + channels, largest, valid)


@triton.jit(do_not_specialize=["set_size", "window_count", "width"])
def sum_gradients(
    y: tl.tensor,
    statistics: tl.tensor,
    dz: tl.tensor,
    pooled_gradient: tl.tensor,  # or None; it is added to `dz` at each window's first maximum
    sums: tl.tensor,
    z_stride: tl.tensor,
    set_size: tl.tensor,
    window_count: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    BM: tl.constexpr,
    REPEATS: tl.constexpr,
) -> None:
    """Sum g and g * (y - MEAN) over a block of pixels, where g is the gradient before the ReLU."""
    POOLED: tl.constexpr = pooled_gradient is not None
    CORNERS: tl.constexpr = 4 if POOLED else 1
    sample, channels = tl.program_id(1).to(tl.int64), tl.arange(0, C)[None, :]
    statistics += sample // set_size * STATISTIC_COUNT * C + channels
    mean, scale, shift = load_affine_map(statistics, C)
    y += sample * window_count * CORNERS * C
    dz += sample * z_stride
    plain, weighted = tl.zeros((BM, C), tl.float32), tl.zeros((BM, C), tl.float32)
    for repeat in tl.static_range(REPEATS):
        window = ((tl.program_id(0) * REPEATS + repeat) * BM + tl.arange(0, BM))[:, None]
        valid = window < window_count
        if POOLED:
            pointer = pooled_gradient + sample * window_count * C + window * C + channels
            unassigned = tl.load(pointer, valid, 0.0).to(tl.float32)
            largest = tl.full((BM, C), float("-inf"), tl.float32)
            for corner in tl.static_range(CORNERS):
                offset = get_window_offset(window, width, corner, POOLED) * C + channels
                centred = tl.load(y + offset, valid, 0.0).to(tl.float32) - mean
                largest = tl.maximum(largest, tl.fma(centred, scale, shift))
        for corner in tl.static_range(CORNERS):
            offset = get_window_offset(window, width, corner, POOLED) * C + channels
            centred = tl.load(y + offset, valid, 0.0).to(tl.float32) - mean
            value = tl.fma(centred, scale, shift)
            gradient = tl.load(dz + offset, valid, 0.0).to(tl.float32)
            if POOLED:
                gradient += tl.where(value == largest, unassigned, 0.0)
                unassigned = tl.where(value == largest, 0.0, unassigned)
                rounded = gradient.to(dz.dtype.element_ty)
                tl.store(dz + offset, rounded, valid)
                gradient = rounded.to(tl.float32)
            gradient = tl.where(value <= 0, 0.0, gradient)
            plain += gradient
            weighted += gradient * centred
    sums += (sample * tl.num_programs(0) + tl.program_id(0)) * 2 * C + channels
    tl.store(sums, tl.sum(plain, 0)[None, :])
    tl.store(sums + C, tl.sum(weighted, 0)[None, :])


@triton.jit(do_not_specialize=["set_size", "pixel_count"])
def backpropagate_norm_relu(
    y: tl.tensor,
    statistics: tl.tensor,
    dz: tl.tensor,  # becomes dy
    z_stride: tl.tensor,
    set_size: tl.tensor,
    pixel_count: tl.tensor,
    C: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    sample, channels = tl.program_id(1).to(tl.int64), tl.arange(0, C)[None, :]
    statistics += sample // set_size * STATISTIC_COUNT * C + channels
    mean, scale, shift = load_affine_map(statistics, C)
    slope, intercept = tl.load(statistics + SLOPE * C), tl.load(statistics + INTERCEPT * C)
    pixel = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    offset, valid = pixel * C + channels, pixel < pixel_count
    centred = tl.load(y + sample * pixel_count * C + offset, valid).to(tl.float32) - mean
    dz += sample * z_stride
    gradient = tl.load(dz + offset, valid).to(tl.float32)
    gradient = tl.where(tl.fma(centred, scale, shift) <= 0, 0.0, gradient)
    tl.store(dz + offset, scale * gradient - slope * centred - intercept, valid)
