"""A model's GGUF file: downloaded and converted once, then taken from the cache."""

import sys
import tempfile
from pathlib import Path

import platformdirs
from huggingface_hub import snapshot_download

from deploy.local_model.convert import CHECKPOINT_FILES, convert
from perdure.core.errors import BadInput


def find_weights(model: str) -> Path:
    """The path of the GGUF file for `model`, a name on huggingface.co."""
    folder = platformdirs.user_cache_path("perdure") / "models"
    weights = folder / f"{model.replace('/', '--')}.q8_0.gguf"
    if weights.exists():
        return weights
    print(f"Fetching {model} from huggingface.co into {folder}", file=sys.stderr)
    checkpoint = _download(model)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Rename last: a kill part-way must not leave a file that the next run would trust.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch) / weights.name
            convert(checkpoint, draft)
            draft.replace(weights)
    except OSError as error:
        raise BadInput(f"Could not convert {model}: {error}") from error
    except (KeyError, ValueError) as error:
        raise BadInput(f"Could not convert {model}: {error!r}. Choose a SmolLM2 model.") from error
    return weights


def _download(model: str) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=CHECKPOINT_FILES))
    except Exception as error:  # the hub, its HTTP client and its storage each raise their own
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise BadInput(
            f"Could not download {model}: {cause}. Check the name and the network."
        ) from error
