"""One message for each way in which `datasets` fails."""

import contextlib
from collections.abc import Iterator

from ..errors import TokenmillError
from .spec import DatasetSplit


@contextlib.contextmanager
def explained(spec: DatasetSplit) -> Iterator[None]:
    """The library raises many kinds of error, for the network, the Hub and the data. Each gets one message."""
    try:
        yield
    except TokenmillError:
        raise
    except Exception as error:
        raise TokenmillError(f"--dataset_name {spec.name}{_diagnose(error)}") from error


def _diagnose(error: BaseException) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}
    telling = chain[-1] if "DatasetGenerationError" in kinds else error
    said = " ".join(str(telling).split())[:400].rstrip(".")
    if "GatedRepoError" in kinds or "gated dataset" in said:
        return " is gated. Ask for access on its Hub page, then run `hf auth login`."
    if "RevisionNotFoundError" in kinds:
        return " has no such revision. Check --dataset_revision."
    if kinds & {"RepositoryNotFoundError", "DatasetNotFoundError"}:
        return (
            " was not found: it is no local folder, and no public Hub dataset. Check the name, or run `hf auth login`."
        )
    if (
        kinds & {"ConnectionError", "TransportError", "LocalEntryNotFoundError", "HfHubHTTPError"}
        or "LocalEntry" in said
    ):
        return " is no local folder, and the Hub is unreachable. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
    return (
        f" could not be read: {said}. Check --dataset_config_name and --data_files. "
        "Local files can also go in --train_file, which names the line at fault."
    )
