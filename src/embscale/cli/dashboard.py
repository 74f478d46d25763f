"""`embscale dashboard`: send a study's curves to Weights & Biases, and create its dashboard."""

from embscale import tracking
from embscale.cli.arguments import create_study_parser
from embscale.config.schema import LoggerConfig
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import out
from embscale.study.store import Study
from embscale.tracking.client import DEFAULT_PROJECT, format_error, import_wandb


def main(argv: list[str]) -> int:
    parser = create_study_parser("dashboard", __doc__)
    parser.add_argument("--project", help="default: the one that the cells logged to")
    parser.add_argument("--entity", help="default: the one that the cells logged to, or your own")
    args = parser.parse_args(argv)
    study = Study.open(args.study)
    if not (records := [record for record in study.read_records() if record.status == "done"]):
        raise UserError(f"{args.study} has no finished cell to show")
    cell_logger = next((r.config.logger for r in records if r.config.logger.is_wandb), LoggerConfig(name="none"))
    project = args.project or cell_logger.project or DEFAULT_PROJECT
    logger = LoggerConfig(name="wandb", project=project, entity=args.entity or cell_logger.entity)
    tracking.check_settings([logger], study.path)
    import_wandb()  # before the workspaces' library loads it with other settings

    from embscale.analysis.curves import build_curves
    from embscale.report.dashboard import build_workspace, publish_curves

    version = publish_curves(curves := build_curves(study, records), logger, study.path)
    warning = tracking.get_sync_warning(study.path, version.run_ids)
    if any(tracking.list_offline_runs(study.path, run_id) for run_id in version.run_ids):
        out.print(f"{warning}\nThe dashboard itself needs W&B: run `embscale dashboard` again when it is reachable.")
        return 0
    if not version.entity:
        raise UserError(warning or "W&B is disabled: unset WANDB_MODE, or run `wandb enabled`")
    try:
        url = build_workspace(curves, version, study.path.resolve().name, project).save().url
    except Exception as error:  # W&B's client raises many exception types
        raise UserError(f"W&B accepted the curves but rejected their dashboard: {format_error(error)}") from None
    out.print(f"Dashboard: {url}")
    return 0
