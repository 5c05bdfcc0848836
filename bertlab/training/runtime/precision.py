"""Number formats: what the user asked for, and what the hardware really has."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

import torch

from bertlab.config.settings import LossScaleSettings, PrecisionName
from bertlab.errors import UserError

log = logging.getLogger(__name__)

_SPELLINGS = {"32": "32-true", "16": "16-mixed", "fp16": "16-mixed", "bf16": "bf16-mixed", "64": "64-true"}
_DTYPES = {"32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}
_VOLTA, _AMPERE = (7, 0), (8, 0)  # The first NVIDIA generations with units for fp16, and for bf16.
_ONEDNN_LIMITS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


@dataclass(frozen=True)
class Precision:
    name: str  # As Lightning spells it, or "tf32".
    device: torch.device

    @classmethod
    def choose(cls, requested: str, device: torch.device) -> Self:
        """What the device would only emulate is replaced: fp16 on a CPU by its bf16, and else by 32 bits."""
        if requested not in get_args(get_args(PrecisionName)[0]):
            raise UserError(f"precision={requested} should be auto, 32, tf32, 16 or bf16.")
        fastest = cls(_fastest_format(device), device)
        precision = fastest if requested == "auto" else cls(_SPELLINGS.get(requested, requested), device)
        if precision.is_native:
            return precision
        native = fastest if device.type == "cpu" and precision.name == "16-mixed" else cls("32-true", device)
        kind = device.type.upper()
        log.info("This %s would only emulate precision=%s, so %s is used.", kind, requested, native.key)
        return native

    def is_stand_in_for(self, requested: str) -> bool:
        return requested != "auto" and self.name != _SPELLINGS.get(requested, requested)

    @property
    def key(self) -> str:
        """As the config spells it."""
        return next((short for short, name in _SPELLINGS.items() if name == self.name), self.name)

    @property
    def exact(self) -> Self:
        """Products in the format of the weights, as prediction has them by default."""
        return self if self.name.endswith("-true") else replace(self, name="32-true")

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
        # `allow_tf32` cannot even be read once a program has used `fp32_precision`, as transformers does.
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        operators: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
        formats, used_cudnn_sdp = [one.fp32_precision for one in operators], cuda.cudnn_sdp_enabled()
        for operator in operators:
            operator.fp32_precision = "tf32" if self.name == "tf32" else "ieee"
        cuda.enable_cudnn_sdp(False)  # It plans each new shape at length.
        try:
            yield
        finally:
            for operator, before in zip(operators, formats, strict=True):
                operator.fp32_precision = "none"  # It follows the process's setting again, if it did before.
                if operator.fp32_precision != before:
                    operator.fp32_precision = before
            cuda.enable_cudnn_sdp(used_cudnn_sdp)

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

    @property
    def is_native(self) -> bool:
        if self.name == "tf32":
            return _generation(self.device) >= _AMPERE
        if self.products == torch.bfloat16:
            return _fastest_format(self.device) == "bf16-mixed"
        return self.products != torch.float16 or self.device.type != "cpu"


def _fastest_format(device: torch.device) -> str:
    if device.type == "cpu":
        units = torch.cpu.get_capabilities()
        is_barred = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _ONEDNN_LIMITS_WITHOUT_BF16
        has_bf16 = (units.get("avx512_bf16") or units.get("amx_bf16")) and not is_barred
        return "bf16-mixed" if has_bf16 else "32-true"
    generation = _generation(device)
    return "bf16-mixed" if generation >= _AMPERE else "16-mixed" if generation >= _VOLTA else "32-true"


def _generation(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
