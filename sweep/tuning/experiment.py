"""One Ray Tune experiment: a searcher forms the jobs, and a callback writes their records."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from normsweep.scheduling.device import Device
from normsweep.scheduling.progress import SweepStatus
from normsweep.scheduling.scheduler import MAX_ATTEMPTS
from normsweep.scheduling.worker_pool import WorkerPool, WorkerSlot
from normsweep.storage.sweep_directory import SweepDirectory
from normsweep.tuning import trainable
from normsweep.tuning.callback_loader import load_callback_class, translate_callback_errors
from normsweep.tuning.nodes import LocalNode
from normsweep.tuning.ray_patches import treat_task_errors_as_worker_deaths
from normsweep.tuning.remote_calls import get_node_id
from normsweep.tuning.supervisor import Supervisor
from normsweep.utils.errors import SweepError

_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # five files a trial
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would count unfinished trials as terminated
    "TUNE_FORCE_TRIAL_CLEANUP_S": "10",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # the records are the only state
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # the searcher limits them
}


class _Transient:
    """`Tuner` pickles its arguments for `Tuner.restore`, which a sweep never calls."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, ()


class _CallbackList(_Transient, list[tune.Callback]):
    """Users' callbacks need not be picklable."""


class IdleWorkerScheduler(_Transient, FIFOScheduler):
    """Keeps a trial without a job running, and so its worker alive, until a job needs it.

    Tune would terminate a worker for which no trial is pending, as at each rung of a race.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.supervisor = supervisor
        self.slots: dict[str, WorkerSlot] = {}  # by trial id
        self.trials: dict[WorkerSlot, TuneTrial] = {}
        self.controller: Any = None

    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        self.controller, self.trials[self.slots[trial.trial_id]] = tune_controller, trial

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        if result["state"] == "ready":
            device = Device(result["node_id"], result["gpu_id"])
            is_accepted = self.supervisor.accept_device(self.slots[trial.trial_id], device)
            return self.CONTINUE if is_accepted else self.NOOP
        if result["state"] == "out_of_memory":  # its next step raises, which ends the process
            trial.max_failures = 0
        return self.NOOP if result["state"] == "finished" else self.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        """Tune gives the worker of a trial that has just stopped to the trial returned here."""
        if slots := self.supervisor.pool.find_replacement():
            self.supervisor.pool.replace_slot(*slots)
            self.stop_trial(slots[0])
            return self.trials[slots[1]]
        if slot := self.supervisor.release_expired_slot():
            self.stop_trial(slot)
        return None

    def stop_trial(self, slot: WorkerSlot) -> None:
        self.controller.stop_trial(trial := self.trials.pop(slot))
        if trial.status == TuneTrial.PENDING:  # Tune logs such an exception, and restarts the trial
            raise SweepError(f"callbacks: on_trial_complete failed for {trial}; see ray.log.")
        del self.slots[trial.trial_id]


class JobSearcher(_Transient, Searcher):
    """Suggests a job whenever the cluster has, or may add, capacity for one."""

    def __init__(self, trial_scheduler: IdleWorkerScheduler) -> None:
        super().__init__()
        self.trial_scheduler, self.supervisor = trial_scheduler, trial_scheduler.supervisor

    def suggest(self, trial_id: str) -> Any:
        pool = self.supervisor.pool
        if pool.find_replacement():  # an idle worker goes to a pending job first
            return None
        if slot := self.supervisor.create_slot():
            self.trial_scheduler.slots[trial_id] = slot
            return trainable.build_config(pool.scheduler.sweep, slot)
        if self.supervisor.is_finished:
            for slot in pool.slots:
                self.trial_scheduler.stop_trial(slot)
            return Searcher.FINISHED
        if not pool.busy_slots:
            time.sleep(0.1)  # Tune has no event to wait for
        return None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The search reads the records that `RecordWriter` writes."""


class RecordWriter(tune.Callback):
    """Runs first, and removes a result's files and subject ids before other callbacks see it."""

    def __init__(self, trial_scheduler: IdleWorkerScheduler) -> None:
        self.slots, self.supervisor = trial_scheduler.slots, trial_scheduler.supervisor

    def on_trial_result(self, *_: Any, **event: Any) -> None:
        result, slot = event["result"], self.slots[event["trial"].trial_id]
        if "updates" in result:
            is_last = result["state"] != "training"
            self.supervisor.accept_updates(slot, result.pop("updates"), is_last)

    def on_trial_recover(self, *_: Any, **event: Any) -> None:
        self.on_trial_error(**event, is_restarting=True)

    def on_trial_error(self, *_: Any, is_restarting: bool = False, **event: Any) -> None:
        slot, errors = self.slots[event["trial"].trial_id], Path(event["trial"].error_file)
        out_of_memory = "running low on memory" in errors.read_text().rpartition("Failure # ")[2]
        self.supervisor.handle_death(slot, out_of_memory=out_of_memory, is_restarting=is_restarting)


class _ExperimentFinished(BaseException):
    """Not an Exception, which Tune would handle."""


class _ResultGridSkipper(tune.Callback):
    """Runs last. Tune would spend seconds on a `ResultGrid` that nothing reads."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor

    def on_experiment_end(self, *_: Any, **__: Any) -> None:
        if self.supervisor.is_finished:
            raise _ExperimentFinished


def run_experiment(
    pool: WorkerPool,
    nodes: LocalNode,
    temporary_directory: Path,
    report_status: Callable[[SweepStatus], None],
    worker_factory: trainable.WorkerFactory = trainable.create_worker,
) -> None:
    os.environ.update(_TUNE_SETTINGS)
    treat_task_errors_as_worker_deaths()
    sweep, directory = pool.scheduler.sweep, SweepDirectory(pool.scheduler.directory.path.resolve())
    trial_scheduler = IdleWorkerScheduler(supervisor := Supervisor(pool, nodes, report_status))
    job_trainable = tune.with_parameters(
        trainable.JobTrainable,
        sweep=sweep,
        directory=directory,
        driver_node_id=get_node_id(),
        worker_factory=worker_factory,
    )
    with contextlib.suppress(_ExperimentFinished):
        callbacks = [create_callback(name, sweep.sources) for name in sweep.settings.callbacks]
        tuner = tune.Tuner(
            tune.with_resources(job_trainable, trainable.get_placement_group),
            tune_config=tune.TuneConfig(
                search_alg=JobSearcher(trial_scheduler),
                scheduler=trial_scheduler,
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=_format_trial_name,
                trial_dirname_creator=str,
            ),
            run_config=tune.RunConfig(
                name="sweep",
                # Tune's loggers write there.
                storage_path=str((directory.path if callbacks else temporary_directory) / "tune"),
                callbacks=_CallbackList(
                    [RecordWriter(trial_scheduler), *callbacks, _ResultGridSkipper(supervisor)]
                ),
                failure_config=tune.FailureConfig(max_failures=MAX_ATTEMPTS - 1),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )
        try:
            tuner.fit()
        except tune.TuneError as error:  # wraps what a callback raised
            raise error.__context__ or error from None


def _format_trial_name(trial: TuneTrial) -> str:
    config = trial.config
    norm = config["norm"].rpartition(":")[2]
    return f"{norm}{config['groups'] or ''}_batch{config['batch_size']}_{trial.trial_id}"


def create_callback(name: str, sources: dict[str, str]) -> tune.Callback:
    callback_class = load_callback_class(name, sources)
    with translate_callback_errors(name):
        if not isinstance(callback := callback_class(), tune.Callback):
            raise TypeError(f"{name} must subclass ray.tune.Callback")
    for hook in vars(tune.Callback):
        if hook == "setup" or hook.startswith("on_"):
            setattr(callback, hook, _attribute_errors(f"{name}.{hook}")(getattr(callback, hook)))
    return callback


@contextlib.contextmanager
def _attribute_errors(hook_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise SweepError(f"callbacks: {hook_name} raised {cause}; see ray.log.") from error
