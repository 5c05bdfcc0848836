"""What a search varies: Hydra's sweeps as Optuna's distributions, and points as overrides."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import optuna
from hydra.core.override_parser.types import IntervalSweep, RangeSweep
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from bertlab.compose.overrides import Override, read_override
from bertlab.compose.request import Request
from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import flatten
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError
from bertlab.sweep.template import Point

Params = Mapping[str, Any]
Distribution = CategoricalDistribution | FloatDistribution | IntDistribution


@dataclass(frozen=True)
class Space:
    sweeps: dict[str, Override]
    distributions: dict[str, Distribution]
    start: dict[str, Any]

    @classmethod
    def of(cls, request: Request, swept: Sequence[Override], declared: Params, start: Params) -> Self:
        """The command line wins: it can replace a key of the declared space, or fix it."""
        sweeps = {
            key: _declared(key, value, request)
            for key, value in flatten(declared).items()
            if key not in request.given
        } | {one.key: one for one in swept}
        if not sweeps:
            raise UserError(
                "The search has nothing to vary. Add search=finetune, or 'lr=interval(1e-5,1e-4)'."
            )
        for key in sweeps.keys() & {"task", *keys_with(TrainSettings, Role.SAMPLING)}:
            raise UserError(f"A search cannot vary {key}: its trials would be scored on different examples.")
        distributions = {key: _distribution(one, request) for key, one in sweeps.items()}
        start = {
            key: _start_value(key, value, distributions.get(key))
            for key, value in flatten(start).items()
            if key not in request.given or f"search.start.{key}" in request.given
        }
        return cls(sweeps, distributions, start)

    def suggest(self, trial: optuna.Trial) -> None:
        for key, spread in self.distributions.items():
            if isinstance(spread, CategoricalDistribution):
                trial.suggest_categorical(key, spread.choices)
            elif isinstance(spread, IntDistribution):
                trial.suggest_int(key, spread.low, spread.high, step=spread.step, log=spread.log)
            else:
                trial.suggest_float(key, spread.low, spread.high, log=spread.log)

    def point(self, params: Params) -> Point:
        return tuple(replace(one, text=str(params[key])) for key, one in self.sweeps.items())

    def probes(self) -> Iterator[Point]:
        """Points that between them hold every choice and both ends of every interval."""
        values = {key: _telling_values(spread) for key, spread in self.distributions.items()}
        for index in range(max(map(len, values.values()))):
            yield self.point({key: some[min(index, len(some) - 1)] for key, some in values.items()})


def _declared(key: str, value: Any, request: Request) -> Override:
    text = (
        ",".join("null" if one is None else str(one) for one in value) if isinstance(value, list) else value
    )
    override = read_override(f"{key}={text}", request.schema, multirun=True)
    if not override.is_sweep:
        raise UserError(f"search.space.{key} is {value}. Give an interval(...), range(...) or choice(...).")
    return override


def _distribution(override: Override, request: Request) -> Distribution:
    sweep = override.parsed.value()
    is_log = "log" in getattr(sweep, "tags", ())
    try:
        if isinstance(sweep, IntervalSweep):
            low, high = cast(tuple[float, float], (sweep.start, sweep.end))
            if isinstance(low, int) and isinstance(high, int):
                return IntDistribution(low, high, log=is_log)
            return FloatDistribution(low, high, log=is_log)
        if is_log:
            raise ValueError("only an interval(...) can have the tag log")
        if isinstance(sweep, RangeSweep) and isinstance(steps := sweep.range(), range):
            return IntDistribution(min(steps), max(steps), step=abs(steps.step))
        return CategoricalDistribution([_param(one) for one in override.choices(request.groups)])
    except ValueError as error:
        raise UserError(f"Cannot search {override}: {error}") from None


def _param(choice: Override) -> Any:
    """A number stays one, for Optuna's plots. Anything else is kept in Hydra's grammar."""
    return choice.value if isinstance(choice.value, int | float) else choice.text


def _start_value(key: str, value: Any, spread: Distribution | None) -> Any:
    if spread is None:
        raise UserError(f"search.start.{key} is set, but the search does not vary {key}.")
    if isinstance(spread, CategoricalDistribution):
        for choice in spread.choices:
            if Override("", key, str(choice)).value == value:
                return choice
    elif isinstance(value, int | float) and spread.low <= value <= spread.high:
        is_on_a_step = isinstance(spread, FloatDistribution) or (value - spread.low) % spread.step == 0
        if is_on_a_step:
            return value
    raise UserError(f"search.start.{key}={value} lies outside the values that the search tries.")


def _telling_values(spread: Distribution) -> Sequence[Any]:
    if isinstance(spread, CategoricalDistribution):
        return spread.choices
    if isinstance(spread, IntDistribution):
        return [spread.low, spread.high]
    # The fraction is refused by a key that takes whole numbers, as the ends may not be.
    return [spread.low, spread.high, spread.low + (spread.high - spread.low) * 0.318]
