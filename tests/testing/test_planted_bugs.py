"""The kit on the simulated device: clean, and with bugs planted in it."""

import json
from functools import partial

import pytest

from tests.support.processes import call, python
from tests.testing.forks import check_here, in_forks, with_status

pytestmark = pytest.mark.slow

#: Each bug, the check that must name it, and what that check must say.
NAMED = {
    "add ignores alpha": ("add", "aten.add_.Tensor"),
    "addmm ignores beta": ("addmm", "beta=0.5"),
    "layer norm ignores eps": ("layer_norm", "aten.native_layer_norm.default"),
    "gelu is always tanh": ("gelu", "aten.gelu.default"),
    "pooling counts padding": ("avg_pool2d", "aten.avg_pool2d.default"),
    "nll ignores ignore_index": ("nll_loss", "aten.nll_loss_forward.default"),
    "addcdiv ignores value": ("addcdiv", "value=-0.3"),
    "scale never backs off": ("loss_scaling", "aten._amp_update_scale_.default"),
    "padding gets a gradient": ("embedding", "aten.embedding_dense_backward.default"),
    "silu's gradient is off": ("silu", "aten.silu_backward.default"),
    "conv gradient is flipped": ("convolution", "aten.convolution_backward.default"),
    "sigmoid ignores strides": ("sigmoid", "aten.sigmoid.default(float32[5, 7] strides"),
    "sqrt ignores offsets": ("sqrt", "aten.sqrt.default(float32[5, 7] offset 3"),
    "erf refuses broadcasts": ("erf", "strides (0, 1)) raised RuntimeError: stride 0"),
    "cumsum refuses empty": ("cumsum", "aten.cumsum.default(float32[0, 7]"),
    "mm has one tile": ("mm", "aten.mm.default(float32[67, 259]"),
    "argmax reads one block": ("argmax", "aten.argmax.default(float32[2, 33670]"),
    "softmax overflows": ("softmax", "is nan"),
    "variance cancels": ("var", "aten.var.correction"),
    "mean adds in bf16": ("mean", "aten.mean.default(bfloat16"),
    "relu drops NaN": ("relu", "where the CPU gives nan"),
    "scatter_add overwrites": ("scatter_add", "aten.scatter_add.default"),
    "mish overwrites its input": ("mish", "afterwards, input 0"),
    "batch norm keeps no statistics": ("batch_norm", "afterwards, input 3"),
    "topk is missing in float16": ("topk", "aten.topk.default(float16[5, 7], 3) is missing"),
    "normal ignores std": ("normal", "x.normal_(1, 3)"),
    "exponential repeats": ("exponential", "4096 apart"),
    "dropout does not scale": ("dropout", "aten.native_dropout_backward.default"),
    "float64 is narrowed": ("copies", "float64"),
    "max is a sum": ("all_reduce", "all_reduce(MAX)"),
    "root is always 0": ("broadcast", "broadcast(src=1)"),
    "parts are swapped": ("reduce_scatter", "reduce_scatter(SUM)"),
    "scatter crashes": ("scatter_from_root", "SIGSEGV"),
    "set_device does nothing": ("distinct_cards", "its current device is 0"),
    "scales are ignored": ("upsample_bilinear2d", "aten.upsample_bilinear2d.default"),
    "amin reduces one dimension": ("min", "aten.amin.default"),
    "host scalars are zero": ("maximum", "aten.maximum.default(float32[5, 7], float32[])"),
    "log1p stays on the host": ("log1p", "the result is on cpu, not on sim:0"),
    "expm1 goes to card 0": ("expm1", "the result is on sim:0, not on sim:1"),
    "resize loses values": ("resize", "resize_(3 * N)"),
    "a strided out is not written": ("tanh", "aten.tanh.out"),
    "conjugation is dropped": ("conjugates", "x.conj().cpu()"),
    "state is not restored": ("random_state", "the draws were not repeated"),
}
#: These run into several of those bugs, and must not fail for them.
BYSTANDERS = ["instance_norm", "sgd", "l1_loss", "forward", "checkpoint", "transformer"]


def command(bugs, *options):
    chip = ["buggy", "--import", "tests.support.sim.bugs", "--param", f"bugs={'+'.join(bugs)}"]
    return python("-m", "torchbay", "check", *chip, *options, check=False)


def results(finished, status):
    assert finished.stdout, finished.stderr
    found = json.loads(finished.stdout)["results"]
    return {each["name"]: each for each in found if each["status"] == status}


#: Bugs that others would hide, or that would hide others, in groups that do not.
FURTHER = {
    "runtime": {
        "casts truncate": ("casts", "float32 to bfloat16"),
        "copies leak": ("memory", "grew by"),
        "rand is stuck": ("random_sequence", "repeats its earlier numbers"),
        "lstm forgets": ("lstm_cell", "torch.lstm_cell("),
    },
    "layouts": {
        "diagonal copies": ("view_writes", "whole.diagonal(1).fill_(2)"),
        "channels_last is misread": ("batch_norm", "strides (84, 1, 12, 4)"),
        "pooling ignores its divisor": ("avg_pool2d", "aten.avg_pool2d.default"),
        "a masked row is NaN": ("attention", "is nan"),
        "draws come from the host": ("random_state", "draws from the CPU's generator"),
        "an empty sin fails later": ("sin", "with empty float32 inputs"),
    },
    "shared memory and messages": {
        "ranks share a card": ("distinct_cards", "the ranks share a device"),
        "clone gives a view": ("clone", "original.clone().zero_()"),
        "only one chunk is reduced": ("all_reduce", "all_reduce(SUM) of 25 MiB"),
        "float32 is sent as half": ("reduce_scatter", "float32 result of reduce_scatter(SUM)"),
    },
}
PRODUCTS = "mm,addmm,bmm,convolution,attention,lstm_cell,optimizer,cnn,transformer"
CASES = {
    **{
        group: partial(check_here, *bugs, only=[check for check, _ in bugs.values()])
        for group, bugs in FURTHER.items()
    },
    "copies": partial(check_here, "copies ignore strides", only="operators,models"),
    "false claim": partial(check_here, only="strategies", strategies="single+ddp+fsdp"),
    "fused": partial(check_here, "fused attention is wrong", only="attention,transformer"),
    "gpu": partial(
        check_here, "attention is fused", "no bfloat16 unscale", only="attention,loss_scaling"
    ),
    "tpu": partial(check_here, "products in bf16", only=PRODUCTS, quick=True),
    "tpu, all variants": partial(check_here, "products in bf16", only="mm,attention"),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return in_forks(CASES, tmp_path_factory.mktemp("bugs"))


def test_the_clean_device_conforms():
    finished = python("-m", "torchbay", "check", "sim", "--json")
    passed, skipped = results(finished, "passed"), results(finished, "skipped")
    assert list(skipped) == ["auto", "streams", "generator", "strategies"]
    assert skipped["streams"]["detail"].startswith("not supported, so FSDP cannot run")
    assert "the distributed backend 'simgloo'" in passed["process_group"]["detail"]
    found = json.loads(finished.stdout)
    (note,) = found["notes"]
    assert note.endswith("compared with the CPU, with samples in bfloat16, float16, float32.")
    assert found["readiness"]["Transformers"] == []
    assert found["readiness"]["fsdp"] == ["Stream", "Event", "stream", "current_stream"]
    routes = [passed[each]["fallback"] for each in ("mm", "randint", "convolution", "copies")]
    assert routes == [True, True, False, None]
    timed = [each for each in passed.values() if each["cells"]]
    assert len(timed) > 100
    assert all(each["seconds"] and each["device_seconds"] and each["cpu_seconds"] for each in timed)


def test_each_of_many_bugs_at_once_is_named_by_its_own_check_and_by_no_other():
    only = [*(check for check, _ in NAMED.values()), *BYSTANDERS]
    finished = command(NAMED, "--json", "--only", ",".join(only))
    failed = results(finished, "failed")
    assert finished.returncode == 1
    assert failed.keys() == {check for check, _ in NAMED.values()}
    for check, said in NAMED.values():
        assert said in failed[check]["detail"]
    assert "(see layer_norm)" in results(finished, "skipped")["forward"]["detail"]
    assert {"forward", "transformer"} <= {*failed["layer_norm"]["blocks"]}

    kinds = {"gelu": "wrong", "mm": "wrong", "topk": "missing", "scatter_from_root": "crash"}
    kinds |= dict.fromkeys(["sigmoid", "sqrt", "erf", "cumsum", "relu"], "edge")
    assert {name: failed[name]["kind"] for name in kinds} == kinds
    assert [name for name in [*kinds, "silu"] if "tolerance" in failed[name]["remedy"]] == [
        "gelu",
        "silu",
    ]
    assert {cell["variant"] for cell in failed["cumsum"]["cells"] if not cell["passed"]} == {
        "empty"
    }

    shown = python("-c", failed["mm"]["reproduction"]).stdout
    assert shown.splitlines()[0] in failed["mm"]["detail"]


@pytest.mark.parametrize("group", FURTHER)
def test_further_bugs_are_named(report, group):
    failed = with_status(report(group), "failed")
    assert failed.keys() == {check for check, _ in FURTHER[group].values()}
    for check, said in FURTHER[group].values():
        assert said in failed[check].detail


def test_a_false_claim_fails(report):
    assert "it claims fsdp" in with_status(report("false claim"), "failed")["strategies"].detail


def test_nothing_is_judged_through_wrong_copies(report):
    assert list(with_status(report("copies"), "failed")) == ["strided_copies"]
    gates = ["protocol", "availability", "device_count", "placement"]
    assert list(with_status(report("copies"), "passed")) == gates


def test_a_wrong_kernel_that_the_cpu_lacks_fails_one_check(report):
    (attention,) = with_status(report("fused"), "failed").values()
    assert "it ran sim.fused.default" in attention.detail
    assert attention.blocks == ("transformer",)


def test_what_a_healthy_gpu_does_is_no_failure(report):
    assert {"attention", "loss_scaling"} <= with_status(report("gpu"), "passed").keys()


@pytest.mark.parametrize("case", ["tpu", "tpu, all variants"])
def test_products_in_bfloat16_are_no_failure_and_are_noted(report, case):
    assert report(case).passed, str(report(case))
    assert "multiplies float32 in bfloat16" in str(report(case))


def test_a_crash_a_hang_or_a_ruined_device_fails_one_check_and_the_rest_go_on(tmp_path):
    (tmp_path / "known.txt").write_text("sum  # known\nneg\nforward\n")
    options = ["--timeout", "6", "--expected-failures", tmp_path / "known.txt", "--quick"]
    bugs = ["tanh crashes", "sum exits", "cos hangs", "erf ruins the device"]
    shown = command(
        bugs, *options, "--only", "mul,neg,cos,erf,isfinite,sum,tanh,relu,forward"
    ).stdout
    assert "sum failed as expected: the process exited with status 3 in aten.sum." in shown
    assert "cos failed: the process exceeded the time limit of 6 s in aten.cos.default" in shown
    assert "was killed by SIGSEGV in aten.tanh.default, during x(B, N).tanh()" in shown
    assert "erf failed: aten.erf.default(float32[5, 7]) raised RuntimeError: misaligned" in shown
    assert "(see tanh)" in shown
    assert "tolerance" not in shown
    assert shown.startswith("buggy fails: 8 passed, 3 failed, 1 failed as expected, 2 skipped")
    assert "may hide further faults: mul, forward." in shown
    assert "no longer fail: neg." in shown


def test_the_full_run_adds_opinfos(tmp_path):
    pytest.importorskip("expecttest")
    report = call(f"{__name__}:full_run", tmp_path)
    assert list(with_status(report, "failed")) == ["opinfo.nn.functional.gelu"]
    assert "opinfo.sort" in with_status(report, "passed")


def full_run(folder):
    only = "opinfo.nn.functional.gelu,opinfo.sort"
    return check_here("gelu is always tanh", only=only, full=True)
