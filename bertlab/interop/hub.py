"""A model folder and its card, as one commit to a repository on the Hugging Face Hub."""

import logging
from pathlib import Path

from httpx2 import HTTPError
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from bertlab.errors import RunError, UserError
from bertlab.models.io.load import listed
from bertlab.models.io.stored import StoredModel, first_line
from bertlab.resources import VERSION

log = logging.getLogger(__name__)

# What a model consists of. Any other file that lies in its folder is not for the world to see.
_MODEL_FILES = (
    *("README.md", "config.json", "calibration.json", "model*.safetensors", "model.safetensors.index.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
)
_MODULE_FILES = ("[0-9]*_*/config.json", "[0-9]*_*/model.safetensors")  # Of sentence-transformers' modules.


def push(checkpoint: Path, repo: str, *, private: bool, overwrite: bool) -> str:
    """Returns the repository's address."""
    if not checkpoint.is_dir():
        raise UserError(f"checkpoint={checkpoint} is not a run or a model folder on this machine.")
    folder = Path(StoredModel.open(str(checkpoint)).location)
    found = {one.relative_to(folder).as_posix(): one for one in sorted(folder.rglob("*")) if not one.is_dir()}
    files = {name: file for name, file in found.items() if _is_of_model(name)}
    if not any(name.endswith(".safetensors") and "/" not in name for name in files):
        raise UserError(f"{folder} has no weights as safetensors. Make them with bertlab convert.")
    if links := [file for file in files.values() if file.is_symlink()]:
        raise UserError(f"{links[0]} is a link, which could lead to any file. Copy the file into its place.")
    if others := sorted(found.keys() - files.keys()):
        log.info("Left out, as no part of the model: %s", listed(others))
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


def _upload(hub: HfApi, files: dict[str, Path], repo: str, private: bool, overwrite: bool) -> str:
    address = hub.create_repo(repo, private=private, exist_ok=True)
    about = hub.model_info(address.repo_id)
    if private and not about.private:
        raise UserError(
            f"{repo} is public already. Choose another repo=, or add private=false to publish there."
        )
    if about.private and not private:
        raise UserError(f"{repo} is private already, with all its history. Make it public on the Hub first.")
    earlier = [one.rfilename for one in about.siblings or () if _is_of_model(one.rfilename)]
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
    patterns = {0: _MODEL_FILES, 1: _MODULE_FILES}.get(name.count("/"), ())
    return any(map(Path(name).match, patterns))
