"""Sizing jobs for clusters described in code, and parsing Slurm's notations."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from embscale.config.arguments import normalize_override
from embscale.config.jobs import compose_jobs
from embscale.config.options import CONFIG_DIRECTORY
from embscale.config.section import validate_settings
from embscale.launch.machine import ResourceRequest
from embscale.launch.slurm.client import QueuedJob, get_clean_environment
from embscale.launch.slurm.cluster import Memory, Node, Partition, count_gpus, matches_constraint
from embscale.launch.slurm.settings import SlurmSettings, parse_minutes
from embscale.launch.slurm.sizing import JobSizer, uses_gpus
from embscale.runtime.errors import UserError
from embscale.study.cell import Cell
from embscale.study.record import DatasetSummary

DEFAULTS = OmegaConf.to_container(OmegaConf.load(CONFIG_DIRECTORY / "hydra/launcher/slurm.yaml")) | {
    "submitit_folder": "jobs"
}
DEFAULTS = {key: None if "oc.env" in str(value) else value for key, value in DEFAULTS.items() if key != "_target_"}
DATA = DatasetSummary(name="d", fingerprint="f", source="s", users=50_000, items=15_536, train=10**6, valid=9, test=9)
"""A column of BPR's takes 1 MiB, with its moments and its best copy."""
GIB = 1024
CPU_NODE, GPU_NODE = Node(1024 * GIB, 64), Node(128 * GIB, 32, 4)


def make_settings(**changes):
    return validate_settings(SlurmSettings, DEFAULTS | changes, "hydra.launcher")


@pytest.fixture(scope="module")
def fit():
    config = compose_jobs([])[0].config

    def build_request(*partitions, dim=64, devices=1, option="mem", accelerator="auto", **changes):
        strategy = "sharded" if devices > 1 else "single"
        cell_config = config.replace_values("trainer", devices=devices, strategy=strategy, accelerator=accelerator)
        cell, chosen = Cell.from_config(cell_config.replace_values("model", dim=dim), DATA), make_settings(**changes)
        return JobSizer(partitions, chosen, uses_gpus(cell, partitions, chosen), option).build_request(cell)

    return build_request


def test_a_job_never_joins_one_node_s_gpus_with_another_s_memory(fit):
    mixed = Partition("p", {CPU_NODE: 1, replace(GPU_NODE, memory=3 * GIB): 1})
    assert "3.0 GiB is available" in fit(mixed).too_large
    assert fit(mixed, dim=2**19, gpus_per_node=0).memory == 1024 * GIB


def test_a_cell_takes_the_fewest_nodes_that_the_partition_has_and_allows(fit):
    three = Partition("p", {GPU_NODE: 3})
    assert (fit(three, devices=8).nodes, fit(three, devices=6, gpus_per_node=2).nodes) == (2, 3)
    assert fit(three, devices=4, dim=2**17, gpus_per_node=0).nodes == 2
    assert isinstance(fit(replace(three, max_nodes=1), devices=4, dim=2**17, gpus_per_node=0), ResourceRequest)
    with pytest.raises(UserError, match="no nodes for 16 GPUs"):
        fit(three, devices=16)


@pytest.mark.parametrize(
    ("node", "default", "cpus"), [(GPU_NODE, None, 4), (GPU_NODE, 7, 7), (Node(9999, 8, 4), None, 2)]
)
def test_a_gpu_job_gets_its_share_of_cpus(fit, node, default, cpus):
    assert fit(Partition("p", {node: 1}, cpus_per_gpu=default)).cpus == cpus


def test_the_warning_leaves_time_to_save_and_to_train(fit):
    partition = Partition("p", {CPU_NODE: 1})
    assert fit(partition).warning_seconds == 120
    assert 600 < fit(partition, dim=60_000).warning_seconds < 1400  # 60 GiB at 100 MiB a second
    assert fit(replace(partition, max_minutes=20), dim=60_000).warning_seconds == 300
    assert fit(replace(partition, max_minutes=2)).warning_seconds == 30


def test_without_a_memory_option_a_cell_is_checked_against_the_default(fit):
    partition = Partition("p", {CPU_NODE: 1}, default_memory=Memory(per_node=4 * GIB))
    assert "4.0 GiB is available" in fit(partition, dim=8192, option="none").too_large


limits = st.sampled_from([Memory(), Memory(per_node=20 * GIB), Memory(per_cpu=1500)])
nodes = st.builds(Node, st.integers(GIB, 200 * GIB), st.integers(1, 40), st.sampled_from([0, 0, 1, 4]))
partitions = st.builds(
    Partition, st.uuids().map(str), st.dictionaries(nodes, st.integers(1, 3), min_size=1), st.integers(1, 500),
    st.integers(1, 4), limits,
)  # fmt: skip


@given(st.lists(partitions, min_size=1, max_size=3), st.integers(4, 50_000), st.integers(1, 4), st.booleans())
def test_every_partition_that_a_job_names_can_run_it(fit, cluster, dim, devices, on_cpus):
    try:
        job = fit(*cluster, dim=dim, devices=devices, accelerator="cpu" if on_cpus else "auto")
    except UserError:
        assert devices > 1
        return
    if isinstance(job, ResourceRequest):
        return
    assert job.nodes * job.tasks == devices
    assert job.warning_seconds < 60 * job.minutes
    for partition in map({member.name: member for member in cluster}.get, job.partition.split(",")):
        cores, max_memory = job.tasks * job.cpus, partition.max_memory
        node_counts = [
            n
            for node, n in partition.nodes.items()
            if min(node.memory - job.memory, node.cores - cores, node.gpus - job.gpus) >= 0
        ]
        assert job.nodes <= min(sum(node_counts), partition.max_nodes)
        assert job.minutes <= partition.max_minutes
        assert job.memory <= min(max_memory.per_node, max_memory.per_cpu * cores)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"gpu_type": 3090}, {"gpus_per_node": "3090:2"}),
        ({"gpus_per_node": "a100:4"}, {"gpus_per_node": "a100:2"}),
        ({"gres": "gpu:1"}, {"gres": "gpu:1", "gpus_per_node": None, "nodes": 2}),
        ({"gres": "gpu:a100"}, {"gres": "gpu:a100:2"}),
        ({"gres": "tmp:9G"}, {"gres": "tmp:9G", "gpus_per_node": "2"}),
        (
            {"additional_parameters": {"gres": "gpu:3g.20gb:4", "time": "1:30:00"}},
            {"gres": "gpu:3g.20gb:2", "time": 90},
        ),
    ],
)
def test_each_notation_of_gpus_gives_one_option(fit, changes, options):
    actual = fit(Partition("p", {GPU_NODE: 2}), devices=2, **changes).to_options(make_settings(**changes))
    assert {key: actual.get(key) for key in options} == options


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timeout_min": 2}, "as it starts"),
        ({"mem_gb": 8, "mem_per_cpu": "2G"}, "both set a job's memory"),
        ({"mem_per_gpu": "lots"}, "a size such as 4G"),
        ({"gres": "gpu:a100:1", "gpu_type": "t4"}, "contradicts gpu_type=t4"),
        ({"gres": "gpu:a100:1,gpu:t4:1"}, "several types"),
        ({"additional_parameters": {"gpus-per-task": 1}}, "a task for each of trainer.devices"),
        ({"additional_parameters": {"time": "long"}}, "one of Slurm's formats"),
    ],
)
def test_invalid_settings_are_rejected(changes, message):
    with pytest.raises(UserError, match=message):
        make_settings(**changes)


@pytest.mark.parametrize("value", ["a,b", "n[1-3,7],m2", "007", "(a|b)&c"])
def test_slurm_s_lists_are_not_sweeps(value):
    assert normalize_override(f"hydra.launcher.exclude={value}") == f"hydra.launcher.exclude='{value}'"


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [
        *((text, True) for text in ("", "a", "a&b", "a,b", "c|a", "[c|b]", "c&d|a", "(c|a)&b", "[a*1&c*2]")),
        *((text, False) for text in ("c", "ab", "a&c", "a|b&c", "a&(c|d)", "[(a&c)*2&d*1]")),
    ],
)
def test_constraints(constraint, holds):
    assert matches_constraint({"a", "b"}, constraint) is holds


def test_slurm_s_notations():
    gres = "gpu:a100:4(S:0,1),gpu:t4:1(S:0-1),shard:a100:32,gpumem:no_consume:80G"
    assert [count_gpus(gres, kind) for kind in (None, "a100", "v100")] == [5, 4, 0]
    assert [count_gpus(text, None) for text in ("(null)", "gpu:8")] == [0, 8]
    assert list(map(parse_minutes, ["90", "1:30", "01:30:00", "1-12", "2-00:00:01"])) == [90, 2, 90, 2160, 2881]


def test_only_an_unusual_pending_reason_counts_as_blocked():
    stuck = QueuedJob("PENDING", "AssocMaxWallDurationPerJobLimit")
    assert (stuck.is_blocked, QueuedJob("PENDING", "Priority").is_blocked) == (True, False)
    assert "lower hydra.launcher.timeout_min" in stuck.describe_state("7_1")


def test_a_job_inherits_the_cluster_config_but_no_variable_of_an_allocation(monkeypatch):
    names = "SLURM_CONF", "SBATCH_RESERVATION", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "SBATCH_MEM_PER_NODE"
    for name in names:
        monkeypatch.setenv(name, "1")
    assert [name in get_clean_environment() for name in names] == [True, True, False, False, False]
