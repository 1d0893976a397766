"""A linear layer whose product is of 8-bit integers."""

import torch
from torch import Tensor, nn

# Seven bits. With eight, a CPU without VNNI overflows its sums, and gives other features.
_MAX_WEIGHT = 63


class Int8Linear(nn.Module):
    """The weights have a scale for each output, and the input one range, which each call finds.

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
        """For an export, as ONNX's own operators. Anything else runs it by `engine`."""
        from torch.onnx.ops import symbolic, symbolic_multi_out

        levels, step, zero = symbolic_multi_out(
            "DynamicQuantizeLinear",
            [x],
            dtypes=[torch.uint8, torch.float32, torch.uint8],
            shapes=[x.shape, [], []],
        )
        shape = [*x.shape[:-1], len(self.bias)]
        sums = symbolic(
            "MatMulInteger", [levels, self.weight, zero], dtype=torch.int32, shape=shape
        )
        return sums.float() * (step * self.scale) + self.bias
