"""A model folder and its card, as one commit to a repository on the Hugging Face Hub."""

import json
import logging
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from pathlib import Path

from httpx2 import HTTPError
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from bertlab.errors import RunError, UserError, first_line
from bertlab.models.io.load import listed
from bertlab.models.io.repository import CHECKSUMS
from bertlab.models.io.sentence_transformers import sentence_recipe
from bertlab.models.io.stored import StoredModel
from bertlab.resources import VERSION
from bertlab.runs.publishing import without_paths

log = logging.getLogger(__name__)

# What a model consists of. Any other file that lies in its folder is not for the world to see.
MODEL_FILES = (
    *("README.md", "config.json", "calibration.json", "model*.safetensors", "model.safetensors.index.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
)
MODULE_FILES = (
    "config.json",
    "model.safetensors",
)  # In the folder of each of sentence-transformers' modules.
# Other forms of an earlier model, which some runtimes would prefer to the new one.
_OTHER_FORMS = (
    *("onnx/*", "openvino/*", "coreml/*", "[0-9]*_*/*", "*.onnx", "*.onnx?data", "*.gguf", "adapter_*"),
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model.ot", CHECKSUMS),
)

Files = Mapping[str, Path | bytes]  # By their names in the repository.


def push(
    checkpoint: Path, repo: str, card_of: Callable[[Path], str | None], *, private: bool, overwrite: bool
) -> str:
    """Returns the repository's address. `card_of` gives a model folder's card as others may see it."""
    if not checkpoint.is_dir():
        raise UserError(f"checkpoint={checkpoint} is not a run or a model folder on this machine.")
    files = _public_files(StoredModel.open(str(checkpoint)), card_of)
    try:
        return _upload(HfApi(), files, repo, private, overwrite)
    except HFValidationError as error:
        raise UserError(f"repo={repo} should be OWNER/NAME. {error}") from None
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise UserError(
                f"The Hub does not let this login write to {repo}. Run `hf auth login`, or set HF_TOKEN, "
                "with a token that may write there."
            ) from None
        raise RunError(f"The Hub refused {repo}: {error.server_message or first_line(error)}") from error
    except (HTTPError, OfflineModeIsEnabled) as error:
        raise RunError(f"Cannot reach the Hub: {first_line(error)}") from error


def _public_files(stored: StoredModel, card_of: Callable[[Path], str | None]) -> Files:
    folder = Path(stored.location)
    # Reading the chain refuses one that would not load from the files that are sent.
    modules = stored.repository.read_json("modules.json", []) if sentence_recipe(stored) else []
    of_modules = {Path(module["path"], name).as_posix() for module in modules for name in MODULE_FILES}
    found = {one.relative_to(folder).as_posix(): one for one in sorted(folder.rglob("*")) if not one.is_dir()}
    files = {name: file for name, file in found.items() if _is_of_model(name) or name in of_modules}
    if not any(name.endswith(".safetensors") and "/" not in name for name in files):
        raise UserError(f"{folder} has no weights as safetensors. Make them with bertlab convert.")
    if links := [file for file in files.values() if file.is_symlink()]:
        raise UserError(f"{links[0]} is a link, which could lead to any file. Copy the file into its place.")
    if others := sorted(found.keys() - files.keys() - {CHECKSUMS}):
        log.info("Left out, as no part of the model: %s", listed(others))
    public: dict[str, Path | bytes] = dict(files)
    for name in files.keys() & {"config.json", "tokenizer_config.json"}:
        config = json.loads(files[name].read_bytes())
        if (cleaned := without_paths(config)) != config:
            public[name] = json.dumps(cleaned, indent=2).encode()
    if (card := card_of(folder)) is not None:
        public["README.md"] = card.encode()
    return public


def _upload(hub: HfApi, files: Files, repo: str, private: bool, overwrite: bool) -> str:
    address = hub.create_repo(repo, private=private, exist_ok=True)
    about = hub.model_info(address.repo_id)
    if private and not about.private:
        raise UserError(
            f"{repo} is public already. Choose another repo=, or add private=false to publish there."
        )
    if about.private and not private:
        raise UserError(f"{repo} is private already, with all its history. Make it public on the Hub first.")
    present = [one.rfilename for one in about.siblings or ()]
    earlier = [
        name for name in present if _is_of_model(name) or any(fnmatch(name, one) for one in _OTHER_FORMS)
    ]
    if earlier and not overwrite:
        raise UserError(f"{repo} has a {earlier[0]} already. Choose another repo=, or add overwrite=true.")
    # An earlier model's thresholds or weights must not outlive it.
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name) for name in earlier if name not in files),
        *(CommitOperationAdd(name, file) for name, file in files.items()),
    ]
    hub.create_commit(
        address.repo_id, operations, commit_message=f"Upload with bertlab {VERSION}", parent_commit=about.sha
    )
    return str(address)


def _is_of_model(name: str) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in MODEL_FILES)
