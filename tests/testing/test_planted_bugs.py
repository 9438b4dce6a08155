"""The kit on the simulated device: clean, and with bugs planted in it."""

import json

import pytest

from tests.support.processes import python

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
    "state is not restored": ("random_state", "the draws were not repeated"),
}


def command(bugs, *options):
    chip = ["buggy", "--import", "tests.support.sim.bugs", "--param", f"bugs={'+'.join(bugs)}"]
    return python("-m", "torchbay", "check", *chip, *options, check=False)


def results(finished, status):
    assert finished.stdout, finished.stderr
    found = json.loads(finished.stdout)["results"]
    return {each["name"]: each for each in found if each["status"] == status}


def test_the_clean_device_conforms():
    finished = python("-m", "torchbay", "check", "sim", "--import", "tests.support.sim", "--json")
    skipped = results(finished, "skipped")
    absent = ["pinned_memory", "streams", "generator", "accelerator.synchronize"]
    assert list(skipped) == [*absent, "accelerator.memory_allocated", "strategies"]
    assert skipped["streams"]["detail"].startswith("not supported, so FSDP cannot run")
    (note,) = json.loads(finished.stdout)["notes"]
    assert (
        "first sim device were compared with the CPU, with samples in bfloat16, float16, float32"
        in note
    )


def test_each_of_many_bugs_at_once_is_named_by_its_own_check_and_by_no_other():
    finished = command(NAMED, "--json")
    failed = results(finished, "failed")
    assert finished.returncode == 1
    assert failed.keys() == {check for check, _ in NAMED.values()}
    for check, said in NAMED.values():
        assert said in failed[check]["detail"]
    assert "(see layer_norm)" in results(finished, "skipped")["forward"]["detail"]

    shown = python("-c", failed["mm"]["reproduction"]).stdout
    assert shown.splitlines()[0] in failed["mm"]["detail"]


def test_bugs_that_others_would_hide_and_a_false_claim():
    claims = ["--param", "strategies=single+ddp+fsdp"]
    only = "casts,memory,random_sequence,lstm_cell,strategies"
    finished = command(
        ["casts truncate", "copies leak", "rand is stuck", "lstm forgets"],
        *claims,
        "--only",
        only,
        "--json",
    )
    failed = {name: each["detail"] for name, each in results(finished, "failed").items()}
    assert list(failed) == ["casts", "random_sequence", "memory", "lstm_cell", "strategies"]
    assert "float32 to bfloat16" in failed["casts"]
    assert "it claims fsdp" in failed["strategies"]


def test_bugs_that_show_only_in_shared_memory_or_in_large_or_exact_messages():
    named = {
        "ranks share a card": ("distinct_cards", "the ranks share a device"),
        "clone gives a view": ("clone", "original.clone().zero_()"),
        "only one chunk is reduced": ("all_reduce", "all_reduce(SUM) of 25 MiB"),
        "float32 is sent as half": ("reduce_scatter", "float32 result of reduce_scatter(SUM)"),
    }
    only = ",".join(check for check, _ in named.values())
    failed = results(command(named, "--only", only, "--json"), "failed")
    for check, said in named.values():
        assert said in failed[check]["detail"]


def test_nothing_is_judged_through_wrong_copies():
    finished = command(["copies ignore strides"], "--only", "operators,models", "--json")
    assert list(results(finished, "failed")) == ["strided_copies"]
    assert list(results(finished, "passed")) == ["protocol", "availability", "placement"]


def test_a_crash_or_a_hang_fails_one_check_and_the_rest_go_on(tmp_path):
    (tmp_path / "known.txt").write_text("sum  # known\nneg\nforward\n")
    options = ["--timeout", "15", "--expected-failures", tmp_path / "known.txt"]
    only = ["--only", "mul,neg,cos,sum,tanh,relu,forward"]
    finished = command(["tanh crashes", "sum exits", "cos hangs"], *options, *only)
    rows = dict(
        line.split(maxsplit=1) for line in finished.stdout.partition("\n\n")[0].splitlines()
    )
    assert rows["sum"].startswith("expected  the process exited with status 3 in aten.sum.")
    assert "exceeded the time limit of 15 s in aten.cos.default" in rows["cos"]
    assert "was killed by SIGSEGV in aten.tanh.default, during x(B, N).tanh()" in rows["tanh"]
    assert "(see tanh)" in rows["forward"]
    assert "buggy fails: 6 passed, 2 failed, 1 failed as expected, 2 skipped" in finished.stdout
    assert "may hide further faults: mul, forward." in finished.stdout
    assert "no longer fail: neg." in finished.stdout


def test_products_in_bfloat16_are_no_failure_and_are_noted():
    only = "mm,addmm,bmm,convolution,attention,lstm_cell,models"
    finished = command(["products in bf16"], "--only", only)
    assert finished.returncode == 0, finished.stdout
    assert "multiplies float32 in bfloat16" in finished.stdout


def test_the_full_run_adds_opinfos():
    pytest.importorskip("expecttest")
    only = "opinfo.nn.functional.gelu,opinfo.sort"
    finished = command(["gelu is always tanh"], "--full", "--only", only, "--json")
    assert list(results(finished, "failed")) == ["opinfo.nn.functional.gelu"]
    assert "opinfo.sort" in results(finished, "passed")
