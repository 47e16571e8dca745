"""Operators written as Python loops.

python examples/python_kernels.py          # on the GPU, if there is one
"""

import math

import torch
import torch.nn.functional as F

from tvm_bridge import kernel


@kernel
def scaled_silu_add(x, residual, scale, out):
    """The two loops are fused, so `out` is written once."""
    for i in range(len(out)):
        out[i] = x[i] / (1 + math.exp(-x[i]))
    for i in range(len(out)):
        out[i] = max(out[i] * scale + residual[i], 0)


@kernel
def depthwise_forward(image, weight, out):
    """One filter for each channel, with zero padding that keeps the image's size."""
    N, C, H, W = out.shape
    _, KH, KW = weight.shape
    for n in range(N):
        for c in range(C):
            for h in range(H):
                for w in range(W):
                    total = 0.0
                    for kh in range(KH):
                        for kw in range(KW):
                            y, x = h + kh - KH // 2, w + kw - KW // 2
                            if 0 <= y < image.shape[2] and 0 <= x < image.shape[3]:
                                total += image[n, c, y, x] * weight[c, kh, kw]
                    out[n, c, h, w] = total


@kernel
def depthwise_weight_sums(grad, image, KH: int, KW: int, sums):
    """The filter's gradient, but for the sum over the batch and the columns, which are threads."""
    N, C, H, W = image.shape
    for n in range(N):
        for c in range(C):
            for kh in range(KH):
                for kw in range(KW):
                    for w in range(W):
                        for h in range(H):
                            y, x = h + kh - KH // 2, w + kw - KW // 2
                            if 0 <= y < H and 0 <= x < W:
                                sums[n, c, kh, kw, w] += grad[n, c, h, w] * image[n, c, y, x]


def depthwise_backward(grad, image, weight):
    """For filters of odd size. The image's gradient is a convolution with the mirrored filter.

    `as_op` could also derive both.
    """
    sums = weight_sums(grad, image, *weight.shape[1:])
    return depthwise_conv(grad, weight.flip(1, 2)), sums.sum((0, 4))


weight_sums = depthwise_weight_sums.as_op(
    "examples::depthwise_weight_sums",
    lambda grad, image, KH, KW: image.new_empty(*image.shape[:2], KH, KW, image.shape[3]),
)
depthwise_conv = depthwise_forward.as_op(
    "examples::depthwise_conv", lambda image, weight: image, depthwise_backward
)


@kernel
def stencil(u, center, side, out):
    """Seven points. The faces of `out` are left as they are."""
    D, H, W = u.shape
    for i in range(1, D - 1):
        for j in range(1, H - 1):
            for k in range(1, W - 1):
                planes = u[i - 1, j, k] + u[i + 1, j, k]
                rows = u[i, j - 1, k] + u[i, j + 1, k]
                columns = u[i, j, k - 1] + u[i, j, k + 1]
                out[i, j, k] = center * u[i, j, k] + side * (planes + rows + columns)


@kernel
def total(x, out):
    for i in range(len(x)):
        out[0] += x[i]


@kernel
def argmax(x, out):
    best, where = -math.inf, 0
    for i in range(len(x)):
        if x[i] > best:
            best, where = x[i], i
    out[0] = where


@kernel
def softmax(x, out):
    """The three passes over a row are one kernel."""
    rows, columns = x.shape
    for i in range(rows):
        peak, weight = -math.inf, 0.0
        for j in range(columns):
            peak = max(peak, x[i, j])
        for j in range(columns):
            weight += math.exp(x[i, j] - peak)
        for j in range(columns):
            out[i, j] = math.exp(x[i, j] - peak) / weight


@kernel
def prefix_sums(x, out):
    for i in range(len(x)):
        running = 0.0
        for j in range(x.shape[1]):
            running += x[i, j]
            out[i, j] = running


@kernel
def histogram(values, counts):
    for i in range(len(values)):
        counts[values[i]] += 1


@kernel
def segment_sums(x, segments, out):
    """The rows of a segment need not be neighbours."""
    for i in range(len(x)):
        for j in range(x.shape[1]):
            out[segments[i], j] += x[i, j]


def overlap(a, b):
    """The intersection over the union of two boxes, each (x1, y1, x2, y2)."""
    width = max(min(a[2], b[2]) - max(a[0], b[0]), 0.0)
    height = max(min(a[3], b[3]) - max(a[1], b[1]), 0.0)
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (areas - width * height) if width * height > 0 else 0.0


@kernel
def find_overlaps(boxes, threshold, bits):
    """The best box is first. Bit k of bits[w, i] says that box i hides box 64 * w + k."""
    for w in range(len(bits)):
        for i in range(len(boxes)):
            a, word = (boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]), 0
            for j in range(max(64 * w, i + 1), min(64 * w + 64, len(boxes))):
                if overlap(a, (boxes[j, 0], boxes[j, 1], boxes[j, 2], boxes[j, 3])) > threshold:
                    word |= 1 << j - 64 * w
            bits[w, i] = word


@kernel
def suppress(bits, hidden):
    """The loop over w stays in order, on one block. With masks for `if`, its loads overlap."""
    for w in range(len(bits)):
        gone = hidden[w]
        for k in range(64):
            gone |= bits[w, 64 * w + k] & (gone >> k & 1) - 1
        for v in range(w, len(bits)):
            for k in range(64):
                hidden[v] |= bits[v, 64 * w + k] & (gone >> k & 1) - 1


def nms(boxes, scores, threshold):
    """Non-maximum suppression: the indices of the boxes that stay, best first."""
    order = scores.argsort(descending=True, stable=True)
    words = math.ceil(len(boxes) / 64)
    bits, hidden = order.new_zeros(words, 64 * words), order.new_zeros(words)
    find_overlaps(boxes[order], threshold, bits)
    suppress(bits, hidden)
    is_hidden = hidden[:, None] >> torch.arange(64, device=boxes.device) & 1
    return order[is_hidden.flatten()[: len(boxes)] == 0]


def stencil_by_slices(u, center, side):
    """The inside of the result, for a NumPy array or a torch tensor."""
    planes = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1]
    rows = u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    columns = u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:]
    return center * u[1:-1, 1:-1, 1:-1] + side * (planes + rows + columns)


def depthwise_by_conv2d(image, weight):
    padding = [size // 2 for size in weight.shape[1:]]
    return F.conv2d(image, weight[:, None], padding=padding, groups=len(weight))


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    x, residual, out = torch.randn(3, 100_000, device=device)
    scaled_silu_add(x, residual, 0.5, out)
    torch.testing.assert_close(out, F.relu(F.silu(x) * 0.5 + residual))
    print("The fused chain matches PyTorch.")

    options = {"device": device, "dtype": torch.float64, "requires_grad": True}
    inputs = torch.randn(2, 8, 30, 30, **options), torch.randn(8, 3, 3, **options)
    ours, theirs = depthwise_conv(*inputs), depthwise_by_conv2d(*inputs)
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (ours, theirs))
    torch.testing.assert_close(*gradients)
    print("The depthwise convolution and its gradients match F.conv2d.")

    u, out = torch.randn(2, 40, 40, 40, device=device)
    stencil(u, -6.0, 1.0, out)
    torch.testing.assert_close(out[1:-1, 1:-1, 1:-1], stencil_by_slices(u, -6.0, 1.0))
    print("The stencil matches PyTorch's slices.")

    x, out = torch.randn(2, 30, 3000, device=device)
    softmax(x, out)
    torch.testing.assert_close(out, x.softmax(1))
    prefix_sums(x, out)
    torch.testing.assert_close(out, x.double().cumsum(1).float(), rtol=1e-5, atol=1e-4)
    found, where = x.new_zeros(1), x.new_zeros(1, dtype=torch.int64)
    total(x.flatten(), found)
    argmax(x.flatten(), where)
    torch.testing.assert_close(found[0], x.double().sum().float(), rtol=1e-5, atol=1e-4)
    assert where == x.argmax()
    print("The softmax, the prefix sums, the sum and the argmax match PyTorch.")

    segments = torch.randint(50, [len(x.T)], device=device)
    counts, sums = segments.new_zeros(50), x.new_zeros(50, len(x))
    histogram(segments, counts)
    assert counts.equal(segments.bincount(minlength=50))
    segment_sums(x.T, segments, sums)
    torch.testing.assert_close(sums, torch.zeros_like(sums).index_add(0, segments, x.T))
    print("The histogram and the segment sums match `bincount` and `index_add`.")

    corners = 100 * torch.rand(500, 2, device=device)
    boxes = torch.cat([corners, corners + 20], dim=1)
    kept = nms(boxes, torch.rand(500, device=device), 0.5)
    print(f"Non-maximum suppression keeps {len(kept)} of {len(boxes)} boxes.")


if __name__ == "__main__":
    main()
