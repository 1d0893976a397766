"""A linear layer whose product is of 8-bit integers."""

from torch import Tensor, nn

# Seven bits. With eight, a CPU without VNNI overflows its sums, and gives other features.
_MAX_WEIGHT = 63


class Int8Linear(nn.Module):
    """The weights have a scale for each output, and the input one range, found for each window.

    Not `onnxruntime.quantization`, which takes seconds, and whose range of 64 gives other scores.
    """

    weight: Tensor  # (inputs, outputs)
    scale: Tensor
    bias: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach().T
        self.register_buffer("scale", weight.abs().amax(0).clamp_min(1e-30) / _MAX_WEIGHT)
        self.register_buffer("weight", (weight / self.scale).round().char().contiguous())
        self.register_buffer("bias", layer.bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        """ONNX's DynamicQuantizeLinear and MatMulInteger, for each window of each image."""
        low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        step = (high.relu() + (-low).relu()).clamp_min(1e-30) / 255
        zero = ((-low).relu() / step).round()
        levels = ((x / step).round() + zero).clamp(0, 255) - zero
        return levels @ self.weight.to(x) * (step * self.scale) + self.bias
