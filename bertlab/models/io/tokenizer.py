"""A model's tokenizer, or one that the `tokenizers` library saved by itself."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bertlab.errors import UserError, first_line
from bertlab.models.io.repository import Repository

log = logging.getLogger(__name__)

_SPECIAL_TOKENS = {
    "cls_token": ("<s>", "[CLS]"),
    "sep_token": ("</s>", "[SEP]"),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
    "mask_token": ("<mask>", "[MASK]"),
}
# A cased vocabulary has capitals in about a quarter of its tokens; an uncased one in a few markers.
_CASED_SHARE = 0.05


def bare_tokenizer(file: Path) -> Any:
    """That file does not say which special token has which role, so they are known by their usual names."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    try:
        backend = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises no narrower type.
        raise UserError(f"{file} is not a tokenizer.json ({first_line(error)}).") from None
    roles = {
        role: name
        for role, names in _SPECIAL_TOKENS.items()
        for name in names
        if backend.token_to_id(name) is not None
    }
    if missing := [" or ".join(names) for role, names in _SPECIAL_TOKENS.items() if role not in roles]:
        raise UserError(f"{file} has no token {missing[0]}. Train it with that among its special_tokens.")
    if not backend.num_special_tokens_to_add(is_pair=False):
        sep, cls, ids = roles["sep_token"], roles["cls_token"], backend.get_vocab()
        backend.post_processor = processors.BertProcessing((sep, ids[sep]), (cls, ids[cls]))
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **roles)


def is_cased(vocabulary: Collection[str]) -> bool:
    capitalised = sum(token != token.lower() and not token.startswith(("[", "<")) for token in vocabulary)
    return capitalised >= _CASED_SHARE * len(vocabulary)


def tokenizer_in(location: str, repository: Repository, config: Any) -> Any:
    tokenizer = _read_tokenizer(location, repository, config)
    if not (getattr(tokenizer, "do_lower_case", False) and is_cased(tokenizer.get_vocab())):
        return tokenizer
    # transformers lower-cases unless it is told not to, and a bare vocab.txt tells it nothing.
    normalizer = repository.read_json("tokenizer.json", {}).get("normalizer") or {}
    if repository.read_json("tokenizer_config.json", {}).get("do_lower_case", normalizer.get("lowercase")):
        log.warning(
            "%s has a cased vocabulary and do_lower_case=true, so its tokens with capitals are never used. "
            "Unless it was trained that way, change that in its tokenizer_config.json.", location,
        )  # fmt: skip
        return tokenizer
    log.info(
        "%s has a cased vocabulary, so texts keep their case. do_lower_case in its tokenizer_config.json "
        "would override that.", location,
    )  # fmt: skip
    return _read_tokenizer(location, repository, config, do_lower_case=False)


def _read_tokenizer(location: str, repository: Repository, config: Any, **options: Any) -> Any:
    from transformers import AutoTokenizer

    advice = "Put its files beside the weights, or give model.tokenizer=FOLDER_OR_HUB_ID."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            repository.name, revision=repository.revision, config=config, trust_remote_code=False, **options
        )
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot load a tokenizer from {location} ({first_line(error)}) {advice}") from error
    # Given no vocabulary file, transformers builds a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(f"{location} holds no tokenizer. {advice}")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"The tokenizer of {location} has no tokenizer.json form, which bertlab needs.")
    return tokenizer
