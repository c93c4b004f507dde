"""The dataclasses that drive each script, and the one place that parses JSON and flags."""

from .scripts import EncodeArguments, TrainArguments, ValidateArguments

__all__ = ["EncodeArguments", "TrainArguments", "ValidateArguments"]
