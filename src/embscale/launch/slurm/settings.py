"""The settings under `hydra.launcher` for Slurm."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from embscale.config.section import NonNegativeInt, Positive, PositiveInt, Section

MemoryOption = Literal["mem", "mem_per_cpu", "mem_per_gpu", "none"]

_SUBMITIT_KEYS = ("array_parallelism", "stderr_to_stdout", "setup", "teardown", "srun_args", "use_srun")
_RESERVED_KEYS = ("nodes", "ntasks", "ntasks_per_node", "tasks_per_node", "gpus", "gpus_per_task", "num_gpus")


def parse_minutes(time: str) -> int:
    """Return `time`, in a Slurm format such as `90`, `1:30:00` or `2-12`, in minutes, rounded up."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise ValueError(f"the time {time} is not in one of Slurm's formats: set hydra.launcher.timeout_min instead")
    days, _, clock = time.rpartition("-")
    units = (3600, 60, 1) if days or clock.count(":") == 2 else (60, 1)
    seconds = sum(int(part) * unit for part, unit in zip(clock.split(":"), units, strict=False))
    return int(days or 0) * 1440 - (-seconds // 60)


def _parse_mebibytes(value: Any) -> int:
    if not (match := re.fullmatch(r"(\d+)(?:([MGT])B?)?", str(value).upper())):
        raise ValueError("should be a size such as 4G or 500M")
    return int(match[1]) << 10 * "MGT".index(match[2] or "M")


Mebibytes = Annotated[PositiveInt, BeforeValidator(_parse_mebibytes)]
Names = Annotated[str, BeforeValidator(lambda names: ",".join(map(str, names)) if isinstance(names, list) else names)]


class SlurmSettings(Section):
    """The launcher's settings. Further ones, and those in `additional_parameters`, are options of sbatch."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    partition: Names | None
    qos: str | None
    constraint: str | None
    exclude: Names | None
    nodelist: Names | None = None
    timeout_min: PositiveInt
    max_num_timeout: NonNegativeInt
    signal_delay_s: NonNegativeInt
    cpus_per_task: PositiveInt | None
    gpus_per_node: NonNegativeInt | None
    gpu_type: str | None
    gres: Names | None
    """After validation, the generic resources other than GPUs."""
    gpu_option: Literal["gpus_per_node", "gres"] = "gpus_per_node"
    gpu_memory_gb: Positive | None
    mem_gb: PositiveInt | None
    mem: Mebibytes | None = None
    mem_per_cpu: Mebibytes | None
    mem_per_gpu: Mebibytes | None
    mem_option: MemoryOption | None
    wait: bool
    name: str
    submitit_folder: str

    @property
    def fixed_memory(self) -> int | None:
        """The MiB per node that every job gets, if that is set."""
        return self.mem or (self.mem_gb and self.mem_gb << 10)

    @property
    def submitit_parameters(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if key in _SUBMITIT_KEYS}

    @property
    def sbatch_options(self) -> dict[str, Any]:
        """The options that all jobs share."""
        shared = self.model_dump(include={"qos", "constraint", "exclude", "nodelist"}) | {"job_name": self.name}
        options = shared | {key: value for key, value in (self.model_extra or {}).items() if key not in _SUBMITIT_KEYS}
        return {key: value for key, value in options.items() if value not in (None, "") and value is not False}

    @model_validator(mode="before")
    @classmethod
    def _normalize_options(cls, raw_values: dict[str, Any]) -> dict[str, Any]:
        """Merge in `additional_parameters`, and parse Slurm's GPU notations into `gpu_type` and `gpus_per_node`."""
        values = dict(raw_values)
        values |= {key.replace("-", "_"): value for key, value in (values.pop("additional_parameters") or {}).items()}
        for key in _RESERVED_KEYS:
            if values.get(key) is not None:
                raise ValueError(f"hydra.launcher cannot set {key}: a job has a task for each of trainer.devices")
        if "time" in values:
            values["timeout_min"] = parse_minutes(str(values.pop("time")))
        if typed_gpus := re.fullmatch(r"(.+):(\d+)", str(values["gpus_per_node"])):
            values["gpu_type"], values["gpus_per_node"] = typed_gpus.groups()
        parts = values["gres"] if isinstance(values["gres"], list) else str(values["gres"] or "").split(",")
        gpus = [part for part in parts if part.partition(":")[0] == "gpu"]
        if len(gpus) > 1:
            raise ValueError(f"hydra.launcher.gres={','.join(parts)} has several types of GPU: name one")
        if gpus and (match := re.fullmatch(r"gpu(?::(.+?))??(?::(\d+))?", gpus[0])):
            for key, value in zip(("gpu_type", "gpus_per_node"), match.groups(), strict=True):
                if value and values[key] is not None and str(values[key]) != value:
                    raise ValueError(f"hydra.launcher.gres={gpus[0]} contradicts {key}={values[key]}: remove one")
                values[key] = value or values[key]
            values |= {"gpu_option": "gres", "gres": [part for part in parts if part not in gpus] or None}
        return values

    @model_validator(mode="after")
    def _check_memory_options(self) -> Self:
        if len(sizes := [key for key in ("mem_gb", "mem", "mem_per_cpu", "mem_per_gpu") if getattr(self, key)]) > 1:
            raise ValueError(f"hydra.launcher.{sizes[0]} and {sizes[1]} both set a job's memory: remove one")
        return self

    @model_validator(mode="after")
    def _check_signal_delay(self) -> Self:
        if not self.can_run_before_signal(self.timeout_min):
            raise ValueError(
                f"hydra.launcher.signal_delay_s={self.signal_delay_s} would stop a job of timeout_min="
                f"{self.timeout_min} as it starts: the time must be over a minute longer than the delay"
            )
        return self

    def can_run_before_signal(self, minutes: int) -> bool:
        """Return whether a job of `minutes` runs at all before its signal, which Slurm may send a minute early."""
        return minutes * 60 > self.signal_delay_s + 60
