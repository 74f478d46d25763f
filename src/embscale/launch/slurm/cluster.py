"""A Slurm cluster's partitions, their limits, and the nodes that the launcher's settings allow."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from embscale.launch.slurm.client import run_command
from embscale.launch.slurm.settings import SlurmSettings, parse_minutes
from embscale.runtime.errors import UserError

Fields = Mapping[str, str]


@dataclass(frozen=True, order=True)
class Node:
    """The resources of a node that a job can request. Memory is in MiB, and infinite where Slurm does not know it."""

    memory: float
    cores: int
    gpus: int = 0


@dataclass(frozen=True)
class Memory:
    """Amounts of memory in MiB, each infinite if it is not set."""

    per_node: float = math.inf
    per_cpu: float = math.inf
    per_gpu: float = math.inf


@dataclass(frozen=True)
class Partition:
    """A partition with its allowed nodes, its limits and its defaults."""

    name: str
    nodes: Mapping[Node, int]
    """The number of nodes of each type."""
    max_minutes: float = math.inf
    max_nodes: float = math.inf
    max_memory: Memory = Memory()
    default_memory: Memory = Memory()
    cpus_per_gpu: int | None = None


@dataclass(frozen=True)
class Cluster:
    """The partitions that a launch may use."""

    partitions: list[Partition]
    max_array: int
    """The maximum number of jobs in one array."""

    @classmethod
    def from_scontrol(cls, settings: SlurmSettings) -> Self:
        """Return the cluster as scontrol describes it, limited to the partitions and nodes that `settings` allow."""
        config = _parse_fields(re.sub(r" +=\s", "=", "\n".join(run_command("scontrol", "show", "config"))))
        nodes = _filter_nodes(_list_entities("nodes"), settings)
        partitions = [
            _build_partition(fields, config, nodes, settings)
            for fields in _select_partitions(_list_entities("partitions"), settings)
        ]
        if not any(partition.nodes for partition in partitions):
            filters = settings.model_dump(include={"constraint", "exclude", "nodelist"}, exclude_none=True)
            limits = "".join(f", with hydra.launcher.{key}={value}" for key, value in filters.items())
            raise UserError(f"partition {','.join(partition.name for partition in partitions)} has no node{limits}")
        scheduler_parameters = _parse_fields(config.get("SchedulerParameters", "").replace(",", " "))
        return cls(
            partitions,
            max(int(min(int(config["MaxArraySize"]), _get_limit(scheduler_parameters, "max_array_tasks"))), 1),
        )


def matches_constraint(features: Collection[str], constraint: str) -> bool:
    """Return whether a node with `features` can be part of a job with `constraint`, read left to right as in Slurm."""
    tokens = iter(re.findall(r"[()&|,]|[^()&|,\[\]]+", re.sub(r"\*\d+", "", constraint)))

    def evaluate_group(is_counted: bool) -> bool:
        result, operator = True, "&"
        for token in tokens:
            if token == ")":
                break
            if token in "&|,":
                operator = "|" if is_counted else token  # with counts, a node needs only one of the features
            else:
                term = evaluate_group(False) if token == "(" else token in features
                result = result or term if operator == "|" else result and term
        return result

    return evaluate_group("*" in constraint)


def count_gpus(gres: str, gpu_type: str | None) -> int:
    """Return the number of GPUs of `gpu_type` (None for any) in `gres`, such as `gpu:a100:4(S:0,1),shard:8`."""
    parts = (part.split(":") for part in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(part[-1]) for part in parts if part[0] == "gpu" and gpu_type in (None, *part[1:-1]))


def _select_partitions(partitions: list[Fields], settings: SlurmSettings) -> list[Fields]:
    by_name = {fields["PartitionName"]: fields for fields in partitions}
    default = [name for name, fields in by_name.items() if fields["Default"] == "YES"]
    names = settings.partition.split(",") if settings.partition else default
    if (unknown := [name for name in names if name not in by_name]) or not names:
        missing = f"no partition {unknown[0]!r}" if unknown else "no default partition"
        raise UserError(f"Slurm has {missing}: set hydra.launcher.partition to one of {', '.join(by_name)}")
    return [by_name[name] for name in names]


def _filter_nodes(nodes: Iterable[Fields], settings: SlurmSettings) -> list[Fields]:
    excluded, listed = (
        set(run_command("scontrol", "show", "hostnames", names) if names else ())
        for names in (settings.exclude, settings.nodelist)
    )
    return [
        node
        for node in nodes
        if node["NodeName"] not in excluded
        and (not listed or node["NodeName"] in listed)
        and matches_constraint(node["AvailableFeatures"].split(","), settings.constraint or "")
    ]


def _build_partition(fields: Fields, config: Fields, nodes: Iterable[Fields], settings: SlurmSettings) -> Partition:
    name, node_counts = fields["PartitionName"], Counter[Node]()
    for node in nodes:
        if name in node.get("Partitions", "").split(","):
            mib = int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0))
            cores = min(int(node.get("CPUEfctv") or node["CPUTot"]), _get_limit(fields, "MaxCPUsPerNode"))
            is_known = node["RealMemory"] != "1"  # which is Slurm's default
            node_counts[
                Node(mib if is_known else math.inf, int(cores), count_gpus(node["Gres"], settings.gpu_type))
            ] += 1
    per_gpu = _parse_fields(" ".join(source.get("JobDefaults", "").replace(",", " ") for source in (fields, config)))

    def read_memory(prefix: str) -> Memory:
        """Return the partition's `Max` or `Def` memory settings, or else the cluster's."""
        keys = f"{prefix}MemPerNode", f"{prefix}MemPerCPU"
        source = fields if any(math.isfinite(_get_limit(fields, key)) for key in keys) else config
        return Memory(
            _get_limit(source, keys[0]), _get_limit(source, keys[1]), _get_limit(per_gpu, f"{prefix}MemPerGPU")
        )

    limits = [parse_minutes(fields["MaxTime"]) if fields["MaxTime"][0].isdigit() else math.inf]
    limits += [_read_qos_minutes(qos) for qos in {fields.get("QoS"), settings.qos} if qos and qos != "N/A"]
    cpus_per_gpu = int(per_gpu.get("DefCpuPerGPU", 0)) or None
    return Partition(
        name,
        node_counts,
        min(limits),
        _get_limit(fields, "MaxNodes"),
        read_memory("Max"),
        read_memory("Def"),
        cpus_per_gpu,
    )


def _read_qos_minutes(name: str) -> float:
    with suppress(UserError):  # a cluster can keep its accounting private
        lines = run_command("scontrol", "show", "assoc_mgr", "flags=qos", f"qos={name}")
        return _get_limit(_parse_fields(" ".join(lines)), "MaxWallPJ")
    return math.inf


def _list_entities(entity_type: str) -> list[Fields]:
    """Return the fields of all `nodes` or `partitions`, hidden ones included."""
    return [
        fields
        for line in run_command("scontrol", "--all", "--oneliner", "show", entity_type)
        if (fields := _parse_fields(line))
    ]


def _parse_fields(text: str) -> Fields:
    """Return the first value of each key in `Key=value Key=value`. Later ones can be part of a comment."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", text)))


def _get_limit(fields: Fields, key: str) -> float:
    return int(value) if (value := fields.get(key, "")).isdigit() and int(value) else math.inf
