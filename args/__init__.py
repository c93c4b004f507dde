"""The argument dataclasses, beside ready JSON files for them. Installed, they are in `tokenmill`."""

from tokenmill import EncodeArguments, TrainArguments, ValidateArguments

__all__ = ["EncodeArguments", "TrainArguments", "ValidateArguments"]
