"""Number formats: what the user asked for, and what the hardware really has."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, get_args

import torch

from bertlab.errors import UserError
from bertlab.settings import LossScaleSettings, PrecisionName

log = logging.getLogger(__name__)

_SPELLINGS = {"32": "32-true", "16": "16-mixed", "fp16": "16-mixed", "bf16": "bf16-mixed", "64": "64-true"}
_DTYPES = {"32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}


@dataclass(frozen=True)
class Precision:
    name: str  # As Lightning spells it, or "tf32".
    device: torch.device

    @classmethod
    def choose(cls, requested: str, device: torch.device) -> Self:
        precision = cls(_SPELLINGS.get(requested, requested), device)
        if requested not in get_args(get_args(PrecisionName)[0]):
            raise UserError(f"precision={requested} should be 32, tf32, 16 or bf16.")
        if not precision._is_native():
            log.info(
                "This %s would only emulate precision=%s, so 32 is used.", device.type.upper(), requested
            )
            precision = cls("32-true", device)
        if device.type == "cuda":
            torch.set_float32_matmul_precision("high" if precision.name == "tf32" else "highest")
            # cuDNN's attention plans each new shape at length, and packed batches seldom repeat one.
            torch.backends.cuda.enable_cudnn_sdp(False)
        return precision

    @property
    def weights(self) -> torch.dtype:
        return self.products if self.name.endswith("-true") else torch.float32

    def autocast(self) -> AbstractContextManager[Any]:
        return (
            torch.autocast(self.device.type, self.products) if self.name.endswith("-mixed") else nullcontext()
        )

    def scaler(self, settings: LossScaleSettings) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(
            self.device.type,
            init_scale=settings.initial,
            growth_factor=settings.growth,
            backoff_factor=settings.backoff,
            growth_interval=settings.growth_interval,
            enabled=self.name == "16-mixed",
        )

    @property
    def products(self) -> torch.dtype:
        """The format of matrix products."""
        return _DTYPES.get(self.name.partition("-")[0], torch.float32)

    def check_flash_attention(self) -> None:
        if not (self._is_ampere() and self.products.itemsize == 2):
            raise UserError(
                "flash_attention=true needs an NVIDIA GPU of the Ampere generation or later, and "
                "precision=bf16 or 16."
            )

    def _is_ampere(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0)

    def _is_native(self) -> bool:
        if self.name == "tf32" or self.products == torch.bfloat16:
            if self.device.type == "cuda":
                return self._is_ampere()
            return self.name != "tf32" and self.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return self.products != torch.float16 or self.device.type != "cpu"
