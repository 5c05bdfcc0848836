"""Number formats: what the user asked for, and what the hardware really has."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Self, get_args

import torch

from bertlab.config.settings import LossScaleSettings, PrecisionName
from bertlab.errors import UserError

log = logging.getLogger(__name__)

_SPELLINGS = {"32": "32-true", "16": "16-mixed", "fp16": "16-mixed", "bf16": "bf16-mixed", "64": "64-true"}
_DTYPES = {"32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}
_VOLTA, _AMPERE = (7, 0), (8, 0)  # The first NVIDIA generations with units for fp16, and for bf16.


@dataclass(frozen=True)
class Precision:
    name: str  # As Lightning spells it, or "tf32".
    device: torch.device

    @classmethod
    def choose(cls, requested: str, device: torch.device) -> Self:
        if requested not in get_args(get_args(PrecisionName)[0]):
            raise UserError(f"precision={requested} should be auto, 32, tf32, 16 or bf16.")
        fastest = _fastest_format(device)
        precision = cls(fastest if requested == "auto" else _SPELLINGS.get(requested, requested), device)
        if not precision._is_native():
            log.info(
                "This %s would only emulate precision=%s, so 32 is used.", device.type.upper(), requested
            )
            precision = cls("32-true", device)
        if precision.name == "32-true" and fastest != "32-true":
            _mention_once(device.type.upper(), "bf16" if fastest.startswith("bf16") else "fp16")
        return precision

    @property
    def weights(self) -> torch.dtype:
        return self.products if self.name.endswith("-true") else torch.float32

    @property
    def products(self) -> torch.dtype:
        """The format of matrix products."""
        return _DTYPES.get(self.name.partition("-")[0], torch.float32)

    @property
    def suits_flash_attention(self) -> bool:
        return _generation(self.device) >= _AMPERE and self.products.itemsize == 2

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """PyTorch's choices for the whole process, for as long as forward and backward passes take."""
        if self.device.type != "cuda":
            yield
            return
        backends = torch.backends
        before = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cuda.cudnn_sdp_enabled()
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = self.name == "tf32"
        backends.cuda.enable_cudnn_sdp(False)  # It plans each new shape at length.
        try:
            yield
        finally:
            backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = before[:2]
            backends.cuda.enable_cudnn_sdp(before[2])

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """For a forward pass."""
        is_mixed = self.name.endswith("-mixed")
        with self.kernels(), torch.autocast(self.device.type, self.products) if is_mixed else nullcontext():
            yield

    def scaler(self, settings: LossScaleSettings) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(
            self.device.type,
            init_scale=settings.initial,
            growth_factor=settings.growth,
            backoff_factor=settings.backoff,
            growth_interval=settings.growth_interval,
            enabled=self.name == "16-mixed",
        )

    def _is_native(self) -> bool:
        if self.name == "tf32":
            return _generation(self.device) >= _AMPERE
        if self.products == torch.bfloat16:
            return _fastest_format(self.device) == "bf16-mixed"
        return self.products != torch.float16 or self.device.type != "cpu"


def _fastest_format(device: torch.device) -> str:
    if device.type == "cpu":
        units = torch.cpu.get_capabilities()
        return "bf16-mixed" if units.get("avx512_bf16") or units.get("amx_bf16") else "32-true"
    generation = _generation(device)
    return "bf16-mixed" if generation >= _AMPERE else "16-mixed" if generation >= _VOLTA else "32-true"


def _generation(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


@cache
def _mention_once(device: str, units: str) -> None:
    log.info("This %s has %s units, which 32 bits leave idle. precision=auto would be faster.", device, units)
