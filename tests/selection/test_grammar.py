import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from tests.support.backends import Host
from torchbay import MisconfigurationException, resolve


class Four(Host):
    def get_parallel_devices(self, devices):
        assert all(type(index) is int for index in devices)
        return devices

    def auto_device_count(self):
        return 4


def indices(devices):
    return resolve(Four(), devices).parallel_devices


def cases(table):
    return [(value, outcome) for outcome, values in table.items() for value in values]


ACCEPTED = {
    (0, 1, 2, 3): ["auto", " AUTO ", -1, "-1", ["auto"], ["-1"]],
    (0, 1): [2, "2", " 2 ", np.int64(2), "0,1", "0, 1, ", "0 1", "[0,1]", (0, 1), range(2)],
    (0,): ["1", [np.int64(0)]],
    (1,): ["1,", "(1,)", ["1"], np.array([1])],
    (2,): ["[2]"],
    (0, 1, 2): ["0-2", "0 - 2", "0- 2", "0 -2", "[0 - 2]", ["0-2"], ["0,1", "2"], ["0,", 1, "2"]],
    (0, 2, 3): ["0,2-3"],
    (3, 1): [[3, 1]],
}
REFUSED = {
    "a count must be positive; write [0] for device 0": [0, "0"],
    "no device is listed": [[], "", "()", np.array([], dtype=int)],
    "the accepted forms": [None, True, 2.0, "1_0", -2, [True], b"1"],
    "the accepted forms are": [np.array([0.0]), np.array([True]), ["0", ""], ["a"], "(0,1]", "0 -"],
    "cannot be negative": ["[ 0 -1]", ["0", -1], np.array([0, -1])],
    "a count or an index; write": ["(2)"],
    "a set has no order": [{0, 1}],
    "index 1 repeats": [[1, 1]],
    "the range runs backwards": ["3-1"],
    "the limit": [10**9, "0-999999999", 4097, [4097], range(10**12)],
}


@pytest.mark.parametrize(("devices", "wanted"), cases(ACCEPTED))
def test_accepted(devices, wanted):
    assert indices(devices) == list(wanted)


@pytest.mark.parametrize(("devices", "rule"), cases(REFUSED))
def test_refused_with_the_value_and_the_rule(devices, rule):
    with pytest.raises(MisconfigurationException, match=re.escape(rule)) as caught:
        indices(devices)
    assert repr(devices) in str(caught.value)


@given(st.lists(st.integers(0, 4096), min_size=1, max_size=8, unique=True))
def test_every_spelling_of_indices_agrees(wanted):
    words, array = list(map(str, wanted)), np.array(wanted)
    objects = [wanted, tuple(wanted), words, array, OmegaConf.create(wanted)]
    spellings = [*objects, *map(str, objects), torch.tensor(wanted), f"{','.join(words)},"]
    assert [indices(each) for each in spellings] == [wanted] * len(spellings)


@given(st.integers(1, 4096))
def test_a_string_of_one_number_is_a_count(count):
    assert indices(str(count)) == indices(count) == list(range(count))


@given(st.text("0123456789-,[]()' :a²\n", max_size=9) | st.lists(st.integers() | st.floats()))
def test_anything_gives_distinct_indices_or_our_error(devices):
    try:
        found = indices(devices)
    except MisconfigurationException:
        return
    assert len(set(found)) == len(found) > 0
    assert all(0 <= index <= 4096 for index in found)
