"""The rough time and memory of a search, before it starts."""

from embscale.search import ease, teachers, tuning
from embscale.search.runner import TrialRunner
from embscale.search.trial import Candidate
from embscale.search.widths import WidthSearch
from embscale.solvers.student import StudentSettings

_PROCESS_BYTES = 2**30  # the libraries of this process and of the worker


def forecast_resources(runner: TrialRunner, widths: WidthSearch) -> tuple[float, int]:
    """Return the seconds and the peak bytes of the trials that `runner` has not completed, and of the cells."""
    costs, learned = runner.costs, Candidate.from_settings("learned", teachers.choose_component_sizes(runner))
    uncached_fits = [
        (Candidate.from_settings("neighbours"), 8),
        (Candidate.from_settings("blend", {"rank": tuning.INITIAL_RANK, "graph_share": 0}), 7),
        (Candidate.from_settings("ials", dim=tuning.IALS_TUNING_WIDTH), 9),
        (learned, 1),
    ]
    student = Candidate.from_settings("distilled", dim=widths.dims[-1]).build_model()
    estimate, peak_bytes = 0.0, int(min(student.memory(*costs.shape), runner.memory))
    for candidate, fit_count in uncached_fits:
        if (memory := (model := candidate.build_model()).memory(*costs.shape)) <= runner.memory:
            estimate, peak_bytes = estimate + fit_count * costs.estimate_trial(model), max(peak_bytes, memory)
    if ease.is_feasible(runner):
        estimate += 4 * costs.estimate_trial(Candidate.from_settings("ease").build_model())
        peak_bytes = max(peak_bytes, ease.estimate_peak_bytes(runner))
    seconds = runner.deadline.estimate_seconds(estimate) + teachers.estimate_teacher_seconds(runner, learned)
    seconds += widths.estimate_student_seconds(StudentSettings.epochs)
    return max(seconds - sum(trial.seconds for trial in runner.completed.values()), 0), peak_bytes + _PROCESS_BYTES
