"""Plain float64 versions of the operators, on the CPU, differentiable through stock torch."""

import torch


def _wide(x):
    return None if x is None else x.cpu().double()


def _sequences(x, offsets):
    return _wide(x).split(offsets.diff().tolist()) if len(offsets) > 1 else ()


def _each(f, x, offsets):
    """The empty slice keeps shape and graph when there is no sequence."""
    return torch.cat([f(s) for s in (*_sequences(x, offsets), _wide(x)[:0])])


def context_projection(x, offsets, start, length, padding=None):
    before, after = max(0, -start), max(0, start + length - 1)
    padding = _wide(x).new_zeros(before + after, x.shape[1]) if padding is None else _wide(padding)

    def project(s):
        padded = torch.cat([padding[:before], s, padding[before:]])
        return torch.cat([padded[before + start + j :][: len(s)] for j in range(length)], 1)

    return _each(project, x, offsets)


def position_encoding(x, offsets, alpha=1.0, beta=1.0, start=0, base=10000.0, interleaved=False):
    offsets, half = offsets.cpu(), x.shape[1] // 2
    shift = torch.as_tensor(start).cpu() - offsets[:-1]
    t = (torch.arange(len(x)) + shift.repeat_interleave(offsets.diff())).double()
    k = torch.arange(half, dtype=torch.float64)
    exponent = k / half if interleaved else k / (half - 1) if half > 1 else k + 1
    angle = t[:, None] / base**exponent
    encoding = torch.stack([angle.sin(), angle.cos()], 2 if interleaved else 1).flatten(1)
    return alpha * _wide(x) + beta * encoding


def sequence_conv(x, offsets, weight, bias, start, padding=None):
    out = context_projection(x, offsets, start, len(weight) // x.shape[1], padding) @ _wide(weight)
    return out if bias is None else out + _wide(bias)


def row_conv(x, offsets, weight, bias, start):
    windows = context_projection(x, offsets, start, len(weight)).view(len(x), *weight.shape)
    out = (windows * _wide(weight)).sum(1)
    return out if bias is None else out + _wide(bias)


def conv1d(x, offsets, weight, bias, padding=(0, 0), mode="constant", **options):
    """The results of all sequences, in a list."""
    span = (weight.shape[2] - 1) * options.get("dilation", 1) + 1
    nothing = _wide(x)[:0, :1].sum() + _wide(weight)[:, 0, 0].expand(0, -1)

    def convolve(s):
        if len(s) == 0 or len(s) + sum(padding) < span:
            return nothing if bias is None else nothing + _wide(bias)
        padded = torch.nn.functional.pad(s.T[None], padding, mode)
        return torch.conv1d(padded, _wide(weight), _wide(bias), **options)[0].T

    return [convolve(s) for s in (*_sequences(x, offsets), _wide(x)[:0])]


def row_conv_from(state, x, offsets, weight, bias):
    """A causal convolution's result, and the final state."""
    kept = len(weight) - 1
    joined = [torch.cat(pair) for pair in zip(_wide(state), _sequences(x, offsets))]
    rows = torch.cat([_wide(x)[:0], _wide(state).flatten(0, 1)[:0], *joined])
    cut = offsets.cpu() + kept * torch.arange(len(offsets))
    y = _each(lambda s: s[kept:], row_conv(rows, cut, weight, bias, -kept), cut)
    return y, torch.cat([_wide(state)[:0], *(s[None, len(s) - kept :] for s in joined)])


def _pool(s, reduce, fill):
    if len(s) == 0:
        return s.sum(0) + fill
    if reduce == "logsumexp":
        masked_out = (s == -torch.inf).all(0)
        return s.masked_fill(masked_out, 0).logsumexp(0).masked_fill(masked_out, -torch.inf)
    if reduce in ("var", "std"):
        variance = (s - s.mean(0)).square().mean(0)
        is_zero = variance == 0
        root = variance.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
        return variance if reduce == "var" else root
    if reduce in ("max", "min"):
        first = s.argmax(0, keepdim=True) if reduce == "max" else s.argmin(0, keepdim=True)
        return s.gather(0, first)[0]
    if reduce in ("first", "last"):
        return s[0 if reduce == "first" else -1]
    return s.sum(0) / {"sum": 1, "mean": len(s), "sqrt": len(s) ** 0.5}[reduce]


def sequence_pool(x, offsets, reduce, fill=0.0):
    return torch.cat(
        [_wide(x)[:0], *(_pool(s, reduce, fill)[None] for s in _sequences(x, offsets))]
    )


def sequence_softmax(x, offsets):
    def softmax(s):
        masked_out = (s == -torch.inf).all(0)
        return s.masked_fill(masked_out, 0).softmax(0).masked_fill(masked_out, 0)

    return _each(softmax, x, offsets)


def sequence_log_softmax(x, offsets):
    def log_softmax(s):
        masked_out = (s == -torch.inf).all(0)
        return s.masked_fill(masked_out, 0).log_softmax(0).masked_fill(masked_out, -torch.inf)

    return _each(log_softmax, x, offsets)


def sequence_reverse(x, offsets):
    return _each(lambda s: s.flip(0), x, offsets)


def sequence_expand(x, offsets):
    return _wide(x)[torch.repeat_interleave(offsets.cpu().diff())]


def sequence_pad(x, offsets, length, fill=0.0):
    padded = _wide(x).new_full((len(offsets) - 1, length, *x.shape[1:]), fill)
    return padded.index_put((torch.arange(length) < offsets.cpu().diff()[:, None],), _wide(x))


def sequence_unpad(padded, lengths):
    return _wide(padded)[torch.arange(padded.shape[1]) < lengths.cpu()[:, None]]


def _by_row(rows, height):
    rows = rows.cpu().long()
    counts = torch.bincount(rows, minlength=height)
    return rows.argsort(stable=True), torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def spmm(rows, cols, values, height, dense, reduce="sum"):
    """Sparse matrices are edge lists here. `values` may be None, and may have heads."""
    terms = _wide(dense)[cols.cpu()]
    order, offsets = _by_row(rows, height)
    terms = terms if values is None else terms * _wide(values)[..., None]
    return sequence_pool(terms[order], offsets, reduce)


def sddmm(rows, cols, a, b):
    return (_wide(a)[rows.cpu()] * _wide(b)[cols.cpu()]).sum(-1)


def sampled_add(rows, cols, u, v):
    return _wide(u)[rows.cpu()] + _wide(v)[cols.cpu()]


def sparse_softmax(rows, values, height):
    order, offsets = _by_row(rows, height)
    return sequence_softmax(values.cpu()[order], offsets)[order.argsort()]


def rows_to_dense(rows, values, height):
    return (
        _wide(values).new_zeros(height, *values.shape[1:]).index_add(0, rows.cpu(), _wide(values))
    )


def merge(rows, values, reduce="sum"):
    distinct, inverse = rows.cpu().unique(return_inverse=True)
    order, offsets = _by_row(inverse, len(distinct))
    return distinct, sequence_pool(values.cpu()[order], offsets, reduce)
