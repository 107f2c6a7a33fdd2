"""Nodes and workers that join and die, on a simulated clock and without Ray."""

from types import SimpleNamespace

import pytest
from simulated_gpus import complete_job, create_cpu_node, start_jobs

from normsweep import SweepError
from normsweep.scheduling import worker_pool
from normsweep.scheduling.scheduler import MAX_ATTEMPTS
from normsweep.scheduling.worker_pool import Capacity
from normsweep.storage.jobs import TrialUpdate
from normsweep.tuning import supervisor, wait_timer
from normsweep.tuning.supervisor import Supervisor


class FakeCluster:
    """Two nodes of one CPU."""

    idle_timeout, is_inspected = 120, True

    def __init__(self, create_pool):
        self.devices = [create_cpu_node(1, node_id=node_id) for node_id in "ab"]
        self.now, self.messages, self.statuses = 0, [], []
        self.is_responsive, self.lost_nodes, self.granted = True, set(), None
        self.pool = create_pool(self.devices, batch_sizes=[2], folds=2)

    def advance_clock(self, seconds):
        """Returns the slots whose jobs start then."""
        self.now += seconds
        return start_jobs(self.pool, self.supervisor.create_slot, self.granted)

    def get_capacity(self):
        return Capacity(tuple(self.devices))

    def ping_node(self, node_id):
        self.pinged_node = node_id

    def has_responded(self, node_id):
        return self.is_responsive

    def is_lost(self, node_id):
        return node_id in self.lost_nodes

    def get_wait_reason(self):
        return "no node"


@pytest.fixture
def cluster(create_pool, monkeypatch):
    cluster = FakeCluster(create_pool)
    for module in (supervisor, wait_timer, worker_pool):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: cluster.now))
    cluster.supervisor = Supervisor(cluster.pool, cluster, cluster.statuses.append)
    return cluster


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_worker_death_counts_only_once_its_node_has_responded(cluster, is_alive):
    del cluster.devices[1]
    [slot] = cluster.advance_clock(1)
    job = slot.job
    for attempt in range(1, MAX_ATTEMPTS + 1):
        cluster.is_responsive, cluster.lost_nodes, cluster.granted = False, set(), []
        cluster.supervisor.handle_death(
            slot, out_of_memory=False, is_restarting=attempt < MAX_ATTEMPTS
        )
        assert not cluster.advance_clock(1) and cluster.pinged_node == "a"
        assert job.trials[0] in cluster.pool.scheduler.running and not slot.job
        cluster.is_responsive, cluster.granted = is_alive, None
        cluster.lost_nodes = set() if is_alive else {"a"}
        [slot] = cluster.advance_clock(1)
    assert (slot.job != job) == is_alive == bool(cluster.statuses[-1].failures)


def test_the_restarted_tune_trial_runs_its_job_again(cluster):
    del cluster.devices[1]
    [slot] = cluster.advance_clock(1)
    job = slot.job
    cluster.supervisor.handle_death(slot, out_of_memory=False, is_restarting=True)
    assert cluster.advance_clock(1) == [slot] and slot.job == job


def test_the_jobs_of_lost_nodes_wait_for_another_until_the_timeout(cluster):
    def lose_nodes():
        cluster.devices, cluster.lost_nodes = [], {"a", "b"}
        for slot in cluster.pool.busy_slots:
            cluster.supervisor.handle_death(slot, out_of_memory=False, is_restarting=False)

    jobs, devices = {slot.job for slot in cluster.advance_clock(1)}, cluster.devices
    lose_nodes()
    assert not cluster.advance_clock(1) and not cluster.advance_clock(11)
    assert not cluster.supervisor.is_finished
    assert cluster.statuses[-1].notes == ("Waiting: no node.",)
    cluster.devices = devices
    assert {slot.job for slot in cluster.advance_clock(1)} == jobs
    lose_nodes()
    cluster.advance_clock(1)
    with pytest.raises(SweepError, match="Timed out after 30 minutes: no node"):
        cluster.advance_clock(1801)


def test_a_progress_report_updates_the_status_without_a_search_for_jobs(cluster, monkeypatch):
    slot, _ = cluster.advance_clock(1)
    monkeypatch.setattr(cluster.pool, "create_slot", lambda: pytest.fail("create_slot was called"))
    update = TrialUpdate(slot.job.trials[0], progress=0.5)
    cluster.supervisor.accept_updates(slot, [update], is_last=False)
    assert not cluster.advance_clock(0)
    assert (cluster.statuses[-1].done, cluster.statuses[-1].progress) == (0, 0.25)


def test_jobs_wait_for_cpus_that_another_ray_job_holds(cluster):
    cluster.granted = []
    assert not cluster.advance_clock(1) and not cluster.advance_clock(31)
    assert "other Ray jobs hold the CPUs" in cluster.statuses[-1].notes[0]
    jobs = [slot.job for slot in cluster.pool.slots]
    cluster.granted = None
    assert len(jobs) == 2 and [slot.job for slot in cluster.advance_clock(31)] == jobs


def test_a_job_whose_cpus_are_never_granted_reuses_an_idle_worker(cluster):
    cluster.granted = cluster.devices[:1]
    [first] = cluster.advance_clock(1)
    complete_job(cluster.pool, first)
    assert not cluster.advance_clock(1)  # its own worker may still be starting
    [second] = cluster.advance_clock(31)
    assert second.worker is first.worker and cluster.pool.slots == [second]


def test_an_idle_worker_is_released_after_the_timeout_or_with_its_node(cluster):
    first, second = cluster.advance_clock(1)
    complete_job(cluster.pool, first)
    cluster.advance_clock(119)
    assert cluster.supervisor.release_expired_slot() is None
    cluster.advance_clock(2)
    assert cluster.supervisor.release_expired_slot() is first
    complete_job(cluster.pool, second)
    cluster.lost_nodes = {second.device.node_id}
    assert cluster.supervisor.release_expired_slot() is second
