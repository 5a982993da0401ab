"""The operators behind `SyncBatchNorm`, which PyTorch has only for GPUs, from their definitions."""


def each_channel(values, like):
    return values.view(-1, *[1] * (like.dim() - 2))


def over_samples(tensor):
    return tensor.double().sum([0, *range(2, tensor.dim())])


def stats(x, eps):
    mean = over_samples(x) / (count := x.numel() // x.shape[1])
    return mean, (over_samples((x - each_channel(mean, x)).square()) / count + eps).rsqrt()


def gather_stats_with_counts(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    shares, count = (counts / counts.sum())[:, None], counts.sum()
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean).square())).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, inverse, eps):
    y = (x - each_channel(mean, x)) * each_channel(inverse * (1 if weight is None else weight), x)
    return y if bias is None else y + each_channel(bias, x)


def backward_reduce(dy, x, mean, inverse, weight, *wanted):
    total, moment = over_samples(dy), over_samples(dy * (x - each_channel(mean, x)))
    results = zip((total, moment, moment * inverse, total), (wanted[0], *wanted), strict=True)
    return tuple(result if is_wanted else None for result, is_wanted in results)


def backward_elemt(dy, x, mean, inverse, weight, total, moment, counts):
    slope = each_channel(inverse.square() * moment / counts.sum(), x)
    centred = dy - each_channel(total / counts.sum(), x) - (x - each_channel(mean, x)) * slope
    return centred * each_channel(inverse * (1 if weight is None else weight), x)


KERNELS = {
    f"batch_norm_{kernel.__name__}": kernel
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt)
}
