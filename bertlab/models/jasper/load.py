"""A Jasper from its settings or its stored weights, with every weight accounted for."""

import logging

from bertlab.config.schema import validate
from bertlab.config.settings import ModelSettings
from bertlab.data.speech.spectrogram import FeatureConfig
from bertlab.errors import UserError
from bertlab.models.io.load import listed, read_weights
from bertlab.models.io.stored import StoredModel
from bertlab.models.jasper.config import Blueprint, read_blueprint
from bertlab.models.jasper.model import JasperConfig, JasperForCTC

log = logging.getLogger(__name__)


def config_of(blueprint: Blueprint) -> JasperConfig:
    return JasperConfig(blueprint=blueprint.model_dump(mode="json"), architectures=[JasperForCTC.__name__])


def stored_blueprint(stored: StoredModel) -> Blueprint:
    if not isinstance(stored.config, JasperConfig):
        raise UserError(
            f"{stored.location} is a text model. Speech needs model=jasper_10x5dr or jasper_tiny."
        )
    return validate(Blueprint, getattr(stored.config, "blueprint", {}), prefix=f"{stored.location}: ")


def starting_blueprint(settings: ModelSettings) -> Blueprint:
    for_text = {**settings.sizes, **settings.model_dump(include={"tokenizer", "pre_ln", "ngrams"})}
    if given := [key for key, value in (for_text | {"packed": not settings.packed}).items() if value]:
        raise UserError(
            f"model.{given[0]} is for text models. A Jasper is described by model.config=FILE.toml."
        )
    if settings.pretrained and not settings.config:
        blueprint = stored_blueprint(StoredModel.open(settings.pretrained))
    else:
        blueprint = read_blueprint(settings.config or settings.name)
    if settings.dropout is None:
        return blueprint
    return blueprint.but(jasper=[block.but(dropout=settings.dropout) for block in blueprint.jasper])


def starting_jasper(settings: ModelSettings, blueprint: Blueprint) -> JasperForCTC:
    if settings.pretrained:
        return stored_jasper(StoredModel.open(settings.pretrained), blueprint)
    log.info("Starting from random weights.")
    return JasperForCTC(config_of(blueprint))


def stored_jasper(stored: StoredModel, blueprint: Blueprint) -> JasperForCTC:
    trained = stored_blueprint(stored)
    if trained.labels != blueprint.labels:
        raise UserError(f"{stored.location} was trained with other labels than model.config has.")
    for key in FeatureConfig.model_fields:
        if (value := getattr(trained.input, key)) != getattr(blueprint.input, key):
            raise UserError(
                f"{stored.location} was trained with {key} = {value}. Give model.config the same."
            )
    model, report = read_weights(JasperForCTC, stored, config_of(blueprint))
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    if faulty := [*report["missing_keys"], *report["unexpected_keys"], *misshapen]:
        raise UserError(f"Weights of {stored.location} are missing, unknown or misshapen: {listed(faulty)}.")
    return model
