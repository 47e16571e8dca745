"""Four operators written as Python loops.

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

    `as_op` could derive both, but would give the filter's only one thread for each of its elements.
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
def suppress(boxes, threshold, keep):
    """Boxes are (x1, y1, x2, y2), best first. The loop over i stays in order; j is parallel."""
    for i in range(len(boxes)):
        if keep[i]:
            area = (boxes[i, 2] - boxes[i, 0]) * (boxes[i, 3] - boxes[i, 1])
            for j in range(i + 1, len(boxes)):
                width = min(boxes[i, 2], boxes[j, 2]) - max(boxes[i, 0], boxes[j, 0])
                height = min(boxes[i, 3], boxes[j, 3]) - max(boxes[i, 1], boxes[j, 1])
                overlap = max(width, 0) * max(height, 0)
                other = (boxes[j, 2] - boxes[j, 0]) * (boxes[j, 3] - boxes[j, 1])
                if overlap / (area + other - overlap) > threshold:
                    keep[j] = False


def nms(boxes, scores, threshold):
    """Non-maximum suppression: the indices of the boxes that stay, best first."""
    order = scores.argsort(descending=True, stable=True)
    keep = torch.ones_like(order, dtype=torch.bool)
    suppress(boxes[order], threshold, keep)
    return order[keep]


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

    corners = 100 * torch.rand(500, 2, device=device)
    boxes = torch.cat([corners, corners + 20], dim=1)
    kept = nms(boxes, torch.rand(500, device=device), 0.5)
    print(f"Non-maximum suppression keeps {len(kept)} of {len(boxes)} boxes.")


if __name__ == "__main__":
    main()
