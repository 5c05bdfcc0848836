"""A distillation loss outside bertlab: each token's last state should point the way that the teacher's does.

PYTHONPATH=examples/distillation bertlab train model.num_hidden_layers=1 \\
  distill.losses.cosine._target_=cosine_loss.Cosine distill.losses.cosine.weight=2
"""

from typing import Any

from torch import Tensor, nn

from bertlab.distill import DistillationLoss


class Cosine(DistillationLoss):
    def setup(self, student: Any, teacher: Any) -> None:
        sizes = student.hidden_size, teacher.hidden_size
        self.project = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes)

    def count(self, batch: Any) -> int:
        return batch.token_count

    def forward(self, student: Any, teacher: Any, batch: Any) -> Tensor:
        own, taught = self.project(student.states[-1]), teacher.states[-1]  # [tokens, hidden]
        return (1 - nn.functional.cosine_similarity(own.float(), taught.float())).sum()
