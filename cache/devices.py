"""What both stages need to know about the hardware. Importing this loads torch."""

import torch

from cache.errors import HeadlabError


def choose_device(name: str = "auto") -> torch.device:
    """The device that `--device` names; `auto` is a CUDA GPU where there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise HeadlabError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator == torch.device(device.type) else 0
    if (device.index or 0) >= count:
        raise HeadlabError(
            f"Device {name} was asked for, but torch finds {count} {device.type} GPUs here. "
            "Use --device cpu."
        )
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for the current GPU
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
