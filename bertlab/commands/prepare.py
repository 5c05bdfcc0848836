import logging
import shlex
from collections.abc import Iterator

from bertlab.commands import Command
from bertlab.config.settings import ModelSettings
from bertlab.data.corpus.settings import CorpusSettings
from bertlab.errors import UserError, counted

log = logging.getLogger(__name__)

_FEW_VALIDATION_ROWS = 10


class PrepareSettings(CorpusSettings):
    model: ModelSettings


def run(settings: PrepareSettings) -> None:
    from bertlab.interop.load import with_converted_weights

    if settings.model.ngrams:
        raise UserError("model.ngrams is a setting of training. To match a list here, use ngrams.file.")
    model = with_converted_weights(settings.model)
    source = model.tokenizer or model.pretrained or model.config or model.base
    if source is None:
        raise UserError("Name a tokenizer: model=bert_base, or model.tokenizer=FOLDER_OR_HUB_ID.")

    from bertlab.data.corpus.prepare import prepare
    from bertlab.models.io.stored import load_tokenizer

    manifest = prepare(settings, load_tokenizer(source))
    if "counts" not in manifest:
        log.info("This machine's shards are in %s. The last machine to finish completes it.", settings.out)
        return
    for split, counts in manifest["counts"].items():
        shards = counted(manifest["shards"][split], "shard")
        print(f"{split}: {counted(counts['rows'], 'row')}, {counts['tokens']:,} tokens, {shards}")
        if split == "test" and 0 < counts["rows"] < _FEW_VALIDATION_ROWS:
            log.warning(
                "With only %s to validate on, pretraining picks its best checkpoint almost by chance. "
                "Raise test_share, and add overwrite=true.",
                counted(counts["rows"], "row"),
            )
    for purpose, arguments in _next_commands(settings):
        log.info("Next, to %s:\n  %s", purpose, shlex.join(["bertlab", "pretrain", *arguments]))


def _next_commands(settings: PrepareSettings) -> Iterator[tuple[str, list[str]]]:
    """Those for which the shards have the right tokenizer."""
    model = settings.model
    chosen = {key: getattr(model, key) for key in ("pretrained", "config", "tokenizer")}
    own = {key: value for key, value in chosen.items() if value not in (None, model.base)}
    arguments = [f"model={model.name}", *(f"model.{key}={value}" for key, value in own.items())]
    arguments += [f"data.dir={settings.out}", *([] if settings.test_share else ["data.dev=OTHER_SHARDS"])]
    for key in ("masking", "mask_rate"):  # Training draws its own masks, by its own settings.
        if (value := getattr(settings, key)) != CorpusSettings.model_fields[key].default:
            arguments.append(f"task.{key}={value}")
    if "pretrained" in own or not own:
        yield f"adapt {model.label} to this text", ["experiment=domain_adaptation", *arguments]
    if "pretrained" not in own:
        yield "train a model from random weights", arguments


COMMAND = Command(
    PrepareSettings,
    run,
    examples=[
        "input=wikipedia out=shards model=bert_base",
        "input=tickets.csv text_column=[subject,body] out=shards model=minilm",
        "input=[books,news.jsonl.gz] out=shards max_length=512 next_sentence=true",
        "input=hf://datasets/wikimedia/wikipedia/20231101.en out=shards machine=0 machines=4",
        "input=papers out=shards model=roberta_base ngrams.mine=1000",
    ],
)
