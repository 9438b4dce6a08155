"""`compare_with_cpu` around a user's own code."""

import contextlib
import inspect
import math

import pytest
import torch
from torch import nn

from tests.support.processes import call
from torchbay import MisconfigurationException
from torchbay.testing import check_accelerator, compare_with_cpu


def observe(folder):
    from tests.support.sim import bugs

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 6), nn.LayerNorm(6), nn.SiLU(), nn.Dropout(), nn.Linear(6, 2)
    )
    model, batch, seen = model.to("sim"), torch.randn(3, 4).to("sim") / 9, {}
    with compare_with_cpu() as seen["clean"], torch.autocast("sim", torch.bfloat16):
        model(batch).sum().backward()

    with compare_with_cpu() as seen["aliases"]:
        for weight in model.parameters():
            weight.data.add_(weight.data, alpha=-0.1)
    with compare_with_cpu() as seen["inference"], torch.inference_mode():
        heads = model(batch).reshape(1, 1, 3, 2)
        nn.functional.scaled_dot_product_attention(heads, heads, heads).sum().item()
        nn.functional.batch_norm(batch, None, None, training=True)

    with compare_with_cpu() as seen["default device"], torch.device("sim"):
        made = torch.tensor([1.0, 2.0], requires_grad=True)
        (made * torch.tensor([3.0, 4.0], device="sim:0")).sum().backward()
        seen["made"] = str(made.device), made.grad.sum().item()

    def draws(context):
        torch.manual_seed(1)
        with context:
            return torch.cat([torch.rand(3, device="sim"), torch.randn_like(batch[0])]).cpu()

    seen["draws"] = draws(compare_with_cpu()), draws(contextlib.nullcontext())

    bugs.plant("layer norm ignores eps", "silu's gradient is off", "topk is missing in float16")
    with compare_with_cpu() as seen["buggy"]:
        for _ in range(3):
            seen["line"] = inspect.currentframe().f_lineno + 1
            loss = model(batch).sum()
            loss.backward()
        seen["stood in"] = batch.half().topk(2).values.cpu(), batch.cpu().half().topk(2).values
    with compare_with_cpu(tolerance=0.5) as seen["lenient"]:
        model(batch).sum().backward()

    with compare_with_cpu() as seen["user's errors"]:
        for mistake in (
            lambda: batch @ batch,
            lambda: batch + batch.cpu(),
            lambda: batch.t().view(-1),
        ):
            with pytest.raises(RuntimeError):
                mistake()

    def last_of_ties(op, given):
        values, indices = op(**given | {"self": given["self"].flip(1)})
        return values, given["self"].size(1) - 1 - indices

    def first_of_all(op, given):
        return op(**given)[0], op(**given)[1] * 0

    ties = torch.tensor([[1.0, 5, 5, 1]]).to("sim")
    for name, wrong in {"other tie": last_of_ties, "wrong index": first_of_all}.items():
        bugs.kernel(torch.ops.aten.max.dim, wrong)()
        with compare_with_cpu() as seen[name]:
            ties.max(1)

    # A new process would have none of these bugs.
    seen["report"] = check_accelerator("sim", only="silu")
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return call(f"{__name__}:observe", tmp_path_factory.mktemp("sim"))


@pytest.mark.slow
def test_a_right_device_has_no_mismatch_and_says_what_was_compared(seen):
    clean = seen["clean"]
    assert clean.mismatches == []
    assert clean.compared["aten.native_layer_norm_backward.default"] == 1
    assert clean.unchecked == {"aten.native_dropout.default"}


@pytest.mark.slow
def test_an_update_through_data_may_read_what_it_writes(seen):
    assert seen["aliases"].mismatches == []
    assert seen["aliases"].compared["aten.add_.Tensor"] == 6


@pytest.mark.slow
def test_inference_mode_compares_the_kernels_that_training_would(seen):
    inference = seen["inference"]
    assert inference.mismatches == []
    assert {"aten.bmm.default", "aten.native_batch_norm.default"} <= inference.compared.keys()


@pytest.mark.slow
def test_tensors_can_be_made_from_data_on_the_default_device(seen):
    default = seen["default device"]
    assert seen["made"] == ("sim:0", 7.0)
    assert (default.mismatches, default.unchecked) == ([], set())
    assert default.compared["aten.mul.Tensor"] == 2


@pytest.mark.slow
def test_only_the_wrong_kernels_are_blamed_and_each_once(seen):
    norm, silu, topk = seen["buggy"].mismatches
    assert (norm.operator, norm.kind) == ("aten.native_layer_norm.default", "differs")
    assert (norm.shapes[0], norm.dtypes[0], norm.strides[0]) == ((3, 6), torch.float32, (6, 1))
    assert norm.line == f"{__file__}:{seen['line']}"
    assert (silu.operator, silu.line) == (
        "aten.silu_backward.default",
        f"{__file__}:{seen['line'] + 1}",
    )
    assert silu.error == pytest.approx(0.002, rel=0.01)
    assert (topk.kind, topk.error) == ("missing", math.inf)
    assert seen["lenient"].mismatches == []


@pytest.mark.slow
def test_the_cpu_stands_in_for_a_missing_kernel(seen):
    assert torch.equal(*seen["stood in"])


@pytest.mark.slow
def test_the_users_own_errors_are_raised_and_blame_no_kernel(seen):
    assert seen["user's errors"].mismatches == []


@pytest.mark.slow
def test_any_index_of_a_tie_is_right(seen):
    assert seen["other tie"].mismatches == []
    assert "result 1 is 0 at [0]" in str(seen["wrong index"])


@pytest.mark.slow
def test_kernels_that_only_the_caller_has_are_checked_there(seen):
    assert "silu failed: aten.silu_backward.default" in str(seen["report"])
    assert "a new process lacks its kernel for" in seen["report"].notes[-1]


@pytest.mark.slow
def test_wrong_missing_and_fallback_operators_come_with_the_users_lines(seen):
    buggy, forward = seen["buggy"], f"{__file__}:{seen['line']}"
    assert list(buggy.wrong) == ["aten.native_layer_norm.default", "aten.silu_backward.default"]
    assert buggy.wrong["aten.native_layer_norm.default"] == [forward]
    assert buggy.missing == {"aten.topk.default": [f"{__file__}:{seen['line'] + 2}"]}
    assert buggy.fallbacks["aten.addmm.default"] == [forward]
    assert "aten.native_layer_norm.default" in buggy.native - buggy.fallbacks.keys()


@pytest.mark.slow
def test_comparing_changes_no_random_number(seen):
    assert torch.equal(*seen["draws"])


def test_comparing_nothing_is_an_error():
    with pytest.raises(MisconfigurationException, match="compared nothing"), compare_with_cpu():
        torch.ones(2).sum()


def test_a_bad_tolerance_is_refused():
    with pytest.raises(MisconfigurationException, match="tolerance=-1"), compare_with_cpu(-1):
        pass
