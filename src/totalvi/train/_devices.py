"""Selection of the devices and of the matrix product dtype."""

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator, MPSAccelerator

from totalvi._utils.names import check_choice
from totalvi.train import DeviceSelection


def _resolve_device_type(accelerator: str) -> str:
    check_choice(accelerator, ["auto", "cpu", "gpu", "cuda", "mps"], description="accelerator")
    if accelerator in ("auto", "gpu", "cuda") and CUDAAccelerator.is_available():
        return "cuda"
    if accelerator in ("gpu", "mps") and torch.backends.mps.is_available():
        return "mps"
    if accelerator in ("auto", "cpu"):
        return "cpu"
    raise ValueError(
        f"No device is available for `accelerator`={accelerator!r}. Use accelerator='cpu'."
    )


def select_devices(accelerator: str, devices: int | list[int] | str) -> DeviceSelection:
    """Parse `accelerator` and `devices`. ``"auto"`` selects one device, CUDA if available."""
    device_type = _resolve_device_type(accelerator)
    if devices == "auto" or (device_type == "cpu" and devices in (-1, "-1")):
        devices = 1
    elif device_type == "cpu" and isinstance(devices, list):
        # Lightning takes only a number of processes.
        devices = len(devices)
    accelerator_class = {
        "cpu": CPUAccelerator,
        "cuda": CUDAAccelerator,
        "mps": MPSAccelerator,
    }[device_type]
    try:
        parsed_devices = accelerator_class.parse_devices(devices)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise ValueError(f"Invalid `devices`={devices!r} for {device_type!r}: {error}") from error
    if not parsed_devices:
        raise ValueError(f"`devices` must select at least one device, got {devices!r}.")
    return DeviceSelection(
        device_type,
        list(range(parsed_devices)) if isinstance(parsed_devices, int) else parsed_devices,
    )


def select_product_dtype(device_type: str, bf16: bool | None) -> torch.dtype | None:
    """Return the dtype of the training products over all genes. Emulated bfloat16 is very slow."""
    if bf16 is None:
        bf16 = device_type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if bf16 else None


def resolve_device(accelerator: str, device: int | str) -> torch.device:
    """Return the device for a loaded model. An integer `device` is an index, not a count."""
    is_default = device == "auto" or _resolve_device_type(accelerator) == "cpu"
    return select_devices(accelerator, "auto" if is_default else [int(device)]).get_device(0)
