"""Comparison with a tolerance that suits the dtype."""

import torch

# Relative and absolute: a few roundings of values near one.
_TOLERANCES = {
    torch.float64: 1e-12,
    torch.complex128: 1e-12,
    torch.float32: 1e-5,
    torch.complex64: 1e-5,
    torch.float16: 4e-3,
    torch.complex32: 4e-3,
    torch.bfloat16: 3e-2,
}


def assert_close(actual: torch.Tensor, expected: torch.Tensor, *, exact: bool = False) -> None:
    """Require equal shapes and dtypes, and values within the dtype's tolerance.

    Integers, bool and the float8 types have none, and `exact` takes it from the others. NaN equals
    NaN. The tensors may be on different devices.
    """
    __tracebackhide__ = True
    tolerance = 0.0 if exact else _TOLERANCES.get(expected.dtype, 0.0)
    if actual.dtype != expected.dtype:
        raise AssertionError(f"The dtype is {actual.dtype}, not {expected.dtype}.")
    actual, expected = _comparable(actual), _comparable(expected)
    # The full comparison takes a hundred times as long as this one.
    if actual.layout != torch.strided or not torch.equal(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    if tensor.is_floating_point() and tensor.itemsize == 1:
        return tensor.float()
    return tensor
