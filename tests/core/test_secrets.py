"""Keys and tokens reach the factory, and no repr or message."""

import dataclasses
import functools
import traceback
import types
from typing import Literal

import attrs
import pydantic
import pytest

from tests.core.test_config import load
from torchbay import REQUIRED, Accelerator, Registry, Spec, TorchbayError
from torchbay.core.messages import short_repr
from torchbay.core.secrets import is_secret_name
from torchbay.selection.backend import Backend

KEY = "s3cret" * 100  # Longer than a short repr, which must not show its ends either.


@dataclasses.dataclass
class WithDataclass:
    account: str = dataclasses.field(repr=False)


@attrs.frozen
class WithAttrs:
    _account: str = attrs.field(repr=False)


class WithPydantic(pydantic.BaseModel):
    owner: str = pydantic.Field(alias="account", repr=False)


@dataclasses.dataclass
class Login:
    user: str
    password: str

    def __post_init__(self):
        if not self.user:
            raise ValueError(f"nobody has the password {self.password}")


def anything(**options): ...


def failure(act):
    with pytest.raises(TorchbayError) as caught:
        act()
    return "".join(traceback.format_exception(caught.value))


def test_names_that_say_so():
    secret = "api_key API_KEY apikey key hf_token accessToken password db_passwd client_secret auth"
    plain = "monkey keys max_tokens tokenizer pad_token sort_key key_size passes author secretary"
    assert [name for name in f"{secret} {plain}".split() if is_secret_name(name)] == secret.split()


@pytest.mark.parametrize(
    ("factory", "params"),
    [
        *((each, {"account": KEY}) for each in (WithDataclass, WithAttrs, WithPydantic)),
        (functools.partial(WithDataclass), {"account": KEY}),
        (functools.partial(anything, token=KEY), {}),
        (anything, {"api_key": KEY}),
        (anything, {"options": [{"headers": {"Authorization": KEY}}]}),
        (anything, {"headers": [("Authorization", KEY)]}),
        (anything, {"env": types.MappingProxyType({"HF_TOKEN": KEY})}),
        (anything, {"url": f"postgres://me:{KEY}@db.example/data"}),
        (anything, {"login": Login("me", KEY)}),
        (anything, {"login": types.SimpleNamespace(token=KEY.encode())}),
    ],
)
def test_no_repr_shows_a_secret(factory, params):
    registry = Registry(object)
    registry.register("x", factory, **params)
    entry = registry["x"]
    assert entry.spec.init_params == params
    for show in (repr, short_repr):
        assert "s3cret" not in "".join(map(show, (entry, entry.spec, entry.spec.init_params)))
    assert "<hidden>" in repr(entry.spec)


def test_the_rest_is_still_shown():
    spec = Spec.of(anything, size=2, token=REQUIRED, key=None, login=Login("me", KEY))
    assert repr(spec.init_params) == (
        "{'size': 2, 'token': REQUIRED, 'key': None, 'login': Login(user='me', password=<hidden>)}"
    )


def test_no_error_shows_a_secret():
    def factory(token: Literal["a"] = "a", api_key: str = KEY, login: Login | None = None): ...

    for act, said in [
        (lambda: Spec.of(factory, other=1), "api_key=<hidden>"),
        (lambda: Spec.of(factory, token=KEY), 'Argument "token"'),
        (lambda: Spec.of(factory, "a", "b", None, KEY), "no named parameter"),
        (lambda: load(factory, {"token": KEY}), "<hidden> must be one of"),
        (lambda: load(factory, {"api_key": [KEY]}), "<hidden> must be text"),
        (lambda: load(factory, {"login": [{"password": KEY}]}), "must be a mapping"),
        (lambda: load(factory, {"login": {"user": "", "password": KEY}}), "nobody has"),
    ]:
        assert said in (text := failure(act))
        assert "s3cret" not in text


@dataclasses.dataclass
class Cloud:
    token: str
    connects: bool = True

    def __post_init__(self):
        if not self.connects:
            self.auto_device_count()

    def auto_device_count(self):
        raise OSError(f"refused: https://example.invalid/?t={self.token}")

    def unavailable_reason(self):
        return f"{self.token} has expired"

    def is_available(self):
        return False

    def parse_devices(self, devices): ...
    def get_parallel_devices(self, devices): ...


def test_a_backends_own_errors_and_repr_do_not_show_its_secret():
    registry = Registry(Accelerator)
    registry.register("cloud", Cloud, token=KEY, connects=False)
    backend = Backend("cloud", Cloud(KEY))
    for said in (
        failure(lambda: Backend.build("cloud", registry)),
        failure(backend.auto_count),
        backend.why_unavailable(),
        repr(backend),
    ):
        assert "<hidden>" in said
        assert "s3cret" not in said
