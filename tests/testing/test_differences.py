"""What counts as rounding, and what as an error."""

import math

import pytest
import torch

from torchbay.testing.comparison.differences import Reference, measure
from torchbay.testing.samples import VARIANTS, Sample, operator_table


def test_special_values_must_be_the_same():
    special = torch.tensor([math.nan, math.inf, 1])
    assert measure(special.clone(), special, 1e-4) is None
    for wrong in ([0, math.inf, 1], [math.nan, -math.inf, 1], [math.nan, math.inf, math.nan]):
        assert measure(torch.tensor(wrong), special, 1e-4).error == math.inf


def test_integers_and_shapes_are_exact():
    assert "1 of 1 values" in measure(torch.tensor([2**40 + 1]), torch.tensor([2**40]), 0.1).detail
    assert "shape (2, 1)" in measure(torch.ones(2, 1), torch.ones(2), 0.1).detail


def test_a_large_value_excuses_no_other_in_a_pointwise_result():
    found, wanted = torch.tensor([1e6, 1.01]), torch.tensor([1e6, 1])
    assert measure(found, wanted, 1e-4) is None
    assert measure(found, wanted, 1e-4, is_pointwise=True).error == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "hidden"),
    [(torch.float32, -1e9), *((each, torch.finfo(each).min) for each in (torch.float, torch.half))],
)
@pytest.mark.parametrize(
    ("function", "is_pointwise"),
    [(torch.clone, True), (torch.clone, False), (lambda scores: scores.softmax(1), False)],
)
def test_an_attention_mask_excuses_no_other_value(dtype, hidden, function, is_pointwise):
    scores = torch.tensor([[0.5, 0.25, hidden], [hidden] * 3], dtype=dtype)
    reference = Reference(lambda to: [function(to(scores))], dtype, is_pointwise=is_pointwise)
    found = function(scores)
    assert reference.difference(0, found, 1e-4) is None
    found[0, 0] *= 1.1
    assert reference.difference(0, found, 1e-4)


def test_a_sum_that_cancels_may_be_added_in_any_order():
    half = torch.randn(500, generator=torch.Generator().manual_seed(0))
    terms = torch.cat([half, -half.flip(0)])
    reference = Reference(lambda to: [to(terms).sum()], torch.float32, is_pointwise=False)
    in_order = sum(terms)
    assert in_order != terms.sum()
    assert reference.difference(0, in_order, 1e-4) is None
    assert reference.difference(0, terms[1:].sum(), 1e-4)


def test_rounded_products_are_told_from_slightly_wrong_ones():
    left, right = torch.randn(2, 40, 40, generator=torch.Generator().manual_seed(0))
    reference = Reference(lambda to: [to(left) @ to(right)], torch.float32, is_pointwise=False)

    def rounding(found):
        assert reference.difference(0, found, 1e-4)
        return reference.rounding(0, found, 1e-4, [left, right])

    # In this range float16 has the ten bits of TF32.
    assert rounding(left.half().float() @ right.half().float()) == "TF32"
    assert rounding(left.bfloat16().float() @ right.bfloat16().float()) == "bfloat16"
    assert rounding(left @ right * 1.001) is None


def test_every_call_of_the_table_runs_on_the_cpu():
    calls = [call for each in operator_table().values() for call in each]
    assert [call for call in calls if not Sample(call).is_valid] == []


def test_the_variants_are_what_they_say():
    def laid_out(variant):
        call = "torch.tensor([*(t := c(B, N)).shape, *t.stride(), t.storage_offset()])"
        return Sample(call, variant=variant).run(torch.device("cpu"))[0].tolist()

    assert dict(zip(VARIANTS, map(laid_out, VARIANTS), strict=True)) == {
        "plain": [5, 7, 7, 1, 0],
        "single": [1, 7, 7, 1, 0],
        "second_device": [5, 7, 7, 1, 0],
        "channels_last": [5, 7, 1, 5, 0],
        "mixed": [5, 7, 1, 5, 0],
        "strided": [5, 7, 2, 10, 0],
        "offset": [5, 7, 7, 1, 3],
        "broadcast": [5, 7, 0, 1, 0],
        "empty": [0, 7, 7, 1, 0],
        "large": [67, 130, 130, 1, 0],
        "extreme": [5, 7, 7, 1, 0],
    }
