"""Trackers, tuners and notebooks, which all rely on the script's own process."""

import importlib.util
import json
import sys

import psutil
import pytest

from tests.support.processes import call, environment, wait_until
from tests.support.training import fit, loader, net
from torchbay import WorkerError, rank_zero_only

pytestmark = pytest.mark.slow


def tune(folder):
    import mlflow
    import optuna

    class Report:
        def __init__(self, trial):
            self.trial = trial

        def on_epoch_end(self, event):
            mlflow.log_metrics(dict(event.metrics), step=event.step)
            self.trial.report(event.metrics["train/loss"], event.epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned

    def objective(trial):
        callbacks = [rank_zero_only(Report(trial))]
        try:
            _, history = fit(net(), loader(16, 4), devices=2, max_epochs=2, callbacks=callbacks)
        except WorkerError as error:
            raise error.__cause__ from None
        return history[-1]["train/loss"]

    mlflow.set_tracking_uri((folder / "runs").as_uri())
    experiment = mlflow.set_experiment("tuning").experiment_id
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0))
    with mlflow.start_run() as run:
        study.optimize(objective, n_trials=1)
        study.pruner = optuna.pruners.NopPruner()
        study.optimize(objective, n_trials=1)
    client = mlflow.MlflowClient()
    steps = [each.step for each in client.get_metric_history(run.info.run_id, "train/loss")]
    return [each.state.name for each in study.trials], steps, len(client.search_runs([experiment]))


def test_optuna_prunes_and_mlflow_logs_to_the_scripts_run(tmp_path):
    if not all(map(importlib.util.find_spec, ["mlflow", "optuna"])):
        pytest.skip("needs mlflow and optuna")
    local = dict.fromkeys(
        ["MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"], "true"
    )
    states, steps, runs = call(f"{__name__}:tune", tmp_path, **local)
    assert (states, sorted(steps), runs) == (["PRUNED", "COMPLETE"], [2, 2, 4], 1)


SET_UP = """
import pathlib, time
from tests.support.training import fit, loader, net

class Then:
    def __init__(self, act): self.act = act
    def on_epoch_end(self, event): self.act(event.worker)

def train(act): fit(net(), loader(16, 4), devices=2, callbacks=[Then(act)])
"""


def test_a_notebook_survives_a_failure_and_an_interrupt_and_then_fits(tmp_path):
    pytest.importorskip("ipykernel")
    jupyter = pytest.importorskip("jupyter_client.manager")
    (spec := tmp_path / "kernels" / "own").mkdir(parents=True)
    line = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": line, "language": "python"}))
    manager = jupyter.KernelManager(kernel_name="own", connection_file=str(tmp_path / "kernel"))
    manager.kernel_spec_manager.kernel_dirs = [str(spec.parent)]
    manager.start_kernel(env=environment(IPYTHONDIR=str(tmp_path)), cwd=str(tmp_path))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(100)

        def outcome(request):
            while (reply := client.get_shell_msg(timeout=200))["parent_header"][
                "msg_id"
            ] != request:
                pass
            return reply["content"].get("ename", "ok")

        def run(cell):
            return client.execute(cell, stop_on_error=False)

        assert outcome(run(SET_UP)) == "ok"
        assert outcome(run("train(lambda w: 1 / (1 - w.rank))")) == "WorkerError"
        stuck = run(
            "train(lambda w: w.barrier() if w.is_main else [open('stuck', 'w'), time.sleep(600)])"
        )
        assert wait_until((tmp_path / "stuck").exists, 200)
        manager.interrupt_kernel()
        assert outcome(stuck) == "KeyboardInterrupt"
        assert not psutil.Process(manager.provisioner.pid).children()
        assert (
            outcome(run("seen = []; train(lambda w: seen.append(w.rank)); assert seen == [0]"))
            == "ok"
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
