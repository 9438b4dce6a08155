"""torchbay on the simulated device, with each trait of real young backends in turn."""

import runpy
from functools import partial

import attrs
import pytest

from tests.support.processes import ROOT
from tests.testing.forks import check_here, in_forks, with_status

pytestmark = pytest.mark.slow

USUAL = "device_module,hook_order,random_state,optimizer,checkpoint"
COMPARING = f"{USUAL},exp,view_writes,resize,normal,transformer"


@attrs.frozen
class Row:
    """What must come of one trait. Each function in `USES` reads the fields that are its own."""

    #: The checks to run, of which only `failed` may fail.
    checks: str = USUAL
    #: A bug to plant as well, which the kit must see through the trait.
    bug: str = ""
    #: The kind of each failure.
    failed: dict[str, str] = attrs.Factory(dict)
    said: str = ""
    is_quick: bool = False


WRONG_EXP = {
    "bug": "exp is off",
    "failed": {"exp": "wrong"},
    "said": "exp failed: aten.exp.default",
}
TABLE = {
    "no_storage": Row(COMPARING, is_quick=True, **WRONG_EXP),
    "subclass": Row(COMPARING, **WRONG_EXP),
    "mode": Row(COMPARING, is_quick=True, **WRONG_EXP),
    "bare_module": Row(f"{USUAL},adamw", failed={"device_module": "missing"}, said="is_available"),
    "no_fork_probe": Row(said="without _is_in_bad_fork, torch.manual_seed does not seed"),
    "bare_rng_state": Row(said="get_rng_state and set_rng_state take no device"),
    "no_rng_state": Row(said="without get_rng_state and set_rng_state"),
    "bound_seeder": Row(f"{USUAL},random_sequence,pickling"),
    "class_constants": Row(f"{USUAL},pickling"),
    "allocator_stats": Row("stats,accelerator.memory_allocated", said="passed    present"),
    "late_refusal": Row("copies,conjugates", said="it refuses complex64, complex128"),
    "partial_autocast": Row("bf16-mixed,16-mixed", failed={"bf16-mixed": "wrong"}),
    "composite_layer_norm": Row("layer_norm,optimizer"),
    "flat_statistics": Row("layer_norm,optimizer"),
    "no_lstm_cell": Row("lstm_cell,lstm", failed={"lstm_cell": "missing"}, said="It blocks lstm."),
    "no_process_group": Row("distributed", failed={"process_group": "missing"}),
}
#: The checks that raise in torchbay's own code, which calls data_ptr() or tolist() on the device.
GAPS = {"no_storage": ["checkpoint"], "subclass": ["hook_order"], "mode": ["hook_order"]}
#: The Engine passes a device to get_rng_state, so nothing runs.
UNSUPPORTED = {("kit", "bare_rng_state")}


def kit(trait):
    row = TABLE[trait]
    report = check_here(row.bug, traits=trait, only=row.checks, quick=row.is_quick)
    failed = {name: each.kind for name, each in with_status(report, "failed").items()}
    assert failed == row.failed | dict.fromkeys(GAPS.get(trait, ()), "crash"), str(report)
    assert row.said in str(report), str(report)


#: Each runs in a process that has not loaded the device yet, and raises if something is wrong.
USES = {"kit": kit}
CASES = [(use, trait) for use in USES for trait in TABLE]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    cases = {(use, trait): partial(USES[use], trait) for use, trait in CASES}
    return in_forks(cases, tmp_path_factory.mktemp("traits"))


@pytest.mark.parametrize(
    ("use", "trait"),
    [pytest.param(*each, marks=[pytest.mark.xfail] * (each in UNSUPPORTED)) for each in CASES],
)
def test_each_use_copes_with_each_trait(outcome, use, trait):
    outcome((use, trait))


def test_the_table_has_every_trait():
    assert TABLE.keys() == runpy.run_path(ROOT / "tests/support/sim/traits.py")["TRAITS"].keys()
