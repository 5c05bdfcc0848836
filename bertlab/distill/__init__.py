"""Training a student from a teacher."""

from bertlab.distill.own_loss import DistillationLoss

__all__ = ["DistillationLoss"]
