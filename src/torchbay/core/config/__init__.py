"""`Registry.from_config`: from the values of a file or a command line to a checked spec."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from torchbay.core.config.conversion import convert_config
from torchbay.core.config.data import parsers_of, plain_data
from torchbay.core.config.problems import InvalidValueError, problems_in
from torchbay.core.messages import did_you_mean, listed, short_repr
from torchbay.core.spec import Spec
from torchbay.errors import MisconfigurationException

T = TypeVar("T")

_KEYS = ("name", "init_params")
_SHAPE = '{"name": "...", "init_params": {...}}'


def spec_from_config(config: object, spec_named: Callable[[str], Spec[T]]) -> Spec[T]:
    if not isinstance(config, Mapping):
        raise MisconfigurationException(
            f"from_config({short_repr(config)}): a config must be a mapping, {_SHAPE}. Parse the "
            "file first, and pass the part that describes one object."
        )
    problems = [
        f"{short_repr(key)} is not a key of a config."
        + (did_you_mean(key, _KEYS) or " An init param goes under 'init_params'.")
        for key in config
        if key not in _KEYS
    ]
    name = config.get("name")
    if not isinstance(name, str):
        problems.append(f"name: {short_repr(name)} must be a registered name, as text.")
        raise MisconfigurationException(listed(f"A config must look like {_SHAPE}", problems))

    spec, params = spec_named(name), {}
    try:
        # YAML reads a key with nothing under it as None.
        given = config.get("init_params")
        given = plain_data(given, parsers_of(config, given))
        params = convert_config(spec.factory, {} if given is None else given, spec.init_params)
    except InvalidValueError as error:
        problems += [f"init_params{each.path}: {each.message}" for each in problems_in(error)]
    if problems:
        raise MisconfigurationException(listed(f"The config for {name!r} is wrong", problems))
    return spec.replace(**params)
